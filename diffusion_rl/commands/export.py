"""`diffusion-rl export`: any kept checkpoint of a run, or a blend of it with its start, as an export folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import starmap, zip_longest
from pathlib import Path
from typing import Literal

from diffusion_rl import redaction
from diffusion_rl.config.loading import load_config, overridden
from diffusion_rl.config.public import remember_origin
from diffusion_rl.config.stage import Config, as_json
from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.best import with_kid_limit
from diffusion_rl.evaluation.probe import draw_previews
from diffusion_rl.io.files import files_under, rename, scratch
from diffusion_rl.io.hub import check_repository_name, upload
from diffusion_rl.io.images import enlarged
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.loading import check_base, load_model
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.delta import LORA_ALPHA, Weights, apply_delta, blend, lora_factors, named_weights
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.parallel.strategy import Parallel
from diffusion_rl.runs import layout
from diffusion_rl.runs.checkpoints import Checkpoint, Checkpoints
from diffusion_rl.runs.export.card import write_card
from diffusion_rl.runs.export.files import write_export
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.runs.inputs import is_read_with, is_where_a_run_writes, picture_folders
from diffusion_rl.runs.previews import Sample, read_samples
from diffusion_rl.runs.results import chosen_checkpoint, delta_at, is_export
from diffusion_rl.training.build import place_model
from diffusion_rl.training.environment import explained_failures, launched

log = redaction.logger(__name__)


_SETTABLE = (
    "model.pretrained",
    "model.config",
    "model.vae",
    "model.loras",
    "sample.previews",
    "unet.lora.kohya_export",
)


@dataclass(frozen=True)
class ExportRequest:
    run: Path
    output: Path
    step: int | Literal["best"] | None
    scale: float
    repository: str | None
    public: bool
    overrides: Sequence[str]


def export(request: ExportRequest) -> str:
    """Write the export, and return its folder, or its address if it was uploaded."""
    if is_export(request.run):
        raise InputError(f"{request.run} is an export already; give the run's folder, which has the checkpoints")
    if request.repository is not None:
        check_repository_name(request.repository)
    elif request.public:
        raise InputError("--public has no effect without --push")
    with launched() as parallel, explained_failures():
        checkpoint = chosen_checkpoint(request.run, request.step)
        run = _run_around(checkpoint.path)
        check_output(request.output)
        _check_is_outside_the_data(request.output, RunFolder(request.run), checkpoint)
        files = _write(request, checkpoint, run, parallel)
    log.info("exported step %d to %s", checkpoint.step, request.output)
    if request.repository is None:
        return str(request.output)
    return upload(
        request.output, files, request.repository, f"Add the export of step {checkpoint.step}", request.public
    )


def _run_around(checkpoint: Path) -> RunFolder:
    """A run's `checkpoints` may be a link to another disk, and a checkpoint may be named by a link."""
    is_named_in_its_run = checkpoint.parent.name == "checkpoints"
    return RunFolder(checkpoint.parents[1].resolve() if is_named_in_its_run else checkpoint.resolve().parents[1])


def check_output(output: Path) -> None:
    """The folder may hold other files, but none that an export would replace or that would be taken for its own."""
    if any(part.is_file() for part in (output, *output.parents)):
        raise InputError(f"--output {output}: this must be a folder, and a file is in its way")
    runs = [run for run in map(RunFolder, [output.resolve(), *output.resolve().parents]) if run.is_a_run]
    if is_where_a_run_writes(output, runs) or output.resolve() in [run.path for run in runs]:
        raise InputError(f"--output {output}: the run writes its own files there; choose another folder")
    for path in sorted(output.glob("*")):
        if layout.is_export_name(path.name):
            raise InputError(f"--output {output}: it holds {path.name}, which is not replaced; choose another folder")


def _check_is_outside_the_data(output: Path, run: RunFolder, checkpoint: Checkpoint) -> None:
    stages = load_config(run.config).resolved_stages() if run.stages() else [checkpoint.config()]
    for key, folder in [place for stage in stages for place in picture_folders(stage)]:
        if is_read_with(output, folder):
            raise InputError(f"--output {output}: it is inside {key}, so the card's pictures would be trained on")


def _write(request: ExportRequest, checkpoint: Checkpoint, run: RunFolder, parallel: Parallel) -> list[str]:
    """Return the names of the files that were written."""
    config = _overridden(checkpoint.config(), request.overrides)
    model = load_model(config)
    check_base(checkpoint.fingerprints, model, str(checkpoint.path))
    start = checkpoint.start()
    delta = delta_at(checkpoint, request.scale, model)
    raw = None
    if config.train.ema:
        raw = blend(named_weights(model), start, checkpoint.trained_weights().raw, request.scale)
    config = _with_lora_shape(config, start, delta)

    # A checkpoint that was set aside belongs to another history than the run's metrics and previews.
    is_recorded = checkpoint.path.resolve() == Checkpoints(run.checkpoints).path(checkpoint.step).resolve()
    metrics = with_kid_limit(run.read_metrics(), config.max_kid) if is_recorded else []
    if run.read_notes().get("edits"):
        model.start_editing()
    samples = []
    if config.sample.previews:
        previewed = read_samples(run.preview(checkpoint.step)) if is_recorded and request.scale == 1 else []
        samples = previewed or _draw_samples(model, config, delta, run, parallel)

    _make_folder(request.output)
    with scratch(request.output / "export") as partial:
        write_export(partial, run, config, model, delta, checkpoint.step, raw, request.scale)
        write_card(partial, config, model, delta, metrics, samples)
        remember_origin(partial, as_json(config))
        check_output(request.output)  # again, because writing may have taken minutes
        return move_in(partial, request.output)


def _overridden(config: Config, overrides: Sequence[str]) -> Config:
    for assignment in overrides:
        key = assignment.partition("=")[0]
        if key.startswith("unet.lora") and not config.unet.lora:
            raise InputError(f"--set {key}: this run has no unet.lora")
        if key == "model.pretrained" and config.unet.architecture:
            raise InputError(f"--set {key}: this run has no base model")
    return overridden(config, overrides, _SETTABLE, "exporting")


def _with_lora_shape(config: Config, start: Weights, delta: Weights) -> Config:
    """The export's config describes its own LoRA, whose rank and alpha a blend may have doubled."""
    lora = config.unet.lora
    if lora is None or delta[LORA_ALPHA] == start[LORA_ALPHA]:
        return config
    factors = next(iter(lora_factors(delta).values()))
    first = next(iter(factors.values()))
    doubled = lora.model_copy(update={"rank": first.rank, "alpha": first.alpha if lora.alpha else None})
    return config.with_value("unet.lora", doubled)


def _draw_samples(
    model: DiffusionModel, config: Config, delta: Weights, run: RunFolder, parallel: Parallel
) -> list[Sample]:
    """Draw the first previews again, from the weights that are exported."""
    prompts = run.read_notes().get("preview_prompts", [])[: min(config.sample.previews, len(layout.CARD_PICTURES))]
    if not prompts or model.embedding_dim:  # a cascade's previews are drawn from the training data
        return []
    sources: list[Sample] = []
    if model.edits:
        sources = read_samples(run.preview(0), "source")[: len(prompts)]
        if not (sources and config.sample.publish_sources):
            return []
        prompts = [source.request(model.default_size) for source in sources]
    log.info("drawing %d pictures for the model card; --set sample.previews=0 leaves them out", len(prompts))
    apply_delta(model, delta)
    place_model(model, config, parallel)
    images = draw_previews(model, config, Inputs(prompts), Processes())
    return list(starmap(Sample, zip_longest(prompts, enlarged(images), [own.image for own in sources])))


def _make_folder(output: Path) -> None:
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--output {output}: cannot make this folder: {error.strerror}") from None
    if not os.access(output, os.W_OK):
        raise InputError(f"--output {output}: cannot write in this folder")


def move_in(partial: Path, output: Path) -> list[str]:
    names = []
    usual_mode = partial.stat().st_mode & 0o666
    for file in files_under(partial):
        file.chmod(usual_mode)  # safetensors makes files that only their owner can read
        names.append(file.relative_to(partial).as_posix())
    for entry in sorted(partial.iterdir(), key=layout.is_index):  # the manifest comes last, and marks it complete
        rename(entry, output / entry.name)
    return names
