"""Denoising diffusion policy optimisation (Black et al. 2023), with optional groups and a step window.

A group's samples share everything up to their window, draw their own noise inside it, and share their noise
again after it. The paper's algorithm is the case of groups of one whose window is every step.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from diffusion_rl import redaction
from diffusion_rl.config.sections import SampleConfig
from diffusion_rl.config.trainers import DDPOConfig, WindowConfig
from diffusion_rl.errors import InputError
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.losses import noised
from diffusion_rl.functional.policy import clipped_policy_loss, normalized_log_ratio
from diffusion_rl.functional.randomness import (
    generator,
    generators_for,
    normal_like,
    permutation,
    randint,
    randint_between,
)
from diffusion_rl.functional.schedules import CoefficientPreservingFlow, FlowSchedule, Gaussian, Schedule
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.sampler import Sampler, guide, initial_noise, path
from diffusion_rl.trainers.base import Update
from diffusion_rl.trainers.rewarded import Anchor, AnchorPoint
from diffusion_rl.trainers.rollouts import Drawn, Group, PolicyTrainer, RolloutBatch

log = redaction.logger(__name__)


_TOLERATED_CLIPPING = 0.1
_CLIPS_ON_ROUNDING = (
    "an update clipped %.0f%% of its terms, probably because of rounding, which slows learning. Use "
    "train.precision fp16 or fp32, or one update a rollout (train.batch_size = trainer.samples_per_epoch), or a wider "
    "trainer.clip_range"
)

# With no KL term in the loss, the extra forward pass that measures it is made on one update in so many.
_MEASURE_KL_EVERY = 10


class WindowSampler:
    def __init__(
        self, model: DiffusionModel, sampler: Sampler, settings: SampleConfig, trainer: DDPOConfig, seed: int
    ) -> None:
        self.model = model
        self.settings = settings
        self.seed = seed
        self.sampler = sampler
        self.window = trainer.window or self._every_noisy_step()
        self.keeps_means = trainer.normalize_ratio
        self.keeps_x0 = bool(trainer.anchor_weight or trainer.drift_budget)

    def _every_noisy_step(self) -> WindowConfig:
        """A last step with no variance has no log-probability, so it is left out."""
        steps = self.sampler.steps
        t, t_next = self.sampler.timesteps[-2:, None]
        if not self.model.schedule.adds_noise(t, t_next):
            steps -= 1
        if steps == 0:
            raise InputError(f"sample.steps = {self.sampler.steps}: no step adds noise, so none can be trained")
        return WindowConfig(size=steps, earliest=0, latest=0)

    def _start(self, epoch: int, group: int) -> int:
        latest = self.window.latest
        if latest is None:
            latest = self.sampler.steps - self.window.size - 1
        return randint_between(self.window.earliest, latest, generator(self.seed, "window", epoch, group))

    def draw(self, epoch: int, groups: Sequence[Group]) -> Drawn:
        """Keeps `starts` [N], the window's `latents` [N, size + 1, C, H, W] and their `log_probs` [N, size]."""
        inputs = Inputs([group.prompt for group in groups])
        guided = guide(self.model, self.settings, inputs, cache=True)
        group_starts = [self._start(epoch, group.number) for group in groups]
        group_generators = generators_for([group.number for group in groups], self.seed, "group", epoch)

        # Up to its window, a group is one row.
        x = initial_noise(self.model, inputs, group_generators)
        x = self.sampler.follow(guided, x, [path(0, start) for start in group_starts], group_generators)
        step = self.sampler.step_in_batches(guided, x, group_starts)

        # In the window, each sample has its own row and noise.
        group_rows = [row for row, group in enumerate(groups) for _ in group.samples]
        generators = generators_for(
            [sample for group in groups for sample in group.samples], self.seed, "sample", epoch
        )
        guided = guided[group_rows]
        step = step[group_rows]
        starts = [group_starts[row] for row in group_rows]
        latents = torch.empty(len(starts), self.window.size + 1, *x.shape[1:])
        log_probs: list[Tensor] = []
        means: list[Tensor] = []
        latents[:, 0] = x.cpu()[group_rows]
        for offset in range(self.window.size):
            if offset > 0:
                step = self.sampler.step_in_batches(guided, x, [start + offset for start in starts])
            x = step.sample(normal_like(step.mean, generators))
            latents[:, offset + 1] = x.cpu()
            log_probs.append(step.log_prob(x).cpu())
            if self.keeps_means:
                means.append(step.mean.cpu())

        # After it, each sample draws from a copy of its group's generator.
        tails = [self.sampler.shortcut(start + self.window.size, self.window.tail_steps) for start in starts]
        x0 = self.sampler.follow(guided, x, tails, [group_generators[row].clone_state() for row in group_rows])
        kept = {"starts": torch.tensor(starts), "latents": latents, "log_probs": torch.stack(log_probs, dim=1)}
        if self.keeps_means:
            kept["means"] = torch.stack(means, dim=1)
        if self.keeps_x0:
            kept["x0"] = x0.cpu()
        return Drawn(x0, kept)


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


class PolicyLoss:
    def __init__(self, settings: DDPOConfig, sampler: Sampler, is_on_policy: bool) -> None:
        self.settings = settings
        self.sampler = sampler
        self.is_on_policy = is_on_policy
        self._clipped: list[Tensor] = []
        self._has_warned = False

    def __call__(self, step: Gaussian, batch: Transitions) -> dict[str, Tensor]:
        """The terms of each of the batch's steps, whose present distribution is `step`."""
        lengths: Tensor | float = 1.0
        if batch.old_mean is None:
            log_ratio = step.log_prob(batch.x_next) - batch.old_log_prob
        else:
            log_ratio = normalized_log_ratio(step.mean, Gaussian(batch.old_mean, step.std.detach()), batch.x_next)
            lengths = self.sampler.step_lengths([batch.positions[row] for row in batch.input_rows], step.mean.device)
        deviation = log_ratio.expm1().abs()
        if self.is_on_policy:  # the ratio is 1, and anything else is rounding
            log_ratio = log_ratio - log_ratio.detach()

        is_clipped = (log_ratio.detach().expm1().abs() > self.settings.clip_range).float()
        self._clipped.append(is_clipped)
        loss = clipped_policy_loss(log_ratio, batch.advantages, self.settings.clip_range) / lengths
        terms = {"loss": loss, "ratio_deviation": deviation, "clip_fraction": is_clipped}
        if batch.reference is not None:
            terms["kl"] = step.kl(batch.reference[batch.input_rows])
        if self.settings.kl_weight:
            terms["loss"] = loss + self.settings.kl_weight * terms["kl"]
        return terms

    def end_update(self, blames_rounding: bool) -> None:
        if blames_rounding and self._clipped and not self._has_warned:
            share = float(torch.cat(self._clipped).mean())
            if share > _TOLERATED_CLIPPING:
                self._has_warned = True
                log.warning(_CLIPS_ON_ROUNDING, 100 * share)
        self._clipped.clear()


@dataclass(frozen=True)
class Anchored:
    """Finished samples, noised afresh to any of the sampler's levels. Each stands for `terms` trained steps."""

    inputs: Inputs
    point: AnchorPoint
    terms: int


class DDPOTrainer(PolicyTrainer):
    Settings = DDPOConfig
    settings: DDPOConfig
    window_sampler: WindowSampler

    def prepare(self) -> None:
        super().prepare()
        settings, config = self.settings, self.config
        self.sampler = Sampler(_with_flow_step(self.model.schedule, settings.flow_step), config.training_sample)
        self.window_sampler = WindowSampler(self.model, self.sampler, config.training_sample, settings, config.seed)
        self.policy_loss = PolicyLoss(settings, self.sampler, settings.is_on_policy(config))

    def updates(self, step: int) -> Iterator[Update]:
        window_size = self.window_sampler.window.size
        trained_steps = max(1, int(window_size * self.settings.timestep_fraction + 1e-9))
        for current, batch in enumerate(self.rollouts.batches(step, self.window_sampler.draw), start=step):
            replay = Replay(
                batch,
                self.rollouts.group_size,
                window_size,
                trained_steps,
                self.config.train.micro_batch_size,
                self.config.seed,
                self.model.device,
            )
            measures_kl = self.settings.kl_weight > 0 or current % _MEASURE_KL_EVERY == 0
            batches: Iterable[Transitions | Anchored] = self._with_reference(replay) if measures_kl else replay
            if self.anchor:
                batches = chain(batches, self._anchored(self.anchor, batch, trained_steps))
            yield Update(batches, self.config.train.batch_size * trained_steps, batch.metrics, batch.histograms)
            # The weights that drew a rollout have a ratio of 1 on it. In bf16, any later ones round differently.
            self.policy_loss.end_update(blames_rounding=bool(batch.metrics) or self.model.dtype == torch.bfloat16)

    def _with_reference(self, replay: Replay) -> Iterator[Transitions]:
        # All of the starting model's steps are taken first, so that its weights are swapped in once.
        with torch.no_grad(), self.start.active():
            references = [self._step(batch).to("cpu") for batch in replay]
        for batch, reference in zip(replay, references, strict=True):
            yield replace(batch, reference=reference.to(self.model.device))

    def _anchored(self, anchor: Anchor, batch: RolloutBatch, trained_steps: int) -> Iterator[Anchored]:
        """One sample of each group. A LoRA changes every noise level, and not only those of the window."""
        kept, group_size, device = batch.experience.kept, self.rollouts.group_size, self.model.device
        # A rollout that was saved before the run had an anchor lacks its finished samples.
        leaders = [sample for sample in batch.samples if sample % group_size == 0 and "x0" in kept[sample]]
        for samples in chunks(leaders, self.config.train.micro_batch_size):
            inputs = Inputs([batch.experience.prompts[sample] for sample in samples])
            generators = generators_for(samples, self.config.seed, "anchor", batch.epoch, batch.inner_epoch)
            positions = [randint(self.sampler.steps, rng) for rng in generators]
            x0 = torch.stack([kept[sample]["x0"] for sample in samples]).to(device)
            x = noised(self.model.schedule, x0, self.sampler.times(positions, device), generators).x
            yield Anchored(inputs, anchor.at(self.guide(inputs), x, positions), group_size * trained_steps)

    def _step(self, batch: Transitions) -> Gaussian:
        return self.sampler.step(self.guide(batch.inputs), batch.x, batch.positions)

    def loss(self, batch: Transitions | Anchored) -> dict[str, Tensor]:
        if isinstance(batch, Transitions):
            return self.policy_loss(self._step(batch)[batch.input_rows], batch)
        assert self.anchor
        x0 = self.sampler.estimate(self.guide(batch.inputs), batch.point.x, batch.point.positions)
        terms = self.anchor.added_to({"loss": x0.new_zeros(len(x0))}, batch.point.reference_x0, x0)
        return {name: batch.terms * values for name, values in terms.items()}


def _with_flow_step(schedule: Schedule, flow_step: str) -> Schedule:
    if isinstance(schedule, FlowSchedule) and flow_step != "sde":
        return CoefficientPreservingFlow(schedule.train_timesteps, schedule.shift, schedule.grid)
    if flow_step == "cps":
        raise InputError("trainer.flow_step has no effect, because the model is not a flow")
    return schedule
