"""The watch: a look at each prompt's pictures for collapse, and at the reward on held-out seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffusion_rl.config.sections import SampleConfig, WatchConfig
from diffusion_rl.evaluation.best import NORMALIZED_SUM, Gain
from diffusion_rl.evaluation.probe import Probe, Table
from diffusion_rl.functional import pictures
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.trainable import WeightCopy
from diffusion_rl.rewards.collection import Rewards

_USUAL_IMAGES = 32
_FEWEST_SEEDS, _MOST_SEEDS = 4, 16
_MOST_STEPS = 10
_FEWEST_PAIRS = 2
_GRAIN_OF_NOISE = 3.0
# A prompt is lost if its mean picture is this many times nearer to another prompt's starting one than to its own.
_NEARER_TO_ANOTHER = 2.0


class Seen(NamedTuple):
    """What is kept of the watched images. Each tensor is [prompts, seeds, ...]."""

    thumbnails: Tensor
    grain: Tensor
    rewards: dict[str, Tensor]
    """By the ending of their metrics' names: "" for the weighted sum, and "/NAME" for each reward."""


class Findings(NamedTuple):
    scores: dict[str, float]
    prompts: list[dict[str, Any]]
    """The figures of each prompt."""
    warnings: dict[str, str]
    """By their subject."""


def _gain(now: Tensor, start: Tensor) -> Gain | None:
    """A reward that skips most pictures may leave too few pairs. Then a later step ranks higher, as with clicks."""
    gains = (now - start).flatten()
    gains = gains[~gains.isnan()]
    if len(gains) < _FEWEST_PAIRS:
        return None
    return Gain(float(now.nanmean()), float(gains.mean()), float(gains.std() / len(gains) ** 0.5))


def usual_seeds(settings: WatchConfig, prompts: int) -> int:
    return settings.seeds or max(_FEWEST_SEEDS, min(_USUAL_IMAGES // prompts, _MOST_SEEDS))


def watch_sampler(settings: WatchConfig, evaluation: SampleConfig) -> SampleConfig:
    return evaluation.model_copy(update={"steps": settings.steps or min(evaluation.steps, _MOST_STEPS)})


@dataclass
class Watch:
    """Compares each prompt's images with those that the starting model drew from the same seeds."""

    model: DiffusionModel
    start_weights: WeightCopy
    probe: Probe
    prompts: list[str]
    min_variety: float
    trained: Rewards
    watched: Rewards
    """Rewards that are scored and not trained."""

    def __len__(self) -> int:
        return len(self.prompts) * self.probe.seeds_each

    def set_reference(self) -> None:
        """Draw the pictures to compare with."""
        self._weights: Tensor | None = None
        self._second_looks: dict[str, Watch] = {}
        with self.start_weights.active():
            self.start = self._draw()

    def unscored(self, prompts: list[str], seeds: int, purpose: str) -> "Watch":
        """Another watch, on other seeds and with no rewards, whose reference has been drawn."""
        probe = Probe.of(Inputs(prompts), seeds, self.probe.sampler, (self.probe.key[0], purpose), self.probe.processes)
        no_rewards = Rewards([], self.model.device)
        other = replace(self, probe=probe, prompts=prompts, trained=no_rewards, watched=no_rewards)
        other.set_reference()
        return other

    def _draw(self) -> Seen:
        table, (trained, watched) = self.probe.draw(self.model, _measure, [self.trained, self.watched])
        rewards = {"": trained @ self.trained.weights} if self.trained.are_whole_aim else {}
        if self.trained.are_normalized:
            if self._weights is None:  # the first pictures are those of the start
                prompts = [prompt for prompt in self.prompts for _ in range(self.probe.seeds_each)]
                self._weights = self.trained.normalized_weights(trained, prompts)
            rewards[f"/{NORMALIZED_SUM}"] = trained @ self._weights
        if len(self.trained.names) > 1 or not self.trained.are_whole_aim:
            rewards |= {f"/{name}": column for name, column in zip(self.trained.names, trained.T, strict=True)}
        rewards |= {f"/{name}": column for name, column in zip(self.watched.names, watched.T, strict=True)}
        by_prompt = self.probe.by_input
        by_ending = {ending: by_prompt(column) for ending, column in rewards.items()}
        return Seen(by_prompt(table["thumbnails"]), by_prompt(table["grain"]), by_ending)

    def look(self, is_start: bool = False) -> Findings:
        start = self.start
        seen = start if is_start else self._draw()
        rows = [self._prompt_row(index, seen, self) for index in range(len(self.prompts))]
        self._confirm(rows)
        gains = {ending: gain for ending, now in seen.rewards.items() if (gain := _gain(now, start.rewards[ending]))}
        scores = {}
        for ending, gain in gains.items():
            scores[f"reward{ending}"] = gain.reward
            scores[f"reward_gain{ending}"] = gain.gain
            scores[f"reward_gain_stderr{ending}"] = gain.stderr
        scores["drift"] = pictures.drift(seen.thumbnails, start.thumbnails)
        scores["variety"] = pictures.variety(seen.thumbnails, start.thumbnails)
        scores["collapsed_prompts"] = sum(row["collapse"] is not None for row in rows)

        warnings = {f"prompt {row['prompt']}": _describe(row) for row in rows if row["collapse"]}
        if "" in gains:
            warnings |= self._reward_warnings(gains, scores["drift"])
        return Findings(scores, rows, warnings)

    def _confirm(self, rows: list[dict[str, Any]]) -> None:
        """A few seeds can be alike by chance. So flagged prompts are drawn with more, until one is flagged again."""
        for prompt, row in zip(self.prompts, rows, strict=True):
            if row["collapse"] not in ("alike", "lost") or self.probe.seeds_each >= _MOST_SEEDS:
                continue
            if prompt not in self._second_looks:
                self._second_looks[prompt] = self.unscored([prompt], _MOST_SEEDS, "second look")
            second = self._second_looks[prompt]
            row |= second._prompt_row(0, second._draw(), self)
            if row["collapse"]:
                return

    def _reward_warnings(self, gains: dict[str, Gain], drift: float) -> dict[str, str]:
        total = gains.get(f"/{NORMALIZED_SUM}", gains[""])
        warnings = {}
        if total.is_falling:
            warnings["falling"] = (
                f"the reward has fallen by {-total.gain:.3g} while the pictures have drifted by {drift:.1f}, "
                "so the learning rate may be too high"
            )
        for name in self.watched.names:
            own = gains.get(f"/{name}")
            if own and own.is_falling and total.is_clear and total.gain > 0:
                warnings[f"reward {name}"] = (
                    f"the trained reward has risen by {total.gain:.3g} while {name} has fallen by {-own.gain:.3g} "
                    f"(standard error {own.stderr:.2g}), so the model may be exploiting its reward"
                )
        return warnings

    def _prompt_row(self, index: int, seen: Seen, others: "Watch") -> dict[str, Any]:
        start, prompt = self.start, self.prompts[index]
        now = seen.thumbnails[index]
        before = start.thumbnails[index]
        row: dict[str, Any] = {
            "prompt": prompt,
            "drift": pictures.drift(now[None], before[None]),
            "variety": pictures.variety(now[None], before[None]),
            "contrast": float(pictures.contrast(now).mean() / pictures.contrast(before).mean()),
            "grain": float(seen.grain[index].mean() / start.grain[index].mean().clamp(min=torch.finfo().eps)),
            "looks_like": others._prompt_that_draws(now, before, prompt),
        }
        if "" in seen.rewards and (gain := _gain(seen.rewards[""][index], start.rewards[""][index])):
            row |= {"reward": gain.reward, "gain": gain.gain, "gain_stderr": gain.stderr}
        return row | {"collapse": self._collapse(row)}

    def _prompt_that_draws(self, now: Tensor, before: Tensor, prompt: str) -> str | None:
        """Another prompt, if the starting model drew such pictures for that, and clearly not for this one."""
        moved = pictures.distance_of_means(now, before)
        if not moved > pictures.seed_variance(before[None]).sqrt():
            return None
        starts = zip(self.prompts, self.start.thumbnails, strict=True)
        distances = {other: pictures.distance_of_means(now, start) for other, start in starts if other != prompt}
        nearest = min(distances, key=distances.__getitem__, default=None)
        return nearest if nearest is not None and _NEARER_TO_ANOTHER * distances[nearest] < moved else None

    def _collapse(self, row: dict[str, Any]) -> str | None:
        if not row["contrast"] >= self.min_variety:  # NaN is blank too
            return "blank"
        if row["grain"] > _GRAIN_OF_NOISE:
            return "noise"
        if row["variety"] < self.min_variety:
            return "alike"
        return "lost" if row["looks_like"] and self.min_variety else None


def _measure(images: Tensor, _indices: Sequence[int]) -> Table:
    return {"thumbnails": pictures.thumbnails(images), "grain": pictures.grain(images)}


def _describe(row: dict[str, Any]) -> str:
    subject = f'the pictures of "{row["prompt"]}"' if row["prompt"] else "the pictures"
    findings = {
        "blank": f"are going blank, with {row['contrast']:.0%} of their starting contrast",
        "alike": f"have collapsed to {row['variety']:.0%} of their starting variety",
        "noise": f"are turning into noise, with {row['grain']:.1f} times their starting grain",
        "lost": f'have lost their prompt, and look like those of "{row["looks_like"]}"',
    }
    return f"{subject} {findings[row['collapse']]}"
