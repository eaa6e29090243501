"""Which settings may differ when a run is resumed."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import BaseModel

from diffusion_rl.config.base import is_resumable
from diffusion_rl.config.data import FolderConfig
from diffusion_rl.config.root import Config, as_json
from diffusion_rl.config.stage import Sections, Stage
from diffusion_rl.errors import InputError


class Difference(NamedTuple):
    path: tuple[str | int, ...]
    old: Any
    new: Any

    def __str__(self) -> str:
        key = ".".join(map(str, self.path))
        return f"{key} was {json.dumps(self.old)[:80]}, and is now {json.dumps(self.new)[:80]}"


def check_resumable(saved: Sections, current: Sections, trainer: BaseModel, source: str) -> None:
    """Raise InputError naming each setting whose change would invalidate the saved state.

    `trainer` is the current trainer's settings, which for a plug-in are an instance of its own model.
    """
    declared = current.model_copy(update={"trainer": trainer})
    before = _comparable(saved, _recorded_eta(saved))
    now = _comparable(current, current.evaluation_sample.eta)
    refused = [
        f"  {difference}" for difference in _differences(before, now) if not _may_change(declared, difference.path)
    ]
    if refused:
        advice = "Restore these, or start a new run from its weights: `load.path` without `load.resume`."
        raise InputError("\n".join([f"cannot resume {source} with changed settings:", *refused, advice]))


def keep_evaluation_sampler(stage: Stage, saved: Sections) -> Stage:
    """`stage`, evaluated with the `eta` that the saved run was, so that its scores stay comparable."""
    if not (stage.evaluate and saved.evaluate) or stage.evaluate.sample.eta is not None:
        return stage
    eta = _recorded_eta(saved)
    if eta == stage.evaluation_sample.eta:
        return stage
    sampler = stage.evaluate.sample.model_copy(update={"eta": eta})
    return stage.model_copy(update={"evaluate": stage.evaluate.model_copy(update={"sample": sampler})})


def keep_folder_layout(stage: Stage, saved: Sections) -> tuple[Stage, Sections]:
    """Both configs with the layout that the saved run read its folder in, which was `plain` before the key existed."""
    if not (isinstance(stage.data, FolderConfig) and isinstance(saved.data, FolderConfig)):
        return stage, saved
    saved_data = saved.data.with_defaults(layout="plain")
    data = stage.data.with_defaults(layout=saved_data.layout)
    return stage.model_copy(update={"data": data}), saved.model_copy(update={"data": saved_data})


def _recorded_eta(saved: Sections) -> float:
    """A run that was saved before `evaluate.sample` existed was evaluated with `sample.eta`."""
    if saved.evaluate and "sample" not in saved.evaluate.model_fields_set:
        return saved.sample.eta
    return saved.evaluation_sample.eta


def _comparable(config: Sections, evaluation_eta: float) -> dict[str, Any]:
    """Every key, as it would be after saving and reading back."""
    values = Config.model_validate(as_json(config)).model_dump(mode="json")
    if config.evaluate:
        values["evaluate"]["sample"]["eta"] = evaluation_eta
    return values


def _differences(old: Any, new: Any, path: tuple[str | int, ...] = ()) -> Iterator[Difference]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (before, after) in enumerate(zip(old, new, strict=True)):
            yield from _differences(before, after, (*path, index))
    elif isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), (*path, name))
    elif old != new:
        yield Difference(path, old, new)


def _may_change(config: Sections, path: tuple[str | int, ...]) -> bool:
    """Whether the key at `path`, or a section that holds it, is declared resumable."""
    if path == ("evaluate",):  # switched on or off
        return True
    node: Any = config
    for step in path:
        if isinstance(step, int):
            node = node[step]
        elif not isinstance(node, BaseModel) or step not in type(node).model_fields:
            return False
        elif is_resumable(type(node), step):
            return True
        else:
            node = getattr(node, step)
    return False
