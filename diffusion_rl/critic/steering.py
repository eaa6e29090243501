"""Drawing from the starting model, with the guide or without."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from diffusion_rl.config.sections import MULTISTEP, SampleConfig
from diffusion_rl.config.stage import RunConfig
from diffusion_rl.critic.features import Features, Recipe
from diffusion_rl.critic.guide import Critic, Guide
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.sampler import Predictor, Sampler, conditioned, guide, initial_noise
from diffusion_rl.models.weights.trainable import WeightCopy
from diffusion_rl.parallel.processes import Processes

# Noise shares. Above these a picture has no subject yet, and below them it can no longer change.
_GUIDED_SHARES = (0.4, 0.92)


def round_sampler(model: DiffusionModel, settings: SampleConfig) -> SampleConfig:
    """DPM-Solver++ by default, because nobody can rate the blur that a few DDIM steps leave."""
    if settings.sampler or settings.eta or settings.timesteps or model.few_steps:
        return settings
    return settings.model_copy(update={"sampler": MULTISTEP})


class Steering:
    """The starting model with a run's settings. Each method takes at most `settings.batch_size` rows."""

    def __init__(
        self, model: DiffusionModel, start: WeightCopy, config: RunConfig, processes: Processes, recipe: Recipe
    ) -> None:
        self.model = model
        self.start = start
        self.seed = config.seed
        self.micro_batch_size = config.train.micro_batch_size
        self.processes = processes
        self.settings = round_sampler(model, config.training_sample)
        self.sampler = Sampler(model.schedule, self.settings)

        own_timesteps = self.sampler.timesteps[:-1]
        shares = model.schedule.noise_share(own_timesteps)
        least, most = _GUIDED_SHARES
        is_guided = (shares >= least) & (shares <= most)
        self.guided_shares = _GUIDED_SHARES
        if not is_guided.any():  # a sampler of one or two steps may have none there
            nearest = float(shares[(shares - (least + most) / 2).abs().argmin()])
            self.guided_shares = min(least, nearest - 1e-4), max(most, nearest + 1e-4)
        knows_only_its_own = model.few_steps and is_guided.any()
        timesteps = own_timesteps[is_guided] if knows_only_its_own else model.schedule.training_timesteps()
        self.features = Features(model, recipe, timesteps)

    def guide(self, prompts: Sequence[str], critic: Critic, strength: float) -> Guide:
        """Use it inside `start.active()`."""
        predict = guide(self.model, self.settings, Inputs(list(prompts)), cache=True)
        return Guide(predict, prompts, critic, strength, self.guided_shares, self.micro_batch_size)

    @torch.no_grad()
    def draw(
        self, prompts: Sequence[str], generators: Sequence[Generator], critic: Critic | None, strength: float
    ) -> Tensor:
        """Clean latents, on the model's device."""
        inputs = Inputs(list(prompts))
        with self.start.active():
            predict: Predictor = guide(self.model, self.settings, inputs, cache=True)
            if critic and strength:
                predict = self.guide(prompts, critic, strength)
            return self.sampler.draw(predict, initial_noise(self.model, inputs, generators), generators)

    @torch.no_grad()
    def features_of(self, latents: Tensor, prompts: Sequence[str], generators: Sequence[Generator]) -> list[Tensor]:
        """The blocks of features, on the CPU."""
        with self.start.active():
            condition = conditioned(self.model, self.settings, Inputs(list(prompts))).positive
            return [block.cpu() for block in self.features.of_pictures(latents, condition, generators)]
