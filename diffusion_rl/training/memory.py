"""When memory runs out: the settings that save some and leave the result alone, and what is left to try after them."""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from diffusion_rl import redaction
from diffusion_rl.config.rewards import NetworkReward, OpenAICaptioner
from diffusion_rl.config.stage import Stage
from diffusion_rl.config.trainers import RewardBackpropConfig
from diffusion_rl.errors import IN_A_MICRO_BATCH, OUT_OF_MEMORY
from diffusion_rl.parallel.processes import PeerError, Processes
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.trees import dotted, leaves

log = redaction.logger(__name__)

_NOTE = "saved_memory"


class Shortage(NamedTuple):
    in_a_micro_batch: bool
    can_save: bool


class Saving(NamedTuple):
    """A change of one key."""

    path: list[str | int]
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{dotted(tuple(self.path))} = {str(self.new).lower()}"

    def applied_to(self, stage: Stage) -> Stage:
        return stage.with_value(dotted(tuple(self.path)), self.new)


def agree_on_shortage(error: BaseException, processes: Processes, can_save: bool = False) -> Shortage:
    """Every process calls this: with its own lack of memory, or with the PeerError by which it heard of another's."""
    if not isinstance(error, PeerError):
        processes.announce_failure(OUT_OF_MEMORY)
    reports = processes.gather_objects([IN_A_MICRO_BATCH in getattr(error, "__notes__", ()), can_save])
    return Shortage(any(place for place, _ in reports), all(able for _, able in reports))


def savings(stage: Stage, in_a_micro_batch: bool, processes: int, movable: Collection[str]) -> list[Saving]:
    """Those that are left, the likeliest to help first. `movable` names the user's own rewards that can be moved."""
    rows = min(stage.train.micro_batch_size, math.ceil(stage.train.batch_size / processes))
    if stage.trainer_settings.type in ("critic", "ddpo"):  # whose micro-batches are not a share of the batch
        rows = stage.train.micro_batch_size
    training, drawing = [], []
    if rows > 1:
        training.append(Saving(["train", "micro_batch_size"], stage.train.micro_batch_size, rows // 2))
    if not stage.unet.gradient_checkpointing:
        training.append(Saving(["unet", "gradient_checkpointing"], False, True))
    if stage.sample.batch_size > 1:
        drawing.append(Saving(["sample", "batch_size"], stage.sample.batch_size, stage.sample.batch_size // 2))
    first, last = (training, drawing) if in_a_micro_batch else (drawing, training)
    return [*first, *_offloads(stage, movable), *last]


def _offloads(stage: Stage, movable: Collection[str]) -> Iterator[Saving]:
    for section in ("trainer", "watch", "evaluate"):
        settings = getattr(stage, section)
        if isinstance(settings, RewardBackpropConfig):  # every update of which needs its rewards
            continue
        for place, reward in enumerate(getattr(settings, "rewards", [])):
            is_here = isinstance(reward, NetworkReward) and not isinstance(
                getattr(reward, "vlm", None), OpenAICaptioner
            )
            if is_here and not reward.offload and (":" not in reward.type or reward.label in movable):
                yield Saving([section, "rewards", place, "offload"], False, True)


def remember(folder: RunFolder, saving: Saving, card_bytes: int | None) -> None:
    note = folder.read_notes().get(_NOTE) or {}
    earlier = note["savings"] if note and note["card_bytes"] == card_bytes else []
    folder.write_notes({_NOTE: {"card_bytes": card_bytes, "savings": [*earlier, saving]}})


def with_remembered_savings(stage: Stage, card_bytes: int | None) -> Stage:
    """They hold on a card of the same size, for the keys that the user has not changed since."""
    note = RunFolder(stage.output_dir).read_notes().get(_NOTE)
    taken = {}
    for path, old, new in note["savings"] if note and note["card_bytes"] == card_bytes else []:
        if dict(leaves(stage.model_dump())).get(tuple(path)) == old:
            taken[tuple(path)] = Saving(path, old, new)
            stage = taken[tuple(path)].applied_to(stage)
    if taken:
        log.info("memory ran out before, so this run has %s", ", ".join(map(str, taken.values())))
    return stage


def next_thing_to_try(stage: Stage) -> str:
    """Each of these changes the result, and so needs a new run."""
    if not stage.unet.lora and stage.trainer_settings.type != "textual_inversion":
        return "unet.lora, which trains far fewer weights"
    if not stage.model.quantize:
        return 'model.quantize "int8", or a smaller sample.size'
    return (
        "a smaller sample.size" if stage.model.quantize == "nf4" else 'model.quantize "nf4", or a smaller sample.size'
    )
