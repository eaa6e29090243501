"""From stored trajectories to micro-batches of sampler steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.gaussian import Gaussian
from diffusion_rl.functional.randomness import permutation
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.objectives.rollouts import RolloutBatch


@dataclass(frozen=True)
class Transitions:
    """T sampler steps, which start from I network inputs: a group's first trained steps share one."""

    inputs: Inputs  # [I]
    x: Tensor  # [I, C, H, W]
    positions: list[int]  # [I]
    input_rows: list[int]  # [T]: the input that each step starts from
    x_next: Tensor  # [T, C, H, W]
    old_log_prob: Tensor  # [T]
    advantages: Tensor  # [T]
    old_mean: Tensor | None = None  # [T, C, H, W]
    reference: Gaussian | None = None  # [I]: the starting model's step


class Term(NamedTuple):
    """One trained step: a sample, and how far into its window the step is."""

    sample: int
    offset: int


@dataclass(frozen=True)
class Replay:
    """The micro-batches of one update, which are put together on the device as they are asked for."""

    batch: RolloutBatch
    group_size: int
    window_size: int
    trained_steps: int
    """How many of each window's steps are trained."""
    micro_batch_size: int
    seed: int
    device: torch.device

    def __iter__(self) -> Iterator[Transitions]:
        return map(self._transitions, chunks(self._terms_by_input(), self.micro_batch_size))

    def _offsets(self, sample: int) -> Sequence[int]:
        if self.trained_steps == self.window_size:
            return range(self.window_size)
        order = permutation(self.window_size, self.seed, "timesteps", self.batch.epoch, self.batch.inner_epoch, sample)
        return order[: self.trained_steps]

    def _terms_by_input(self) -> list[list[Term]]:
        by_input: dict[tuple[int, int], list[Term]] = {}
        for sample in self.batch.samples:
            for offset in self._offsets(sample):
                owner = sample // self.group_size if offset == 0 else sample
                by_input.setdefault((offset, owner), []).append(Term(sample, offset))
        return [by_input[key] for key in sorted(by_input)]

    def _transitions(self, terms_by_input: Sequence[list[Term]]) -> Transitions:
        experience = self.batch.experience
        kept = experience.kept
        firsts = [terms[0] for terms in terms_by_input]
        terms = [term for terms in terms_by_input for term in terms]

        def stacked(name: str, chosen: Sequence[Term], ahead: int = 0) -> Tensor:
            return torch.stack([kept[sample][name][offset + ahead] for sample, offset in chosen]).to(self.device)

        return Transitions(
            inputs=Inputs([experience.prompts[sample] for sample, _ in firsts]),
            x=stacked("latents", firsts),
            positions=[int(kept[sample]["starts"]) + offset for sample, offset in firsts],
            input_rows=[row for row, terms in enumerate(terms_by_input) for _ in terms],
            x_next=stacked("latents", terms, ahead=1),
            old_log_prob=stacked("log_probs", terms),
            advantages=experience.advantages[[sample for sample, _ in terms]].to(self.device),
            old_mean=stacked("means", terms) if "means" in kept[terms[0].sample] else None,
        )
