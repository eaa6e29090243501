"""Between our schedules and diffusers' scheduler configs, so that loss, sampler and export share one."""

import inspect
import math
from dataclasses import fields, replace
from typing import Any

import diffusers
import torch

from diffusion_rl.config.model import SchedulerConfig
from diffusion_rl.config.sections import MULTISTEP, SampleConfig
from diffusion_rl.errors import InputError
from diffusion_rl.functional.schedules import (
    ConsistencySchedule,
    DiscreteSchedule,
    FlowSchedule,
    Schedule,
    make_betas,
    zero_terminal_snr,
)

NEW_MODEL = {"_class_name": "DDIMScheduler", "beta_schedule": "squaredcos_cap_v2", "clip_sample": True}

# The schedulers whose config describes a noise schedule that is known here. Their solvers do not matter.
_FLOWS = ("FlowMatchEulerDiscreteScheduler", "FlowMatchHeunDiscreteScheduler")
_DIFFUSIONS = (
    "DDIMScheduler",
    "DDIMParallelScheduler",
    "DDPMScheduler",
    "DDPMParallelScheduler",
    "DEISMultistepScheduler",
    "DPMSolverMultistepScheduler",
    "DPMSolverSDEScheduler",
    "DPMSolverSinglestepScheduler",
    "EulerAncestralDiscreteScheduler",
    "EulerDiscreteScheduler",
    "HeunDiscreteScheduler",
    "KDPM2AncestralDiscreteScheduler",
    "KDPM2DiscreteScheduler",
    "LCMScheduler",
    "LMSDiscreteScheduler",
    "PNDMScheduler",
    "SASolverScheduler",
    "TCDScheduler",
    "UniPCMultistepScheduler",
)
CONSISTENCY = ("LCMScheduler", "TCDScheduler")
EULER = ("EulerDiscreteScheduler", "EulerAncestralDiscreteScheduler")
_OWN_ETAS = {"EulerAncestralDiscreteScheduler": 1.0}
_BY_SAMPLER = {"ddim": "DDIMScheduler", "euler": EULER[0], "euler_a": EULER[1], "lcm": CONSISTENCY[0]}
_MAY_END_NOISY = ("DDIMScheduler", "DDIMParallelScheduler", "PNDMScheduler", *CONSISTENCY)
# Notes of our own in a config. Like all that start so, they are neither exported nor fingerprinted.
_OWN_CLASS, _OWN_SAMPLER, _FIRST_TIMESTEP = "_own_class", "_has_own_sampler", "_first_timestep"
_UNSUPPORTED = (
    "thresholding",
    "use_dynamic_shifting",
    "use_flow_sigmas",
    "invert_sigmas",
    "shift_terminal",
    "sigma_data",
)
_OTHER_GRIDS = ("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "stochastic_sampling")
_STOCK_NAMES = {"quadratic": "scaled_linear", "cosine": "squaredcos_cap_v2"}
_BETA_KEYS = {"beta_schedule", "beta_start", "beta_end", "num_train_timesteps"}


def is_flow(config: dict[str, Any]) -> bool:
    return config.get("_class_name") in _FLOWS


def latent_scheduler(saved: dict[str, Any], settings: SchedulerConfig) -> dict[str, Any]:
    """As `resolve_scheduler`, without DDIM's default clipping, which ruins latents."""
    unclipped = saved if is_flow(saved) else saved | {"clip_sample": False}
    return resolve_scheduler(unclipped, settings)


def sized_scheduler(saved: dict[str, Any], settings: SchedulerConfig) -> dict[str, Any]:
    """As `resolve_scheduler`, for a flow whose shift may depend on the image's size unless the user gives one."""
    if not is_flow(saved):
        raise InputError(f"the checkpoint's scheduler is a {saved.get('_class_name')}, and this family needs a flow's")
    if settings.num_train_timesteps:
        raise InputError("scheduler.num_train_timesteps does not apply to this family")
    sized = {name: saved.get(name) for name in ("use_dynamic_shifting", "shift_terminal")}
    resolved = resolve_scheduler(saved | dict.fromkeys(sized), settings) | sized
    return resolved | {"use_dynamic_shifting": bool(sized["use_dynamic_shifting"] and not settings.shift)}


def usual_mu(config: dict[str, Any], tokens: int) -> float:
    """The mu of diffusers' flow schedulers, which is linear in an image's tokens."""
    few, many = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
    low, high = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
    return low + (high - low) * (tokens - few) / (many - few)


def shift_at(config: dict[str, Any], mu: float) -> float:
    if not config["use_dynamic_shifting"]:
        return config.get("shift", 1.0)
    return mu if config.get("time_shift_type") == "linear" else math.exp(mu)


def resolve_scheduler(saved: dict[str, Any], settings: SchedulerConfig) -> dict[str, Any]:
    """The checkpoint's scheduler config with the user's settings over it."""
    if saved.get("_class_name") not in (*_FLOWS, *_DIFFUSIONS):
        raise InputError(f"the checkpoint's scheduler is a {saved.get('_class_name')}, which is not supported")
    for name in _UNSUPPORTED:
        if saved.get(name):
            raise InputError(f"the checkpoint's scheduler uses {name}, which is not supported")
    for name in _OTHER_GRIDS if is_flow(saved) else ():
        if saved.get(name):
            raise InputError(f"the checkpoint's flow scheduler uses {name}, which is not supported")
    changes = settings.model_dump(exclude_none=True)
    if is_flow(saved) or settings.prediction_type == "flow":
        return _changed_flow(saved, changes)
    return _changed_diffusion(saved, changes) if changes else saved


def _changed_flow(saved: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    if changes.pop("prediction_type", "flow") != "flow":
        raise InputError("scheduler.prediction_type: a flow model cannot be given a diffusion schedule")
    if others := changes.keys() - {"shift", "num_train_timesteps"}:
        raise InputError(f"scheduler.{min(others)} does not apply to a flow schedule")
    base = saved if is_flow(saved) else {"_class_name": _FLOWS[0]}
    return base | changes


def _changed_diffusion(saved: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    if "shift" in changes:
        raise InputError("scheduler.shift applies to flow schedules alone")
    if "zero_terminal_snr" in changes:
        changes["rescale_betas_zero_snr"] = changes.pop("zero_terminal_snr")
    if changes.get("rescale_betas_zero_snr"):
        changes.setdefault("timestep_spacing", "trailing")
    resolved = saved | changes | {"_class_name": "DDIMScheduler", _OWN_CLASS: saved["_class_name"]}
    beta_keys = changes.keys() & _BETA_KEYS
    if not beta_keys:
        return resolved

    if saved.get("trained_betas") and "beta_schedule" not in changes:
        raise InputError(f"scheduler.{min(beta_keys)} needs scheduler.beta_schedule: the checkpoint lists its betas")
    name = resolved.get("beta_schedule", "linear")
    resolved.update(beta_schedule=_STOCK_NAMES.get(name, name), trained_betas=None)
    if resolved["beta_schedule"] in ("squaredcos_cap_v2", "jsd") and beta_keys & {"beta_start", "beta_end"}:
        raise InputError(f"scheduler.beta_start and beta_end do not apply to the {name} schedule")
    if name in ("jsd", "sigmoid"):  # which DDIMScheduler lacks
        resolved.update(trained_betas=_betas(resolved).tolist(), beta_schedule="linear")
    return resolved


def _betas(config: dict[str, Any]) -> torch.Tensor:
    if config.get("trained_betas"):
        return torch.tensor(config["trained_betas"], dtype=torch.float64)
    try:
        return make_betas(
            config.get("beta_schedule", "linear"),
            config.get("num_train_timesteps", 1000),
            config.get("beta_start", 1e-4),
            config.get("beta_end", 0.02),
        )
    except ValueError as error:
        raise InputError(f"the checkpoint's scheduler: {error}") from None


def build_schedule(config: dict[str, Any]) -> Schedule:
    if is_flow(config):
        return FlowSchedule(config.get("num_train_timesteps", 1000), config.get("shift", 1.0))
    alpha_bar = (1 - _betas(config)).cumprod(0)
    prediction_type = config.get("prediction_type", "epsilon")
    if config.get("rescale_betas_zero_snr"):
        if prediction_type == "epsilon":
            raise InputError("scheduler.zero_terminal_snr needs scheduler.prediction_type v_prediction or sample")
        alpha_bar = zero_terminal_snr(alpha_bar)
    schedule = DiscreteSchedule(
        alpha_bar,
        prediction_type,
        spacing=config.get("timestep_spacing", "leading"),
        steps_offset=config.get("steps_offset", 0),
        ends_clean=config.get("set_alpha_to_one", True),
        clip=config.get("clip_sample_range", 1.0) if config.get("clip_sample", True) else None,
        learned_variance=config.get("variance_type") == "learned_range",
    )
    return _with_own_sampler(schedule, config) if has_own_sampler(config) else schedule


def has_own_sampler(config: dict[str, Any]) -> bool:
    """Whether its class decides how pictures are drawn. Otherwise they are drawn by DDIM."""
    return bool(config.get(_OWN_SAMPLER))


def ending_clean(config: dict[str, Any]) -> dict[str, Any]:
    """Most samplers ignore `set_alpha_to_one`, so a checkpoint that has one of those may set it carelessly."""
    if config.get(_OWN_CLASS, config["_class_name"]) in _MAY_END_NOISY or config.get("set_alpha_to_one", True):
        return config
    return config | {"set_alpha_to_one": True}


def with_sampler(config: dict[str, Any], settings: SampleConfig, is_distilled: bool) -> dict[str, Any]:
    """The config of the sampler that is asked for. A distilled model keeps its own, or takes trailing Euler steps."""
    if is_flow(config):
        return config | {"shift_terminal": None} if is_distilled and config.get("shift_terminal") else config
    if not (is_distilled or settings.timesteps or settings.sampler not in (None, "ddim", MULTISTEP)):
        return config
    own = config.get(_OWN_CLASS, config["_class_name"])
    name = _BY_SAMPLER.get(settings.sampler or "") or (
        own if is_distilled and own in (*CONSISTENCY, *EULER) else EULER[0]
    )
    if name == _BY_SAMPLER["ddim"] and not settings.timesteps:
        return config | {"_class_name": name, "timestep_spacing": "trailing"}
    if name == _BY_SAMPLER["ddim"]:  # the same steps, by a stock class that can be given timesteps
        name = EULER[0]
    config = config | {"_class_name": name, _OWN_SAMPLER: True}
    if settings.timesteps:
        config[_FIRST_TIMESTEP] = min(int(settings.timesteps[0]), config.get("num_train_timesteps", 1000) - 1)
    return config if name in CONSISTENCY else config | {"timestep_spacing": "trailing"}


def _with_own_sampler(schedule: DiscreteSchedule, config: dict[str, Any]) -> DiscreteSchedule:
    """Euler's method is DDIM with eta 0, and its ancestral form DDIM with eta 1. So is TCD, on LCM's timesteps."""
    name = config["_class_name"]
    if name in EULER:
        initial_std = float((1 - schedule.alpha_bar[config.get(_FIRST_TIMESTEP, -1)]).sqrt())
        return replace(schedule, ends_clean=True, clip=None, initial_std=initial_std, own_eta=_OWN_ETAS.get(name))
    levels = config.get("original_inference_steps", 50)
    schedule = replace(schedule, spacing="consistency", distilled_levels=levels, ends_clean=name == CONSISTENCY[0])
    if name != CONSISTENCY[0]:
        return schedule
    settings = {part.name: getattr(schedule, part.name) for part in fields(schedule)}
    return ConsistencySchedule(**settings, timestep_scaling=config.get("timestep_scaling", 10.0))


def stock_scheduler(config: dict[str, Any]) -> Any:
    """The diffusers scheduler to export: the checkpoint's own class unless the schedule was changed."""
    name = "DDPMScheduler" if config.get("variance_type") == "learned_range" else config["_class_name"]
    kind = getattr(diffusers, name)
    accepted = inspect.signature(kind).parameters
    scheduler = kind(**{key: value for key, value in config.items() if key in accepted})
    # Keys of other schedulers stay, as they do in diffusers, for `DDIMScheduler.from_config`.
    scheduler.register_to_config(**{key: value for key, value in config.items() if not key.startswith("_")})
    return scheduler
