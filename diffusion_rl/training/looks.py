"""Looking at the model between updates: evaluation, the watch, the validation loss and previews."""

import math
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch

from diffusion_rl import redaction
from diffusion_rl.config.sections import WatchConfig
from diffusion_rl.config.stage import UNRANKED
from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.best import Row, choose_best, is_over_kid_limit, judge, looks_by_step
from diffusion_rl.evaluation.evaluator import Evaluator
from diffusion_rl.evaluation.probe import Probe, draw_previews
from diffusion_rl.evaluation.subject import UNRELATED_PROMPTS, SubjectWatch
from diffusion_rl.evaluation.watch import Findings, Watch, usual_seeds, watch_sampler
from diffusion_rl.functional.pictures import thumbnails
from diffusion_rl.io.images import to_pil
from diffusion_rl.models.editing import source_of, with_source
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.sampler import check_settings
from diffusion_rl.rewards.collection import Rewards
from diffusion_rl.runs.previews import captioned_grid
from diffusion_rl.trainers.base import Trainer, accumulate
from diffusion_rl.trainers.rewarded import RewardedTrainer
from diffusion_rl.trainers.sft import SupervisedTrainer
from diffusion_rl.training.recorder import Recorder
from diffusion_rl.training.timetable import Event, Timetable

log = redaction.logger(__name__)

_WATCH_SHARE_OF_TIME = 0.1
_WIDE_SHARE_OF_TIME = 0.25
_WIDE_IMAGES = 256
_REAL_PICTURES = 32
_WIDE_SEEDS = range(4, 33)


class Look(NamedTuple):
    scores: dict[str, float]
    is_best: bool


class Looks:
    """Every process calls every method. Building it checks the settings, and draws nothing."""

    def __init__(self, trainer: Trainer, timetable: Timetable, recorder: Recorder) -> None:
        self.trainer = trainer
        self.config = config = trainer.config
        self.processes = trainer.processes
        self.timetable = timetable
        self.recorder = recorder
        self._warned: set[str] = set()

        self.preview_inputs = _preview_inputs(trainer) if config.sample.previews else None
        self.evaluator = None
        if config.evaluate:
            self.evaluator = Evaluator(config, trainer.model, trainer.held_out, trainer.rewards, self.processes)
        self.watch: Watch | SubjectWatch | None = None
        if config.watch and isinstance(trainer, RewardedTrainer):
            self.watch = _usual_watch(trainer, config.watch)
            interval = config.watch.every_steps or watch_interval(self.watch, trainer, timetable.total)
            timetable.intervals["watch"] = interval
        if config.watch and isinstance(trainer, SupervisedTrainer):
            self.watch = _subject_watch(trainer, config.watch)
            timetable.intervals["watch"] = config.watch.every_steps
        is_ranked = isinstance(self.watch, Watch) or (self.evaluator and trainer.rewards) or trainer.validation()
        if config.exports_best and not is_ranked:
            raise InputError(UNRANKED)

    def set_references(self) -> None:
        """Draw what later looks are compared with. Call it while the model has its starting weights."""
        if self.evaluator:
            self.evaluator.set_reference()
        if self.watch:
            self.watch.set_reference()

    def notes(self) -> dict[str, Any]:
        """What reports and cards need to know of the looks."""
        return {
            "preview_prompts": self.preview_inputs.prompts if self.preview_inputs else [],
            "edits": self.trainer.model.edits,
            "evaluation": self.evaluator.method() if self.evaluator else {},
        }

    def look(self, step: int, due: set[Event]) -> Look:
        """Make the looks that are due, with the weights that the model has now."""
        scores: dict[str, float] = {}
        if self.evaluator and "evaluate" in due:
            scores |= _named("eval", self.evaluator.scores(step))
        if self.watch and "watch" in due:
            findings = self.watch.look(is_start=step == 0)
            self._publish(step, findings)
            scores |= _named("watch", findings.scores)
        if "validate" in due and (batches := self.trainer.validation()):
            scores |= _named("validation", self.processes.sum(accumulate(self.trainer, batches)))

        rows = [*self.recorder.looks, *self.recorder.as_looks([{"step": step, **scores}])]
        has_stopped = self.stop_if_over_limit(step, rows)
        is_best = False
        if scores and self.config.train.keep_best:
            is_best = choose_best(rows, [*self.recorder.kept_steps(), step]) == step
        may_be_exported = is_best and (self.config.exports_best or self.config.exports_only_sound_steps)
        if "preview" in due or has_stopped or may_be_exported:
            self._preview(step)
        return Look(scores, is_best)

    def is_unjudged(self, step: int) -> bool:
        return self.config.exports_only_sound_steps and step not in judge(self.recorder.looks)

    def stop_if_over_limit(self, step: int, rows: list[Row]) -> bool:
        """End the run at `step` if its KID is over `evaluate.max_drift`, and say whether it has ended."""
        evaluate = self.config.evaluate
        stops = bool(evaluate and evaluate.stop_on_drift) and is_over_kid_limit(looks_by_step(rows).get(step, {}))
        if stops:
            self.timetable.stop_at(step)
        return stops

    def wide_watch(self) -> Watch | None:
        """A watch with more prompts and seeds and no rewards, if the run is long enough to afford one."""
        trainer, watch = self.trainer, self.watch
        if not (isinstance(watch, Watch) and isinstance(trainer, RewardedTrainer)):
            return None
        sampler = watch.probe.sampler
        passes = _WIDE_SHARE_OF_TIME * self.timetable.last_step * _passes_per_update(trainer)
        images = min(_WIDE_IMAGES, int(passes / (2 * sampler.passes_for(sampler.steps))))  # the start's are drawn too
        if images <= len(watch):
            return None
        known = [*trainer.prompts.evaluation, *trainer.prompts.training]
        prompts = trainer.prompts.some(known, max(1, images // _WIDE_SEEDS[0]), "wide")
        seeds = max(_WIDE_SEEDS[0], min(images // len(prompts), _WIDE_SEEDS[-1]))
        return watch.unscored(prompts, seeds, "wide")

    def look_widely(self, wide: Watch, step: int) -> dict[str, float]:
        findings = wide.look()
        self._publish(step, findings, is_wide=True)
        return _named("wide", findings.scores | {"images": len(wide)})

    def _publish(self, step: int, findings: Findings, is_wide: bool = False) -> None:
        """Record each prompt's figures. A warning is logged when it starts to hold, and not again while it holds."""
        if self.processes.is_main:
            warnings = list(findings.warnings.values())
            if warnings or not is_wide:  # which has no rewards to show
                self.recorder.folder.append_look(step, {"prompts": findings.prompts, "warnings": warnings})
            for subject, warning in findings.warnings.items():
                if is_wide or subject not in self._warned:
                    log.warning("at step %d %s", step, warning)
        self._warned = set(findings.warnings)

    def _preview(self, step: int) -> None:
        inputs = self.preview_inputs
        if inputs is None:
            return
        images = draw_previews(self.trainer.model, self.config, inputs, self.processes)
        if self.processes.is_main:
            folder = self.recorder.folder
            folder.write_picture(folder.preview(step), *captioned_grid(images, inputs.prompts, inputs.images))
            self.recorder.tracker.log_images(step, to_pil(images), inputs.prompts)
            self._show_scored_pictures()

    def _show_scored_pictures(self) -> None:
        if isinstance(self.trainer, RewardedTrainer) and (shown := self.trainer.showcase.extremes()):
            captions = [f"{own.score:.4g}\n{own.prompt}".strip() for own in shown]
            folder = self.recorder.folder
            folder.write_picture(folder.scored, *captioned_grid(torch.stack([own.image for own in shown]), captions))


def _named(prefix: str, scores: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in scores.items()}


def _preview_inputs(trainer: Trainer) -> Inputs:
    count = trainer.config.sample.previews
    prompts = trainer.config.sample.preview_prompts
    if prompts and not trainer.model.edits:
        return Inputs(list(islice(cycle(prompts), count)))
    held_out = Inputs.joined(list(trainer.held_out(count)))
    if prompts:
        return Inputs(list(map(with_source, cycle(prompts), map(source_of, held_out.prompts))))
    return held_out


def _usual_watch(trainer: RewardedTrainer, settings: WatchConfig) -> Watch:
    config, model = trainer.config, trainer.model
    prompts = trainer.prompts.some(trainer.prompts.evaluation, settings.max_prompts, "watch")
    sampler = watch_sampler(settings, config.evaluation_sample)
    check_settings(model, sampler, "watch")
    seeds = usual_seeds(settings, len(prompts))
    probe = Probe.of(Inputs(prompts), seeds, sampler, (config.seed, "watch"), trainer.processes)
    watched = Rewards(settings.rewards, model.device)
    watched.check_prompts(prompts)
    watched.try_out(model.default_size, prompts[0])
    return Watch(model, trainer.start, probe, prompts, settings.min_variety, trainer.rewards, watched)


def _subject_watch(trainer: SupervisedTrainer, settings: WatchConfig) -> SubjectWatch | None:
    config, model = trainer.config, trainer.model
    if config.unet.architecture:
        return None
    if model.edits or not model.reads_text:
        settings.refuse(*WatchConfig.model_fields, because="the model does not draw from text alone")
        return None
    real = Inputs.joined(list(trainer.held_out(_REAL_PICTURES, "train")))
    assert real.images is not None
    known = trainer.subject_prompts()
    has_subject = known is not None or len(set(real.prompts)) == 1
    own, kind = known or (real.prompts[0], None)
    prompts = [own, *(prompt for prompt in (kind, *UNRELATED_PROMPTS) if prompt and prompt != own)]
    sampler = watch_sampler(settings, config.evaluation_sample)
    check_settings(model, sampler, "watch")
    seeds = usual_seeds(settings, len(prompts))
    probe = Probe.of(Inputs(prompts), seeds, sampler, (config.seed, "watch"), trainer.processes)
    return SubjectWatch(model, probe, prompts, thumbnails(real.images), has_subject)


def _passes_per_update(trainer: RewardedTrainer) -> float:
    return trainer.samples_per_update() * trainer.settings.passes_per_sample(trainer.config.training_sample)


def watch_interval(watch: Watch, trainer: RewardedTrainer, total_updates: int) -> int:
    """Updates between looks. It comes from a count of passes and not from the clock, so that a run repeats."""
    if trainer.asks_before_training and watch.trained.names:  # so every look adds to a fixed number of scores
        return math.ceil(total_updates / 2)
    sampler = watch.probe.sampler
    passes = len(watch) * sampler.passes_for(sampler.steps) / _passes_per_update(trainer)
    # Scoring may be the dearest part, so the rewards' queries are held to the same share.
    queries = len(watch) / trainer.samples_per_update() if watch.trained.names else 0
    affordable = max(passes, queries) / _WATCH_SHARE_OF_TIME
    # A run needs steps to fall back on: five, unless that adds over a quarter to its scores, and at least one.
    longest = min(max(total_updates / 5, 4 * queries), total_updates / 2)
    return math.ceil(min(affordable, longest))
