"""UNets on pixels: unconditional, such as `google/ddpm-cifar10-32`, or conditioned on text."""

import math
from typing import Any

from diffusers import UNet2DConditionModel, UNet2DModel
from torch import Tensor

from diffusion_rl.config.model import Blocks, UNetArchitecture
from diffusion_rl.config.sections import Sections
from diffusion_rl.errors import InputError
from diffusion_rl.models.codecs import Pixels
from diffusion_rl.models.conditioners import Conditioner, TextConditioner
from diffusion_rl.models.inputs import Condition
from diffusion_rl.models.model import Denoiser, DiffusionModel, Family, TextUNet
from diffusion_rl.models.schedulers import NEW_MODEL, is_flow, resolve_scheduler
from diffusion_rl.models.source import Source
from diffusion_rl.models.text import ClipEncoder


class UnconditionalUNet(Denoiser):
    def __call__(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        return self.network(x, t).sample

    @property
    def side_multiple(self) -> int:
        return 2 ** (len(self.network.config.block_out_channels) - 1)


def load(source: Source, config: Sections) -> DiffusionModel:
    scheduler = resolve_scheduler(source.scheduler(), config.scheduler)
    # The oldest checkpoints keep their UNet at the top level.
    subfolder = source.find("unet/config.json", "config.json").name.rpartition("/")[0]
    unet = source.component(UNet2DModel, subfolder)
    if unet.config.in_channels not in (1, 3) or not unet.config.sample_size:
        raise InputError(f"{source.name} does not draw grey or colour images of a known size")
    return _unconditional(unet, scheduler)


def load_with_text(source: Source, config: Sections) -> DiffusionModel:
    scheduler = resolve_scheduler(source.scheduler(), config.scheduler)
    return _with_text(source.component(UNet2DConditionModel, "unet"), ClipEncoder.load(source), scheduler)


def build(architecture: UNetArchitecture, config: Sections) -> DiffusionModel:
    scheduler = resolve_scheduler(NEW_MODEL, config.scheduler)
    size, channels = architecture.image_size, architecture.channels
    if architecture.text_encoder is None:
        return _unconditional(build_unet(architecture, size, channels, channels), scheduler)
    encoder = ClipEncoder.build(architecture.text_encoder)
    unet = build_unet(architecture, size, channels, channels, encoder.network.config.hidden_size)
    return _with_text(unet, encoder, scheduler)


def _unconditional(unet: Any, scheduler: dict[str, Any]) -> DiffusionModel:
    if is_flow(scheduler):
        pipeline = "PixelModel"  # diffusers has no pipeline for it
    elif scheduler["_class_name"] == "DDIMScheduler":
        pipeline = "DDIMPipeline"
    else:
        pipeline = "DDPMPipeline"
    family = Family(pipeline, loads_lora=False)
    return DiffusionModel(family, UnconditionalUNet(unet), Pixels(unet.config.in_channels), Conditioner(), scheduler)


def _with_text(unet: Any, encoder: ClipEncoder, scheduler: dict[str, Any]) -> DiffusionModel:
    conditioner = TextConditioner({"text_encoder": encoder})
    return DiffusionModel(
        Family("TextPixelModel"), TextUNet(unet), Pixels(unet.config.in_channels), conditioner, scheduler
    )


def build_unet(
    blocks: Blocks, size: int, in_channels: int, out_channels: int, condition_width: int | None = None, **options: Any
) -> Any:
    """A frozen UNet. With `condition_width` it cross-attends to vectors of that width."""
    attention = blocks.attention or [False] * len(blocks.widths)
    attending = "CrossAttn" if condition_width else "Attn"
    prefixes = [attending if attends else "" for attends in attention]
    options |= {
        "sample_size": size,
        "in_channels": in_channels,
        "out_channels": out_channels,
        "block_out_channels": tuple(blocks.widths),
        "layers_per_block": blocks.layers_per_block,
        "down_block_types": tuple(f"{prefix}DownBlock2D" for prefix in prefixes),
        "up_block_types": tuple(f"{prefix}UpBlock2D" for prefix in reversed(prefixes)),
        "norm_num_groups": math.gcd(32, *(width // 4 for width in blocks.widths)),
    }
    if condition_width:
        # This class takes the number of heads under the name of their width.
        unet = UNet2DConditionModel(
            attention_head_dim=blocks.heads,
            cross_attention_dim=blocks.condition_dim or condition_width,
            encoder_hid_dim=condition_width if blocks.condition_dim else None,
            **options,
        )
    else:
        attention_widths = [width for width, attends in zip(blocks.widths, attention, strict=True) if attends]
        head_width = math.gcd(blocks.widths[-1], *attention_widths) // blocks.heads
        unet = UNet2DModel(attention_head_dim=head_width, **options)
    return unet.eval().requires_grad_(False)
