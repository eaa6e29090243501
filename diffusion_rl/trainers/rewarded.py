"""What the trainers with rewards share."""

import json
from collections.abc import Iterator
from typing import Any

from torch import nn

from diffusion_rl.config.trainers.rewarded import RewardedSettings
from diffusion_rl.io.files import hash_texts
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.weights.trainable import network_parameters
from diffusion_rl.objectives.anchor import Anchor
from diffusion_rl.objectives.budget import DriftBudget
from diffusion_rl.objectives.prompts import Prompts
from diffusion_rl.rewards.base import fields_of
from diffusion_rl.rewards.collection import Rewards
from diffusion_rl.sampling.guidance import GuidedModel, guide
from diffusion_rl.sampling.sampler import Sampler
from diffusion_rl.trainers.base import Trainer


class RewardedTrainer(Trainer):
    """Trains the denoiser on its own images of some prompts."""

    settings: RewardedSettings
    rewards: Rewards
    prompts: Prompts
    sampler: Sampler
    anchor: Anchor | None = None
    budget: DriftBudget | None = None

    def parameters(self) -> dict[str, nn.Parameter]:
        return network_parameters(self.model, self.config.unet)

    def prepare(self) -> None:
        settings, config, model = self.settings, self.config, self.model
        self.prompts = Prompts(config, model, settings.rewards)
        self.sampler = Sampler(model.schedule, config.training_sample)
        self.rewards = Rewards(settings.rewards, model.device)
        self.rewards.check_prompts([*self.prompts.training, *self.prompts.evaluation])
        if settings.drift_budget:
            self.anchor = Anchor(model, self.sampler, weight=0.0)
            self.budget = DriftBudget(settings, self.anchor, config, model, self.prompts, self.processes)
        elif settings.anchor_weight:
            self.anchor = Anchor(model, self.sampler, settings.anchor_weight)

    def guide(self, inputs: Inputs) -> GuidedModel:
        """The model as rollouts guide it."""
        return guide(self.model, self.config.training_sample, inputs, cache=True)

    def lr_factor(self) -> float:
        return self.budget.lr_factor if self.budget else 1.0

    def after_step(self, lr: float) -> dict[str, float]:
        return self.budget.hold() if self.budget else {}

    def fingerprints(self) -> dict[str, str]:
        fingerprints = {"the prompts": hash_texts(self.prompts.training)}
        fields = [fields_of(prompt) for prompt in self.prompts.training]
        if any(fields):
            fingerprints["the prompts' fields"] = hash_texts([json.dumps(row, sort_keys=True) for row in fields])
        return fingerprints

    def held_out(self, count: int) -> Iterator[Inputs]:
        yield self.prompts.held_out(count)

    def state_dict(self) -> dict[str, Any]:
        return {"budget": self.budget.state_dict()} if self.budget else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.budget:
            self.budget.load_state_dict(state["budget"])
