"""Today's code against runs that the releases recorded."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from diffusion_rl.cli import main
from diffusion_rl.critic.store import rounds_of
from diffusion_rl.runs import legacy
from diffusion_rl.runs.results import result_checkpoint
from tests.support import golden
from tests.support.helpers import (
    assert_same,
    assert_same_image,
    column,
    distance,
    exported_step,
    open_model,
    our_image,
    train,
    tree,
    weights,
)
from tests.support.rating import browser, make_lora, running

pytestmark = pytest.mark.long
each_case = pytest.mark.parametrize("case", golden.CASES)


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    golden.write_inputs(folder)
    return folder


@pytest.fixture(autouse=True)
def _among_the_inputs(inputs, isolated):
    for path in inputs.iterdir():
        Path(path.name).symlink_to(path)


def read_log(path, prefix):
    rows = [legacy.upgrade_row(json.loads(line)) for line in path.read_text().splitlines()]
    return [row | {"seconds": 0} for row in rows if any(name.startswith(prefix) for name in row)]


def assert_golden(case, logged):
    recorded = golden.FOLDER / case
    for path in recorded.glob("*.safetensors"):
        expected = load_file(path)
        moved = distance(expected, weights("run", "start"))
        assert moved > 1e-3
        assert_same(weights("run", path.stem), expected, tolerance=moved / 1000)
    for prefix in logged:
        expected = read_log(recorded / "metrics.jsonl", prefix)
        for row, released in zip(read_log(Path("run/metrics.jsonl"), prefix), expected, strict=True):
            if released.get("eval/kid_std") == 0:  # which was logged where there was only one subset
                del released["eval/kid_std"]
            assert {name: row[name] for name in released} == pytest.approx(released, 1e-3, 2e-5)  # more may be logged


@each_case
def test_a_released_config_trains_to_the_same_weights(case):
    golden.train(case, golden.END)
    assert_golden(case, ["loss"])


@each_case
def test_a_released_run_resumes_to_the_same_weights_and_scores(case):
    shutil.copytree(golden.FOLDER / case, ".", dirs_exist_ok=True)
    golden.train(case, golden.END, resume=True)
    assert_golden(case, ["loss", "validation/", "eval/"])


@pytest.mark.parametrize(("case", "prompt"), [("sft", "a cat"), ("textual_inversion", "a <x>")])
def test_a_released_export_draws_its_checkpoints_image(case, prompt):
    run = golden.FOLDER / case / "run"
    assert_same_image(our_image(*open_model(run / "export"), prompt), our_image(*open_model(run), prompt))


def stored_critic(name):
    shutil.copytree(golden.FOLDER / name / "run", "run")
    return weights("run")


@pytest.mark.parametrize("name", golden.CRITIC_RUNS)
def test_a_released_critic_samples_exports_reports_and_starts_another_run(name):
    stored_critic(name)
    result = result_checkpoint(Path("run")).result()
    for command in (["sample", "run", "--count=1"], ["export", "run", "--output=again"], ["report", "run"]):
        assert main(command) == 0
    assert_same_image(our_image(*open_model("again")), our_image(*open_model("run")))
    raw = golden.CASES["sft"] | {"output_dir": "next", "unet": {"lora": {}}, "trainer": {"type": "sft"}}
    train(raw, load={"path": "run"}, train={"max_steps": 1}, sample={"previews": 0})
    assert_same({key: weights("next", "start")[key] for key in result}, result)


@pytest.mark.parametrize(
    ("name", "changes"), [("critic", []), ("critic-ratings", ["--set=trainer.rewards.0.ask=false"])]
)
def test_a_finished_critic_stays_finished(name, changes):
    before = stored_critic(name)
    exported = load_file("run/export/pytorch_lora_weights.safetensors")
    for _ in range(2):
        assert main(["resume", "run", *changes]) == 0
    assert_same(weights("run"), before)
    assert_same(load_file("run/export/pytorch_lora_weights.safetensors"), exported)


def test_a_critic_that_was_broken_off_goes_on_from_its_weights_with_its_scores():
    before = stored_critic("critic-broken-off")
    asked = column("run", "critic/scores")[-1]
    assert main(["resume", "run", "--set=train.lr=1e-7"]) == 0
    assert exported_step("run") == 8
    assert 0 < distance(weights("run"), before) < 1e-5 < distance(before, weights("run", "start"))
    new = sum(len(saved.ratings) for saved in rounds_of(Path("run")))
    assert column("run", "critic/scores")[-1] == asked + new == 40
    assert column("run", "critic/r2")[-1] > 0


def test_a_released_run_with_clicks_opens_on_the_page_and_keeps_its_export():
    stored_critic("critic-ratings")
    exported = tree("run/export")
    with browser() as context, running("resume", "run", "--set=train.max_steps=2") as (_, address):
        page = context.new_page()
        page.goto(address)
        page.wait_for_selector("text=of 16 pictures")
        page.wait_for_selector(".download")
        assert make_lora(page).name == "run-2.safetensors"
    assert all(
        Path("run/loras/1", path.name).read_bytes() == own
        for path, own in exported.items()
        if own and path.parent.name == "export"
    )
