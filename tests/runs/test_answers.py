"""The sentences that open a report."""

import html
import re
import signal
from pathlib import Path

import pytest

from diffusion_rl import RunError
from diffusion_rl.cli import main
from diffusion_rl.config.stage import merge
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.trainers.sft import SFTTrainer
from tests.support.helpers import measured, train, write_run
from tests.support.rating import browser

BRIGHT = {"type": "ddpo", "rewards": [{"type": "a:bright", "weight": 1}]}


def opening(*runs):
    """The kind and the text of each answer, from the run's own page or else from a new one."""
    path = Path(runs[0])
    if path.suffix != ".html":
        assert main(["report", *runs, "--output", "page.html"]) == 0
        path = Path("page.html")
    found = re.findall(r'<p class="answer (\w+)">(.*?)</p>', path.read_text(), re.DOTALL)
    return [(kind, html.unescape(re.sub("<[^>]*>", "", text)).strip()) for kind, text in found]


def watched(name, *gains, **options):
    rows = [measured("watch", 4 * place, gain, 0.3) for place, gain in enumerate((0, *gains))]
    return write_run(name, rows, **{"exported_step": 4 * len(gains), "trainer": BRIGHT} | options)


@pytest.mark.parametrize(
    ("gain", "kind", "words"),
    [
        (0.2, "better", "is better at bright"),
        (-0.06, "worse", "is worse at bright"),
        (0.03, "unclear", "no clear change"),
    ],
)
def test_it_says_better_worse_or_no_clear_change(gain, kind, words):
    watched("run", gain)
    state, outcome, export = opening("run")
    assert state[1] == "The run finished after 4 updates."
    assert outcome[0] == kind
    assert words in outcome[1]
    assert (
        export[1] == "The export in run/export is step 4. It is the last step, and the watch found no collapse in it."
    )


def test_it_says_why_an_earlier_step_was_exported():
    watched("run", 0.1, 0.5, 0.2, exported_step=8)
    assert "step 8. Of the sound steps up to 12, it has the best held-out score" in opening("run")[2][1]


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: signal.raise_signal(signal.SIGTERM), "was stopped at update 2 of 5."),
        (lambda: (_ for _ in ()).throw(RunError("the judge is down")), "failed at update 2 of 5: the judge is down."),
    ],
)
def test_a_run_that_broke_off_opens_with_the_cause_and_the_command(make, monkeypatch, action, words):
    sections = {name: own for name, own in make("sft").items() if name != "output_dir"}
    raw = {
        "output_dir": "run",
        "stages": [sections | {"name": "a"}, merge(sections, {"name": "b", "train": {"max_steps": 5}})],
    }
    losses, while_running = iter(range(99)), []

    def loss(trainer, batch, own=SFTTrainer.loss):
        if next(losses) == 5:
            while_running.append((opening("run/report.html")[0][1], Path("run/report.html").read_text()))
            action()
        return own(trainer, batch)

    with monkeypatch.context() as patch, pytest.raises(RunError):
        patch.setattr(SFTTrainer, "loss", loss)
        train(raw)
    expected = f"Stage 2 of 2, b, {words} Step 2 is kept; go on with diffusion-rl resume run."
    assert opening("run/report.html")[0] == ("trouble", expected)
    assert re.match(r"Stage 2 of 2, b, was running at \d\d:\d\d", while_running[0][0])
    assert 'http-equiv="refresh"' in while_running[0][1]
    RunFolder("run/b").write_notes({"status": "running"})
    assert "was killed at update 2 of 5" in opening("run")[0][1]
    train(raw, resume=True)
    assert opening("run/report.html")[0][1] == "The run finished after 5 updates of its last stage."
    assert "refresh" not in Path("run/report.html").read_text()


def test_a_comparison_names_the_winner_by_rewards_that_can_be_compared():
    watched("a", 0.5)
    watched("near", 0.47)
    assert opening("near", "a")[0][1].startswith("At bright, a and near are too close to call")
    two = {"type": "ddpo", "rewards": [{"type": "a:bright"}, {"type": "a:red"}]}
    went_on = {
        "step": 4,
        "watch/reward/bright": 1.7,
        "watch/reward_gain/bright": 0.2,
        "watch/reward_gain_stderr/bright": 0.01,
    }
    write_run("b", [went_on], exported_step=4, trainer=two, load={"path": "a"})
    ((kind, text),) = opening("a", "b")
    assert (kind, text[:59]) == ("better", "b is better than a at bright: a held-out reward of 1.7 agai")
    assert "1.5 (+0.5 ± 0.025)" in Path("page.html").read_text()


@pytest.mark.long
@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (390, "dark")])
def test_it_can_be_read_on_a_desktop_and_on_a_phone(three_stages, width, scheme):
    with browser(viewport={"width": width, "height": 800}, color_scheme=scheme) as context:
        page = context.new_page()
        page.goto((three_stages / "report.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("p.answer").first.bounding_box()["y"] < 250
        assert min(image.bounding_box()["width"] for image in page.locator("table.strips img").all()) >= 80
        assert max(cell.bounding_box()["height"] for cell in page.locator("table.results td").all()) < 30
        assert not page.locator("pre").first.is_visible()
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (background == "rgb(255, 255, 255)") == (scheme == "light")
