"""What the flow transformers since FLUX.1 share: patches of 2 x 2 latents, and a shift that follows their number."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffusion_rl.functional.schedules import FlowSchedule, Schedule, even_grid
from diffusion_rl.models.model import Transformer
from diffusion_rl.models.schedulers import shift_at, usual_mu

TIMESTEPS = 1000
"""These networks read the noise level as t / TIMESTEPS."""
JOINT_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
_USUAL_PATCHES = 64  # along a side of 1,024 pixels


class PatchTransformer(Transformer):
    patch = 2

    def __init__(self, network: Any) -> None:
        super().__init__(network, "transformer")

    @property
    def sample_size(self) -> int:
        return _USUAL_PATCHES * self.patch

    @property
    def side_multiple(self) -> int:
        return self.patch

    def schedule(self, config: dict[str, Any], height: int, width: int) -> Schedule:
        tokens = height * width // self.patch**2

        def grid(steps: int) -> Tensor:
            shift = shift_at(config, self.sampling_mu(config, tokens, steps))
            return even_grid(steps, shift, config["shift_terminal"])

        return FlowSchedule(TIMESTEPS, shift_at(config, usual_mu(config, tokens)), grid)

    def sampling_mu(self, config: dict[str, Any], tokens: int, steps: int) -> float:
        return usual_mu(config, tokens)

    def tokens(self, x: Tensor) -> Tensor:
        """[B, patches, C patch^2] from [B, C, H, W]."""
        return F.pixel_unshuffle(x, self.patch).flatten(2).mT

    def from_tokens(self, tokens: Tensor, like: Tensor) -> Tensor:
        return F.pixel_shuffle(tokens.mT.unflatten(2, (like.shape[2] // self.patch, -1)), self.patch)

    def rows_and_columns(self, x: Tensor) -> Tensor:
        """[patches, 2]."""
        return torch.cartesian_prod(*(torch.arange(side // self.patch) for side in x.shape[2:])).to(x.device)
