"""Putting a model where it runs."""

import torch

from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.parallel.precision import store_frozen_layers
from diffusion_rl.parallel.strategy import Parallel


def place(model: DiffusionModel, parallel: Parallel, dtype: torch.dtype) -> None:
    """Compute in `dtype` on the strategy's device. Frozen matrices are stored in it; what trains stays fp32."""
    for part in model.cascade:
        part.device = parallel.device
        part.dtype = dtype
        store_frozen_layers(part.denoiser.network, dtype)
        part.codec.set_precision(dtype)
        part.conditioner.set_precision(dtype)
    for network in model.networks.values():
        parallel.place(network)
    for encoder in model.text.values():
        parallel.place(encoder.vectors)
