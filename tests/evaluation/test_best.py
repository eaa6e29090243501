"""Which step is handed over, from rows of metrics alone."""

import pytest

from diffusion_rl.config.stage import merge
from diffusion_rl.evaluation.best import choose_best, choose_export, describe_choice, with_kid_limit
from diffusion_rl.runs.answers import why_exported
from tests.support.helpers import measured, parse
from tests.support.manual import DDPO


def watched(*gains, collapsed=()):
    rows = [measured("watch", step, gain, drift=0.5) for step, gain in enumerate([0, *gains])]
    return [row | {"watch/collapsed_prompts": int(row["step"] in collapsed)} for row in rows]


def config(**sections):
    return parse(merge(DDPO, sections))


@pytest.mark.parametrize(
    ("rows", "best"),
    [
        (watched(0.1, 0.5, 0.3), 2),
        (watched(0.1, 0.5, 0.48), 3),  # within its standard error
        (watched(0.5, 0.48, 0.46), 2),  # ties do not add up
        (watched(0.1, 0.5, 0.9, collapsed=[3]), 2),
        (watched(-0.01, 0.4, collapsed=[2]), 0),
        ([*watched(0.1, 0.5), {"step": 2, "wide/collapsed_prompts": 2}], 1),
        ([*watched(0.1, 0.5, collapsed=[2]), measured("eval", 2, 9, 0.5)], 1),
        ([measured("eval", 0, 0, 0), measured("eval", 1, 0.1, 0.5), measured("eval", 2, 9, 2, variety=0.1)], 1),
        ([{"step": step, "validation/loss": loss} for step, loss in enumerate([3, 1, None, 2])], 1),
        ([{"step": step, "watch/drift": 0.5, "watch/collapsed_prompts": step // 3} for step in range(4)], 2),
        ([{"step": 1, "loss": 0.5}], None),
    ],
)
def test_the_best_step(rows, best):
    assert choose_best(rows, range(9)) == best


def test_only_a_kept_step_is_chosen():
    assert choose_best(watched(0.1, 0.5, 0.3), [0, 1, 3]) == 3


def test_a_step_over_the_limit_on_kid_or_not_measured_is_not_the_best():
    kids = [{"step": step, "eval/kid_mean": kid} for step, kid in [(0, 0), (1, 4), (3, 11)]]
    rows = with_kid_limit(watched(0.1, 0.2, 0.3) + kids, 10)
    assert choose_best(rows, range(4)) == 1
    assert why_exported(rows, 1).startswith("Of the sound steps up to 3, it has the best held-out score")


@pytest.mark.parametrize(
    ("rows", "export_best", "step"),
    [
        (watched(0.5, 0.1), None, 2),
        (watched(0.5, -0.01), None, 2),
        (watched(0.5, 0.9, collapsed=[2]), None, 1),
        ([*watched(0.5), measured("watch", 2, -0.2, drift=1.5)], None, 1),
        (watched(0.5), None, 1),  # step 2 was saved as the run broke off
        (watched(-0.1, 0.9, collapsed=[2]), None, None),
        (watched(0.5, 0.9, collapsed=[2]), False, 2),
        (watched(0.5, 0.1), True, 1),
        (watched(-0.1, 0.9, collapsed=[2]), True, 0),
    ],
)
def test_the_exported_step(rows, export_best, step):
    assert choose_export(rows, [0, 1, 2], config(train={"export_best": export_best})) == step


def test_a_run_that_nothing_looks_at_exports_its_last_step():
    assert choose_export([], [4, 8], config(watch=False)) == 8


def test_a_choice_is_explained_only_where_something_went_wrong():
    assert describe_choice(watched(0.1, 0.2), 2) is None
    assert describe_choice(watched(0.1, 0.2), 7) == "Step 7 was not checked for collapse."
