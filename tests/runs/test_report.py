"""The report and the console, without training."""

import io
import logging
import sys

import pytest

from diffusion_rl.io.messages import show_messages
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.runs.report.charts import Chart, Curve, Point
from diffusion_rl.runs.report.pages import write_report
from diffusion_rl.training.trackers import ConsoleTracker
from tests.support.helpers import picture, saved


def test_damaged_previews_are_left_out_of_the_report():
    folder = RunFolder("run")
    folder.write_config({})
    folder.samples.mkdir()
    whole = saved(picture(0))
    for step, content in enumerate([whole, whole, whole[:60], whole, b""]):
        folder.preview(step).write_bytes(content)
    page = write_report(folder).read_text()
    assert [step for step in range(5) if f'alt="Step {step}"' in page] == [0, 1, 3]


def test_a_chart_holds_its_points_and_its_limit():
    chart = Chart("drift", [Curve([Point(step, step / 1000) for step in range(1001)])], y_limit=2)
    assert len(chart.points) <= 300
    assert chart.x.ticks() == [0, 200, 400, 600, 800, 1000]
    assert chart.y.ticks() == [0, 0.5, 1, 1.5, 2]
    assert chart.y.end < chart.y.pixel(2) < chart.y.pixel(0) < chart.y.start


@pytest.fixture
def stderr(monkeypatch):
    """Start the package's own logging on a stream that is a terminal or not."""

    def start(is_terminal):
        stream = io.StringIO()
        stream.isatty = lambda: is_terminal
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setenv("TERM", "xterm")
        logger = logging.getLogger("diffusion_rl")
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(logger, "propagate", False)
        show_messages(is_main=True)
        return stream

    return start


def test_messages_in_a_file_are_plain_unwrapped_lines(stderr):
    stream = stderr(is_terminal=False)
    logging.getLogger("diffusion_rl.data").warning("%s", "[/bold] a cat " * 30)
    assert stream.getvalue() == "warning: " + "[/bold] a cat " * 30 + "\n"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_text_as_it_is(stderr, is_terminal):
    stream = stderr(is_terminal)
    tracker = ConsoleTracker("[/a]")
    tracker.start(1, 3, None)
    tracker.log(2, {"loss": 0.25, "reward/mean": 2}, {})
    tracker.log(2, {"eval/[/b]": 1}, {})
    tracker.log(3, {"loss": 0.5}, {})
    tracker.close()
    for text in ("[/a]", "step 2  eval/[/b] 1", "3/3", "reward 2  loss 0.5", "left"):
        assert text in stream.getvalue()
