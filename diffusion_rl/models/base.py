"""The interface that trainers and samplers see."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Generator, Tensor, nn

from diffusion_rl.errors import InputError
from diffusion_rl.functional.gaussian import Gaussian
from diffusion_rl.models.inputs import Condition, Inputs, concatenate, select
from diffusion_rl.models.schedulers import build_schedule, stock_scheduler
from diffusion_rl.models.text import TextEncoder

_PROMPT_CACHE_BYTES = 2**30


class DiffusionModel(ABC):
    """A denoiser with all that it needs. As it stands it works on pixels; `LatentModel` adds a VAE."""

    stock_loads_lora: ClassVar[bool] = True
    takes_new_tokens: ClassVar[bool] = True
    kohya_prefixes: ClassVar[dict[str, str]] = {}

    embedding_dim: int | None = None
    """Length of the image embedding that it reads, if any."""
    has_latents = False
    downscale = 1
    """Pixels to a side of one latent."""

    def __init__(
        self, denoiser: Any, scheduler: dict[str, Any], text: dict[str, TextEncoder] | None = None, name: str = "unet"
    ) -> None:
        self.denoiser, self.denoiser_name, self.text = denoiser, name, text or {}
        self.networks: dict[str, Any] = {name: denoiser} | {key: encoder.network for key, encoder in self.text.items()}
        self.denoiser_names = [name]
        self.scheduler = scheduler
        self.schedule = build_schedule(scheduler)
        self.channels: int = denoiser.config.in_channels
        self.size: int = denoiser.config.sample_size
        self.device, self.dtype = torch.device("cpu"), torch.float32
        self.changed: set[str] = set()
        """Names of the weights that differ from the checkpoint's."""
        self.cache_prompts = False
        self._prompt_cache: dict[str, Condition] = {}

    @abstractmethod
    def denoise(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """Call the network."""

    @property
    def levels(self) -> list["DiffusionModel"]:
        """The models that an image passes through: more than one in a cascade."""
        return [self]

    @property
    def guided(self) -> bool:
        return bool(self.text)

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        return self.channels, self.size // self.downscale, self.size // self.downscale

    def resize(self, size: int) -> None:
        if size % (multiple := self.size_multiple()):
            raise InputError(f"sample.size = {size}: this model needs a multiple of {multiple}")
        self.size = size

    def size_multiple(self) -> int:
        return self.downscale

    def forward(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """The network's output for `x` [B, C, H, W] at `t` [B], in fp32."""
        with self.autocast():
            return self.denoise(x, t, condition).float()

    def encode(self, images: Tensor) -> Gaussian:
        """The posterior over clean samples, for images in [0, 1]."""
        x0 = images.to(self.device) * 2 - 1
        return Gaussian(x0.mean(1, keepdim=True) if self.channels == 1 else x0, x0.new_zeros(len(x0), 1, 1, 1))

    def encoder_fingerprint(self) -> str:
        """A hash of the network behind `encode`."""
        return ""

    def decode(self, x0: Tensor) -> Tensor:
        return (x0 / 2 + 0.5).clamp(0, 1).expand(-1, 3, -1, -1)

    def complete(self, inputs: Inputs) -> Inputs:
        """`inputs` with whatever the model derives from their images."""
        return inputs

    def condition(self, inputs: Inputs, augment: Sequence[Generator] | None = None) -> Condition:
        """Encode `inputs`. In training, `augment` holds a generator a row for the model's own augmentations."""
        if not self.text:
            return {}
        expand = next(iter(self.text.values())).expand
        prompts = [expand(prompt, augment[row] if augment else None) for row, prompt in enumerate(inputs.prompts)]
        rows = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        with self.autocast():
            if self.cache_prompts:
                encoded = concatenate([self._cached(prompt) for prompt in rows])
            else:
                encoded = self.encode_prompts(list(rows))
        return select(encoded, torch.tensor([rows[prompt] for prompt in prompts]))

    def _cached(self, prompt: str) -> Condition:
        # Each prompt is encoded alone, so that its rounding does not depend on what else was missing.
        if (encoded := self._prompt_cache.get(prompt)) is None:
            with torch.no_grad():
                encoded = self.encode_prompts([prompt])
            if len(self._prompt_cache) * sum(x.nbytes for x in encoded.values()) < _PROMPT_CACHE_BYTES:
                self._prompt_cache[prompt] = encoded
        return encoded

    def encode_prompts(self, prompts: list[str]) -> Condition:
        return {"text": self.text["text_encoder"](prompts).last_hidden_state}

    def autocast(self, dtype: torch.dtype | None = None) -> AbstractContextManager[Any]:
        dtype = dtype or self.dtype
        return nullcontext() if dtype == torch.float32 else torch.autocast(self.device.type, dtype)

    def storage_dtype(self, network: str) -> torch.dtype:
        return self.dtype

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        """Move to `device` and compute in `dtype`. Frozen matrices are stored in it; what trains stays fp32."""
        for level in self.levels:
            level.device, level.dtype = device, dtype
        for name, network in self.networks.items():
            for layer in network.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d) and not layer.weight.requires_grad:
                    layer.to(self.storage_dtype(name))
            network.to(device)
            if device.type == "cpu":  # the layout that its convolutions work in
                torch.nn.Module.to(network, memory_format=torch.channels_last)
        for encoder in self.text.values():
            encoder.vectors.to(device)
        self._prompt_cache.clear()

    def export(self, folder: Path) -> None:
        """Write the stock components, with an index of them."""
        index: dict[str, Any] = {"_class_name": self.pipeline_name()}
        for name, part in self.components().items():
            part.save_pretrained(folder / name)
            index[name] = [type(part).__module__.partition(".")[0], type(part).__name__]
        (folder / "model_index.json").write_text(json.dumps(index | self.pipeline_settings(), indent=2))

    def components(self) -> dict[str, Any]:
        tokenizers = {name.replace("text_encoder", "tokenizer"): text.tokenizer for name, text in self.text.items()}
        return {**self.networks, **tokenizers, "scheduler": stock_scheduler(self.scheduler)}

    def pipeline_name(self) -> str:
        return type(self).__name__

    def pipeline_settings(self) -> dict[str, Any]:
        return {}
