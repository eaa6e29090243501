"""The interface that trainers and samplers see."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from diffusion_rl.functional.gaussian import Gaussian
from diffusion_rl.io.images import Size
from diffusion_rl.models.codecs import Codec
from diffusion_rl.models.conditioner import Augmentation, Conditioner
from diffusion_rl.models.denoiser import Denoiser
from diffusion_rl.models.inputs import Condition, Inputs
from diffusion_rl.models.schedulers import build_schedule
from diffusion_rl.models.source import Source
from diffusion_rl.models.text.clip import ClipEncoder
from diffusion_rl.parallel.precision import at_least_fp32, autocast


@dataclass(frozen=True)
class Family:
    """What stock tools make of a family's exports."""

    pipeline: str
    """The `_class_name` in model_index.json."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The other entries of that file which are not components."""
    loads_lora: bool = True
    loads_tokens: bool = True
    has_fixed_size: bool = False
    kohya_prefixes: dict[str, str] = field(default_factory=dict)
    """How kohya's layout names each network."""


@dataclass(eq=False, repr=False)
class DiffusionModel:
    """A denoiser, a codec and a conditioner, on a noise schedule."""

    family: Family
    denoiser: Denoiser
    codec: Codec
    conditioner: Conditioner
    scheduler_config: dict[str, Any]
    configured_size: Size | None = None
    previous: "DiffusionModel | None" = None
    """In a cascade, the model whose images this one enlarges."""
    source: Source | None = None

    def __post_init__(self) -> None:
        self.schedule = build_schedule(self.scheduler_config)
        self.device = torch.device("cpu")
        self.dtype = torch.float32

    @property
    def cascade(self) -> list["DiffusionModel"]:
        """The models that an image passes through, which for most families is this one alone."""
        return [*self.previous.cascade, self] if self.previous else [self]

    @property
    def networks(self) -> dict[str, Any]:
        """Every network, by its component's name in the pipeline."""
        denoisers = {part.denoiser.name: part.denoiser.network for part in self.cascade}
        return denoisers | self.conditioner.networks() | self.codec.networks()

    @property
    def text(self) -> dict[str, ClipEncoder]:
        """The text encoders that can train and take new words. A model that reads no text has none."""
        return self.conditioner.text

    @property
    def supports_guidance(self) -> bool:
        return self.cascade[0].conditioner.supports_guidance

    @property
    def embedding_dim(self) -> int | None:
        return self.cascade[0].conditioner.embedding_dim

    @property
    def default_size(self) -> Size:
        """The size of a batch that names none: `sample.size`, or else the checkpoint's."""
        height, width = Size.of(self.denoiser.sample_size)
        return self.configured_size or Size(height * self.codec.downscale, width * self.codec.downscale)

    @property
    def side_multiple(self) -> int:
        """An image's height and width must be multiples of this."""
        return self.codec.downscale * self.denoiser.side_multiple

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        """The shape of one sample at the default size."""
        return self.latent_shape_for(None)

    def latent_shape_for(self, size: Size | None) -> tuple[int, int, int]:
        height, width = size or self.default_size
        return self.codec.channels, height // self.codec.downscale, width // self.codec.downscale

    def forward(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """The denoiser's output for `x` [B, C, H, W] at `t` [B], in fp32 whatever it computes in."""
        with autocast(self.device, self.dtype):
            return at_least_fp32(self.denoiser(x, t, condition))

    def encode(self, images: Tensor) -> Gaussian:
        """The posterior over clean samples, for images in [0, 1]."""
        return self.codec.encode(images.to(self.device))

    def decode(self, x0: Tensor) -> Tensor:
        return self.codec.decode(x0)

    def with_embeddings(self, inputs: Inputs) -> Inputs:
        """`inputs` with whatever the model derives from their images. Inputs that cannot drive it are refused."""
        with autocast(self.device, self.dtype):
            return self.cascade[0].conditioner.with_embeddings(inputs, self.device)

    def condition(self, inputs: Inputs, augmentation: Augmentation | None = None, cache: bool = False) -> Condition:
        """Encode `inputs`. `cache` keeps each prompt's encoding, which is right only while no text encoder trains."""
        sized = replace(inputs, size=inputs.size or self.default_size)
        with autocast(self.device, self.dtype):
            return self.conditioner(sized.to(self.device), augmentation, cache)
