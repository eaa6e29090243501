"""Running one stage."""

import logging
from collections.abc import Callable

import torch

from diffusion_rl.config.root import as_json
from diffusion_rl.config.stage import Stage
from diffusion_rl.config.tracker import WandbConfig
from diffusion_rl.engine.checkpoints import Checkpoint
from diffusion_rl.engine.loop import Loop
from diffusion_rl.engine.optimizer import Optimizer
from diffusion_rl.engine.runtime import Runtime
from diffusion_rl.evaluation.monitor import Monitor
from diffusion_rl.evaluation.report import write_report
from diffusion_rl.models.base import DiffusionModel
from diffusion_rl.models.weights import Weights, is_token
from diffusion_rl.run.build import Start, build, configured_weights
from diffusion_rl.tracking.base import Tracker
from diffusion_rl.tracking.console import ConsoleTracker

log = logging.getLogger(__name__)


class StageRun:
    """Building it checks everything and writes nothing; `run` writes."""

    def __init__(self, config: Stage, start: Start | None, checkpoint: Checkpoint | None, runtime: Runtime) -> None:
        self.config, self.checkpoint, self.runtime = config, checkpoint, runtime

        def starting_weights(model: DiffusionModel) -> Weights:
            if checkpoint:
                return checkpoint.weights("start") or {}
            own = configured_weights(config, model)
            # Handed-on weights already hold, or have merged, any LoRA that came with the checkpoint.
            return {name: x for name, x in own.items() if is_token(name)} | start(model) if start else own

        self.built = build(config, starting_weights, runtime)
        trainer = self.built.trainer
        optimizer = Optimizer(
            self.built.parameters, config.train, runtime.processes, trainer.model.dtype == torch.float16
        )
        self.monitor = Monitor(config.evaluate, trainer) if config.evaluate else None
        self.loop = Loop(trainer, optimizer, self._tracker(), self.monitor)

    def _tracker(self) -> Tracker:
        if not self.runtime.processes.is_main:
            return Tracker()
        assert self.config.trainer is not None
        console = ConsoleTracker(self.config.name or self.config.trainer.type)
        if not isinstance(settings := self.config.tracker, WandbConfig):
            return console
        from diffusion_rl.tracking.wandb import WandbTracker  # slow to import

        return WandbTracker(settings, self.config, console if settings.console else Tracker())

    def run(self, write_whole_report: Callable[[], object]) -> None:
        loop, model = self.loop, self.built.trainer.model
        log.info(
            "%s: training %s parameters for %d updates on %d x %s in %s",
            self.config.name or self.config.output_dir,
            f"{sum(x.numel() for x in self.built.parameters.values()):,}",
            loop.timetable.total,
            self.runtime.processes.count,
            model.device.type,
            str(model.dtype).removeprefix("torch."),
        )
        if self.monitor:
            self.monitor.set_reference()
        if self.checkpoint:
            loop.restore(self.checkpoint)
            log.info("resuming from %s", self.checkpoint.path)
        self.runtime.processes.wait()
        if self.runtime.processes.is_main:
            self._prepare_folder()
        self.built.start.clear()  # it is on disk now

        def report() -> None:
            write_report(loop.folder)
            if self.config.name:
                write_whole_report()

        loop.run(report)

    def _prepare_folder(self) -> None:
        loop, step = self.loop, self.checkpoint.step if self.checkpoint else -1
        loop.folder.write_config(as_json(self.config))
        loop.folder.rewind(step)
        loop.checkpoints.set_aside_after(step)
        if self.checkpoint:
            loop.checkpoints.adopt(self.checkpoint)
        else:
            loop.checkpoints.save_start(self.built.start)
        notes = {
            "preview_prompts": loop.previews.prompts if loop.previews else [],
            "preview_has_real_images": bool(loop.previews and loop.previews.images is not None),
            "evaluation": self.monitor.method() if self.monitor else {},
        }
        loop.folder.write_notes(notes)
