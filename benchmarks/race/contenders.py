"""The contenders, and the six settings that each may choose from."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.miniatures import Miniature, starter_config
from benchmarks.race.environments import OLD_LAYOUT
from benchmarks.race.rewards import PROMPTS
from benchmarks.race.tasks import TASKS, WITH_GRADIENT


class Contender(NamedTuple):
    environment: str
    models: Sequence[str]
    settings: list[dict]
    starter: str | None = None
    """The config that the settings change, in this package."""
    tasks: Sequence[str] = tuple(TASKS)


def _table(names, *rows):
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


CONTENDERS = {
    "critic_small": Contender("ours", ["sd", "sd3"], [{}], "critic_small"),
    "rl_small": Contender("ours", ["sd", "sd3"], [{}], "rl_small"),
    "TRL DDPO": Contender(
        "trl",
        ["sd"],
        _table(
            "steps samples batch lr",
            (4, 64, 32, 0.003),
            (4, 64, 32, 0.01),
            (4, 32, 32, 0.005),
            (3, 64, 32, 0.005),
            (3, 32, 16, 0.003),
            (6, 64, 32, 0.005),
        ),
        tasks=["size"],  # the only one in which it arrives
    ),
    "Flow-Factory GRPO": Contender(
        "flow-factory",
        ["sd3"],
        _table(
            "steps among noisy_steps group updates lr",
            (5, [0, 1, 2], 1, 8, 1, 0.003),
            (5, [0, 1, 2], 1, 8, 1, 0.01),
            (5, [0, 1, 2], 3, 8, 1, 0.005),
            (4, [0, 1], 2, 8, 2, 0.005),
            (4, [0, 1], 2, 4, 1, 0.005),
            (4, [0, 1], 2, 8, 1, 0.01),
        ),
    ),
    "Flow-Factory NFT": Contender(
        "flow-factory",
        ["sd3"],
        _table(
            "steps trained_levels range group updates lr",
            (5, 2, 0.5, 8, 1, 0.003),
            (5, 2, 0.5, 8, 1, 0.01),
            (5, 4, 0.9, 8, 1, 0.005),
            (4, 2, 0.9, 8, 2, 0.005),
            (4, 2, 0.5, 4, 1, 0.005),
            (4, 1, 0.5, 8, 1, 0.005),
        ),
    ),
    "reward_backprop_small": Contender("ours", ["sd"], [{}], "reward_backprop_small", WITH_GRADIENT),
    "TRL AlignProp": Contender(
        "trl",
        ["sd"],
        _table(
            "steps trained_steps eta batch lr",
            (4, 1, 0.0, 16, 0.01),
            (4, 2, 0.0, 16, 0.003),
            (4, 4, 0.0, 16, 0.003),
            (4, 4, 1.0, 8, 0.01),
            (3, 3, 0.0, 8, 0.005),
            (6, 4, 1.0, 16, 0.01),
        ),
        tasks=WITH_GRADIENT,
    ),
}


class Entry(NamedTuple):
    """One run."""

    contender: str
    model: str
    task: str
    settings: dict
    seed: int
    guided: bool = False
    """Whether a peer's rollouts have the task's guidance. This package's starters say that themselves."""

    def job(self, folder):
        contender = CONTENDERS[self.contender]
        is_guided = self.guided or contender.environment == "ours"
        guidance_scale = TASKS[self.task].guidance_scale if is_guided else 1.0
        return {
            "task": self.task,
            "seed": self.seed,
            "folder": folder,
            "model": str(OLD_LAYOUT if contender.environment == "trl" else Miniature(self.model).path),
            "guidance_scale": guidance_scale,
            "settings": self._config(contender, folder, guidance_scale) if contender.starter else self.settings,
        }

    def _config(self, contender, folder, guidance_scale):
        changes = {
            "seed": self.seed,
            "output_dir": f"{folder}/run",
            "sample": {"guidance_scale": guidance_scale},
            "data": {"prompts": list(PROMPTS)},
            "trainer": {"rewards": [{"type": "__main__:reward"}]},
            "train": {"epochs": None},
        }
        # No contender's own evaluation is run.
        unwatched = {"watch": False, "train": {"export_best": None}}
        return starter_config(contender.starter, Miniature(self.model), self.settings, changes, unwatched)
