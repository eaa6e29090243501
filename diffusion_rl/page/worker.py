"""The worker: it owns the loaded model, draws for the page, and makes a LoRA whenever one is asked for."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from diffusion_rl import redaction
from diffusion_rl.config.data import PromptsConfig
from diffusion_rl.config.stage import Stage
from diffusion_rl.critic.features import Recipe
from diffusion_rl.critic.steering import Steering
from diffusion_rl.errors import ChangedError, InputError, RunError, is_out_of_memory
from diffusion_rl.functional.randomness import generators_for
from diffusion_rl.io.files import atomic
from diffusion_rl.models.loading import will_read_text
from diffusion_rl.models.weights.files import KOHYA_FILE, LORA_FILE
from diffusion_rl.models.weights.trainable import WeightCopy
from diffusion_rl.page.board import LORA_INDEX, LORAS, Board, Lora
from diffusion_rl.page.drawing import TRIAL_SEEDS, Drawer
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.parallel.signals import Stopped, handling_signals, interruptible, was_stopped
from diffusion_rl.runs.changes import check_resumable
from diffusion_rl.runs.results import latest_checkpoint, result_checkpoint
from diffusion_rl.trainers.critic import CriticTrainer
from diffusion_rl.training.environment import explained_failures
from diffusion_rl.training.stage import StageRun

log = redaction.logger(__name__)

_SECONDS_ASLEEP = 0.25


def open_board(board: Board, stage: Stage) -> None:
    """Let the person type prompts and bring examples while the model loads."""
    prompts = stage.data.prompts if isinstance(stage.data, PromptsConfig) else []
    board.open(Path(stage.output_dir), prompts, getattr(stage.trainer, "strength", None), will_read_text(stage))
    board.say(f"Loading {stage.model.pretrained or 'the model'}")


class Worker:
    """Every process has one. The first has the board and draws, and all make the LoRAs together."""

    def __init__(self, loaded: StageRun, board: Board | None) -> None:
        assert isinstance(loaded.prepared.trainer, CriticTrainer)
        self.loaded = loaded
        self.trainer = loaded.prepared.trainer
        self.folder = loaded.folder
        self.processes = loaded.processes
        self.board = board or Board("")
        self.is_stuck = False

    def run(self) -> None:
        """Work until the person is done."""
        self.trainer.begin()
        if self.processes.is_main:
            self._introduce_model()
        try:
            with handling_signals():
                while (order := self._next_order()) != "done":
                    if order:
                        self._make_lora(**order)
        except (Stopped, RunError) as error:
            if not was_stopped(error):
                raise
            raise RunError(f"stopped. Every rating is saved; go on with `{self.folder.resume_command}`") from error
        if self.loaded.config.name and not self.folder.export.exists():
            raise RunError(f"stage {self.loaded.config.name} made no LoRA; go on with `{self.folder.resume_command}`")

    def _introduce_model(self) -> None:
        board = self.board
        self.drawer = Drawer(board, self.trainer)
        if not board.takes_prompts:
            with board.changing():
                board.given_prompts = self.trainer.prompts.training
        if self.folder.export.exists() and not board.loras:  # which the next LoRA would replace
            with self._showing_failures("The earlier export could not be kept"):
                self._keep(None, board.rating_count, {})

    def _next_order(self) -> Any:
        """Work for a moment. The answer is also how the other processes know that this one is alive."""
        with interruptible():
            return self.processes.from_main(self._work() if self.processes.is_main else None)

    def _work(self) -> Any:
        board = self.board
        if board.making:
            return {"strength": board.making.strength, "prompts": board.prompts if board.takes_prompts else None}
        if board.is_done:
            return "done"
        if board.was_touched.is_set():
            board.was_touched.clear()
            self.is_stuck = False
        if not self.is_stuck:
            self.is_stuck = True  # so that what has failed is tried again only after the next click
            with self._showing_failures("Drawing failed"):
                has_worked = self.drawer.work()
                self.is_stuck = False
                if has_worked:
                    return None
        board.say("Waiting for you")
        board.was_touched.wait(_SECONDS_ASLEEP)
        return None

    @contextmanager
    def _showing_failures(self, what: str) -> Iterator[None]:
        try:
            with explained_failures():
                yield
        except Exception as error:
            if was_stopped(error):
                raise
            if error.__cause__ and is_out_of_memory(error.__cause__) and self.loaded.savings(in_a_micro_batch=True):
                self.board.say("Loading the model again, with settings that need less memory")
                raise error.__cause__ from None
            is_explained = isinstance(error, InputError | RunError)
            log.warning("%s: %s", what, error if is_explained else traceback.format_exc())
            with self.board.changing():
                self.board.problem = redaction.redact(f"{what}: {error}".replace("`", ""))

    def _make_lora(self, strength: float, prompts: list[str] | None) -> None:
        board, stage = self.board, self.loaded.config
        board.say("Making the LoRA")
        stage = stage.with_value("trainer.strength", strength)
        with self._showing_failures("The LoRA could not be made"):
            if prompts == []:
                raise InputError("there is no prompt to train on")
            if prompts and self.trainer.model.reads_text:
                stage = stage.model_copy(update={"data": PromptsConfig(type="prompts", prompts=prompts)})
            run = self._run_of(stage)
            if self.processes.is_main:
                ratings = board.rating_count
                self._show_progress_of(run)
            try:
                run.run()
            finally:
                self.trainer.start.write_to_parameters()
            if self.processes.is_main:
                with interruptible():
                    self._keep(strength, ratings, self._comparison(run, strength))
        with board.changing():
            board.making = None

    def _run_of(self, stage: Stage) -> StageRun:
        """One that was broken off goes on, if nothing has changed since. Any other starts afresh."""
        loaded, parallel = self.loaded.prepared, self.loaded.parallel
        is_finished = self.folder.read_notes().get("status") == "finished"
        checkpoint = None if is_finished else latest_checkpoint(self.folder.path)
        if checkpoint and checkpoint.config().trainer == stage.trainer:
            with suppress(ChangedError):
                check_resumable(checkpoint, stage, stage.trainer_settings)
                return StageRun(stage, None, checkpoint, parallel, loaded)
        return StageRun(stage, None, None, parallel, loaded)

    def _show_progress_of(self, run: StageRun) -> None:
        """The looks and the export at the end take about as long as what came before the first update."""
        board, making, total = self.board, self.board.making, run.timetable.total
        assert making
        started = time.monotonic()
        times: list[float] = []

        def on_update(step: int) -> None:
            times.append(time.monotonic())
            with board.changing():
                making.step, making.total = step, total
                if len(times) > 1:
                    pace = (times[-1] - times[0]) / (len(times) - 1)
                    making.seconds_left = pace * (total - step) + times[0] - started

        run.recorder.on_update = on_update

    def _comparison(self, run: StageRun, strength: float) -> dict[str, Any]:
        """The same seeds from the starting model, from the guide and from the exported weights."""
        trainer, trial, drawer = run.prepared.trainer, self.board.trial, self.drawer
        assert isinstance(trainer, CriticTrainer)
        prompts = list(islice(cycle([trial.prompt] if trial else trainer.prompts.training), TRIAL_SEEDS))
        exported = WeightCopy(trainer.start.parameters, offload=True)
        exported.load(result_checkpoint(self.folder.path).trained_weights().result)
        trained = Steering(trainer.model, exported, trainer.config, Processes(), Recipe())
        critic = trainer.taste.critic if trainer.taste else None
        ways = {"start": (drawer.steering, None), "guide": (drawer.steering, critic), "lora": (trained, None)}
        pictures = {}
        for kind, (steering, own_critic) in ways.items():
            for row, prompt in enumerate(prompts):
                latents = steering.draw([prompt], generators_for([row], steering.seed, "trial"), own_critic, strength)
                (pictures[f"{kind}-{row}.png"],) = drawer.as_files(latents)
        return {"prompts": prompts, "pictures": pictures}

    def _keep(self, strength: float | None, ratings: int, comparison: dict[str, Any]) -> None:
        """Give the export a folder of its own, which no run replaces or deletes."""
        shelf, export = self.folder.path / LORAS, self.folder.export
        number = 1 + max((int(path.name) for path in shelf.glob("*") if path.name.isdecimal()), default=0)
        file = next((name for name in (KOHYA_FILE, LORA_FILE) if (export / name).exists()), None)
        lora = Lora(number=number, strength=strength, ratings=ratings, file=file, prompts=comparison.get("prompts", []))
        with atomic(shelf / str(number)) as partial:
            self.folder.ledger.link_files(export, partial)
            (partial / "compared").mkdir()
            for name, picture in comparison.get("pictures", {}).items():
                (partial / "compared" / name).write_bytes(picture)
            (partial / LORA_INDEX).write_text(lora.model_dump_json(indent=1), "utf-8")
        log.info("LoRA %d is kept in %s", number, shelf / str(number))
        with self.board.changing():
            self.board.loras.append(lora)
