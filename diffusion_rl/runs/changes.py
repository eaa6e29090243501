"""What may differ between a checkpoint and the run that goes on from it."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import BaseModel

from diffusion_rl.config.base import Place, is_resumable
from diffusion_rl.config.stage import Config, RunConfig, Stage, as_json
from diffusion_rl.data.shards.transfer import is_local
from diffusion_rl.errors import ChangedError
from diffusion_rl.models.loading import changed_inputs
from diffusion_rl.runs.checkpoints import Checkpoint
from diffusion_rl.trees import KeyPath, dotted, leaves

_NEW_RUN = "start a new run from its weights: choose another output_dir, and set load.path to {} without load.resume"
# Of the keys that may change on a resume, these shape the weights.
_OF_THE_RESULT = re.compile(
    r"train\.(lr|lr_schedule|weight_decay|max_grad_norm|ema)\b.*|trainer\.(?!rewards|checkpoint_rewards).*"
)


class Difference(NamedTuple):
    path: KeyPath
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{dotted(self.path)} was {json.dumps(self.old)[:80]}, and is now {json.dumps(self.new)[:80]}"


def check_resumable(checkpoint: Checkpoint, current: RunConfig, trainer: BaseModel) -> None:
    """Raise ChangedError naming each setting whose change would invalidate the saved state.

    `trainer` is the current trainer's settings, which for a plug-in are an instance of its own model.
    """
    saved = checkpoint.config()
    declared = current.model_copy(update={"trainer": trainer})
    refused = [
        f"  {difference}"
        for difference in _differences(_comparable(saved), _comparable(current))
        if not (_may_change(declared, difference.path) or (checkpoint.fingerprints and _has_moved(difference, current)))
    ]
    if refused:
        advice = f"Restore these, or {_NEW_RUN.format(checkpoint.path)}."
        raise ChangedError("\n".join([f"cannot resume {checkpoint.path} with changed settings:", *refused, advice]))


def _has_moved(difference: Difference, current: RunConfig) -> bool:
    """Whether only the place of something has changed, of which a fingerprint shows whether it is the same."""
    if difference.path[:2] == ("data", "urls"):  # only local shards have their content in the fingerprint
        return all(is_local(url) for _, url in leaves([difference.old, difference.new]))
    value = dict(leaves(current.model_dump())).get(difference.path)
    is_a_version = difference.path in (("model", "revision"), ("model", "variant"))
    may_move = is_a_version or (isinstance(value, Place) and value.role.may_move)
    return may_move and None not in (difference.old, difference.new)


def check_same_inputs(checkpoint: Checkpoint, fingerprints: dict[str, str]) -> None:
    if changed := changed_inputs(checkpoint.fingerprints, fingerprints):
        raise ChangedError(
            f"cannot resume {checkpoint.path}: {changed} changed since it was saved. Put the original back, or "
            + _NEW_RUN.format(checkpoint.path)
        )


def check_finished_stage(checkpoint: Checkpoint, stage: Stage) -> None:
    """A stage with no updates left cannot act on a change to how it trains."""
    for difference in _differences(_comparable(checkpoint.config()), _comparable(stage)):
        if _OF_THE_RESULT.fullmatch(dotted(difference.path)) and not _has_moved(difference, stage):
            what = f"stage {stage.name}" if stage.name else "the run"
            remedy = "Set it for a later stage alone, as stages.NAME.KEY" if stage.name else "Make the run longer too"
            raise ChangedError(f"{difference}, but {what} has finished training. {remedy}, or start a new run")


def _comparable(config: RunConfig) -> dict[str, Any]:
    """Every key, as it would be after saving and reading back."""
    values = Config.model_validate(as_json(config)).model_dump(mode="json")
    if config.evaluate:
        values["evaluate"]["sample"]["eta"] = config.evaluation_sample.eta
    return values


def _differences(old: Any, new: Any, path: KeyPath = ()) -> Iterator[Difference]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (before, after) in enumerate(zip(old, new, strict=True)):
            yield from _differences(before, after, (*path, index))
    elif isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), (*path, name))
    elif old != new:
        yield Difference(path, old, new)


def _may_change(config: RunConfig, path: KeyPath) -> bool:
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
