"""The settings of the `dpo` trainer."""

from typing import TYPE_CHECKING, Literal

from diffusion_rl.config.base import REQUIRED, Positive, key
from diffusion_rl.config.trainers.supervised import ImageTrainerSettings

if TYPE_CHECKING:
    from diffusion_rl.config.stage import Sections


class DPOConfig(ImageTrainerSettings):
    """Learning from chosen and rejected pictures (Diffusion-DPO, Wallace et al. 2023)."""

    implementation = "diffusion_rl.trainers.dpo:DPOTrainer"
    needs_trained_model = True

    type: Literal["dpo"] = key(REQUIRED, "Direct preference optimisation on `pairs` data.")
    beta: Positive = key(5000.0, "A larger one keeps the model nearer to its start. Flows usually take 100.")

    def check(self, stage: "Sections") -> None:
        if stage.data is None or stage.data.kind != "pairs":
            raise ValueError('data: the dpo trainer needs {"type": "pairs", "path": ...}')
