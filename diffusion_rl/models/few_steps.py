"""Models that were distilled to a few steps: recognising them, and which settings keep them so."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from diffusion_rl import redaction
from diffusion_rl.config.base import EXPORT_MANIFEST, is_safetensors
from diffusion_rl.config.parsing import read_json
from diffusion_rl.config.sections import Sections
from diffusion_rl.config.stage import Staged
from diffusion_rl.errors import InputError
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.schedulers import CONSISTENCY, EULER, is_flow
from diffusion_rl.models.source import Source, read_header
from diffusion_rl.models.weights.files import OUR_MARK, lora_files

log = redaction.logger(__name__)

AnySections = TypeVar("AnySections", bound=Sections)

_USUAL_STEPS, _Z_IMAGE_STEPS = 4, 8
_Z_IMAGE_TURBO_SHIFT = 3.0  # the base model's is 6
_MOST_GUIDANCE = 2.0


class Distillation(NamedTuple):
    """How its makers draw with a distilled model."""

    steps: int = _USUAL_STEPS
    sampler: str | None = None
    timesteps: list[float] | None = None
    shift: float | None = None


# By their makers' names, in lower case and with spaces between the words. A group holds the steps.
_PUBLISHED = {
    r"^sdxl lightning ([248]) step": Distillation(sampler="euler"),
    r"^dmd 2 sdxl 4 step": Distillation(4, "lcm", [999, 749, 499, 249]),
    r"^dmd 2 sdxl 1 step": Distillation(1, "lcm", [399]),
    r"^hyper sd(?:xl| 15) ([248]) steps lora": Distillation(sampler="ddim"),
    r"^lcm lora (?:sd|ssd)": Distillation(sampler="lcm"),
    r"^qwen image (?:edit )?(?:\d+ )?lightning ([48]) steps": Distillation(shift=3.0),
    r"^sd ?xl turbo": Distillation(sampler="euler_a"),
    r"^sd turbo": Distillation(sampler="euler"),
    r"^(?:stable diffusion|sd) 3 5 large turbo": Distillation(),
}
_SUSPECT = re.compile(r"\b(turbo|lightning|hyper(?! real)|dmd|lcm|tcd|pcm|schnell|[1-8] steps?)(?:xl|sd\w*)?\b")


def with_distillation(config: AnySections, source: Source) -> AnySections:
    """The config with `model.few_steps` settled, and with a known model's sampler where the config names none."""
    if config.model.few_steps is not None:
        return config
    found, reason = _recognised(config, source)
    if found is None:
        return config.with_value("model.few_steps", False)
    log.info("this is taken for a model that was distilled to %d steps, because %s", found.steps, reason)
    sample = config.sample
    sample = sample.with_value("sampler", sample.sampler or found.sampler)
    if found.timesteps and not sample.timesteps and (sample.leaves_out("steps") or sample.steps == found.steps):
        sample = sample.model_copy(update={"timesteps": list(map(float, found.timesteps)), "steps": found.steps})
    config = config.with_value("scheduler.shift", config.scheduler.shift or found.shift)
    return config.with_value("sample", sample).with_value("model.few_steps", found.steps)


def _recognised(config: Sections, source: Source) -> tuple[Distillation | None, str]:
    """Raises InputError where there is only a suspicion, since either guess could spoil every picture."""
    named = _names(config)
    for name, scale in named.items():
        for pattern, published in _PUBLISHED.items():
            if scale == 1 and (match := re.search(pattern, _words(name))):
                steps = int(match[1]) if match.groups() else published.steps
                return published._replace(steps=steps), f"it has {name}"
    manifest = Path(config.model.pretrained or "", EXPORT_MANIFEST)
    trained = read_json(manifest)["config"] if manifest.is_file() else {}
    if (steps := trained.get("model", {}).get("few_steps")) is not None:
        sampler, timesteps = (trained["sample"].get(name) for name in ("sampler", "timesteps"))
        return Distillation(steps, sampler, timesteps) if steps else _unsuspected(named), "it was trained as one"
    if declared := _declared_steps(source):
        return Distillation(declared), "its checkpoint says so"
    if config.sample.sampler == "lcm":
        return Distillation(config.sample.steps if config.sample.timesteps else _USUAL_STEPS), "sample.sampler is lcm"
    if _has_turbos_sampler(source):
        if not any("turbo" in _words(name) for name in named):
            raise _doubt("its scheduler takes trailing Euler steps, as Turbo and Lightning models do")
        return Distillation(), "it has Turbo's name and its sampler"
    return _unsuspected(named), ""


def _unsuspected(names: dict[str, float]) -> Distillation | None:
    for name in names:
        if found := _SUSPECT.search(_words(name)):
            raise _doubt(f'{name} has "{found[1]}" in its name')
    return None


def _doubt(sign: str) -> InputError:
    return InputError(
        f"this model may have been distilled to a few steps: {sign}. If it was, say how many, as with --set "
        "model.few_steps=4, and any sampler that its makers name in sample.sampler. If not, --set model.few_steps=false"
    )


def _names(config: Sections) -> dict[str, float]:
    """The names and titles of other people's files in the model, each with the scale at which it is used."""
    places = {lora.path: lora.scale for lora in config.model.loras}
    if config.load and config.load.path and not config.load.resume and lora_files(Path(config.load.path)):
        places[config.load.path] = 1.0
    places[config.model.pretrained or ""] = 1.0
    names: dict[str, float] = {}
    for place, scale in places.items():
        path = Path(place)
        metadata = read_header(place)[1] if is_safetensors(place) and path.is_file() else {}
        if OUR_MARK in metadata or (path / EXPORT_MANIFEST).exists():  # which is named after its run
            continue
        name = path.absolute().parent.name if path.stem == "pytorch_lora_weights" else path.name
        titles = [metadata.get(key) for key in ("modelspec.title", "ss_output_name")]
        names |= dict.fromkeys(filter(None, [name, *titles]), scale)
    return names


def _words(name: str) -> str:
    """ "RealVisXL_v4Lightning" as "real vis xl v 4 lightning"."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)).lower()


def _declared_steps(source: Source) -> int | None:
    index, scheduler = source.index(), source.scheduler()
    if index["_class_name"] == "ZImagePipeline":
        return _Z_IMAGE_STEPS if scheduler.get("shift") == _Z_IMAGE_TURBO_SHIFT else None
    is_schnell = index["_class_name"] == "FluxPipeline" and not source.config_of("transformer").get("guidance_embeds")
    is_consistent = scheduler.get("_class_name") in CONSISTENCY
    return _USUAL_STEPS if index.get("is_distilled") or is_schnell or is_consistent else None


def _has_turbos_sampler(source: Source) -> bool:
    """Trailing steps also serve models with a zero terminal SNR, but those predict v."""
    scheduler = source.scheduler()
    is_trailing_euler = scheduler.get("_class_name") in EULER and scheduler.get("timestep_spacing") == "trailing"
    return is_trailing_euler and scheduler.get("prediction_type", "epsilon") == "epsilon"


def as_few_step(model: DiffusionModel, steps: int) -> DiffusionModel:
    """By default it has no classifier-free guidance, which it has learned."""
    guidance = model.family.guidance
    if guidance.kind == "classifier-free":
        guidance = guidance._replace(usual_scale=1.0)
    return replace(model, family=replace(model.family, guidance=guidance), few_steps=steps)


def describe_sampler(model: DiffusionModel, config: Sections) -> None:
    """A config that was written for an ordinary model would burn a distilled one's pictures."""
    sample, guidance = config.sample, model.family.guidance
    name = "euler" if is_flow(model.scheduler_config) else model.scheduler_config["_class_name"]
    log.info("it draws in %d steps of %s, at guidance %g", sample.steps, sample.sampler or name, guidance.scale(sample))
    if guidance.kind == "classifier-free" and guidance.scale(sample) > _MOST_GUIDANCE:
        log.warning("a distilled model's pictures burn with so much guidance; leave out sample.guidance_scale")


def with_own_steps(stage: Staged) -> Staged:
    """A distilled model's steps are its default."""
    steps = stage.model.few_steps
    if not steps:
        return stage
    if stage.sample.leaves_out("steps"):
        stage = stage.with_value("sample.steps", steps)
    trainer = stage.trainer_settings
    distilled = f"this model was distilled to {steps} steps"
    if problem := trainer.harm_to_few_steps():
        raise InputError(f"{distilled}, and {problem}")
    if trainer.rolls_out and stage.training_sample.steps != stage.evaluation_sample.steps:
        raise InputError(
            f"{distilled}, so it must train at the steps that it draws with; leave out trainer.sample.steps"
        )
    try:
        trainer.check(stage)
    except ValueError as error:
        raise InputError(f"{distilled}: {error}") from None
    return stage
