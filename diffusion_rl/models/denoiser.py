"""The network that training changes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from diffusion_rl.functional.schedule import Schedule
from diffusion_rl.models.inputs import Condition
from diffusion_rl.models.schedulers import build_schedule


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

    def schedule(self, config: dict[str, Any], height: int, width: int) -> Schedule:
        """The noise schedule of a scheduler's config, for an `x` of this size."""
        return build_schedule(config)

    def rescaled(self, guided: Tensor, positive: Tensor) -> Tensor:
        """What its stock pipeline makes of a prediction with classifier-free guidance."""
        return guided

    @property
    def blocks(self) -> list[nn.Module]:
        """The repeated parts of the network, which hold most of its weights."""
        kinds = self.network._no_split_modules or ["ResnetBlock2D"]

        def listed(module: nn.Module) -> list[nn.Module]:
            return [part for part in module.modules() if any(kind.__name__ in kinds for kind in type(part).__mro__)]

        return [block for block in listed(self.network) if listed(block) == [block]]


class TextUNet(Denoiser):
    """A UNet that cross-attends to the text."""

    def __call__(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        return self.network(x, t, condition["text"]).sample
