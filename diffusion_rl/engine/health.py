"""Whether a model has diverged."""

import torch

from diffusion_rl.engine.optimizer import Optimizer
from diffusion_rl.errors import DivergedError
from diffusion_rl.models.model import DiffusionModel

# Users load exports in half precision, where anything larger is infinite.
_LARGEST_WEIGHT = torch.finfo(torch.float16).max
# Every kind of prediction has an RMS of about 1.
_LARGEST_OUTPUT = 30


def check_health(model: DiffusionModel, optimizer: Optimizer, with_gradient: bool = False) -> None:
    """Raise DivergedError unless the trained weights and their output are in range, and its gradient is finite."""
    largest = float(optimizer.parallel.total_norm([weight.detach() for weight in optimizer.parameters], torch.inf))
    if not largest <= _LARGEST_WEIGHT:
        raise DivergedError(f"the model has diverged: its weights have reached {largest:.3g}")
    for part in model.cascade:
        timesteps = part.schedule.training_timesteps().to(model.device)
        for t in (timesteps[:1], timesteps[-1:]):
            with torch.set_grad_enabled(with_gradient):
                x, _, condition = part.made_up_inputs()
                output = part.forward(x, t, condition)
                size = torch.linalg.vector_norm(output) / output.numel() ** 0.5
            if not size.detach() <= _LARGEST_OUTPUT:
                raise DivergedError(f"the model has diverged: its output has reached {size.detach():.3g}")
            if size.requires_grad and not optimizer.has_finite_gradient(size):
                raise DivergedError("the model has diverged: its gradient is not finite")
