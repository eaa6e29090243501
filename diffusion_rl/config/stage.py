"""One trainer with all its sections, and the checks across them."""

from typing import Annotated, Any

from pydantic import StringConstraints, ValidationInfo, field_validator

from diffusion_rl.config.base import REQUIRED, Natural, Off, Section, key
from diffusion_rl.config.data import DataConfig, ImagesConfig, WebDatasetConfig
from diffusion_rl.config.evaluate import EvaluateConfig
from diffusion_rl.config.load import LoadConfig
from diffusion_rl.config.locations import Location
from diffusion_rl.config.model import CascadeArchitecture, ModelConfig, SchedulerConfig, UNetConfig
from diffusion_rl.config.sample import EvaluationSampler, SampleConfig
from diffusion_rl.config.tracker import ConsoleConfig, TrackerConfig
from diffusion_rl.config.train import TrainConfig
from diffusion_rl.config.trainers import TrainerConfig
from diffusion_rl.config.trainers.base import TrainerSettings
from diffusion_rl.config.watch import WatchConfig

_WHOLE_UNET_LR = 1e-5
UNRANKED = (
    "exporting the best checkpoint (train.export_best, evaluate.max_drift) needs train.keep_best and a score to rank "
    "by. That is data.splits.val for a trainer on pictures, and the watch or an evaluate section for one with rewards"
)


class Sections(Section):
    """The keys that a config and each of its stages have."""

    seed: Natural = key(0, "Every random draw of the run is derived from this.")
    output_dir: Location = key("runs/default", "The run folder.", resumable=True)
    model: ModelConfig = key(ModelConfig(), "The checkpoint to start from.")
    unet: UNetConfig = key(UNetConfig(), "The denoising network and how it is trained.")
    scheduler: SchedulerConfig = key(SchedulerConfig(), "The noise schedule.")
    data: DataConfig | None = key(None, "Prompts or images.")
    trainer: TrainerConfig | None = key(None, "What is trained, with which loss.")
    sample: SampleConfig = key(SampleConfig(), "How images are drawn.", validate_default=True)
    train: TrainConfig = key(TrainConfig(), "The loop.", validate_default=True)
    evaluate: EvaluateConfig | None = key(None, "Evaluation during training. Default, or when empty: none.")
    watch: WatchConfig | Off = key(WatchConfig(), "On by default for trainers with rewards.", resumable=True)
    tracker: TrackerConfig = key(ConsoleConfig(), "Where progress is shown.", resumable=True)
    load: LoadConfig | None = key(None, "An earlier run to resume or to take weights from.", resumable=True)

    @field_validator("evaluate", "load", mode="before")
    @classmethod
    def _empty_is_absent(cls, value: Any) -> Any:
        return None if value == {} else value

    @field_validator("sample", "train")
    @classmethod
    def _trainer_defaults(cls, section: Section, info: ValidationInfo) -> Section:
        trainer = info.data.get("trainer")
        unet = info.data.get("unet")
        if trainer is None or unet is None:  # missing or invalid, which is reported elsewhere
            return section
        section = section.with_defaults(**trainer.defaults().get(info.field_name, {}))
        if info.field_name == "train" and not unet.lora and not unet.architecture:
            section = section.with_defaults(lr=_WHOLE_UNET_LR)
        return section

    @property
    def trainer_settings(self) -> TrainerSettings:
        if self.trainer is None:
            raise ValueError("trainer: this section is required")
        return self.trainer

    @property
    def training_sample(self) -> SampleConfig:
        """How the images that are trained on are drawn: rollouts and class images."""
        return self.sample.with_changes(self.trainer_settings.training_sampler())

    @property
    def evaluation_sample(self) -> SampleConfig:
        """How the images that are looked at are drawn: evaluation, previews and `diffusion-rl sample`.

        They are deterministic by default, because that is how stock pipelines will draw from the export.
        """
        settings = self.sample
        if self.trainer_settings.rolls_out or "eta" not in settings.model_fields_set:
            settings = settings.with_changes(EvaluationSampler(eta=0.0))
        return settings.with_changes(self.evaluate.sample if self.evaluate else None)

    @property
    def exports_best(self) -> bool:
        return self.train.export_best or bool(self.evaluate and self.evaluate.max_drift)

    @property
    def ranks_by_watch(self) -> bool:
        """Whether the watch chooses the best checkpoint. A run that exports the best of its evaluations does not."""
        if not self.watch:
            return False
        if self.evaluate is None:
            return True
        return not self.evaluate.max_drift and (self.drift_budget is not None or not self.train.export_best)

    @property
    def drift_budget(self) -> float | None:
        return getattr(self.trainer, "drift_budget", None)

    @property
    def has_validation(self) -> bool:
        return isinstance(self.data, ImagesConfig) and bool(self.data.splits and self.data.splits.val)

    def check_sections(self) -> None:
        """Raise ValueError where one section contradicts another."""
        trainer = self.trainer_settings
        if (self.model.pretrained is None) == (self.unet.architecture is None):
            raise ValueError("needs exactly one of model.pretrained and unet.architecture")
        trainer.check(self)
        if self.model.quantize and self.train.sharding:
            raise ValueError("train.sharding cannot split quantised weights; leave out model.quantize")
        if isinstance(self.unet.architecture, CascadeArchitecture):
            has_embeddings = isinstance(self.data, WebDatasetConfig) and self.data.embeddings
            if not (has_embeddings or self.unet.architecture.image_encoder):
                raise ValueError("a cascade needs data.embeddings or unet.architecture.image_encoder")
        if self.exports_best and not (self.train.keep_best and trainer.can_rank_checkpoints(self)):
            raise ValueError(UNRANKED)

    def unused_keys(self) -> dict[str, str]:
        """The settings that were changed and that this stage cannot use, each with the reason."""
        reasons = self.trainer_settings.unused_keys() | self._unused_sample_keys()
        if not self.has_validation:
            paths = ["train.validate_every_steps", "train.validate_every_epochs", "data.validation_samples"]
            reasons |= dict.fromkeys(paths, "data.splits holds out no val share")
        if not self.sample.previews:
            paths = ["sample.preview_prompts", "train.preview_every_steps", "train.preview_every_epochs"]
            reasons |= dict.fromkeys(paths, "sample.previews is 0")
        if not self.trainer_settings.rolls_out:
            reasons |= {f"watch.{name}": "the trainer has no rewards" for name in WatchConfig.model_fields}
        if self.unet.architecture:
            reasons |= dict.fromkeys(["model.revision", "model.variant", "model.vae"], "there is no model.pretrained")
        return {path: reason for path, reason in reasons.items() if self._is_changed(path)}

    def _unused_sample_keys(self) -> dict[str, str]:
        reasons = {}
        if self.training_sample.guidance_scale == self.evaluation_sample.guidance_scale == 1:
            reasons["sample.negative_prompt"] = "sample.guidance_scale is 1"
        if self.evaluate:
            replaced = self.evaluate.sample.model_dump(exclude_none=True).keys()
            if training := self.trainer_settings.training_sampler():
                replaced = training.model_dump(include=set(replaced), exclude_none=True).keys()
            reasons |= {f"sample.{name}": "every sampler has its own" for name in replaced}
        return reasons

    def _is_changed(self, path: str) -> bool:
        section_name, name = path.split(".")
        section = getattr(self, section_name)
        if not (hasattr(section, name) and section.changed(name)):
            return False
        own_defaults = self.trainer_settings.defaults().get(section_name, {})
        return name not in own_defaults or getattr(section, name) != own_defaults[name]


class Stage(Sections):
    """A complete run of one trainer."""

    name: Annotated[str, StringConstraints(pattern=r"^([A-Za-z0-9][\w-]{0,63})?$")] = key(
        REQUIRED, "The stage's folder under `output_dir`."
    )
