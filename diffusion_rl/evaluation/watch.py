"""Watching a run with rewards for collapse."""

import math
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffusion_rl import redaction
from diffusion_rl.config.sections import WatchConfig
from diffusion_rl.config.stage import Stage
from diffusion_rl.evaluation.probe import FixedSeeds
from diffusion_rl.functional import pictures
from diffusion_rl.models.sampler import check_settings
from diffusion_rl.rewards.collection import Rewards
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.trainers.rewarded import RewardedTrainer

log = redaction.logger(__name__)

_USUAL_IMAGES = 32
_FEWEST_SEEDS, _MOST_SEEDS = 4, 16
_MOST_STEPS = 10
_SHARE_OF_TIME = 0.1
_GRAIN_OF_NOISE = 3.0
_STANDARD_ERRORS = 3
_DRIFT_OF_A_NEW_SEED = 1.0


class Look(NamedTuple):
    """What is kept of the watched images. Each tensor is [prompts, seeds, ...]."""

    thumbnails: Tensor
    grain: Tensor
    reward: Tensor
    """The weighted sum that is trained."""
    watched: Tensor
    """A column for each reward that is only watched."""


class Gain(NamedTuple):
    mean: float
    stderr: float

    @classmethod
    def of(cls, now: Tensor, start: Tensor) -> "Gain":
        gains = (now - start).flatten()
        return cls(float(gains.mean()), float(gains.std() / len(gains) ** 0.5))

    @property
    def is_clear(self) -> bool:
        return abs(self.mean) > _STANDARD_ERRORS * self.stderr


class Watch:
    """Compares each prompt's images with those that the starting model drew from the same seeds."""

    start: Look

    def __init__(self, config: Stage, settings: WatchConfig, trainer: RewardedTrainer, folder: RunFolder) -> None:
        self.settings = settings
        self.trainer = trainer
        self.folder = folder
        model = trainer.model
        prompts = trainer.prompts.some(trainer.prompts.evaluation, settings.max_prompts, "watch")
        seeds = settings.seeds or max(_FEWEST_SEEDS, min(_USUAL_IMAGES // len(prompts), _MOST_SEEDS))
        steps = settings.steps or min(config.evaluation_sample.steps, _MOST_STEPS)
        sampler = config.evaluation_sample.model_copy(update={"steps": steps})
        check_settings(model, sampler, "watch")
        self.seeds = FixedSeeds(model, sampler, prompts, seeds, (config.seed, "watch"), trainer.processes)
        self.watched = Rewards(settings.rewards, model.device)
        self.watched.check_prompts(prompts)
        self.watched.try_out(model.default_size, prompts[0])
        self._warned: set[str] = set()

    def interval(self, total_updates: int) -> int:
        """Updates between looks. It comes from a count of passes and not from the clock, so that a run repeats."""
        if self.settings.every_steps:
            return self.settings.every_steps
        trainer = self.trainer
        sampler = self.seeds.settings
        look = len(self.seeds) * sampler.passes_for(sampler.steps)
        update = trainer.samples_per_update() * trainer.settings.passes_per_sample(trainer.config.training_sample)
        # Scoring may be the dearest part, so the rewards' queries are held to the same share.
        cost = max(look / update, len(self.seeds) / trainer.samples_per_update())
        halfway = total_updates / 2  # so that even a short run has a step to fall back on
        return math.ceil(min(cost / _SHARE_OF_TIME, halfway))

    def set_reference(self) -> None:
        """Call while the model has its starting weights."""
        self.start = self._look()

    def _look(self) -> Look:
        thumbnails, grains = [], []
        with ExitStack() as stack:
            all_rewards = (self.trainer.rewards, self.watched)
            scorings = [stack.enter_context(rewards.scoring(self.trainer.processes)) for rewards in all_rewards]
            for images, prompts in self.seeds.own_batches():
                for scoring in scorings:
                    scoring.submit(images, prompts)
                thumbnails.append(pictures.thumbnails(images))
                grains.append(pictures.grain(images))
            trained, watched = (scoring.gather().unflatten(0, (-1, self.seeds.seeds_each)) for scoring in scorings)
        reward = trained @ self.trainer.rewards.weights
        return Look(self.seeds.by_prompt(thumbnails), self.seeds.by_prompt(grains), reward, watched)

    def __call__(self, step: int) -> dict[str, float]:
        """Look, warn, record each prompt's figures, and return those of the whole."""
        start = self.start
        look = self._look() if step else start
        rows = [self._prompt_row(index, look) for index in range(len(self.seeds.prompts))]
        gain = Gain.of(look.reward, start.reward)
        scores = {
            "reward": float(look.reward.mean()),
            "reward_gain": gain.mean,
            "reward_gain_stderr": gain.stderr,
            "drift": pictures.drift(look.thumbnails, start.thumbnails),
            "variety": pictures.variety(look.thumbnails, start.thumbnails),
            "collapsed_prompts": sum(row["collapse"] is not None for row in rows),
        }
        warnings = {f"prompt {row['prompt']}": _describe(row) for row in rows if row["collapse"]}
        if gain.is_clear and gain.mean < 0 and scores["drift"] > _DRIFT_OF_A_NEW_SEED:
            warnings["falling"] = (
                f"the reward has fallen by {-gain.mean:.3g} while the pictures have drifted by {scores['drift']:.1f}, "
                "so the learning rate is probably too high"
            )

        for column, name in enumerate(self.watched.names):
            own = Gain.of(look.watched[..., column], start.watched[..., column])
            scores[f"reward/{name}"] = float(look.watched[..., column].mean())
            scores |= {f"reward_gain/{name}": own.mean, f"reward_gain_stderr/{name}": own.stderr}
            if gain.is_clear and own.is_clear and gain.mean > 0 > own.mean:
                warnings[f"reward {name}"] = (
                    f"the trained reward has risen by {gain.mean:.3g} while {name} has fallen by {-own.mean:.3g} "
                    f"(standard error {own.stderr:.2g}), so the model may be exploiting its reward"
                )
        self._publish(step, rows, warnings)
        return scores

    def _prompt_row(self, index: int, look: Look) -> dict[str, Any]:
        start = self.start
        now, before = look.thumbnails[index], start.thumbnails[index]
        gain = Gain.of(look.reward[index], start.reward[index])
        figures = {
            "reward": float(look.reward[index].mean()),
            "gain": gain.mean,
            "gain_stderr": gain.stderr,
            "drift": pictures.drift(now[None], before[None]),
            "variety": pictures.variety(now[None], before[None]),
            "contrast": float(pictures.contrast(now).mean() / pictures.contrast(before).mean()),
            "grain": float(look.grain[index].mean() / start.grain[index].mean().clamp(min=torch.finfo().eps)),
        }
        return {"prompt": self.seeds.prompts[index], **figures, "collapse": self._collapse(figures)}

    def _collapse(self, figures: dict[str, float]) -> str | None:
        if not figures["contrast"] >= self.settings.min_variety:  # NaN is blank too
            return "blank"
        if figures["variety"] < self.settings.min_variety:
            return "alike"
        if figures["grain"] > _GRAIN_OF_NOISE:
            return "noise"
        return None

    def _publish(self, step: int, rows: list[dict[str, Any]], warnings: dict[str, str]) -> None:
        """A warning is logged when it first holds, and again only if it has stopped holding in between."""
        if self.trainer.processes.is_main:
            self.folder.append_look(step, {"prompts": rows, "warnings": list(warnings.values())})
            for subject, warning in warnings.items():
                if subject not in self._warned:
                    log.warning("at step %d %s", step, warning)
        self._warned = set(warnings)


def _describe(row: dict[str, Any]) -> str:
    subject = f'the pictures of "{row["prompt"]}"' if row["prompt"] else "the pictures"
    findings = {
        "blank": f"are going blank, with {row['contrast']:.0%} of their starting contrast",
        "alike": f"have collapsed to {row['variety']:.0%} of their starting variety",
        "noise": f"are turning into noise, with {row['grain']:.1f} times their starting grain",
    }
    return f"{subject} {findings[row['collapse']]}"
