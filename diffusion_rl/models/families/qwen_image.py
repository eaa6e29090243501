"""Qwen-Image and its editing models: Qwen2.5-VL's last states under a mask, and a VAE for videos of one frame."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from diffusers import AutoencoderKLQwenImage, QwenImageTransformer2DModel
from PIL.Image import Resampling
from torch import Tensor
from transformers import Qwen2_5_VLForConditionalGeneration, Qwen2VLProcessor

from diffusion_rl.config.sections import Sections
from diffusion_rl.errors import InputError
from diffusion_rl.functional.schedules import Gaussian
from diffusion_rl.io.images import Size
from diffusion_rl.models.codecs import Vae
from diffusion_rl.models.conditioners import LanguageConditioner
from diffusion_rl.models.editing import Editing, source_of, source_picture
from diffusion_rl.models.families.patches import JOINT_ATTENTION, TIMESTEPS, PatchTransformer
from diffusion_rl.models.inputs import Condition
from diffusion_rl.models.model import DiffusionModel, Family, Guidance
from diffusion_rl.models.schedulers import sized_scheduler
from diffusion_rl.models.source import Source
from diffusion_rl.models.text import LanguageEncoder, without_padding

# The model was trained with its prompts in this text, whose opening tokens it does not see.
_TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
_OPENING_TOKENS = 34
_EDIT_TEMPLATE = (
    "<|im_start|>system\nDescribe the key features of the input image (color, shape, size, texture, objects, "
    "background), then explain how the user's text instruction should alter or modify the image. Generate a new image "
    "that meets the user's requirements while maintaining consistency with the original input where appropriate."
    "<|im_end|>\n<|im_start|>user\n{}<|vision_start|><|image_pad|><|vision_end|>{}<|im_end|>\n<|im_start|>assistant\n"
)
_EDIT_OPENING_TOKENS = 64
_SOURCE_AREA, _PLUS_SEEN_AREA = 1024**2, 384**2
_STOCK_DIFFERS = (
    "Stock diffusers may show the source to the text encoder without its rows and columns (its issue 14194), and then "
    "draws somewhat differently. This model was trained with them, as ComfyUI gives them."
)
_PLUS = "QwenImageEditPlusPipeline"


def _stock_arguments(scale: float, negative_prompt: str) -> list[str]:
    """The stock pipeline guides only if it is given a negative prompt."""
    negative = [f"negative_prompt={negative_prompt or repr('')}"] if scale > 1 else []
    return [f"true_cfg_scale={scale}", *negative]


FAMILY = Family.large_flow(
    "QwenImagePipeline",
    Guidance("classifier-free", 4.0, _stock_arguments),
    (*JOINT_ATTENTION, "img_mlp.net.0.proj", "img_mlp.net.2", "txt_mlp.net.0.proj", "txt_mlp.net.2"),
)


class QwenTransformer(PatchTransformer):
    def __call__(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        lengths = condition["lengths"]
        longest = int(lengths.max())
        mask = torch.arange(longest) < lengths[:, None]
        pictures = self.pictures(x, condition)
        shapes = [(1, picture.shape[2] // self.patch, picture.shape[3] // self.patch) for picture in pictures]
        output = self.network(
            self.joined_tokens(pictures),
            condition["text"][:, :longest],
            None if mask.all() else mask.to(x.device),  # without a mask, attention has faster kernels
            t / TIMESTEPS,
            img_shapes=[shapes] * len(x),
        )
        return self.from_tokens(output.sample, x)

    def rescaled(self, guided: Tensor, positive: Tensor) -> Tensor:
        """Each patch keeps the norm that it has without guidance."""
        tokens = self.tokens(guided)
        factor = self.tokens(positive).norm(dim=-1, keepdim=True) / tokens.norm(dim=-1, keepdim=True)
        return self.from_tokens(tokens * factor, guided)

    def quantized_as(self, kind: str, block: int, layer: str) -> str | None:
        """With the picture's modulation in 4 bits, pictures turn grainy. The first block's is the most sensitive."""
        if kind == "nf4" and layer.startswith("img_mod."):
            return "int8" if block else None
        return kind


class QwenEncoder(LanguageEncoder):
    kinds = (Qwen2_5_VLForConditionalGeneration,)

    def encode(self, prompts: list[str]) -> list[Tensor]:
        texts = [_TEMPLATE.format(prompt) for prompt in prompts]
        tokens = self.tokenize(texts, _OPENING_TOKENS + self.length, padding="longest")
        states = without_padding(self.hidden_states(tokens)[-1], tokens.attention_mask)
        return [own[_OPENING_TOKENS:] for own in states]


def _with_area(size: Size, area: int) -> Size:
    """About that many pixels in the same shape, with sides that are multiples of 32."""
    zoom = math.sqrt(area / (size.height * size.width))
    return Size(*(round(zoom * side / 32) * 32 for side in size))


class QwenEditEncoder(QwenEncoder):
    """It sees the source too. The later models, "Plus", see a smaller copy under a label."""

    processor: Any
    is_plus: bool

    def as_read(self, prompts: Iterable[str]) -> list[str]:
        return list(prompts)

    def prefetch(self, prompts: Iterable[str]) -> None:
        """A data set's captions get their sources only when its pictures are read."""
        super().prefetch(filter(source_of, prompts))

    def encode(self, prompts: list[str]) -> list[Tensor]:
        return list(map(self._encode_one, prompts))

    def _encode_one(self, prompt: str) -> Tensor:
        label, area = ("Picture 1: ", _PLUS_SEEN_AREA) if self.is_plus else ("", _SOURCE_AREA)
        picture = source_picture(prompt).read()
        height, width = _with_area(Size(picture.height, picture.width), area)
        seen = picture.resize((width, height), Resampling.LANCZOS)
        tokens = self.processor(text=[_EDIT_TEMPLATE.format(label, prompt)], images=[seen], return_tensors="pt")
        # Without the token types, the picture's tokens would get a text's positions, and no rows and columns.
        names = ("pixel_values", "image_grid_thw", "mm_token_type_ids")
        pictures = {name: tokens[name].to(self.device) for name in names}
        return self.hidden_states(tokens, **pictures)[-1][0, _EDIT_OPENING_TOKENS:]


class QwenEditConditioner(LanguageConditioner):
    def __init__(self, source: Source, is_plus: bool) -> None:
        self.encoder = QwenEditEncoder.load(source)
        self.encoder.processor = source.tokenizer(Qwen2VLProcessor, "processor")
        self.encoder.is_plus = is_plus
        super().__init__(self.encoder)

    def tokenizers(self) -> dict[str, Any]:
        return super().tokenizers() | {"processor": self.encoder.processor}


class QwenVae(Vae):
    def __init__(self, network: Any) -> None:
        config = network.config
        downscale = 2 ** len(config.temperal_downsample)
        scale = 1 / torch.tensor(config.latents_std)
        super().__init__(network, config.z_dim, downscale, scale, torch.tensor(config.latents_mean))

    def raw_posterior(self, pixels: Tensor) -> Gaussian:
        posterior = super().raw_posterior(pixels[:, :, None])
        return Gaussian(posterior.mean[:, :, 0], posterior.std[:, :, 0])

    def raw_pixels(self, latents: Tensor) -> Tensor:
        return super().raw_pixels(latents[:, :, None])[:, :, 0]


def load(source: Source, config: Sections) -> DiffusionModel:
    scheduler = sized_scheduler(source.scheduler(), config.scheduler)
    transformer = source.denoiser(QwenImageTransformer2DModel, "transformer")
    for name in ("guidance_embeds", "use_additional_t_cond"):
        if transformer.config.get(name):
            raise InputError(f"the transformer of {source.name} sets {name}, which is not supported")
    vae = QwenVae(source.component(AutoencoderKLQwenImage, "vae")).checked(source, transformer.config.in_channels // 4)
    family = replace(FAMILY, pipeline=source.index()["_class_name"])
    if family.pipeline == FAMILY.pipeline:
        if transformer.config.get("zero_cond_t"):
            raise InputError(f"the transformer of {source.name} is an editing model's; name that in model.config")
        conditioner = LanguageConditioner(QwenEncoder.load(source))
    else:
        family = replace(family, editing=Editing(partial(_with_area, area=_SOURCE_AREA)), stock_remark=_STOCK_DIFFERS)
        conditioner = QwenEditConditioner(source, is_plus=family.pipeline == _PLUS)
    return DiffusionModel(family, QwenTransformer(transformer), vae, conditioner, scheduler)
