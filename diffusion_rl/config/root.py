"""The whole config, and how stages are merged over it."""

from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError, model_validator

from diffusion_rl.config.base import key
from diffusion_rl.config.stage import Sections, Stage
from diffusion_rl.redaction import redact_config

_RUN_KEYS = ("output_dir", "load")
_RESERVED_NAMES = {"", "export", "checkpoints", "samples", "snapshots", "wandb"}


class Config(Sections):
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
            sections = {name: getattr(self, name) for name in Sections.model_fields}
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


def as_json(config: Sections) -> dict[str, Any]:
    """The config as it is saved: with its defaults written out, and with no secret."""
    if isinstance(config, Config) and config.stages:
        stages = [_dump(stage, set(Stage.model_fields) - set(_RUN_KEYS)) for stage in config.stages]
        return redact_config({**config.model_dump(mode="json", include=set(_RUN_KEYS)), "stages": stages})
    raw = _dump(config, set(Sections.model_fields))
    # A stage may carry shared settings that it does not use itself; alone, it would be refused for them.
    for path in config.unused_keys():
        section, name = path.split(".")
        del raw[section][name]
    return redact_config(raw)


def _dump(config: Sections, names: set[str]) -> dict[str, Any]:
    raw = config.model_dump(mode="json", include=names)
    if not config.trainer_settings.rolls_out and "eta" not in config.sample.model_fields_set:
        del raw["sample"]["eta"]  # written out, it would apply to previews and evaluation too
    if config.unet.lora:
        for name in {"rank", "targets"} - config.unet.lora.model_fields_set:
            del raw["unet"]["lora"][name]  # written out, a loaded LoRA would have to match it
    return raw


def _top_level(shared: dict[str, Any], stages: list[Stage]) -> dict[str, Any]:
    """The sections that a config with stages shows: what all stages agree on, or else what the top level says."""
    sections = {}
    for name in Sections.model_fields.keys() - _RUN_KEYS:
        first = getattr(stages[0], name)
        if all(getattr(stage, name) == first for stage in stages):
            sections[name] = first
        elif name in shared:
            with suppress(ValidationError):  # a part of a section, which only the stages complete
                sections[name] = getattr(Sections.model_validate({name: shared[name]}), name)
    return sections


def _names_a_plugin(node: Any) -> bool:
    if isinstance(node, dict):
        return ":" in str(node.get("type")) or _names_a_plugin(list(node.values()))
    return isinstance(node, list) and any(map(_names_a_plugin, node))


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
