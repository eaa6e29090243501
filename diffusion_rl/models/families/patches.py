"""What the flow transformers since FLUX.1 share: patches of 2 x 2 latents, and a shift that follows their number."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffusion_rl.functional.schedules import FlowSchedule, Schedule, even_grid
from diffusion_rl.models.inputs import Condition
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

    def pictures(self, x: Tensor, condition: Condition) -> list[Tensor]:
        """`x`, and then the latents of its source if it has one."""
        return [x, condition["source"]] if "source" in condition else [x]

    def joined_tokens(self, pictures: list[Tensor]) -> Tensor:
        return torch.cat([self.tokens(picture) for picture in pictures], dim=1)

    def from_tokens(self, tokens: Tensor, like: Tensor) -> Tensor:
        """The picture that the first of the tokens make. Any others are its source's."""
        rows, columns = (side // self.patch for side in like.shape[2:])
        return F.pixel_shuffle(tokens[:, : rows * columns].mT.unflatten(2, (rows, columns)), self.patch)

    def positions(self, pictures: list[Tensor], spacing: int = 1) -> Tensor:
        """[patches, 3]: each patch's picture, row and column. Pictures are numbered `spacing` apart."""
        grids = []
        for number, picture in enumerate(pictures):
            sides = [torch.arange(side // self.patch) for side in picture.shape[2:]]
            grids.append(torch.cartesian_prod(torch.tensor([number * spacing]), *sides))
        return torch.cat(grids).to(pictures[0].device)
