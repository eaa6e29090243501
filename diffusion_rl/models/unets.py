"""New UNets on diffusers' blocks."""

import math
from typing import Any

from diffusers import UNet2DConditionModel, UNet2DModel

from diffusion_rl.config.model import Blocks


def build_unet(
    blocks: Blocks, size: int, channels: tuple[int, int], condition_width: int | None = None, **options: Any
) -> Any:
    """A frozen UNet with (in, out) `channels`; with `condition_width` it cross-attends to vectors of that width."""
    attention = blocks.attention or [False] * len(blocks.widths)
    prefix = "CrossAttn" if condition_width else "Attn"
    options |= {
        "sample_size": size,
        "in_channels": channels[0],
        "out_channels": channels[1],
        "block_out_channels": tuple(blocks.widths),
        "layers_per_block": blocks.layers_per_block,
        "down_block_types": tuple(f"{prefix * attends}DownBlock2D" for attends in attention),
        "up_block_types": tuple(f"{prefix * attends}UpBlock2D" for attends in reversed(attention)),
        "norm_num_groups": math.gcd(32, *(width // 4 for width in blocks.widths)),
    }
    unet: Any
    if condition_width:
        # This class takes the number of heads under the name of their width.
        unet = UNet2DConditionModel(
            attention_head_dim=blocks.heads,
            cross_attention_dim=blocks.condition_dim or condition_width,
            encoder_hid_dim=condition_width if blocks.condition_dim else None,
            **options,
        )
    else:
        attending = [width for width, attends in zip(blocks.widths, attention, strict=True) if attends]
        unet = UNet2DModel(attention_head_dim=math.gcd(blocks.widths[-1], *attending) // blocks.heads, **options)
    return unet.eval().requires_grad_(False)
