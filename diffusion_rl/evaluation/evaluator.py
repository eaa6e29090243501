"""Evaluation of a model: its rewards, and its distance from real images or from the starting model's."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from diffusion_rl.config.stage import Stage
from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.best import NORMALIZED_SUM
from diffusion_rl.evaluation.probe import Probe, Table
from diffusion_rl.evaluation.scores import ImageSet, Measurer, reward_scores
from diffusion_rl.functional import pictures
from diffusion_rl.io.images import to_uint8
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.rewards.collection import Rewards

# Drift and variety need several seeds of each input, so they have a small probe of their own.
_DRIFT_INPUTS, _DRIFT_SEEDS = 8, 4


class Evaluator:
    """Draws from fixed held-out seeds, and compares with the real images or else with the starting model's.

    `held_out` and `trained_rewards` are the trainer's.
    """

    def __init__(
        self,
        config: Stage,
        model: DiffusionModel,
        held_out: Callable[[int], Iterator[Inputs]],
        trained_rewards: Rewards | None,
        processes: Processes,
        against_start: bool = False,
    ) -> None:
        assert config.evaluate is not None
        settings = config.evaluate
        self.model = model
        self.trained_rewards = trained_rewards or Rewards([], model.device)
        if not (settings.metrics or settings.rewards or self.trained_rewards.names):
            raise InputError("evaluate has nothing to measure; give it metrics or rewards")
        self.measurer = Measurer(settings, model.device, config.seed)
        self.measurer.check_pair_size(min(model.default_size))

        few = list(held_out(max(2, min(_DRIFT_INPUTS, settings.samples // _DRIFT_SEEDS))))
        if sum(map(len, few)) < 2:
            raise InputError("evaluate needs at least two held-out images; give data.splits a larger share")
        self.has_real_images = few[0].images is not None
        self.against_start = against_start or not self.has_real_images
        self.extra_rewards = Rewards(settings.rewards, model.device)
        self.extra_rewards.try_out(model.default_size, few[0].prompts[0])
        if not self.has_real_images:  # real images' captions could be had only by reading them all
            for inputs in held_out(settings.samples):
                self.extra_rewards.check_prompts(inputs.prompts)

        sampler = config.evaluation_sample
        batches = partial(held_out, settings.samples)
        self.probe = Probe(batches, sampler, (config.seed, "evaluate"), processes, settings.samples)
        self.drift_probe = Probe.of(Inputs.joined(few), _DRIFT_SEEDS, sampler, (config.seed, "drift"), processes)
        self.reference = ImageSet()
        self._weights: Tensor | None = None

    def set_reference(self, start: DiffusionModel | None = None) -> None:
        """Measure what is compared with. Give the starting model, or call it before this one has trained."""
        if self.against_start:
            self.reference = self.drawn_images(start)
            self.start_thumbnails = self.drift_probe.thumbnails(start or self.model)
        else:
            self.reference = self.real_images()

    def _measure(self, images: Tensor, indices: Sequence[int]) -> Table:
        table = self.measurer.measure(images)
        if self.measurer.lpips is None:
            return table
        if "images" in self.reference.table:
            return table | self.measurer.measure_pairs(self.reference.table["images"][list(indices)] / 255, images)
        return table | {"images": to_uint8(images)}

    def real_images(self) -> ImageSet:
        return ImageSet(self.probe.measure_real_images(self._measure))

    def drawn_images(self, model: DiffusionModel | None = None) -> ImageSet:
        """The images of the model that is evaluated, or of another."""
        all_rewards = [self.trained_rewards, self.extra_rewards]
        table, all_scores = self.probe.draw(model or self.model, self._measure, all_rewards)
        for rewards, scores in zip(all_rewards, all_scores, strict=True):
            table |= {f"reward/{name}": column for name, column in zip(rewards.names, scores.T, strict=True)}
        if self.trained_rewards.are_whole_aim:
            table["reward"] = all_scores[0] @ self.trained_rewards.weights
        if self.trained_rewards.are_normalized:
            if self._weights is None:  # the first pictures are those of the start
                prompts = [prompt for inputs in self.probe.batches() for prompt in inputs.prompts]
                self._weights = self.trained_rewards.normalized_weights(all_scores[0], prompts)
            table[f"reward/{NORMALIZED_SUM}"] = all_scores[0] @ self._weights
        return ImageSet(table)

    def drift_and_variety(self, is_start: bool = False) -> dict[str, float]:
        start = self.start_thumbnails
        now = start if is_start else self.drift_probe.thumbnails(self.model)
        return {"drift": pictures.drift(now, start), "variety": pictures.variety(now, start)}

    def scores(self, step: int) -> dict[str, float]:
        is_start = step == 0 and self.against_start
        images = self.reference if is_start else self.drawn_images()
        scores = reward_scores(images, self.reference)
        if self.against_start:
            scores |= self.drift_and_variety(is_start)
        return scores | self.measurer.compare(self.reference, images, same_seeds=self.against_start)

    def method(self) -> dict[str, Any]:
        against = "the starting model, on the same seeds" if self.against_start else "real images"
        sampler = f"{self.probe.sampler.steps} steps, eta {self.probe.sampler.eta:g}"
        return {"against": against, "sampler": sampler, **self.measurer.method(self.reference, self.reference)}
