"""The pages that `diffusion-rl report` makes of hand-written metrics."""

import html
import re
from pathlib import Path

from diffusion_rl.cli import main
from tests.helpers import measured, picture, write_run

WATCHED = [measured("watch", 0, 0, 0, 1), measured("watch", 4, 0.25, 0.2), measured("watch", 8, 0.5, 0.6, 0.3)]
EVALUATED = [measured("eval", 0, 0, 0, 1), measured("eval", 4, 0.375, 14.5)]


def page(*runs):
    assert main(["report", *map(str, runs), "--output", "page.html"]) == 0
    return Path("page.html").read_text()


def text(content):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", content)).split())


def drift_charts(content):
    """The unit of each chart against drift, and how many points each of its curves has."""
    charts = [x for x in re.findall(r"<svg.*?</svg>", content, re.DOTALL) if "against drift" in x]
    return [
        ("KID" if "KID" in chart else "watch", [len(x.split()) for x in re.findall(r'points="([^"]*)"', chart)])
        for chart in charts
    ]


def test_one_run_is_told_by_its_evaluation_and_else_by_its_watch():
    watched = page(write_run("watched", WATCHED, exported_step=4).path)
    assert "1.0000 before, 1.2500 after step 4 (gain +0.2500, standard error 0.0250)" in watched
    assert "at step 4: 0.20 (a new seed is 1), with 90%" in watched and "at step 8 only 30%" in watched
    assert drift_charts(watched) == [("watch", [3])] and not Path("watched/report.html").exists()
    both = page(write_run("both", WATCHED + EVALUATED, exported_step=4).path)
    assert "gain +0.3750" in both and "KID 14.5" in both and drift_charts(both) == [("KID", [2])]


def test_runs_are_compared_in_one_unit_of_drift():
    for name, rows in {"watched": WATCHED, "evaluated": EVALUATED, "both": WATCHED + EVALUATED}.items():
        write_run(name, rows, exported_step=4)
    write_run("again", WATCHED + EVALUATED, exported_step=6)
    write_run("other", EVALUATED, notes={"evaluation": {"extractor": "dino"}})

    assert drift_charts(content := page("both", "again")) == [("watch", [3, 3])]
    assert "4 +0.25 ± 0.025 0.2 90%" in text(content) and "6 +0.25 ± 0.025 at step 4 0.2 at step 4" in text(content)
    assert drift_charts(content := page("both", "evaluated")) == [("KID", [2, 2])] and "KID 14.5" in text(content)
    assert drift_charts(page("watched", "evaluated")) == [("KID", [2]), ("watch", [3])]
    assert drift_charts(page("evaluated", "other")) == [("KID", [2]), ("KID", [2])]


def test_the_keys_that_differ_are_listed_as_text():
    evil = "<script>x</script>"
    write_run("a/run", [], train={"lr": 0.1, "epochs": 3}, trainer={"rewards": [{"type": "a:b", "weight": 1}]})
    write_run("b/run", [], train={"lr": 0.2, "epochs": 3}, trainer={"rewards": [{"type": "a:b", "name": evil}]})
    content = page("a/run", "b/run")
    table = text(content).partition("Config keys that differ")[2]
    assert table == (
        " Key ● a/run ● b/run train.lr 0.1 0.2 trainer.rewards.0.weight 1 not set "
        f'trainer.rewards.0.name not set "{evil}"'
    )
    assert "<script" not in content and "different rewards" in content


def test_pictures_stand_side_by_side_and_other_seeds_or_prompts_are_said():
    for name, seed, prompt in [("a", 0, "cat"), ("b", 0, "cat"), ("c", 1, "cat"), ("d", 0, "dog")]:
        run = write_run(name, [], exported_step=4, notes={"preview_prompts": [prompt]}, seed=seed)
        for step in (0, 4, 8):
            run.write_picture(picture(seed + step * ord(name)), run.preview(step))
    content = page("a", "b")
    titles = re.findall(r'<img alt="([^"]*)" src="data:', content)
    assert titles == ["The start of a, b", "a: step 4 (exported)", "b: step 4 (exported)"]
    assert 'class="alarm"' not in content
    assert "The seeds differ" in page("a", "c") and "The prompts differ" not in page("a", "c")
    assert "The prompts differ" in page("a", "d") and "The seeds differ" not in page("a", "d")


def test_a_run_with_stages_is_shown_by_its_last(three_stages):
    assert main(["report", str(three_stages), str(three_stages / "a")]) == 0
    assert f"{three_stages.name}/c: step 2 (exported)" in Path("comparison.html").read_text()


def test_only_runs_are_read_and_only_a_report_is_replaced(capsys):
    write_run("a", []), write_run("b", [])
    Path("mine.html").write_text("mine")
    for arguments, message in [
        (["a", "b", "--output", "mine.html"], "is not a report"),
        (["a", "--output", "b"], "cannot write this file"),
        (["a", "nowhere"], "is not a run folder"),
        (["a", "./a"], "named twice"),
    ]:
        assert main(["report", *arguments]) == 2 and message in capsys.readouterr().err
    assert Path("mine.html").read_text() == "mine" and not Path("comparison.html").exists()
