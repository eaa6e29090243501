"""What the trainers with rewards share."""

import json
from collections.abc import Iterator

from torch import nn

from diffusion_rl.config.trainers.rewarded import RewardedSettings
from diffusion_rl.io.files import hash_texts
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.weights.trainable import network_parameters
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

    def parameters(self) -> dict[str, nn.Parameter]:
        return network_parameters(self.model, self.config.unet)

    def prepare(self) -> None:
        self.prompts = Prompts(self.config, self.model, self.settings.rewards)
        self.sampler = Sampler(self.model.schedule, self.config.training_sample)
        self.rewards = Rewards(self.settings.rewards, self.model.device)
        self.rewards.check_prompts([*self.prompts.training, *self.prompts.evaluation])

    def guide(self, inputs: Inputs) -> GuidedModel:
        """The model as rollouts guide it."""
        return guide(self.model, self.config.training_sample, inputs, cache=True)

    def fingerprints(self) -> dict[str, str]:
        fingerprints = {"the prompts": hash_texts(self.prompts.training)}
        fields = [fields_of(prompt) for prompt in self.prompts.training]
        if any(fields):
            fingerprints["the prompts' fields"] = hash_texts([json.dumps(row, sort_keys=True) for row in fields])
        return fingerprints

    def held_out(self, count: int) -> Iterator[Inputs]:
        yield self.prompts.held_out(count)
