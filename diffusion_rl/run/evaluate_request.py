"""What `diffusion-rl evaluate --run` measures: the command line's choices over the run's own."""

from typing import Any, NamedTuple

from diffusion_rl.config.evaluate import EvaluateConfig
from diffusion_rl.config.loading import validate
from diffusion_rl.config.rewards import RewardConfig
from diffusion_rl.config.stage import Stage
from diffusion_rl.config.trainers.rewarded import RewardedSettings
from diffusion_rl.trainers.loading import find_trainer


class Requested(NamedTuple):
    settings: EvaluateConfig
    scores_training_rewards: bool
    """Whether the trainer loads its rewards, whose weighted sum is then scored too."""


def requested(stage: Stage, options: dict[str, Any]) -> Requested:
    """`options` are keys of the `evaluate` section. If they name metrics or rewards, no other reward is scored."""
    saved = _inherited(stage.evaluate, options)
    sampler = saved.get("sample", {}) | options.get("sample", {})
    raw = saved | options | {"sample": sampler}
    if not options.keys() & {"metrics", "rewards"}:
        return Requested(validate(EvaluateConfig, raw, "evaluate"), scores_training_rewards=True)

    trainer = find_trainer(stage.trainer_settings).settings
    trained = trainer.rewards if isinstance(trainer, RewardedSettings) else []
    own = [*trained, *(stage.evaluate.rewards if stage.evaluate else [])]
    asked = [_own_or_new(entry, own) for entry in options.get("rewards", [])]
    asks_for_all_trained = bool(trained) and all(reward in asked for reward in trained)
    if asks_for_all_trained:
        asked = [reward for reward in asked if reward not in trained]
    return Requested(validate(EvaluateConfig, raw | {"rewards": asked}, "evaluate"), asks_for_all_trained)


def _inherited(own: EvaluateConfig | None, options: dict[str, Any]) -> dict[str, Any]:
    names = {"samples", "sample", "prompts", "rewards"}
    needs_features = {"fid", "kid", "is"} & set(options.get("metrics", ["fid"]))
    if needs_features and "features" not in options:
        names |= {"features", "inception_layer"}
    return own.model_dump(mode="json", include=names) if own else {}


def _own_or_new(entry: dict[str, Any], own: list[RewardConfig]) -> Any:
    """A bare name means the run's own reward of that name or type, with its settings."""
    named = [reward for reward in own if entry == {"type": reward.label}]
    typed = [reward for reward in own if entry == {"type": reward.type} and reward.name is None]
    return next(iter(named + typed), entry)
