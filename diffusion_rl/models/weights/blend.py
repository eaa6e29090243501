"""Models between the one that a stage started with and the one that it trained."""

from collections.abc import Mapping

import torch
from torch import Tensor

from diffusion_rl.models.weights.delta import Weights, is_alpha, is_lora


def blend(base: Mapping[str, Tensor], start: Weights, trained: Weights, scale: float) -> Weights:
    """What to put over `start` in place of `trained`, so that each weight is start + scale (trained - start).

    `base` holds the checkpoint's weights, which those that `start` lacks began with.
    """
    if scale == 1:
        return trained
    blended = {}
    for name, weight in trained.items():
        if not is_lora(name):
            first = start[name] if name in start else base[name].detach()
            blended[name] = torch.lerp(first.to(weight), weight, scale)
    if any(map(is_lora, trained)):
        blended |= _blend_lora(start, start | trained, scale)
    return blended


def _blend_lora(start: Weights, end: Weights, scale: float) -> Weights:
    """A LoRA adds (alpha / rank) B A, and it is these products that are blended, not their factors."""
    ups = [name for name in start if name.endswith(".lora_B.weight")]
    downs = [name for name in start if name.endswith(".lora_A.weight")]
    if scale == 0:
        return {name: start[name] for name in (*ups, *downs)}
    if not any(start[name].any() for name in ups):  # a new LoRA's product is zero
        return {name: end[name] for name in downs} | {name: scale * end[name] for name in ups}

    # (1 - s) B0 A0 + s B1 A1 = [(1 - s) B0, s B1] [A0; A1]. The rank doubles, so alpha must too.
    blended = {name: torch.cat([start[name], end[name]], dim=0) for name in downs}
    blended |= {name: torch.cat([(1 - scale) * start[name], scale * end[name]], dim=1) for name in ups}
    return blended | {name: 2 * alpha for name, alpha in start.items() if is_alpha(name)}
