"""File size as a reward."""

from torch import Tensor

from diffusion_rl.config.rewards import JpegConfig
from diffusion_rl.io.images import encode, to_pil
from diffusion_rl.rewards.base import Reward


class JpegSize(Reward):
    def __init__(self, config: JpegConfig) -> None:
        self.quality = config.quality
        self.sign = -1 if config.type == "jpeg_compressibility" else 1

    def __call__(self, images: Tensor, prompts: list[str]) -> list[float]:
        return [self.sign * len(encode(image, "JPEG", quality=self.quality)) / 1000 for image in to_pil(images)]
