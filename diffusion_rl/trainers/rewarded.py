"""What the trainers with rewards share."""

from collections.abc import Iterator

from torch import nn

from diffusion_rl.config.trainers.rewarded import RewardedSettings
from diffusion_rl.io.files import hash_texts
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.weights.trainable import network_parameters
from diffusion_rl.objectives.prompts import Prompts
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

    def guide(self, inputs: Inputs) -> GuidedModel:
        """The model as rollouts guide it."""
        return guide(self.model, self.config.training_sample, inputs, cache=True)

    def fingerprints(self) -> dict[str, str]:
        return {"the prompts": hash_texts(self.prompts.training)}

    def held_out(self, count: int) -> Iterator[Inputs]:
        yield self.prompts.held_out(count)
