"""The whole config: its stages, how they are merged over the top level, and the checks across sections."""

from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import StringConstraints, ValidationError, model_validator

from diffusion_rl.config.base import REQUIRED, key
from diffusion_rl.config.data import WebDatasetConfig
from diffusion_rl.config.model import CascadeArchitecture
from diffusion_rl.config.rewards import RatingsConfig
from diffusion_rl.config.sections import (
    MULTISTEP,
    EvaluationSampler,
    SampleConfig,
    Sections,
    WatchConfig,
)
from diffusion_rl.config.trainers import RewardedSettings, SupervisedSettings, TrainerConfig, TrainerSettings
from diffusion_rl.redaction import redact_config
from diffusion_rl.trees import leaves

UNRANKED = (
    "exporting the best checkpoint (train.export_best, evaluate.max_drift) needs train.keep_best and a score to rank "
    "by. That is data.splits.val for a trainer on pictures, and the watch or an evaluate section for one with rewards"
)

_RUN_KEYS = ("output_dir", "load")
_RESERVED_NAMES = {"", "export", "checkpoints", "samples", "snapshots", "wandb"}


class RunConfig(Sections):
    """The keys that a config and each of its stages have."""

    trainer: TrainerConfig | None = key(None, "What is trained, with which loss.")

    @model_validator(mode="after")
    def _apply_trainer_defaults(self) -> Self:
        if self.trainer is None:  # which `check_sections` reports
            return self
        defaults = self.trainer.defaults()
        train = self.train
        if self.unet.lora or not self.unet.architecture:
            train = train.with_defaults(lr=self.trainer.usual_lr(self.unet.lora))
        train = train.with_defaults(**defaults.get("train", {}))
        sample = self.sample.with_defaults(**defaults.get("sample", {}))
        vars(self).update(train=train, sample=sample)  # the model is frozen, but nobody has seen it yet
        return self

    @property
    def trainer_settings(self) -> TrainerSettings:
        if self.trainer is None:
            raise ValueError("trainer: this section is required")
        return self.trainer

    @property
    def training_sample(self) -> SampleConfig:
        """How the images that are trained on are drawn: rollouts and class images."""
        settings = self.sample.with_changes(self.trainer_settings.training_sampler())
        if self.trainer_settings.needs_single_steps and settings.sampler == MULTISTEP:
            return settings.model_copy(update={"sampler": None})
        return settings

    @property
    def evaluation_sample(self) -> SampleConfig:
        """How the images that are looked at are drawn: evaluation, previews and `diffusion-rl sample`.

        They are deterministic by default, because that is how stock pipelines will draw from the export.
        """
        settings = self.sample
        if self.trainer_settings.rolls_out or settings.leaves_out("eta"):
            settings = settings.with_changes(EvaluationSampler(eta=0.0))
        return settings.with_changes(self.evaluate.sample if self.evaluate else None)

    @property
    def max_kid(self) -> float | None:
        return self.evaluate.max_drift if self.evaluate else None

    @property
    def exports_best(self) -> bool:
        return bool(self.train.export_best or self.max_kid)

    @property
    def exports_only_sound_steps(self) -> bool:
        """Whether its pictures are looked at for collapse, and the user has not asked for the last step regardless."""
        is_looked_at = self.trainer_settings.rolls_out and bool(self.watch or self.evaluate)
        return is_looked_at and self.train.export_best is not False

    @property
    def page(self) -> RatingsConfig | None:
        """The settings of the steering page, if it serves one."""
        ratings = self.trainer.ratings if isinstance(self.trainer, RewardedSettings) else None
        return ratings if ratings and ratings.serves_a_page else None

    @property
    def drift_budget(self) -> float | None:
        return getattr(self.trainer, "drift_budget", None)

    def check_sections(self) -> None:
        """Raise ValueError where one section contradicts another."""
        trainer = self.trainer_settings
        if (self.model.pretrained is None) == (self.unet.architecture is None):
            raise ValueError("needs exactly one of model.pretrained and unet.architecture")
        trainer.check(self)
        for section in (self.watch, self.evaluate):
            if section and any(isinstance(reward, RatingsConfig) for reward in section.rewards):
                raise ValueError("ratings belong in trainer.rewards; the watch and evaluation never ask a person")
        has_own_spacing = self.sample.sampler not in (None, "ddim") or self.sample.timesteps
        if has_own_spacing and self.scheduler.timestep_spacing not in (None, "trailing"):
            raise ValueError("scheduler.timestep_spacing has no effect, because the sampler has its own timesteps")
        if self.sample.timesteps and self.sample.sampler == "euler_a":
            raise ValueError('sample.timesteps: stock diffusers cannot give "euler_a" any; use "lcm" or "euler"')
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
            is_watched = isinstance(self.trainer, SupervisedSettings) and not self.unet.architecture
            names = ["rewards", "min_variety", "max_prompts"] if is_watched else list(WatchConfig.model_fields)
            reasons |= {f"watch.{name}": "the trainer has no rewards" for name in names}
        if self.unet.architecture:
            reasons |= dict.fromkeys(["model.revision", "model.variant", "model.vae"], "there is no model.pretrained")
        return {path: reason for path, reason in reasons.items() if self._is_changed(path)}

    def _unused_sample_keys(self) -> dict[str, str]:
        reasons = {}
        if self.training_sample.is_unguided and self.evaluation_sample.is_unguided:
            reasons["sample.negative_prompt"] = "sample.guidance_scale is 1 or less"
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


class Stage(RunConfig):
    """A complete run of one trainer."""

    name: Annotated[str, StringConstraints(pattern=r"^([A-Za-z0-9][\w-]{0,63})?$")] = key(
        REQUIRED, "The stage's folder under `output_dir`."
    )


class Config(RunConfig):
    """A diffusion_rl run."""

    stages: list[Stage] = key([], "Trainers to run in order; each stage's sections are merged over the top level's.")

    _plugin_folder: str | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _resolve(cls, raw: Any, validate: Any) -> Self:
        has_stages = isinstance(raw, dict) and isinstance(raw.get("stages"), list) and raw["stages"]
        if not has_stages:
            config: Self = validate(raw)
            if not config.stages:
                _check_single_stage(config)
            return config

        run_keys = {name: raw[name] for name in _RUN_KEYS if name in raw}
        shared = {name: value for name, value in raw.items() if name != "stages" and name not in _RUN_KEYS}
        config = validate({**run_keys, "stages": [merge(shared, stage) for stage in raw["stages"]]})
        _check_stages(config.stages, raw["stages"])
        for name, section in shared.items():
            if section and all(_replaces(stage, name, section) for stage in raw["stages"]):
                raise ValueError(f"{name}: has no effect, because every stage replaces it")
        return config.model_copy(update=_top_level(shared, config.stages))

    @property
    def plugin_folder(self) -> str | None:
        """The folder of the config's file, if the config names a plug-in."""
        return self._plugin_folder

    def located_in(self, folder: Path) -> Self:
        """A copy whose plug-ins, if it names any, are looked for in `folder` too."""
        located = self.model_copy()
        if _names_a_plugin(self.model_dump()):
            located._plugin_folder = str(folder)
        return located

    def resolved_stages(self) -> list[Stage]:
        """Each stage with its own folder. A config with no `stages` is one nameless stage."""
        if not self.stages:
            sections = {name: getattr(self, name) for name in RunConfig.model_fields}
            return [Stage.model_construct(name="", **sections)]
        folder = Path(self.output_dir)
        return [stage.model_copy(update={"output_dir": str(folder / stage.name)}) for stage in self.stages]


def merge(base: Any, override: Any) -> Any:
    """`override` over `base`: a section whose `type` changes is replaced whole, and null removes a key."""
    if not isinstance(override, dict):
        return override
    merged = dict(base) if isinstance(base, dict) and not _changes_type(base, override) else {}
    for name, value in override.items():
        if value is None:
            merged.pop(name, None)
        else:
            merged[name] = merge(merged.get(name), value)
    return merged


def as_json(config: RunConfig) -> dict[str, Any]:
    """The config as it is saved: with its defaults written out, and with no secret."""
    if isinstance(config, Config) and config.stages:
        stages = [_dump(stage, set(Stage.model_fields) - set(_RUN_KEYS)) for stage in config.stages]
        return redact_config({**config.model_dump(mode="json", include=set(_RUN_KEYS)), "stages": stages})
    raw = _dump(config, set(RunConfig.model_fields))
    # A stage may carry shared settings that it does not use itself; alone, it would be refused for them.
    for path in config.unused_keys():
        section, name = path.split(".")
        del raw[section][name]
    return redact_config(raw)


def _dump(config: RunConfig, names: set[str]) -> dict[str, Any]:
    raw = config.model_dump(mode="json", include=names)
    if not config.trainer_settings.rolls_out and config.sample.leaves_out("eta"):
        del raw["sample"]["eta"]  # written out, it would apply to previews and evaluation too
    if config.sample.leaves_out("steps"):
        del raw["sample"]["steps"]  # written out, it would replace a few-step model's own
    if config.unet.lora:
        for name in {"rank", "targets"} - config.unet.lora.model_fields_set:
            del raw["unet"]["lora"][name]  # written out, a loaded LoRA would have to match it
    return raw


def _top_level(shared: dict[str, Any], stages: list[Stage]) -> dict[str, Any]:
    """The sections that a config with stages shows: what all stages agree on, or else what the top level says."""
    sections = {}
    for name in RunConfig.model_fields.keys() - _RUN_KEYS:
        first = getattr(stages[0], name)
        if all(getattr(stage, name) == first for stage in stages):
            sections[name] = first
        elif name in shared:
            with suppress(ValidationError):  # a part of a section, which only the stages complete
                sections[name] = getattr(RunConfig.model_validate({name: shared[name]}), name)
    return sections


def _names_a_plugin(raw: dict[str, Any]) -> bool:
    return any(path[-1] == "type" and ":" in str(value) for path, value in leaves(raw))


def _changes_type(base: dict[str, Any], override: dict[str, Any]) -> bool:
    return "type" in base and "type" in override and base["type"] != override["type"]


def _replaces(stage: Any, name: str, section: Any) -> bool:
    """Whether a stage, as it is written, takes nothing from the top level's `section`."""
    if not isinstance(section, dict) or not _has_key(stage, name):
        return False
    return not isinstance(stage[name], dict) or _changes_type(section, stage[name])


def every_stage_sets(raw: dict[str, Any], path: str) -> bool:
    """Whether every stage replaces the top level's value of the dotted key. A section is merged, and not replaced."""
    stages = raw.get("stages")
    if not (isinstance(stages, list) and stages and all(_has_key(part, path) for part in [raw, *stages])):
        return False
    return not isinstance(reduce(getitem, path.split("."), raw), dict)


def _has_key(raw: Any, path: str) -> bool:
    """Whether nested dicts have the dotted key."""
    for name in path.split("."):
        if not isinstance(raw, dict) or name not in raw:
            return False
        raw = raw[name]
    return True


def _check_single_stage(config: Config) -> None:
    config.check_sections()
    if unused := config.unused_keys():
        path = next(iter(unused))
        raise ValueError(f"{path}: has no effect, because {unused[path]}")


def _check_stages(stages: list[Stage], written: list[Any]) -> None:
    for index, stage in enumerate(stages):
        try:
            _check_stage(stage, written[index], stages)
        except ValueError as error:
            raise ValueError(f"stages.{index} ({stage.name}): {error}") from None
    loras = [stage.unet.lora for stage in stages if stage.unet.lora]
    shapes = {(lora.rank, lora.alpha or lora.rank, tuple(lora.targets)) for lora in loras}
    if len(shapes) > 1:
        raise ValueError("unet.lora: the stages train one LoRA, so its rank, alpha and targets must be the same in all")


def _check_stage(stage: Stage, written: Any, stages: list[Stage]) -> None:
    names = [other.name.lower() for other in stages]
    if stage.name.lower() in _RESERVED_NAMES or names.count(stage.name.lower()) > 1:
        raise ValueError(f'name: "{stage.name}" is taken; choose another')
    for name in _RUN_KEYS:
        if _has_key(written, name):
            raise ValueError(f"{name}: belongs at the top level")
    stage.check_sections()
    if _base_model(stage) != _base_model(stages[0]):
        raise ValueError(
            "model.pretrained, its other files, unet.architecture and scheduler must be the same in every stage"
        )
    for path, reason in stage.unused_keys().items():
        used_elsewhere = any(other.trainer and path not in other.unused_keys() for other in stages)
        if _has_key(written, path) or not used_elsewhere:
            raise ValueError(f"{path}: has no effect, because {reason}")


def _base_model(stage: Stage) -> tuple[object, ...]:
    files = stage.model.model_dump(include={"pretrained", "config", "revision", "variant", "vae", "loras"})
    return files, stage.unet.architecture, stage.scheduler


Staged = TypeVar("Staged", bound=RunConfig)
