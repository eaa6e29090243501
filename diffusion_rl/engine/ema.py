"""The exponential moving average of the trained weights."""

from collections.abc import Mapping

from torch import nn

from diffusion_rl.config.train import EmaConfig
from diffusion_rl.functional.rates import ema_warmup_decay
from diffusion_rl.objectives.copies import WeightCopy


class Ema(WeightCopy):
    def __init__(self, parameters: Mapping[str, nn.Parameter], config: EmaConfig) -> None:
        super().__init__(parameters)
        self.config = config

    def update(self, updates_applied: int) -> float:
        """Move towards the weights, and return the decay that was used."""
        decay = self.config.decay
        if self.config.warmup:
            decay = ema_warmup_decay(updates_applied, self.config.inv_gamma, self.config.power, decay)
        self.follow(decay)
        return decay
