"""Denoising diffusion policy optimisation (Black et al. 2023), with optional groups and a step window."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from diffusion_rl.config.trainers.ddpo import DDPOConfig
from diffusion_rl.errors import InputError
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.flow import CoefficientPreservingFlow, FlowSchedule
from diffusion_rl.functional.gaussian import Gaussian
from diffusion_rl.functional.randomness import randint, seeds
from diffusion_rl.functional.schedule import Schedule
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.weights.delta import trained_weights
from diffusion_rl.objectives.anchor import Anchor, AnchorPoint
from diffusion_rl.objectives.copies import WeightCopy
from diffusion_rl.objectives.denoising import noised
from diffusion_rl.objectives.ratios import PolicyLoss
from diffusion_rl.objectives.replay import Replay, Transitions
from diffusion_rl.objectives.rollouts import RolloutBatch
from diffusion_rl.objectives.window import WindowSampler
from diffusion_rl.sampling.sampler import Sampler
from diffusion_rl.trainers.base import Update
from diffusion_rl.trainers.policy import PolicyTrainer

# With no KL term in the loss, the extra forward pass that measures it is made on one update in so many.
_MEASURE_KL_EVERY = 10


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
    reference: WeightCopy

    def prepare(self) -> None:
        super().prepare()
        settings, config = self.settings, self.config
        self.sampler = Sampler(_with_flow_step(self.model.schedule, settings.flow_step), config.training_sample)
        self.window_sampler = WindowSampler(self.model, self.sampler, config.training_sample, settings, config.seed)
        self.policy_loss = PolicyLoss(settings, self.sampler, settings.is_on_policy(config))
        self.reference = WeightCopy(trained_weights(self.model), offload=settings.kl_weight == 0)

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
            self.policy_loss.end_update(followed_a_rollout=bool(batch.metrics))

    def _with_reference(self, replay: Replay) -> Iterator[Transitions]:
        # All of the starting model's steps are taken first, so that its weights are swapped in once.
        with torch.no_grad(), self.reference.active():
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
            generators = seeds(samples, self.config.seed, "anchor", batch.epoch, batch.inner_epoch)
            positions = [randint(self.sampler.steps, source) for source in generators]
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
        terms = self.anchor.added_to({"loss": x0.new_zeros(len(x0))}, batch.point, x0)
        return {name: batch.terms * values for name, values in terms.items()}


def _with_flow_step(schedule: Schedule, flow_step: str) -> Schedule:
    if isinstance(schedule, FlowSchedule) and flow_step != "sde":
        return CoefficientPreservingFlow(schedule.train_timesteps, schedule.shift, schedule.grid)
    if flow_step == "cps":
        raise InputError("trainer.flow_step has no effect, because the model is not a flow")
    return schedule
