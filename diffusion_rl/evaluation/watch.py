"""The watch: a look at each prompt's pictures for collapse, and at the reward on held-out seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffusion_rl.config.sections import SampleConfig, WatchConfig
from diffusion_rl.evaluation.best import CLEAR_STANDARD_ERRORS, is_falling
from diffusion_rl.evaluation.probe import Probe, Table
from diffusion_rl.functional import pictures
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.rewards.collection import Rewards

_USUAL_IMAGES = 32
_FEWEST_SEEDS, _MOST_SEEDS = 4, 16
_MOST_STEPS = 10
_FEWEST_PAIRS = 2
_GRAIN_OF_NOISE = 3.0


class Look(NamedTuple):
    """What is kept of the watched images. Each tensor is [prompts, seeds, ...]."""

    thumbnails: Tensor
    grain: Tensor
    rewards: dict[str, Tensor]
    """By the ending of their metrics' names: "" for the weighted sum that is trained, and "/NAME" for each reward."""


class Findings(NamedTuple):
    scores: dict[str, float]
    prompts: list[dict[str, Any]]
    """The figures of each prompt."""
    warnings: dict[str, str]
    """By their subject."""


class Gain(NamedTuple):
    mean: float
    stderr: float
    pairs: int

    @classmethod
    def of(cls, now: Tensor, start: Tensor) -> "Gain":
        gains = (now - start).flatten()
        gains = gains[~gains.isnan()]  # of the pictures that a reward skipped
        stderr = float(gains.std() / len(gains) ** 0.5) if len(gains) > 1 else math.nan
        return cls(float(gains.mean()), stderr, len(gains))

    @property
    def is_clear(self) -> bool:
        return abs(self.mean) > CLEAR_STANDARD_ERRORS * self.stderr


def usual_seeds(settings: WatchConfig, prompts: int) -> int:
    return settings.seeds or max(_FEWEST_SEEDS, min(_USUAL_IMAGES // prompts, _MOST_SEEDS))


def watch_sampler(settings: WatchConfig, evaluation: SampleConfig) -> SampleConfig:
    return evaluation.model_copy(update={"steps": settings.steps or min(evaluation.steps, _MOST_STEPS)})


@dataclass
class Watch:
    """Compares each prompt's images with those that the starting model drew from the same seeds."""

    model: DiffusionModel
    probe: Probe
    prompts: list[str]
    min_variety: float
    trained: Rewards
    watched: Rewards
    """Rewards that are scored and not trained."""

    def __len__(self) -> int:
        return len(self.prompts) * self.probe.seeds_each

    def set_reference(self) -> None:
        """Draw the pictures to compare with. Call it while the model has its starting weights."""
        self.start = self.look()

    def look(self) -> Look:
        table, (trained, watched) = self.probe.draw(self.model, _measure, [self.trained, self.watched])
        rewards = {"": trained @ self.trained.weights} if self.trained.are_whole_aim else {}
        if len(self.trained.names) > 1 or not self.trained.are_whole_aim:
            rewards |= {f"/{name}": column for name, column in zip(self.trained.names, trained.T, strict=True)}
        rewards |= {f"/{name}": column for name, column in zip(self.watched.names, watched.T, strict=True)}
        by_prompt = self.probe.by_input
        by_ending = {ending: by_prompt(column) for ending, column in rewards.items()}
        return Look(by_prompt(table["thumbnails"]), by_prompt(table["grain"]), by_ending)

    def findings(self, look: Look) -> Findings:
        start = self.start
        rows = [self._prompt_row(index, look) for index in range(len(self.prompts))]
        gains = {ending: Gain.of(now, start.rewards[ending]) for ending, now in look.rewards.items()}
        # A reward that skips most pictures may leave too few pairs. Then a later step ranks higher, as with clicks.
        gains = {ending: gain for ending, gain in gains.items() if gain.pairs >= _FEWEST_PAIRS}
        scores = {}
        for ending, gain in gains.items():
            scores[f"reward{ending}"] = float(look.rewards[ending].nanmean())
            scores[f"reward_gain{ending}"] = gain.mean
            scores[f"reward_gain_stderr{ending}"] = gain.stderr
        scores["drift"] = pictures.drift(look.thumbnails, start.thumbnails)
        scores["variety"] = pictures.variety(look.thumbnails, start.thumbnails)
        scores["collapsed_prompts"] = sum(row["collapse"] is not None for row in rows)

        warnings = {f"prompt {row['prompt']}": _describe(row) for row in rows if row["collapse"]}
        if "" in gains:
            warnings |= self._reward_warnings(gains, scores["drift"])
        return Findings(scores, rows, warnings)

    def _reward_warnings(self, gains: dict[str, Gain], drift: float) -> dict[str, str]:
        total = gains[""]
        warnings = {}
        if is_falling(total.mean, total.stderr, drift):
            warnings["falling"] = (
                f"the reward has fallen by {-total.mean:.3g} while the pictures have drifted by {drift:.1f}, "
                "so the learning rate is probably too high"
            )
        for name in self.watched.names:
            own = gains.get(f"/{name}")
            if own and total.is_clear and own.is_clear and total.mean > 0 > own.mean:
                warnings[f"reward {name}"] = (
                    f"the trained reward has risen by {total.mean:.3g} while {name} has fallen by {-own.mean:.3g} "
                    f"(standard error {own.stderr:.2g}), so the model may be exploiting its reward"
                )
        return warnings

    def _prompt_row(self, index: int, look: Look) -> dict[str, Any]:
        start = self.start
        now = look.thumbnails[index]
        before = start.thumbnails[index]
        figures = {
            "drift": pictures.drift(now[None], before[None]),
            "variety": pictures.variety(now[None], before[None]),
            "contrast": float(pictures.contrast(now).mean() / pictures.contrast(before).mean()),
            "grain": float(look.grain[index].mean() / start.grain[index].mean().clamp(min=torch.finfo().eps)),
        }
        if "" in look.rewards:
            rewards = look.rewards[""][index]
            gain = Gain.of(rewards, start.rewards[""][index])
            figures |= {"reward": float(rewards.nanmean()), "gain": gain.mean, "gain_stderr": gain.stderr}
        return {"prompt": self.prompts[index], **figures, "collapse": self._collapse(figures)}

    def _collapse(self, figures: dict[str, float]) -> str | None:
        if not figures["contrast"] >= self.min_variety:  # NaN is blank too
            return "blank"
        if figures["variety"] < self.min_variety:
            return "alike"
        if figures["grain"] > _GRAIN_OF_NOISE:
            return "noise"
        return None


def _measure(images: Tensor, _indices: Sequence[int]) -> Table:
    return {"thumbnails": pictures.thumbnails(images), "grain": pictures.grain(images)}


def _describe(row: dict[str, Any]) -> str:
    subject = f'the pictures of "{row["prompt"]}"' if row["prompt"] else "the pictures"
    findings = {
        "blank": f"are going blank, with {row['contrast']:.0%} of their starting contrast",
        "alike": f"have collapsed to {row['variety']:.0%} of their starting variety",
        "noise": f"are turning into noise, with {row['grain']:.1f} times their starting grain",
    }
    return f"{subject} {findings[row['collapse']]}"
