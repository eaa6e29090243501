"""Evaluation of a model as it trains."""

from contextlib import ExitStack
from typing import Any

import torch

from diffusion_rl.config.evaluate import EvaluateConfig
from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.measure import ImageSet, Measurer
from diffusion_rl.io.images import to_uint8
from diffusion_rl.parallel.processes import chunks
from diffusion_rl.rewards.collection import Rewards
from diffusion_rl.sampling import generate, seeds
from diffusion_rl.trainers.base import Trainer


class Monitor:
    """Draws from fixed held-out seeds, and compares with the real images or else with the starting model's."""

    def __init__(self, settings: EvaluateConfig, trainer: Trainer, against_start: bool = False) -> None:
        self.settings, self.trainer, self.processes = settings, trainer, trainer.processes
        model, config = trainer.model, trainer.config
        self.measurer = Measurer(settings, model.device, config.seed)
        self.measurer.check_pair_size(model.size)
        if len(first := next(trainer.held_out(2))) < 2 and sum(map(len, trainer.held_out(2))) < 2:
            raise InputError("evaluate needs at least two held-out images; give data.splits a larger share")
        self.has_real_images = first.images is not None
        self.against_start = against_start or not self.has_real_images
        self.extra_rewards = Rewards(settings.rewards, model.device)
        self.extra_rewards.try_out(model.size, first.prompts[0])
        if not (settings.metrics or settings.rewards or trainer.rewards):
            raise InputError("evaluate has nothing to measure; give it metrics or rewards")
        self.reference = ImageSet()
        self.latest = ImageSet()

    def set_reference(self) -> None:
        """Call while the model has its starting weights."""
        self.reference = self._describe(real=not self.against_start)

    def real_images(self) -> ImageSet | None:
        return self._describe(real=True) if self.has_real_images else None

    def _describe(self, real: bool) -> ImageSet:
        trainer, config = self.trainer, self.trainer.config
        all_rewards = [] if real else [x for x in (trainer.rewards, self.extra_rewards) if x and x.names]
        parts, done = [], 0
        with ExitStack() as stack:
            scorings = [stack.enter_context(rewards.scoring(self.processes)) for rewards in all_rewards]
            for inputs in trainer.held_out(self.settings.samples):
                for rows in chunks(self.processes.shard(range(len(inputs))), config.sample.batch_size):
                    batch, indices = inputs[rows], [done + row for row in rows]
                    images = batch.images
                    if images is None or not real:
                        images = generate(trainer.model, config.sample, batch, seeds(indices, config.seed, "evaluate"))
                    for scoring in scorings:
                        scoring.submit(images, batch.prompts)
                    table = self.measurer.describe(images) | {"index": torch.tensor(indices)}
                    if self.measurer.lpips and "images" in self.reference.table:
                        table |= self.measurer.describe_pairs(self.reference.table["images"][indices] / 255, images)
                    elif self.measurer.lpips:
                        table["images"] = to_uint8(images)
                    parts.append((indices[0], table))
                done += len(inputs)
            scores = [scoring.gather() for scoring in scorings]
        described = ImageSet.gather(parts, self.processes)
        order = self.processes.gather(
            torch.tensor([i for _, t in parts for i in t["index"]], dtype=torch.long)
        ).argsort()
        for rewards, columns in zip(all_rewards, scores, strict=True):
            described.table |= {f"reward/{name}": x[order] for name, x in zip(rewards.names, columns.T, strict=True)}
            if rewards is trainer.rewards:
                described.table["reward"] = columns[order] @ rewards.weights
        return described

    def __call__(self, step: int) -> dict[str, float]:
        is_reference = step == 0 and self.against_start
        self.latest = self.reference if is_reference else self._describe(real=False)
        scores: dict[str, float] = {}
        if "reward" in self.latest.table:
            rewards = self.latest.table["reward"]
            scores |= {"reward": float(rewards.mean()), "reward_stderr": _standard_error(rewards)}
            if "reward" in self.reference.table:
                gains = rewards - self.reference.table["reward"]
                scores |= {"reward_gain": float(gains.mean()), "reward_gain_stderr": _standard_error(gains)}
        scores |= {name: float(x.mean()) for name, x in self.latest.table.items() if name.startswith("reward/")}
        return scores | self.measurer.compare(self.reference, self.latest, same_seeds=self.against_start)

    def method(self) -> dict[str, Any]:
        against = "the starting model, on the same seeds" if self.against_start else "real images"
        return {"against": against, **self.measurer.method(self.reference, self.reference)}


def _standard_error(values: torch.Tensor) -> float:
    return float(values.std() / len(values) ** 0.5)
