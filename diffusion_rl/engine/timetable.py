"""The run's length and what is due when, all in updates."""

import math
from collections.abc import Callable

from diffusion_rl.config.stage import Stage
from diffusion_rl.functional.rates import lr_factor
from diffusion_rl.trainers.base import Trainer

_ROUNDING = 1e-9


class Timetable:
    def __init__(self, config: Stage, trainer: Trainer) -> None:
        train, evaluate = config.train, config.evaluate

        def updates(steps: float | None, epochs: float | None) -> float | None:
            # An epoch's length is asked for only when needed, because shards would have to be counted.
            return steps if steps is not None or epochs is None else epochs * trainer.updates_per_epoch()

        self.total = math.ceil((updates(train.max_steps, train.epochs) or 0) - _ROUNDING)
        by_samples = train.save_every_samples and train.save_every_samples / trainer.samples_per_update()
        self.intervals = {
            "save": updates(train.save_every_steps or by_samples, train.save_every_epochs) or 100,
            "preview": updates(train.preview_every_steps, train.preview_every_epochs) or math.ceil(self.total / 5),
            "validate": updates(train.validate_every_steps, train.validate_every_epochs) or 100,
            "evaluate": evaluate and updates(evaluate.every_steps, evaluate.every_epochs),
            "snapshot": updates(train.export_every_steps, train.export_every_epochs),
        }
        schedule = train.lr_schedule
        warmup = updates(schedule.warmup_steps, schedule.warmup_epochs)
        warmup = round(self.total / 10 * (schedule.type == "one_cycle") if warmup is None else warmup)
        shape = schedule.model_dump(exclude={"warmup_steps", "warmup_epochs"})
        self.lr: Callable[[int], float] = lambda step: train.lr * lr_factor(step, self.total, warmup, **shape)

    def due(self, event: str, step: int) -> bool:
        """Whether update number `step` completed one of the event's intervals."""
        every = self.intervals[event]
        return bool(every and int(step / every + _ROUNDING) > int((step - 1) / every + _ROUNDING))
