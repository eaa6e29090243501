"""Putting a model where it runs, in its precision, with its frozen layers in 8 or 4 bits if asked."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion_rl import plugins
from diffusion_rl.config.sections import Sections
from diffusion_rl.errors import InputError
from diffusion_rl.models.model import Denoiser, DiffusionModel
from diffusion_rl.parallel.launch import connect
from diffusion_rl.parallel.precision import store_frozen_layers, widen_when_used
from diffusion_rl.parallel.strategy import Parallel

_STORAGE = {"fp8": (torch.float8_e4m3fn, 448), "int8": (torch.int8, 127)}
"""Each dtype with its largest value."""


def check_can_quantize(kind: str | None) -> None:
    """Call it before the weights are fetched."""
    if kind == "nf4" and not find_spec("bitsandbytes"):
        raise InputError("this model is stored in 4 bits (model.quantize nf4), which needs: pip install bitsandbytes")
    if kind in ("fp8", "nf4") and connect().device.type == "mps":
        raise InputError(f'model.quantize = "{kind}": a Mac\'s GPU does not have it; use "int8"')


def place(model: DiffusionModel, config: Sections, parallel: Parallel, dtype: torch.dtype) -> None:
    """Compute in `dtype` on the strategy's device. Frozen matrices are stored in it; what trains stays fp32."""
    for part in model.cascade:
        part.device = parallel.device
        part.dtype = dtype
        part.is_compiled = config.train.compile
        _place_denoiser(part.denoiser, config, parallel, dtype)
        part.in_step = parallel.in_step(part.own_forward, part.made_up_inputs)
    model.codec.set_precision(dtype)
    for network in model.codec.networks().values():
        parallel.place(network)
    for clip in model.text.values():
        store_frozen_layers(clip.network, dtype)
        parallel.place(clip.network)
        parallel.place(clip.vectors)
    for encoder in model.conditioner.language.values():
        encoder.place(parallel.device, dtype, config.model.offload_text_encoder)
    model.conditioner.forget_prompts()


def _place_denoiser(denoiser: Denoiser, config: Sections, parallel: Parallel, dtype: torch.dtype) -> None:
    """Block by block, so that neither the host nor the device ever holds more than one in a wider form."""
    blocks = denoiser.blocks
    if config.model.quantize and not any(map(frozen_linear_layers, blocks)):
        raise InputError("model.quantize stores frozen weights, and here all of them train; add unet.lora")
    if config.train.compile:  # blocks of one class share a limit on their compiled forms, past which they run plainly
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    for number, block in enumerate(blocks):
        if (
            dtype == torch.float32
            and parallel.device.type != "cpu"
            and not (config.model.quantize or parallel.is_sharded)
        ):
            widen_when_used(block)
        store_frozen_layers(block, dtype)
        if config.model.quantize:
            quantize(block, partial(denoiser.quantized_as, config.model.quantize, number), dtype)
        if config.train.compile:
            block.compile()
        parallel.place_block(block, dtype)
    store_frozen_layers(denoiser.network, dtype)
    parallel.place_block(denoiser.network, torch.float32)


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


def quantize(block: nn.Module, kind_of: Callable[[str], str | None], dtype: torch.dtype) -> None:
    for name, layer in frozen_linear_layers(block).items():
        kind = kind_of(name)
        if kind == "nf4":
            block.set_submodule(name, _four_bit_layer(layer, dtype))
        elif kind:
            block.set_submodule(name, EightBitLinear(layer, kind, dtype))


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
