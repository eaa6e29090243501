"""The whole config, and how stages are merged over it."""

from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from diffusion_rl.config.base import key
from diffusion_rl.config.stage import Sections, Stage

_RUN_KEYS = ("output_dir", "load")
_RESERVED_NAMES = {"", "export", "checkpoints", "samples", "snapshots", "wandb"}


def merge(base: Any, override: Any) -> Any:
    """`override` over `base`: a section whose `type` changes is replaced whole, and null removes a key."""
    if not isinstance(override, dict):
        return override
    if not isinstance(base, dict) or override.get("type", base.get("type")) != base.get("type", override.get("type")):
        base = {}
    merged = {**base, **{name: merge(base.get(name), value) for name, value in override.items()}}
    return {name: value for name, value in merged.items() if override.get(name, True) is not None}


def holds(raw: Any, path: str) -> bool:
    """Whether nested dicts have the dotted key."""
    for name in path.split("."):
        if not isinstance(raw, dict) or name not in raw:
            return False
        raw = raw[name]
    return True


class Config(Sections):
    """A diffusion_rl run."""

    stages: list[Stage] = key([], "Trainers to run in order; each stage's sections are merged over the top level's.")

    @model_validator(mode="wrap")
    @classmethod
    def _resolve(cls, raw: Any, validate: Any) -> Self:
        if not (isinstance(raw, dict) and isinstance(raw.get("stages"), list) and raw["stages"]):
            config: Self = validate(raw)
            if not config.stages:
                config.check_sections()
                for path, reason in config.unused_keys().items():
                    raise ValueError(f"{path}: has no effect, because {reason}")
            return config
        shared = {name: value for name, value in raw.items() if name != "stages" and name not in _RUN_KEYS}
        stages = [merge(shared, stage) for stage in raw["stages"]]
        config = validate({**{name: raw[name] for name in _RUN_KEYS if name in raw}, "stages": stages})
        _check_stages(config.stages, raw["stages"])
        for name in shared:
            if shared[name] and not any(_inherits(shared[name], stage, name) for stage in raw["stages"]):
                raise ValueError(f"{name}: has no effect, because every stage replaces it")
        return config

    def resolved_stages(self) -> list[Stage]:
        """Each stage with its own folder. A config with no `stages` is one nameless stage."""
        if not self.stages:
            return [Stage.model_construct(name="", **{name: getattr(self, name) for name in Sections.model_fields})]
        return [s.model_copy(update={"output_dir": str(Path(self.output_dir, s.name))}) for s in self.stages]


def as_json(config: Sections) -> dict[str, Any]:
    """The config with every default written out, as `Config` reads it back."""
    if isinstance(config, Config) and config.stages:
        stages = [stage.model_dump(mode="json", exclude=set(_RUN_KEYS)) for stage in config.stages]
        return {**config.model_dump(mode="json", include=set(_RUN_KEYS)), "stages": stages}
    # A stage may carry shared settings that it does not use itself; alone, it would be refused for them.
    raw = config.model_dump(mode="json", include=set(Sections.model_fields))
    for path in config.unused_keys():
        section, name = path.split(".")
        del raw[section][name]
    return raw


def _inherits(section: Any, stage: Any, name: str) -> bool:
    if not isinstance(stage, dict) or name not in stage or not isinstance(section, dict):
        return True
    own = stage[name]
    return isinstance(own, dict) and own.get("type", section.get("type")) == section.get("type", own.get("type"))


def _check_stages(stages: list[Stage], written: list[Any]) -> None:
    names = [stage.name.lower() for stage in stages]
    for index, (stage, own) in enumerate(zip(stages, written, strict=True)):
        try:
            if names[index] in _RESERVED_NAMES or names.count(names[index]) > 1:
                raise ValueError(f'name: "{stage.name}" is taken; choose another')
            for name in _RUN_KEYS:
                if holds(own, name):
                    raise ValueError(f"{name}: belongs at the top level")
            stage.check_sections()
            if _base_model(stage) != _base_model(stages[0]):
                raise ValueError("model.pretrained, unet.architecture and scheduler must be the same in every stage")
            for path, reason in stage.unused_keys().items():
                if holds(own, path) or all(path in other.unused_keys() for other in stages):
                    raise ValueError(f"{path}: has no effect, because {reason}")
        except ValueError as error:
            raise ValueError(f"stages.{index} ({stage.name}): {error}") from None
    shapes = {
        (lora.rank, lora.alpha or lora.rank, tuple(lora.targets)) for stage in stages if (lora := stage.unet.lora)
    }
    if len(shapes) > 1:
        raise ValueError("unet.lora: the stages train one LoRA, so its rank, alpha and targets must be the same in all")


def _base_model(stage: Stage) -> tuple[object, ...]:
    return stage.model.pretrained, stage.model.revision, stage.unet.architecture, stage.scheduler
