"""Rewards that are held in memory, and plug-ins that lie beside their config."""

import json
import sys
from contextlib import chdir
from functools import partial
from pathlib import Path

import pytest
import torch

import diffusion_rl
from diffusion_rl import InputError
from diffusion_rl.cli import main
from diffusion_rl.config.stage import merge
from diffusion_rl.errors import RunError
from tests import plugins
from tests.support.helpers import assert_same, column, train, weights, write_config


@pytest.fixture
def quick(make):
    def config(kind, rewards, **sections):
        raw = make(kind, "pixel", sample={"steps": 2}, train={"max_steps": 1}, trainer={"rewards": rewards})
        return merge(raw, sections)

    return config


def brightness(images, prompts):
    return images.double().mean((1, 2, 3))


def test_a_function_trains_and_resumes_as_the_same_plug_in_does(quick, capsys):
    raw = quick("ddpo", [brightness])
    assert diffusion_rl.train(raw) == Path("run/export")
    assert raw["trainer"]["rewards"] == [brightness]
    assert json.loads(Path("run/config.json").read_text())["trainer"]["rewards"][0]["type"] == "__memory__:brightness"

    assert main(["train", "--config", "run/config.json", "--resume"]) == 2
    assert "diffusion_rl.train(config, resume=True) from Python" in capsys.readouterr().err
    longer = {"train": {"max_steps": 2}}
    diffusion_rl.train(merge(raw, longer), resume=True)
    from_a_file = train(quick("ddpo", [{"type": "tests.plugins:brightness"}], output_dir="file", **longer))
    assert_same(weights("run"), weights(from_a_file))


class Constant(torch.nn.Module):
    def forward(self, images, prompts, fields):
        return [len(fields[0]) + 5.0] * len(images)


def test_lambdas_objects_and_options_in_stages_and_evaluation(quick):
    def scaled(images, prompts, factor):
        return [factor] * len(images)

    rewards = [
        lambda images, prompts: [1.0] * len(images),
        {"type": lambda images, prompts: [2.0] * len(images), "weight": 10},
        {"type": scaled, "options": {"factor": 3.0}, "name": "three"},
    ]
    scored = {"samples": 2, "metrics": [], "rewards": [partial(scaled, factor=4.0), Constant()]}
    with pytest.raises(RunError, match=r"lambda \+ lambda_2 \+ three gave the same score"):
        diffusion_rl.train(
            quick("ddpo", None, stages=[{"name": "a", "trainer": {"rewards": rewards}}], evaluate=scored)
        )
    expected = {"lambda": 1, "lambda_2": 2, "three": 3, "scaled_2": 4, "Constant": 5}
    assert {name: column("run/a", f"eval/reward/{name}")[-1] for name in expected} == expected
    assert column("run/a", "reward/mean") == [1 + 10 * 2 + 3]


def test_a_differentiable_function_is_backpropagated_and_leads_the_progress_line(quick, caplog):
    @diffusion_rl.reward(differentiable=True)
    def redness(images, prompts):
        return plugins.redness(images, prompts)

    diffusion_rl.train(quick("reward_backprop", [partial(redness)]))
    assert column("run", "grad_norm")[0] > 0
    assert f"1/1  reward {column('run', 'reward/redness')[0]:.4g}  loss" in caplog.text
    with pytest.raises(InputError, match="the reward brightness has no gradient"):
        diffusion_rl.train(quick("reward_backprop", [brightness], output_dir="other"))


def test_what_cannot_be_called_or_saved_is_refused(quick):
    with pytest.raises(InputError, match=r"is called with \(images, prompts"):
        diffusion_rl.train(quick("ddpo", [lambda images: 0]))
    with pytest.raises(InputError, match="must be JSON values"):
        diffusion_rl.train(quick("ddpo", [{"type": brightness, "options": {"target": torch.zeros(1)}}]))
    assert not Path("run").exists()


def test_a_plug_in_beside_its_config_is_found_from_anywhere(quick, tmp_path):
    def command(*arguments):
        code = main([*map(str, arguments)])
        imported = sys.modules.pop("beside", None) is not None  # as a new process would have to
        assert str(tmp_path / "project") not in sys.path
        return code, imported

    Path("project").mkdir(), Path("elsewhere").mkdir()
    Path("project/beside.py").write_text("from tests.plugins import brightness")
    run = tmp_path / "run"
    config = write_config(quick("ddpo", [{"type": "beside:brightness"}], output_dir=str(run)), "project/config.json")
    assert command("validate", config) == (0, False)
    assert command("train", "--config", config) == (0, True)
    with chdir("elsewhere"):
        assert command("train", "--config", run / "config.json", "--resume", "--set=train.max_steps=2") == (0, True)
        for source in (run, run / "export", run / "checkpoints/step-00000002"):
            assert command("evaluate", "--run", source, "--metrics", "brightness", "--samples", 2) == (0, True)
        assert command("evaluate", "--run", run, "--metrics", "jpeg_compressibility", "--samples", 2) == (0, False)


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda images, prompts: images.mean((2, 3)), r"shape \[1, 3\] for 1 images"),
        (lambda images, prompts: images.mean(7), r"line \d+ of test_python\.py"),
    ],
)
def test_a_faulty_reward_is_explained_before_training(make, score, message):
    raw = make("reward_backprop", "pixel", trainer={"rewards": [diffusion_rl.reward(score, differentiable=True)]})
    with pytest.raises(diffusion_rl.RunError, match=message):
        diffusion_rl.train(raw)
    assert not Path("run/checkpoints").exists()
