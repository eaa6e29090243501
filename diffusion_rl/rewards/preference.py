"""Models of human preference: PickScore (Kirstain et al. 2023) and HPSv2 (Wu et al. 2023)."""

from pathlib import Path

from torch import Tensor

from diffusion_rl.config.rewards import HpsConfig, PickScoreConfig
from diffusion_rl.errors import InputError
from diffusion_rl.io.hub import Repository
from diffusion_rl.rewards.clip import TextAgreement
from diffusion_rl.vision.loading import load_open_clip, load_transformers_clip


class PickScore(TextAgreement):
    """exp(logit_scale) * cos(image, prompt)."""

    def __init__(self, config: PickScoreConfig) -> None:
        super().__init__(load_transformers_clip(config.model, config.processor))
        self.scale = float(self.model.network.logit_scale.exp())

    def with_gradient(self, images: Tensor, prompts: list[str]) -> Tensor:
        return self.scale * super().with_gradient(images, prompts)


class HumanPreferenceScore(TextAgreement):
    """cos(image, prompt), on the whole image."""

    def __init__(self, config: HpsConfig) -> None:
        weights = _local_file(config.checkpoint)
        super().__init__(load_open_clip(config.architecture, str(weights), pad=True))


def _local_file(checkpoint: str) -> Path:
    """The path is absolute, so that open_clip cannot take it for one of its tags."""
    path = Path(checkpoint)
    if path.is_file():
        return path.absolute()
    if path.is_absolute() or len(path.parts) < 3:
        raise InputError(f"checkpoint: {checkpoint} is neither a file nor OWNER/REPOSITORY/FILE on the hub")
    owner, repository, *file = path.parts
    return Repository(f"{owner}/{repository}").find("/".join(file)).local_path
