"""The fitted critic, and the guide: a predictor that adds the critic's push to another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from diffusion_rl.critic.features import Features
from diffusion_rl.errors import micro_batches
from diffusion_rl.functional.batching import chunks, per_row
from diffusion_rl.functional.critic import Fit, guided_change, without_contrast
from diffusion_rl.models.inputs import select
from diffusion_rl.models.sampler import GuidedModel

# The gradient of a mean over many positions is tiny, and would underflow in fp16. The first scale that fits is used.
_FP16_SCALES = (2.0**14, 2.0**10, 2.0**6, 1.0)


@dataclass(frozen=True)
class Critic:
    """A linear function of the features, in `unit`s: its spread over the starting model's own pictures."""

    features: Features
    fit: Fit
    prompts: dict[str, int]
    """The number of each prompt that has scores. Any other gets the direction that all share."""
    unit: float = 1.0

    @property
    def blocks_needed(self) -> int:
        return max(self.fit.shared) + 1

    def values(self, blocks: Sequence[Tensor], prompts: Sequence[str]) -> Tensor:
        """[B], for the features of pictures with these prompts."""
        terms = []
        for place, shared in self.fit.shared.items():
            own = self.fit.own[place]
            weights = [shared + own[self.prompts[prompt]] if prompt in self.prompts else shared for prompt in prompts]
            terms.append((blocks[place] * torch.stack(weights).to(blocks[place])).sum((1, 2)))
        return torch.stack(terms).sum(0) / self.unit


class Pushed(NamedTuple):
    output: Tensor
    """The prediction with no push."""
    change: Tensor
    """What the push adds to its estimate of x0."""


@dataclass(frozen=True)
class Guide:
    """Classifier guidance, whose classifier reads the very pass that denoises: x0 += strength (sigma^2 / alpha) dv/dx.

    It passes no gradient on. Call it while the model has the weights that gave the critic's features.
    """

    predict: GuidedModel
    prompts: Sequence[str]
    critic: Critic
    strength: float
    noise_shares: tuple[float, float]
    """The least and the most noise at which it pushes."""
    micro_batch_size: int

    def __getitem__(self, rows: Sequence[int]) -> "Guide":
        return replace(self, predict=self.predict[rows], prompts=[self.prompts[row] for row in rows])

    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        output, change = self.pushed(x, t)
        prediction, variance = output.tensor_split([x.shape[1]], dim=1)
        return torch.cat([prediction + self.predict.model.schedule.output_change(change, t), variance], dim=1)

    @torch.no_grad()
    def pushed(self, x: Tensor, t: Tensor) -> Pushed:
        schedule = self.predict.model.schedule
        least, most = self.noise_shares
        shares = schedule.noise_share(t)
        is_pushed = (shares >= least) & (shares <= most)
        if (t == t[0]).all() and not is_pushed.any():
            return Pushed(self.predict(x, t), torch.zeros_like(x))

        batches = map(list, chunks(range(len(x)), self.micro_batch_size))
        outputs, gradients = zip(*(self[rows]._with_gradient(x[rows], t[rows]) for rows in batches), strict=True)
        output = self.predict.given(torch.cat(outputs), x, t)
        change = self.strength * guided_change(torch.cat(gradients), *schedule.coefficients(t, x))
        if schedule.clip:  # a picture whose contrast is raised is burnt by the clipping
            x0, _ = schedule.split(output[:, : x.shape[1]], x, t)
            change = without_contrast(change, x0)
        return Pushed(output, change * per_row(is_pushed, x))

    @micro_batches()
    def _with_gradient(self, x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """The conditional prediction, and the gradient of the critic's value with respect to `x`."""
        features = self.critic.features
        condition = select(self.predict.positive, self.predict.rows)
        x = x.detach().requires_grad_()
        with features.eagerly(), torch.enable_grad():
            output, blocks = features.of_pass(x, t, condition, self.critic.blocks_needed)
            total = self.critic.values(blocks, self.prompts).sum()
            if features.model.dtype != torch.float16:
                return output, torch.autograd.grad(total, x)[0]
            for scale in _FP16_SCALES:
                (gradient,) = torch.autograd.grad(scale * total, x, retain_graph=True)
                if gradient.isfinite().all():
                    break
        return output, gradient / scale
