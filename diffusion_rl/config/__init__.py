"""The config's models and their validation. Nothing here imports torch, so validation is instant."""

from diffusion_rl.config.loading import load_config
from diffusion_rl.config.stage import Config, Stage

__all__ = ["Config", "Stage", "load_config"]
