"""Qwen-Image: Qwen2.5-VL's last states under a mask, and a VAE for videos of one frame."""

from typing import Any

import torch
from diffusers import AutoencoderKLQwenImage, QwenImageTransformer2DModel
from torch import Tensor
from transformers import Qwen2_5_VLForConditionalGeneration

from diffusion_rl.config.sections import Sections
from diffusion_rl.errors import InputError
from diffusion_rl.functional.schedules import Gaussian
from diffusion_rl.models.codecs import Vae
from diffusion_rl.models.conditioners import LanguageConditioner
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
        output = self.network(
            self.tokens(x),
            condition["text"][:, :longest],
            None if mask.all() else mask.to(x.device),  # without a mask, attention has faster kernels
            t / TIMESTEPS,
            img_shapes=[[(1, x.shape[2] // self.patch, x.shape[3] // self.patch)]] * len(x),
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
    for name in ("guidance_embeds", "zero_cond_t", "use_additional_t_cond"):
        if transformer.config.get(name):
            raise InputError(f"the transformer of {source.name} sets {name}, which is not supported")
    vae = QwenVae(source.component(AutoencoderKLQwenImage, "vae")).checked(source, transformer.config.in_channels // 4)
    conditioner = LanguageConditioner(QwenEncoder.load(source))
    return DiffusionModel(FAMILY, QwenTransformer(transformer), vae, conditioner, scheduler)
