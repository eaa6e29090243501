"""The pages that `diffusion-rl report` makes of hand-written metrics."""

import html
import re
from pathlib import Path

from diffusion_rl.cli import main
from tests.support.helpers import measured, picture, write_run

WATCHED = [measured("watch", 0, 0, 0, 1), measured("watch", 4, 0.25, 0.2), measured("watch", 8, 0.5, 0.6, 0.3)]
EVALUATED = [measured("eval", 0, 0, 0, 1), measured("eval", 4, 0.375, 0.25)]


def page(*runs):
    assert main(["report", *map(str, runs), "--output", "page.html"]) == 0
    return Path("page.html").read_text()


def text(content):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", content)).split())


def drift_curves(content):
    """How many points each curve of reward against drift has."""
    (chart,) = (x for x in re.findall(r"<svg.*?</svg>", content, re.DOTALL) if "against drift" in x)
    return [len(x.split()) for x in re.findall(r'points="([^"]*)"', chart)]


def test_a_run_is_told_by_its_exported_steps_own_figures():
    watched = page(write_run("watched", WATCHED, exported_step=4).path)
    assert "1.0000 before, 1.2500 after step 4 (gain +0.2500, standard error 0.0250)" in watched
    assert "at step 4: 0.20 (a new seed is 1), with 90%" in watched
    assert not Path("watched/report.html").exists()
    assert "gain +0.3750" in page(write_run("evaluated", WATCHED + EVALUATED, exported_step=4).path)
    assert "after step 8 (gain +0.5000" in page(write_run("later", WATCHED + EVALUATED, exported_step=8).path)


def test_a_kid_that_an_earlier_release_logged_as_the_drift_is_shown_as_a_kid():
    rows = [{"step": step, "eval/drift": kid, "eval/diversity": 0.9} for step, kid in [(0, 0), (4, 14.5)]]
    content = page(write_run("old", rows, exported_step=4).path)
    assert "KID: 0 at first, 14.5 at step 4" in content
    assert "Drift from" not in content


def test_runs_are_compared_on_one_chart_however_they_were_measured():
    write_run("watched", WATCHED, exported_step=6)
    write_run("evaluated", EVALUATED, exported_step=4)
    assert drift_curves(content := page("watched", "evaluated")) == [3, 2]
    assert "watched finished 8 8 6 4 1.25 (+0.25 ± 0.025) 0.2 90%" in text(content)
    assert "evaluated finished 4 4 4 4 1.375 (+0.375 ± 0.025) 0.25 90%" in text(content)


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
    assert "<script" not in content
    assert "These runs share no figure" in content


def test_pictures_stand_side_by_side_and_other_seeds_or_prompts_are_said():
    for name, seed, prompt in [("a", 0, "cat"), ("b", 0, "cat"), ("c", 1, "cat"), ("d", 0, "dog")]:
        run = write_run(name, [], exported_step=4, notes={"preview_prompts": [prompt]}, seed=seed)
        for step in (0, 4, 8):
            run.write_picture(run.preview(step), picture(seed + step * ord(name)))
    content = page("a", "b")
    titles = re.findall(r'<img alt="([^"]*)"', content)
    assert titles == ["The start of a, b", "a: step 4", "b: step 4"]
    assert 'class="alarm"' not in content
    assert "The seeds differ" in page("a", "c")
    assert "The prompts differ" not in page("a", "c")
    assert "The prompts differ" in page("a", "d")
    assert "The seeds differ" not in page("a", "d")


def test_a_run_with_stages_is_shown_by_its_last(three_stages):
    assert main(["report", str(three_stages), str(three_stages / "a")]) == 0
    assert f"{three_stages.name}/c: step 2<small>exported" in Path("comparison.html").read_text()


def test_only_runs_are_read_and_only_a_report_is_replaced(capsys):
    write_run("a", []), write_run("b", [])
    Path("mine.html").write_text("mine")
    for arguments, message in [
        (["a", "b", "--output", "mine.html"], "is not a report"),
        (["a", "--output", "mine.html/x"], "cannot write this file"),
        (["a", "nowhere"], "is not a run folder"),
        (["a", "./a"], "named twice"),
    ]:
        assert main(["report", *arguments]) == 2
        assert message in capsys.readouterr().err
    assert Path("mine.html").read_text() == "mine"
    assert not Path("comparison.html").exists()
