"""The network that training changes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from diffusion_rl.models.inputs import Condition


class Denoiser(ABC):
    """A diffusers network, and how its family calls it. `name` is its component's name in the pipeline."""

    def __init__(self, network: Any, name: str = "unet") -> None:
        self.network = network
        self.name = name

    @abstractmethod
    def __call__(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """The output for `x` [B, C, H, W] at `t` [B]."""

    @property
    def sample_size(self) -> int | Sequence[int]:
        """The side, or the height and width, of `x` in the images that a stock pipeline draws by default."""
        return self.network.config.sample_size

    @property
    def side_multiple(self) -> int:
        """The height and width of `x` must be multiples of this."""
        return 1


class TextUNet(Denoiser):
    """A UNet that cross-attends to the text."""

    def __call__(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        return self.network(x, t, condition["text"]).sample
