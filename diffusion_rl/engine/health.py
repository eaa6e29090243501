"""Whether a model has diverged."""

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from diffusion_rl.errors import DivergedError
from diffusion_rl.functional.randomness import seeds
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.delta import trained_weights
from diffusion_rl.sampling.images import initial_noise

# Users load exports in half precision, where anything larger is infinite.
_LARGEST_WEIGHT = torch.finfo(torch.float16).max
# Every kind of prediction has an RMS of about 1.
_LARGEST_OUTPUT = 30


def check_health(model: DiffusionModel, with_gradient: bool = False) -> None:
    """Raise DivergedError unless the trained weights and their output are in range, and its gradient is finite."""
    weights = list(trained_weights(model).values())
    largest = float(get_total_norm([weight.detach() for weight in weights], norm_type=torch.inf))
    if not largest <= _LARGEST_WEIGHT:
        raise DivergedError(f"the model has diverged: its weights have reached {largest:.3g}")
    for part in model.cascade:
        timesteps = part.schedule.training_timesteps().to(model.device)
        for t in (timesteps[:1], timesteps[-1:]):
            with torch.set_grad_enabled(with_gradient):
                size = _output_size(part, t)
            if not size.detach() <= _LARGEST_OUTPUT:
                raise DivergedError(f"the model has diverged: its output has reached {size.detach():.3g}")
            if size.requires_grad:
                gradients = torch.autograd.grad(size, weights, materialize_grads=True)
                if not get_total_norm(gradients).isfinite():
                    raise DivergedError("the model has diverged: its gradient is not finite")


def _output_size(model: DiffusionModel, t: Tensor) -> Tensor:
    """The RMS of the output for one made-up input, so that the check needs no data and little memory."""
    embeddings = torch.ones(1, model.embedding_dim) if model.embedding_dim else None
    inputs = Inputs(["a picture"], embeddings, images=torch.zeros(1, 3, *model.default_size))
    x = initial_noise(model, inputs, seeds([0], "health"))
    output = model.forward(x, t, model.condition(inputs))
    return torch.linalg.vector_norm(output) / output.numel() ** 0.5
