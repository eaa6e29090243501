"""The settings that the trainers with a denoising loss share."""

from typing import TYPE_CHECKING, Literal

from diffusion_rl.config.base import REQUIRED, Count, NonNegative, Off, Positive, Prompt, Section, key
from diffusion_rl.config.locations import Location
from diffusion_rl.config.sample import SamplerChanges
from diffusion_rl.config.trainers.base import TrainerSettings

if TYPE_CHECKING:
    from diffusion_rl.config.stage import Sections


class PriorConfig(Section):
    """Prior preservation (Ruiz et al. 2022): a second loss on pictures of the subject's class."""

    prompt: Prompt = key(REQUIRED, "Caption of the class images.")
    path: Location = key(REQUIRED, "Their folder. Missing images are generated into it once.")
    images: Count = key(100, "How many it should hold.")
    weight: Positive = key(1.0, "Weight of their loss.")


class ImageTrainerSettings(TrainerSettings):
    """A trainer on real images."""

    def unused_keys(self) -> dict[str, str]:
        return dict.fromkeys(["evaluate.prompts", "evaluate.max_drift"], "it applies to trainers with rewards alone")

    def training_sampler(self) -> SamplerChanges | None:
        return None

    def can_rank_checkpoints(self, stage: "Sections") -> bool:
        return stage.has_validation


class SupervisedSettings(ImageTrainerSettings):
    """The supervised loss."""

    loss: Literal["l2", "l1", "huber"] = key("l2", "Distance between prediction and target.")
    min_snr_gamma: Positive | Literal["auto"] | Off = key("auto", "Min-SNR weighting. `auto`: 5; off for flows.")
    scale_v_loss: bool = key(False, "Scale a v-prediction loss like noise prediction. Min-SNR includes this.")
    input_perturbation: NonNegative = key(0.0, "Extra noise in the input that the target lacks; 0.1 is usual.")
    offset_noise: NonNegative = key(0.0, "Noise shared by all pixels of a channel; 0.1 is usual.")
    timestep_sampling: Literal["auto", "uniform", "logit_normal", "loss_aware"] = key(
        "auto", "How timesteps are drawn. `auto`: uniform; logit-normal for flows."
    )
    prior: PriorConfig | None = key(None, "Prior preservation.")

    def check(self, stage: "Sections") -> None:
        if stage.data is None or stage.data.kind != "images":
            raise ValueError(f"data: the {self.type} trainer needs folder, webdataset or shapes data")
        if self.scale_v_loss and stage.scheduler.prediction_type not in (None, "v_prediction"):
            raise ValueError("trainer.scale_v_loss needs scheduler.prediction_type v_prediction")

    def training_sampler(self) -> SamplerChanges | None:
        return SamplerChanges() if self.prior else None
