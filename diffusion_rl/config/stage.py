"""One trainer with all its sections, and the checks across them."""

from typing import Annotated, Any

from pydantic import StringConstraints, ValidationInfo, field_validator

from diffusion_rl.config.base import REQUIRED, Name, Natural, Section, key
from diffusion_rl.config.data import DataConfig, ImagesConfig, PromptsConfig, WebDatasetConfig
from diffusion_rl.config.evaluate import EvaluateConfig
from diffusion_rl.config.model import CascadeArchitecture, ModelConfig, SchedulerConfig, UNetConfig
from diffusion_rl.config.sample import SampleConfig
from diffusion_rl.config.tracker import ConsoleConfig, LoadConfig, TrackerConfig
from diffusion_rl.config.train import EmaConfig, LrScheduleConfig, TrainConfig
from diffusion_rl.config.trainer import DDPOConfig, DenoisingConfig, TextualInversionConfig, TrainerConfig


class Sections(Section):
    """The keys that a config and each of its stages have."""

    seed: Natural = key(0, "Every random draw of the run is derived from this.")
    output_dir: Name = key("runs/default", "The run folder.")
    model: ModelConfig = key(ModelConfig(), "The checkpoint to start from.")
    unet: UNetConfig = key(UNetConfig(), "The denoising network and how it is trained.")
    scheduler: SchedulerConfig = key(SchedulerConfig(), "The noise schedule.")
    sample: SampleConfig = key(SampleConfig(), "How images are drawn.")
    data: DataConfig | None = key(None, "Prompts or images.")
    trainer: TrainerConfig | None = key(None, "What is trained, with which loss.")
    train: TrainConfig = key(TrainConfig(), "The loop.", validate_default=True)
    evaluate: EvaluateConfig | None = key(None, "Evaluation during training. Default, or when empty: none.")
    tracker: TrackerConfig = key(ConsoleConfig(), "Where progress is shown.")
    load: LoadConfig | None = key(None, "An earlier run to resume or to take weights from.")

    @field_validator("evaluate", "load", mode="before")
    @classmethod
    def _empty_is_absent(cls, value: Any) -> Any:
        return None if value == {} else value

    @field_validator("train")
    @classmethod
    def _trainer_defaults(cls, train: TrainConfig, info: ValidationInfo) -> TrainConfig:
        trainer, unet = info.data.get("trainer"), info.data.get("unet")
        defaults: dict[str, Any] = {}
        if trainer and unet and not unet.lora and not unet.architecture:
            defaults["lr"] = 1e-5
        if isinstance(trainer, DDPOConfig):
            defaults["batch_size"] = min(64, trainer.samples_per_epoch)
        if isinstance(trainer, TextualInversionConfig):
            defaults.update(lr=5e-3, weight_decay=0.0, ema=EmaConfig(), lr_schedule=LrScheduleConfig(type="one_cycle"))
        return train.with_defaults(**defaults)

    @property
    def exports_best(self) -> bool:
        return self.train.export_best or bool(self.evaluate and self.evaluate.max_drift)

    @property
    def has_validation(self) -> bool:
        return isinstance(self.data, ImagesConfig) and bool(self.data.splits and self.data.splits.val)

    def check_sections(self) -> None:
        """Raise ValueError where one section contradicts another."""
        if self.trainer is None:
            raise ValueError("trainer: this section is required")
        if (self.model.pretrained is None) == (self.unet.architecture is None):
            raise ValueError("needs exactly one of model.pretrained and unet.architecture")
        if isinstance(self.trainer, DDPOConfig):
            self._check_ddpo(self.trainer)
        if isinstance(self.trainer, DenoisingConfig):
            if not isinstance(self.data, ImagesConfig):
                raise ValueError(f"data: the {self.trainer.type} trainer needs folder, webdataset or shapes data")
            if self.trainer.scale_v_loss and self.scheduler.prediction_type not in (None, "v_prediction"):
                raise ValueError("trainer.scale_v_loss needs scheduler.prediction_type v_prediction")
        stored = isinstance(self.data, WebDatasetConfig) and self.data.embeddings
        if isinstance(cascade := self.unet.architecture, CascadeArchitecture) and not (stored or cascade.image_encoder):
            raise ValueError("a cascade needs data.embeddings or unet.architecture.image_encoder")
        ranked = self.has_validation or (isinstance(self.trainer, DDPOConfig) and self.evaluate)
        if self.exports_best and not (ranked and self.train.keep_best):
            raise ValueError(
                "exporting the best checkpoint (train.export_best, evaluate.max_drift) needs train.keep_best, "
                "and data.splits.val or, for ddpo, an evaluate section"
            )

    def _check_ddpo(self, trainer: DDPOConfig) -> None:
        if self.data is not None and not isinstance(self.data, PromptsConfig):
            raise ValueError(f"data.type: the ddpo trainer takes prompts, not {self.data.type}")
        if self.sample.eta == 0:
            raise ValueError("sample.eta: 0 makes sampling deterministic, which leaves ddpo no policy to train")
        if trainer.samples_per_epoch % self.train.batch_size:
            raise ValueError(
                f"trainer.samples_per_epoch ({trainer.samples_per_epoch}) must be a multiple of "
                f"train.batch_size ({self.train.batch_size})"
            )
        if window := trainer.window:
            latest = window.earliest if window.latest is None else window.latest
            if latest < window.earliest:
                raise ValueError("trainer.window: latest comes before earliest")
            if latest + window.size >= self.sample.steps:
                raise ValueError(f"trainer.window: must end before the last of sample.steps ({self.sample.steps})")

    def unused_keys(self) -> dict[str, str]:
        """The settings that were changed and that this trainer cannot use, each with the reason."""
        unused: dict[str, str] = {}

        def note(section: str, names: list[str], reason: str) -> None:
            if values := getattr(self, section):
                unused.update({f"{section}.{name}": reason for name in values.changed(*names)})

        if isinstance(self.trainer, TextualInversionConfig):
            note("unet", ["lora", "train_mask"], "textual_inversion trains only the new tokens")
        if isinstance(self.trainer, DenoisingConfig):
            note("evaluate", ["prompts", "max_drift"], "it applies to ddpo alone")
        if not self.has_validation:
            note("train", ["validate_every_steps", "validate_every_epochs"], "data.splits holds out no val share")
            if isinstance(self.data, ImagesConfig):
                note("data", ["validation_samples"], "data.splits holds out no val share")
        if not self.sample.previews:
            note("sample", ["preview_prompts"], "sample.previews is 0")
            note("train", ["preview_every_steps", "preview_every_epochs"], "sample.previews is 0")
        if self.sample.guidance_scale == 1:
            note("sample", ["negative_prompt"], "sample.guidance_scale is 1")
        if self.unet.architecture:
            note("model", ["revision"], "there is no model.pretrained")
        return unused


class Stage(Sections):
    """A complete run of one trainer."""

    name: Annotated[str, StringConstraints(pattern=r"^([A-Za-z0-9][\w-]{0,63})?$")] = key(
        REQUIRED, "The stage's folder under `output_dir`."
    )
