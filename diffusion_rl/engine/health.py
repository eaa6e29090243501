"""Whether a model has diverged."""

import torch

from diffusion_rl.errors import DivergedError
from diffusion_rl.functional.randomness import seeds
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.delta import trained_weights
from diffusion_rl.sampling.images import initial_noise

# Users load exports in half precision, where anything larger is infinite.
_LARGEST_WEIGHT = torch.finfo(torch.float16).max


@torch.no_grad()
def check_health(model: DiffusionModel) -> None:
    """Raise DivergedError unless the trained weights are in range and give a finite output."""
    largest = float(torch.nn.utils.get_total_norm(trained_weights(model).values(), norm_type=torch.inf))
    if not largest <= _LARGEST_WEIGHT:
        raise DivergedError(f"the model has diverged: its weights have reached {largest:.3g}")
    for part in model.cascade:
        if not _output_is_finite(part):
            raise DivergedError("the model has diverged: its output is not finite")


def _output_is_finite(model: DiffusionModel) -> bool:
    """The inputs are made up, so that the check needs no data, and it takes one image's memory."""
    embeddings = torch.ones(1, model.embedding_dim) if model.embedding_dim else None
    inputs = Inputs(["a picture"], embeddings, images=torch.zeros(1, 3, *model.default_size))
    condition = model.condition(inputs)
    x = initial_noise(model, inputs, seeds([0], "health"))
    timesteps = model.schedule.training_timesteps().to(model.device)
    least_and_most_noise = (timesteps[:1], timesteps[-1:])
    return all(model.forward(x, t, condition).isfinite().all() for t in least_and_most_noise)
