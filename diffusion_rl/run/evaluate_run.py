"""`diffusion-rl evaluate --run`: a run's result against its starting model."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from diffusion_rl.config.evaluate import EvaluateConfig
from diffusion_rl.config.loading import validate
from diffusion_rl.config.parsing import apply_override
from diffusion_rl.config.root import Config
from diffusion_rl.evaluation.monitor import Monitor
from diffusion_rl.redaction import remember_secrets
from diffusion_rl.run.build import check_commands, prepare_trainer
from diffusion_rl.run.environment import launched
from diffusion_rl.run.inputs import check_unredacted
from diffusion_rl.run.results import result_checkpoint


def evaluate_run(path: Path, options: dict[str, Any], overrides: Sequence[str], allow_pipe: bool) -> dict[str, Any]:
    """The scores and how they were made. `options` are keys of the `evaluate` section, over the run's own.

    `overrides` are KEY.PATH=VALUE for the saved config, and put back what was not saved or has moved.
    """
    with launched() as parallel:
        checkpoint = result_checkpoint(path)
        raw = deepcopy(checkpoint.index["config"])
        for assignment in overrides:
            apply_override(raw, assignment)
        config = validate(Config, raw, str(checkpoint.path))
        remember_secrets(config.model_dump(mode="json"))
        check_unredacted(config)
        (stage,) = config.resolved_stages()
        check_commands(stage, allow_pipe)
        stage = stage.model_copy(update={"evaluate": _settings(stage.evaluate, options)})
        prepared = prepare_trainer(stage, lambda _model: checkpoint.start(), parallel, is_new_run=False)
        trainer = prepared.trainer
        monitor = Monitor(
            stage, prepared.model, trainer.held_out, trainer.rewards, parallel.processes, against_start=True
        )
        monitor.set_reference()

        trained = checkpoint.trained_weights().result
        with torch.no_grad():
            for name, parameter in prepared.parameters.items():
                parameter.copy_(trained[name])
        scores = monitor(checkpoint.step)
        scores |= {f"start/{name}": mean for name, mean in monitor.reference.means("reward").items()}
        if monitor.has_real_images:
            scores |= _against_real(monitor)
        return {**scores, "checkpoint": str(checkpoint.path), **monitor.method()}


def _settings(own: EvaluateConfig | None, options: dict[str, Any]) -> EvaluateConfig:
    inherited = {"samples", "sample", "prompts", "rewards"}
    needs_features = {"fid", "kid", "is"} & set(options.get("metrics", ["fid"]))
    if needs_features and "features" not in options:
        inherited |= {"features", "inception_layer"}
    saved = own.model_dump(mode="json", include=inherited) if own else {}
    rewards = saved.get("rewards", []) + options.get("rewards", [])
    sampler = saved.get("sample", {}) | options.get("sample", {})
    return validate(EvaluateConfig, saved | options | {"rewards": rewards, "sample": sampler}, "evaluate")


def _against_real(monitor: Monitor) -> dict[str, float]:
    real = monitor.real_images()
    scores = {}
    for label, images in (("start", monitor.reference), ("result", monitor.latest)):
        for name, value in monitor.measurer.compare(real, images).items():
            if name.startswith(("fid", "kid")):
                scores[f"{label}_against_real/{name}"] = value
    return scores
