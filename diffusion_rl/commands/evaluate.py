"""`diffusion-rl evaluate`: what is asked for, checked before torch is imported."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from diffusion_rl.commands.preflight import check_run
from diffusion_rl.config.parsing import apply_override, parse_json
from diffusion_rl.config.sections import Metric
from diffusion_rl.errors import InputError

_RUN_SECTIONS = ("model.", "data.", "trainer.", "evaluate.rewards.")


@dataclass(frozen=True)
class Evaluation:
    run: Path | None
    real: str | None
    fake: str | None
    metrics: Sequence[str] | None
    """Of fid, kid, is, lpips and rewards' names."""
    rewards: Sequence[Any]
    """Entries as in a config, their JSON, or names."""
    features: str | None
    samples: int | None
    seed: int | None
    save_stats: Path | None
    overrides: Sequence[str]
    allow_pipe: bool

    def __post_init__(self) -> None:
        if self.run:
            is_complete = not (self.fake or self.save_stats)
        elif self.save_stats:
            is_complete = bool(self.real)
        else:
            is_complete = bool(self.fake)
        if not is_complete:
            raise InputError(
                "give --real SRC --fake SRC, or --fake SRC --reward NAME, or --real SRC --save-stats FILE.npz, "
                "or --run RUN with or without --real SRC"
            )
        if self.run and self.seed is not None:
            raise InputError("--seed has no effect with --run, which uses the run's own held-out seeds")
        if self.samples and not self.run:
            raise InputError("--samples applies to --run alone; every image of a source is used")
        if self.save_stats and self.save_stats.suffix != ".npz":
            raise InputError(f"--save-stats {self.save_stats}: the name must end in .npz")
        if self.save_stats and os.path.lexists(self.save_stats):
            raise InputError(
                f"--save-stats {self.save_stats}: this file exists, and is not replaced; choose another name"
            )
        if self.run:
            check_run(self.run)
        for flag, location in (("--real", self.real), ("--fake", self.fake)):
            is_a_plain_path = location and not set(location) & set("{*?:")
            if is_a_plain_path and not os.path.exists(str(location)):
                raise InputError(f"{flag} {location}: no such folder or file")
        self._options()

    def _options(self) -> dict[str, Any]:
        """The keys of the `evaluate` section."""
        names = [name.strip() for name in self.metrics or [] if name.strip()]
        metrics = [name.lower() for name in names if name.lower() in get_args(Metric)]
        rewards = [{"type": name} for name in names if name.lower() not in metrics]
        rewards += map(_reward_entry, self.rewards)
        options: dict[str, Any] = {"features": self.features, "samples": self.samples, "rewards": rewards or None}
        options = {name: value for name, value in options.items() if value is not None}
        if self.metrics is not None:
            options["metrics"] = metrics
        allowed: tuple[str, ...] = ("kid_", "is_", "lpips_", "inception_")
        if self.run:
            allowed += ("prompts", "sample.")
        for assignment in self.overrides:
            if self.run and assignment.startswith(_RUN_SECTIONS):
                continue
            if not assignment.startswith(allowed):
                raise InputError(
                    f"--set {assignment.partition('=')[0]}: only the metrics' own keys apply, such as kid_subset_size"
                )
            apply_override(options, assignment)
        return options

    def scores(self) -> dict[str, Any]:
        from diffusion_rl.commands.evaluate_run import EvaluationRequest, evaluate_run
        from diffusion_rl.commands.evaluate_sets import evaluate_sets

        options = self._options()
        if self.run is None:
            return evaluate_sets(self.real, self.fake, options, self.seed or 0, self.save_stats, self.allow_pipe)
        overrides = [assignment for assignment in self.overrides if assignment.startswith(_RUN_SECTIONS)]
        return evaluate_run(EvaluationRequest(self.run, self.real, options, overrides, self.allow_pipe))


def _reward_entry(reward: Any) -> Any:
    if not isinstance(reward, str):
        return reward
    try:
        return parse_json(reward) if reward.lstrip().startswith("{") else {"type": reward}
    except ValueError as error:
        raise InputError(f"--reward {reward}: {error}") from None
