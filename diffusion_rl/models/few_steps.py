"""Models that were distilled to a few steps: recognising them, and which settings keep them so."""

from dataclasses import replace

from diffusion_rl.config.base import UsualSteps
from diffusion_rl.config.model import ModelConfig
from diffusion_rl.config.stage import Staged
from diffusion_rl.errors import InputError
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.schedulers import CONSISTENCY, EULER, few_step_scheduler
from diffusion_rl.models.source import Source

_USUAL_STEPS, _Z_IMAGE_STEPS = 4, 8
_Z_IMAGE_TURBO_SHIFT = 3.0  # the base model's is 6


def few_steps_of(config: ModelConfig, source: Source) -> int | None:
    """The steps that the model was made for, if they are few."""
    if config.few_steps is not None:
        return config.few_steps or None
    index, scheduler = source.index(), source.scheduler()
    pipeline, sampler = index.get("_class_name"), scheduler.get("_class_name")
    if pipeline == "ZImagePipeline":
        return _Z_IMAGE_STEPS if scheduler.get("shift") == _Z_IMAGE_TURBO_SHIFT else None
    is_schnell = pipeline == "FluxPipeline" and not scheduler.get("use_dynamic_shifting")
    # Trailing steps also serve models with a zero terminal SNR, but those predict v.
    is_trailing = scheduler.get("timestep_spacing") == "trailing"
    is_turbo = sampler in EULER and is_trailing and scheduler.get("prediction_type", "epsilon") == "epsilon"
    return _USUAL_STEPS if index.get("is_distilled") or sampler in CONSISTENCY or is_schnell or is_turbo else None


def as_few_step(model: DiffusionModel, steps: int) -> DiffusionModel:
    """The model with its own sampler, and by default no classifier-free guidance, which it has learned."""
    guidance = model.family.guidance
    if guidance.kind == "classifier-free":
        guidance = guidance._replace(usual_scale=1.0)
    family = replace(model.family, guidance=guidance)
    return replace(model, family=family, scheduler_config=few_step_scheduler(model.scheduler_config), few_steps=steps)


def with_own_steps(stage: Staged, steps: int | None) -> Staged:
    """The stage of a model that was made for so many `steps`, which are then its default."""
    if steps is None:
        return stage
    trainer = stage.trainer_settings
    is_default = "steps" not in stage.sample.model_fields_set or isinstance(stage.sample.steps, UsualSteps)
    sample = stage.sample.model_copy(update={"steps": steps}) if is_default else stage.sample
    stage = stage.model_copy(update={"sample": sample, "model": stage.model.model_copy(update={"few_steps": steps})})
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
