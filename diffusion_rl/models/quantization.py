"""Storing a block's frozen linear layers in 8 or 4 bits. Its adapters and its activations keep their precision."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion_rl import plugins

_STORAGE = {"fp8": (torch.float8_e4m3fn, 448), "int8": (torch.int8, 127)}
"""Each dtype with its largest value."""


class EightBitLinear(nn.Linear):
    """Each row of the matrix has its own scale, and the matrix is widened to `dtype` for each product.

    diffusers' fp8 hook has no scales and breaks compiled graphs. bitsandbytes' int8 layer rounds the activations too,
    by way of fp16, in which the large flow models overflow.
    """

    scale: Tensor

    def __init__(self, layer: nn.Linear, kind: str, dtype: torch.dtype) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        storage, largest = _STORAGE[kind]
        matrix = layer.weight.float()
        scale = (matrix.abs().amax(1, keepdim=True) / largest).clamp(min=torch.finfo(dtype).tiny).to(dtype)
        scaled = (matrix / scale).clamp(-largest, largest)
        if not storage.is_floating_point:
            scaled = scaled.round()
        self.weight = nn.Parameter(scaled.to(storage), requires_grad=False)
        self.bias = layer.bias
        self.register_buffer("scale", scale, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(self.scale.dtype) * self.scale, self.bias)


def frozen_linear_layers(block: nn.Module) -> dict[str, nn.Linear]:
    layers = {name: layer for name, layer in block.named_modules() if isinstance(layer, nn.Linear)}
    return {name: layer for name, layer in layers.items() if not layer.weight.requires_grad and ".lora_" not in name}


def quantize(block: nn.Module, kind: str, dtype: torch.dtype) -> None:
    for name, layer in frozen_linear_layers(block).items():
        block.set_submodule(
            name, _four_bit_layer(layer, dtype) if kind == "nf4" else EightBitLinear(layer, kind, dtype)
        )


def _four_bit_layer(layer: nn.Linear, dtype: torch.dtype) -> nn.Module:
    """bitsandbytes rounds it when it is moved to its device.

    It is left in training mode. In the other, a CPU repacks its weights into a form that has no backward pass.
    """
    layers: Any = plugins.find("bitsandbytes:nn")
    shape = (layer.in_features, layer.out_features, layer.bias is not None)
    quantized = layers.Linear4bit(*shape, compute_dtype=dtype, quant_type="nf4", device="meta")
    quantized.weight = layers.Params4bit(layer.weight.data, quant_type="nf4", module=quantized)
    quantized.bias = layer.bias
    return quantized
