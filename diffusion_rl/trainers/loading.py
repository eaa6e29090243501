"""From the `trainer` section to a trainer class and its settings."""

import inspect
from typing import get_args

from pydantic import BaseModel

from diffusion_rl import plugins
from diffusion_rl.config.loading import validate
from diffusion_rl.config.messages import nearest
from diffusion_rl.config.trainer import CustomTrainerConfig, TrainerConfig
from diffusion_rl.errors import InputError
from diffusion_rl.trainers.base import Trainer
from diffusion_rl.trainers.ddpo import DDPOTrainer
from diffusion_rl.trainers.sft import SFTTrainer
from diffusion_rl.trainers.textual_inversion import TextualInversionTrainer

_BUILT_IN: dict[str, type[Trainer]] = {
    "ddpo": DDPOTrainer,
    "sft": SFTTrainer,
    "textual_inversion": TextualInversionTrainer,
}


def find_trainer(config: TrainerConfig) -> tuple[type[Trainer], BaseModel]:
    if not isinstance(config, CustomTrainerConfig):
        return _BUILT_IN[config.type], config
    found = plugins.find(config.type)
    if not (isinstance(found, type) and issubclass(found, Trainer)):
        raise InputError(f"trainer.type: {config.type} is not a subclass of diffusion_rl.Trainer")
    if inspect.isabstract(found):
        raise InputError(f"trainer.type: {config.type} lacks {', '.join(sorted(found.__abstractmethods__))}")
    raw, fields = dict(config.model_extra or {}), found.Settings.model_fields
    known = {*fields, *(field.alias for field in fields.values() if field.alias)}
    for name in raw.keys() - known:  # even if its own model would ignore them
        raise InputError(f"{config.type}: trainer.{name}: unknown key{nearest(name, known)}")
    if "type" in fields:  # it extends a built-in trainer's settings
        raw["type"] = next(iter(get_args(fields["type"].annotation)), config.type)
    return found, validate(found.Settings, raw, config.type, prefix="trainer")
