"""Evaluation of a model as it trains."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from diffusion_rl.config.stage import Stage
from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.scores import ImageSet, Measurer, Table, total_reward
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.randomness import generators_for
from diffusion_rl.io.images import to_uint8
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.sampler import generate
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.rewards.collection import Rewards


class Monitor:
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
        self.config = config
        self.settings = config.evaluate
        self.model = model
        self.held_out = held_out
        self.trained_rewards = trained_rewards
        self.processes = processes
        if not (self.settings.metrics or self.settings.rewards or trained_rewards):
            raise InputError("evaluate has nothing to measure; give it metrics or rewards")
        self.measurer = Measurer(self.settings, model.device, config.seed)
        self.measurer.check_pair_size(min(model.default_size))

        first_two = list(held_out(2))
        if sum(map(len, first_two)) < 2:
            raise InputError("evaluate needs at least two held-out images; give data.splits a larger share")
        self.has_real_images = first_two[0].images is not None
        self.against_start = against_start or not self.has_real_images
        self.extra_rewards = Rewards(self.settings.rewards, model.device)
        self.extra_rewards.try_out(model.default_size, first_two[0].prompts[0])
        if not self.has_real_images:  # whose captions could be had only by reading them all
            for inputs in held_out(self.settings.samples):
                self.extra_rewards.check_prompts(inputs.prompts)
        self.reference = ImageSet()
        self.latest = ImageSet()

    def set_reference(self) -> None:
        """Call while the model has its starting weights."""
        self.reference = self.drawn_images() if self.against_start else self.real_images()

    def _own_batches(self) -> Iterator[tuple[list[int], Inputs]]:
        """This process's held-out inputs, each with its index among those of all processes."""
        done = 0
        for inputs in self.held_out(self.settings.samples):
            for rows in chunks(self.processes.shard(range(len(inputs))), self.config.sample.batch_size):
                yield [done + row for row in rows], inputs[rows]
            done += len(inputs)

    def _measure(self, images: Tensor, indices: Sequence[int]) -> Table:
        table = self.measurer.measure(images)
        if self.measurer.lpips is None:
            return table
        if "images" in self.reference.table:
            return table | self.measurer.measure_pairs(self.reference.table["images"][list(indices)] / 255, images)
        return table | {"images": to_uint8(images)}

    def real_images(self) -> ImageSet:
        parts = []
        for indices, inputs in self._own_batches():
            assert inputs.images is not None
            parts.append((indices[0], self._measure(inputs.images, indices)))
        return ImageSet.gather(parts, self.processes)

    def drawn_images(self, model: DiffusionModel | None = None) -> ImageSet:
        """The images of the model that is monitored, or of another."""
        parts = []
        own_indices: list[int] = []
        all_rewards = [rewards for rewards in (self.trained_rewards, self.extra_rewards) if rewards and rewards.names]
        with ExitStack() as stack:
            scorings = [stack.enter_context(rewards.scoring(self.processes)) for rewards in all_rewards]
            for indices, inputs in self._own_batches():
                generators = generators_for(indices, self.config.seed, "evaluate")
                images = generate(model or self.model, self.config.evaluation_sample, inputs, generators)
                for scoring in scorings:
                    scoring.submit(images, inputs.prompts)
                parts.append((indices[0], self._measure(images, indices)))
                own_indices += indices
            all_scores = [scoring.gather() for scoring in scorings]

        drawn = ImageSet.gather(parts, self.processes)
        order = self.processes.gather(torch.tensor(own_indices, dtype=torch.long)).argsort()
        for rewards, scores in zip(all_rewards, all_scores, strict=True):
            for name, column in zip(rewards.names, scores[order].T, strict=True):
                drawn.table[f"reward/{name}"] = column
            if rewards is self.trained_rewards:
                drawn.table["reward"] = scores[order] @ rewards.weights
        return drawn

    def __call__(self, step: int) -> dict[str, float]:
        is_reference = step == 0 and self.against_start
        self.latest = self.reference if is_reference else self.drawn_images()
        scores = total_reward(self.latest, self.reference) | self.latest.means("reward/")
        return scores | self.measurer.compare(self.reference, self.latest, same_seeds=self.against_start)

    def method(self) -> dict[str, Any]:
        against = "the starting model, on the same seeds" if self.against_start else "real images"
        sample = self.config.evaluation_sample
        sampler = f"{sample.steps} steps, eta {sample.eta:g}"
        return {"against": against, "sampler": sampler, **self.measurer.method(self.reference, self.reference)}
