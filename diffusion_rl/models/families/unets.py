"""New UNets on diffusers' blocks."""

import math
from typing import Any

from diffusers import UNet2DConditionModel, UNet2DModel

from diffusion_rl.config.model import Blocks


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
