"""`train --trial`: a few updates of each stage in a scratch folder, and what they say of the whole run."""

import math
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from diffusion_rl import plugins
from diffusion_rl.commands.train import check_may_start, run_stages
from diffusion_rl.config.data import FolderConfig
from diffusion_rl.config.rewards import JpegConfig, RatingsConfig
from diffusion_rl.config.sections import ConsoleConfig
from diffusion_rl.config.stage import Config, Stage, Staged
from diffusion_rl.config.trainers import CriticConfig, RewardedSettings, SupervisedSettings
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.runs.checkpoints import shared_scratch
from diffusion_rl.runs.folder import training_plugin_folders
from diffusion_rl.trainers.sft import missing_numbers
from diffusion_rl.training.environment import explained_failures, launched
from diffusion_rl.training.stage import StageRun
from diffusion_rl.training.timetable import Event

_LEAST_TIMED_UPDATES = 2
_LOOKS: tuple[Event, ...] = ("preview", "evaluate", "watch")


@dataclass(frozen=True)
class Trial:
    """What one stage's trial measured."""

    name: str
    device: str
    precision: str
    peak_bytes: int
    """Of the process that needed the most."""
    seconds_of_rounds: float
    """The critic's, which come before its first update."""
    seconds_an_update: float
    updates: int
    """Those that the whole run has left."""
    seconds_a_look: float
    looks: int
    first_clip_fraction: float | None
    has_updated: bool
    """In fp16, updates are skipped until the loss scale has been found."""

    def __str__(self) -> str:
        training = self.updates * self.seconds_an_update
        looking = self.looks * self.seconds_a_look
        rows = {
            "peak memory": f"{self.peak_bytes / 2**30:.1f} GiB on the {self.device}, in {self.precision}",
            "an update": f"{self.seconds_an_update:.3g} s, with its share of rollouts and rewards",
            "the whole run": f"{_duration(training)} for {self.updates} updates",
            "previews": f"up to {_duration(looking)} more, for {self.looks} rounds of previews and evaluation",
        }
        if self.seconds_of_rounds:
            rows["rounds"] = f"{_duration(self.seconds_of_rounds)} more, to draw and score the pictures before training"
        if self.first_clip_fraction is not None:
            rows["clipped"] = f"{self.first_clip_fraction:.0%} of the first update's terms"
        if not self.has_updated:
            rows["note"] = "every update was skipped, so the peak leaves out the optimiser's state"
        lines = [f"{name + ':':<15}{value}" for name, value in rows.items()]
        return "\n".join([f"stage {self.name}", *lines] if self.name else lines)


def trial(config: Config, allow_pipe: bool = False) -> list[Trial]:
    """Take every step of a run, up to its export, without touching `output_dir`. The first process has the results."""
    trials: list[Trial] = []

    def try_stage(run: StageRun) -> None:
        (whole,) = (stage for stage in config.resolved_stages() if stage.name == run.config.name)
        if measured := _measure(run, _share_of_rounds(run.config, whole)):
            trials.append(measured)

    with plugins.searching(training_plugin_folders(config)), launched() as parallel, explained_failures():
        check_may_start(config, parallel, allow_pipe)
        with shared_scratch(Path(config.output_dir).resolve(), parallel.processes) as folder:
            stages = [_contained(stage, folder / f".class-{stage.name}") for stage in config.stages]
            alone = config if config.stages else _contained(config, folder / ".class")
            moved = alone.model_copy(update={"output_dir": str(folder), "stages": stages})
            run_stages(moved, parallel, resume=False, overwrite=False, run_stage=try_stage)
    return trials


def _contained(stage: Staged, class_folder: Path) -> Staged:
    """The stage, changed so that it writes nothing outside the trial's folder."""
    changes: dict[str, Any] = {"tracker": ConsoleConfig()}
    if isinstance(stage.data, FolderConfig):
        changes["data"] = stage.data.model_copy(update={"cache_dir": None})
    trainer = stage.trainer
    if isinstance(trainer, SupervisedSettings) and trainer.prior and missing_numbers(trainer.prior):
        few = min(trainer.prior.images, stage.train.batch_size)
        prior = trainer.prior.model_copy(update={"path": str(class_folder), "images": few})
        changes["trainer"] = trainer.model_copy(update={"prior": prior})
    if isinstance(trainer, CriticConfig):
        # Nobody is there to rate, so a file's size stands in.
        stand_in = JpegConfig(type="jpeg_compressibility", name="ratings")
        rewards = [stand_in if isinstance(reward, RatingsConfig) else reward for reward in trainer.rewards]
        two_rounds = {"first_scores": trainer.samples_per_epoch, "rounds": min(trainer.rounds, 1)}
        changes["trainer"] = trainer.model_copy(update={"rewards": rewards, "strength": 1.0, **two_rounds})
    return stage.model_copy(update=changes)


def _share_of_rounds(tried: Stage, whole: Stage) -> float | None:
    """The share of its rounds that a critic's trial takes. They all come before its first update."""
    if isinstance(tried.trainer, CriticConfig) and isinstance(whole.trainer, CriticConfig):
        return tried.trainer.planned_pictures / whole.trainer.planned_pictures
    return None


def _measure(run: StageRun, share_of_rounds: float | None) -> Trial | None:
    timetable, model = run.timetable, run.prepared.model
    first = run.checkpoint.step if run.checkpoint else 0
    intervals = [every for event in _LOOKS if (every := timetable.intervals.get(event))]
    looks = 2 + sum(math.ceil((timetable.total - first) / every) - 1 for every in intervals)
    # A rollout's time falls on its first update, so whole rollouts are timed.
    has_rollouts = run.config.trainer_settings.rolls_out and not share_of_rounds
    period = round(run.prepared.trainer.updates_per_epoch()) if has_rollouts else 1
    warm_up = period if period == 1 or run.config.train.compile else 0
    settings = run.config.trainer_settings
    if isinstance(settings, RewardedSettings) and settings.drift_budget:
        # So are whole periods between the budget's checks, after the first, in which it checks more often.
        period = warm_up = math.lcm(period, settings.drift_check_every)
    timetable.stop_at(min(timetable.total, first + warm_up + max(period, _LEAST_TIMED_UPDATES)))
    timetable.intervals.clear()  # which leaves a look at the start and one at the end

    started = time.perf_counter()
    run.run(is_trial=True)
    elapsed = time.perf_counter() - started
    peak = _peak_bytes(model.device, run.processes)
    rows = [row for row in run.folder.read_metrics() if "loss" in row and row["step"] > first]
    if not (run.processes.is_main and rows):
        return None

    before = run.checkpoint.index["state"]["progress"]["seconds"] if run.checkpoint else 0.0
    seconds = torch.tensor([before, *(row["seconds"] for row in rows)]).diff().tolist()
    steady = seconds[warm_up:] or seconds
    return Trial(
        name=run.config.name,
        device=model.device.type,
        precision=str(model.dtype).removeprefix("torch."),
        peak_bytes=peak,
        seconds_of_rounds=max(0.0, seconds[0] - fmean(steady)) / share_of_rounds if share_of_rounds else 0.0,
        seconds_an_update=fmean(steady),
        updates=timetable.total - first,
        seconds_a_look=(elapsed - sum(seconds)) / 2,
        looks=looks,
        first_clip_fraction=rows[0].get("clip_fraction"),
        has_updated=run.state.optimizer.updates_applied > 0,
    )


def _peak_bytes(device: torch.device, processes: Processes) -> int:
    """On a GPU, it is what torch's allocator took since the last stage. The driver needs some hundred MiB more."""
    if device.type == "cuda":
        own = torch.cuda.max_memory_reserved(device)
    elif device.type == "mps":
        own = torch.mps.driver_allocated_memory()
    elif sys.platform == "win32":
        import psutil

        own = psutil.Process().memory_info().peak_wset
    else:
        import resource

        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return max(processes.gather_objects(own))


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
