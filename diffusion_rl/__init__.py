"""Fine-tune diffusion models from rewards, preferences or pictures."""

from importlib import import_module
from typing import TYPE_CHECKING

from diffusion_rl.config import Config, load_config
from diffusion_rl.errors import InputError, RunError
from diffusion_rl.version import __version__

if TYPE_CHECKING:
    from diffusion_rl.api import evaluate, export, sample, steer, train
    from diffusion_rl.models.inputs import Inputs
    from diffusion_rl.models.weights.trainable import network_parameters
    from diffusion_rl.rewards.base import reward
    from diffusion_rl.trainers.base import Trainer, Update

__all__ = [
    "Config",
    "InputError",
    "Inputs",
    "RunError",
    "Trainer",
    "Update",
    "__version__",
    "evaluate",
    "export",
    "load_config",
    "network_parameters",
    "reward",
    "sample",
    "steer",
    "train",
]

# These need torch, so they are imported on first use.
_LAZY = {
    "Inputs": "models.inputs",
    "Trainer": "trainers.base",
    "Update": "trainers.base",
    "network_parameters": "models.weights.trainable",
    "reward": "rewards.base",
    **dict.fromkeys(["evaluate", "export", "sample", "steer", "train"], "api"),
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
