"""Putting a model where it runs."""

import torch

from diffusion_rl.config.stage import Sections
from diffusion_rl.errors import InputError
from diffusion_rl.models.denoiser import Denoiser
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.quantization import frozen_linear_layers, quantize
from diffusion_rl.parallel.precision import store_frozen_layers
from diffusion_rl.parallel.strategy import Parallel


def place(model: DiffusionModel, config: Sections, parallel: Parallel, dtype: torch.dtype) -> None:
    """Compute in `dtype` on the strategy's device. Frozen matrices are stored in it; what trains stays fp32."""
    for part in model.cascade:
        part.device = parallel.device
        part.dtype = dtype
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
    for block in blocks:
        store_frozen_layers(block, dtype)
        if config.model.quantize:
            quantize(block, config.model.quantize, dtype)
        if config.train.compile:
            block.compile()
        parallel.place_block(block)
    store_frozen_layers(denoiser.network, dtype)
    parallel.place_block(denoiser.network)
