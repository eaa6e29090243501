"""From the `trainer` section to a trainer class and its settings."""

import inspect
from typing import NamedTuple, get_args

from pydantic import BaseModel

from diffusion_rl import plugins
from diffusion_rl.config.loading import validate
from diffusion_rl.config.messages import nearest
from diffusion_rl.config.trainers.base import TrainerSettings
from diffusion_rl.errors import InputError
from diffusion_rl.trainers.base import Trainer


class FoundTrainer(NamedTuple):
    kind: type[Trainer]
    settings: BaseModel


def find_trainer(config: TrainerSettings) -> FoundTrainer:
    kind = plugins.find(config.reference)
    if not (isinstance(kind, type) and issubclass(kind, Trainer)):
        raise InputError(f"trainer.type: {config.type} is not a subclass of diffusion_rl.Trainer")
    if inspect.isabstract(kind):
        raise InputError(f"trainer.type: {config.type} lacks {', '.join(sorted(kind.__abstractmethods__))}")
    if config.model_extra is None:  # a built-in trainer's keys are already validated
        return FoundTrainer(kind, config)
    return FoundTrainer(kind, _plugin_settings(kind.Settings, config.type, dict(config.model_extra)))


def _plugin_settings(model: type[BaseModel], name: str, raw: dict[str, object]) -> BaseModel:
    fields = model.model_fields
    known = {*fields, *(field.alias for field in fields.values() if field.alias)}
    for key in raw:
        if key not in known:  # even if its own model would ignore it
            raise InputError(f"{name}: trainer.{key}: unknown key{nearest(key, known)}")
    if "type" in fields:  # it extends a built-in trainer's settings
        literals = get_args(fields["type"].annotation)
        raw["type"] = literals[0] if literals else name
    return validate(model, raw, name, prefix="trainer")
