"""Today's code against runs that the releases recorded."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from diffusion_rl.runs import legacy
from tests.support import golden
from tests.support.helpers import assert_same, assert_same_image, distance, open_model, our_image, weights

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
