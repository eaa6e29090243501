"""What a run hands over: snapshots on a schedule, and at the end the step that `choose_export` names."""

import shlex
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from diffusion_rl.config.stage import Stage
from diffusion_rl.errors import RunError
from diffusion_rl.evaluation.best import choose_export, judge, looks_by_step
from diffusion_rl.models.weights.trainable import WeightCopy
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.runs.checkpoints import Checkpoint, TrainedWeights, shared_scratch
from diffusion_rl.runs.export.card import write_card
from diffusion_rl.runs.export.files import write_export
from diffusion_rl.runs.previews import read_samples, write_before_and_after
from diffusion_rl.training.looks import Looks
from diffusion_rl.training.recorder import Recorder
from diffusion_rl.training.state import TrainingState


@dataclass
class Exports:
    """Every process calls every method, and the first one writes."""

    config: Stage
    state: TrainingState
    looks: Looks
    recorder: Recorder
    processes: Processes
    is_trial: bool = False
    """A trial is too short to judge, and exports its last step to see that exporting works."""

    def snapshot(self) -> None:
        self.state.check_health()
        step = self.state.progress.step
        sharded, whole = self.state.weights(), self.state.optimizer.parallel.whole_weights
        with shared_scratch(self.recorder.folder.export, self.processes) as spare:
            raw = whole(sharded.raw, spare / "raw.safetensors")
            average = whole(sharded.average, spare / "average.safetensors") if sharded.average else None
            if self.processes.is_main:
                self._write(self.recorder.folder.snapshot(step), TrainedWeights(raw, average), step)

    def hand_over(self) -> None:
        """Export the run's result, and delete the checkpoints that were kept only in case it had collapsed."""
        step = self.state.progress.step if self.is_trial else self._choose()
        if step is None:
            raise RunError(self._nothing_to_export())
        if self.processes.is_main:
            self.recorder.checkpoints.rotate(self.config.train.keep_checkpoints, also=step)
            self._write(self.recorder.folder.export, self._saved_weights(step), step)
            write_before_and_after(self.recorder.folder, step)

    def _choose(self) -> int | None:
        """The watch draws few pictures, so a step is exported only once a wider look has found no collapse either."""
        self.state.trainer.check_result()
        recorder = self.recorder
        kept = recorder.kept_steps()
        wide_watch = cache(self.looks.wide_watch)
        while step := choose_export(recorder.looks, kept, self.config):
            was_looked_at = "wide/collapsed_prompts" in looks_by_step(recorder.looks).get(step, {})
            if was_looked_at or not self.config.exports_only_sound_steps or not (wide := wide_watch()):
                break
            weights = WeightCopy(self.state.optimizer.named, offload=True)
            weights.load(self._saved_weights(step).result)
            with weights.active():
                scores = self.looks.look_widely(wide, step)
            recorder.log(replace(self.state.progress, step=step), scores)
        return step

    def _saved_weights(self, step: int) -> TrainedWeights:
        path = self.recorder.checkpoints.path(step)
        return Checkpoint.open(path, verify=self.processes.is_main).trained_weights()

    def _nothing_to_export(self) -> str:
        last = self.state.progress.step
        verdict = judge(self.recorder.looks).get(last)
        fault = verdict.fault if verdict and verdict.fault else "cannot be ranked"
        remedy = "a lower trainer.drift_budget" if self.config.drift_budget else "trainer.drift_budget 0.5"
        folder = self.recorder.folder
        command = f"diffusion-rl export {shlex.quote(str(folder.path))} --step {last} --output DIR"
        return (
            f"nothing was exported: the last step, {last}, {fault}, and no kept step is both sound and better than "
            f"the start. Look at {folder.report}, and try {remedy}, a lower train.lr or a shorter run. To get the "
            f"last step all the same, run: {command}"
        )

    def _write(self, folder: Path, weights: TrainedWeights, step: int) -> None:
        raw = weights.raw if self.config.train.ema else None
        delta = self.recorder.checkpoints.start() | weights.result
        run, model = self.recorder.folder, self.state.trainer.model
        with run.ledger.writing(folder) as partial:
            write_export(partial, run, self.config, model, delta, step, raw)
            write_card(partial, self.config, model, delta, self.recorder.looks, read_samples(run.preview(step)))
