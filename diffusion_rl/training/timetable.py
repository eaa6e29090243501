"""The run's length, its learning rate and what is due when, all in updates."""

import math
from typing import Literal

from diffusion_rl.config.stage import Stage
from diffusion_rl.functional.rates import lr_factor
from diffusion_rl.models.weights.delta import trained_weights
from diffusion_rl.trainers.base import Trainer

Event = Literal["save", "preview", "validate", "evaluate", "watch", "snapshot"]

LOOKS: tuple[Event, ...] = ("preview", "validate", "evaluate", "watch")

_ROUNDING = 1e-9
_USUAL_INTERVAL = 100
_MOST_KEPT_PREVIEWS, _LARGEST_KEPT_BYTES = 10, 2**30


class Timetable:
    def __init__(self, config: Stage, trainer: Trainer) -> None:
        self.train = train = config.train

        def updates(steps: float | None, epochs: float | None) -> float | None:
            # An epoch's length is asked for only when needed, because shards would have to be counted.
            if steps is None and epochs is not None:
                return epochs * trainer.updates_per_epoch()
            return steps

        self.total = math.ceil((updates(train.max_steps, train.epochs) or 0) - _ROUNDING)
        self.last_step = self.total
        self.saves_its_start = trainer.asks_before_training

        save_every = updates(train.save_every_steps, train.save_every_epochs)
        if train.save_every_samples:
            save_every = train.save_every_samples / trainer.samples_per_update()
        self.saves_by_the_clock = save_every is None
        self.intervals: dict[Event, float | None] = {
            "save": save_every or _USUAL_INTERVAL,
            "validate": updates(train.validate_every_steps, train.validate_every_epochs) or _USUAL_INTERVAL,
            "snapshot": updates(train.export_every_steps, train.export_every_epochs),
        }
        if config.sample.previews:
            preview_every = updates(train.preview_every_steps, train.preview_every_epochs)
            self.intervals["preview"] = preview_every or math.ceil(self.total / 5)
        previews = self.total / (self.intervals.get("preview") or math.inf)
        trained_bytes = sum(weight.nbytes for weight in trained_weights(trainer.model).values())
        is_affordable = previews <= _MOST_KEPT_PREVIEWS and trained_bytes <= _LARGEST_KEPT_BYTES
        self.keeps_previewed_steps = train.keep_checkpoints is None and is_affordable
        if config.evaluate:
            self.intervals["evaluate"] = updates(config.evaluate.every_steps, config.evaluate.every_epochs)

        warmup = updates(train.lr_schedule.warmup_steps, train.lr_schedule.warmup_epochs)
        if warmup is None:
            warmup = self.total / 10 if train.lr_schedule.type == "one_cycle" else 0
        self.warmup = round(warmup)

    def stop_at(self, step: int) -> None:
        """End the run early. The learning rate keeps the schedule of the whole length."""
        self.last_step = step

    def lr(self, step: int) -> float:
        shape = self.train.lr_schedule.model_dump(exclude={"warmup_steps", "warmup_epochs"})
        return self.train.lr * lr_factor(step, self.total, self.warmup, **shape)

    def is_due(self, event: Event, step: int) -> bool:
        """Whether update number `step` completed one of the event's intervals."""
        every = self.intervals.get(event)
        if not every or step == 0:
            return False
        return int(step / every + _ROUNDING) > int((step - 1) / every + _ROUNDING)

    def due(self, step: int) -> set[Event]:
        """The events that follow update number `step`. Every kind of look is also due at the start and at the end."""
        events = {event for event in self.intervals if self.is_due(event, step)}
        if step == 0 or step >= self.last_step:
            events.update(LOOKS)
        if step == 0 and self.saves_its_start:
            events.add("save")
        if "evaluate" in events:  # so that a step that the evaluation favours is checked for collapse
            events.add("watch")
        return events
