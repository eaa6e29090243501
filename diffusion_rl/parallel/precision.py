"""Which floating-point type the networks are stored and compute in."""

from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from diffusion_rl.errors import InputError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 is done in hardware; emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def choose_dtype(
    precision: str, device: torch.device, needs_range: bool = False, needs_digits: bool = False
) -> torch.dtype:
    """bf16 has the range of fp32, and fp16 has three more binary digits than bf16. Only fp32 has both."""
    if precision == "bf16" and device.type != "cpu" and not has_bf16(device):
        raise InputError('train.precision = "bf16": this GPU has no bf16; use auto')
    if precision == "fp16" and needs_range:
        raise InputError('train.precision = "fp16": this model overflows in it; use bf16 or auto')
    if precision != "auto":
        return _DTYPES[precision]
    if has_bf16(device) and not needs_digits:
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" and not needs_range else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """The cache is off, because it keeps a whole copy of each trained weight, even of a sharded one, during a pass."""
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype, cache_enabled=False)


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class WidenedLinear(nn.Linear):
    """A frozen layer that stays in its file's half precision, and is widened to fp32 for each product."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x.float(), self.weight.float(), None if self.bias is None else self.bias.float())


def widen_when_used(network: nn.Module) -> None:
    """For a GPU that must compute in fp32. The results are the same, in half the memory."""
    for layer in network.modules():
        if type(layer) is nn.Linear and layer.weight.element_size() == 2 and not layer.weight.requires_grad:
            layer.__class__ = WidenedLinear


def store_frozen_layers(network: nn.Module, dtype: torch.dtype) -> None:
    """Store the frozen matrices in `dtype`, which autocast would round them to anyway, and the rest in fp32."""
    for layer in network.modules():
        if isinstance(layer, WidenedLinear):
            continue
        if isinstance(layer, nn.Linear | nn.Conv2d) and not layer.weight.requires_grad:
            is_quantized = layer.weight.element_size() == 1
            if not is_quantized and layer.weight.dtype != dtype:
                layer.to(dtype)
            continue
        for tensor in chain(layer.parameters(recurse=False), layer.buffers(recurse=False)):
            if tensor.dtype in (torch.float16, torch.bfloat16):
                tensor.data = tensor.data.float()
