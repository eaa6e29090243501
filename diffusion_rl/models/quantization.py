"""Storing a block's frozen linear layers in 8 or 4 bits. Its adapters and its activations keep their precision."""

from typing import Any

import torch
from diffusers.hooks.layerwise_casting import apply_layerwise_casting_hook
from torch import nn

from diffusion_rl import plugins


def frozen_linear_layers(block: nn.Module) -> dict[str, nn.Linear]:
    layers = {name: layer for name, layer in block.named_modules() if isinstance(layer, nn.Linear)}
    return {name: layer for name, layer in layers.items() if not layer.weight.requires_grad and ".lora_" not in name}


def quantize(block: nn.Module, kind: str, dtype: torch.dtype) -> None:
    """bitsandbytes rounds its layers when they are moved to their device."""
    for name, layer in frozen_linear_layers(block).items():
        if kind == "fp8":
            apply_layerwise_casting_hook(layer, torch.float8_e4m3fn, dtype, non_blocking=False)
        else:
            block.set_submodule(name, _bitsandbytes_layer(layer, kind, dtype))


def _bitsandbytes_layer(layer: nn.Linear, kind: str, dtype: torch.dtype) -> nn.Module:
    """It is left in training mode. In the other, a CPU repacks 4-bit weights into a form that has no backward pass."""
    layers: Any = plugins.find("bitsandbytes:nn")
    shape = (layer.in_features, layer.out_features, layer.bias is not None)
    if kind == "int8":
        quantized = layers.Linear8bitLt(*shape, has_fp16_weights=False, device="meta")
        quantized.weight = layers.Int8Params(layer.weight.data, requires_grad=False)
    else:
        quantized = layers.Linear4bit(*shape, compute_dtype=dtype, quant_type="nf4", device="meta")
        quantized.weight = layers.Params4bit(layer.weight.data, quant_type="nf4", module=quantized)
    quantized.bias = layer.bias
    return quantized
