"""The one guided prediction, which rollouts, replay, previews and `sample` all use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from diffusion_rl.config.sample import SampleConfig
from diffusion_rl.models.inputs import Condition, Inputs, concatenate, select
from diffusion_rl.models.model import DiffusionModel


@dataclass(frozen=True)
class GuidedModel:
    """A model with a batch's conditions: a function of (x, t), whose rows can be selected like a tensor's."""

    model: DiffusionModel
    positive: Condition
    negative: Condition | None
    scale: float
    rows: Tensor
    """For each row of `x`, its row of the conditions. A group's samples share one."""

    def __getitem__(self, rows: Sequence[int]) -> "GuidedModel":
        return replace(self, rows=self.rows[list(rows)])

    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        """negative + scale (positive - negative) (Ho and Salimans 2022). A learned variance is not guided."""
        if self.negative is None:
            return self.model.forward(x, t, select(self.positive, self.rows))
        both = concatenate([select(self.negative, self.rows), select(self.positive, self.rows)])
        negative, positive = self.model.forward(torch.cat([x, x]), torch.cat([t, t]), both).chunk(2)
        guided = self.model.denoiser.rescaled(negative + self.scale * (positive - negative), positive)
        channels = x.shape[1]
        return torch.cat([guided[:, :channels], positive[:, channels:]], dim=1)


def guide(model: DiffusionModel, settings: SampleConfig, inputs: Inputs, cache: bool = False) -> GuidedModel:
    """Encode `inputs`, and their unconditional twins if classifier-free guidance applies."""
    guided = conditioned(model, settings, inputs, cache)
    if not model.has_classifier_free_guidance or guided.scale == 1:
        return guided
    unconditional = inputs.dropped([True] * len(inputs), settings.negative_prompt)
    return replace(guided, negative=model.condition(unconditional, cache=cache))


def conditioned(model: DiffusionModel, settings: SampleConfig, inputs: Inputs, cache: bool = True) -> GuidedModel:
    """The conditional prediction alone. A model with embedded guidance is still told the scale."""
    scale = model.family.guidance.scale(settings)
    positive = model.condition(inputs, cache=cache, guidance_scale=scale)
    return GuidedModel(model, positive, None, scale, torch.arange(len(inputs)))
