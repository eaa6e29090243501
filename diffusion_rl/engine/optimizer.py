"""One update: gradient synchronisation, loss scaling, clipping, the step and the EMA."""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from diffusion_rl.config.messages import nearest
from diffusion_rl.config.train import TrainConfig
from diffusion_rl.errors import InputError
from diffusion_rl.functional.rates import ema_warmup_decay
from diffusion_rl.models.weights import Weights, swapped
from diffusion_rl.parallel.processes import Processes


class Optimizer:
    """Owns the trained parameters, which like their optimiser state and average are always fp32."""

    def __init__(self, named: dict[str, nn.Parameter], config: TrainConfig, processes: Processes, fp16: bool) -> None:
        self.named, self.config, self.processes = dict(sorted(named.items())), config, processes
        self.parameters = list(self.named.values())
        self.inner = _torch_optimizer(self.parameters, config)
        self.scaler = torch.amp.GradScaler(self.parameters[0].device.type, enabled=fp16)
        self.average = [parameter.detach().clone() for parameter in self.parameters] if config.ema else None
        self.updates_applied = 0
        # Gradients are views of one buffer, so that they are synchronised, measured and cleared in one call each.
        self.gradient = self.parameters[0].new_zeros(sum(parameter.numel() for parameter in self.parameters))
        for parameter, view in zip(
            self.parameters, self.gradient.split([x.numel() for x in self.parameters]), strict=True
        ):
            parameter.grad = view.as_strided(parameter.shape, parameter.stride())

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(self, lr: float, loss_is_finite: bool) -> float:
        """Apply the accumulated gradient unless it or the loss is not finite, and return its norm."""
        if self.processes.count > 1:
            dist.all_reduce(self.gradient)
        if self.scaler.is_enabled():
            self.scaler.scale(self.gradient.new_zeros(()))  # starts the scaler on a process that had no micro-batch
            self.scaler.unscale_(self.inner)
        norm = float(self.gradient.norm())
        if loss_is_finite and math.isfinite(norm):
            if self.config.max_grad_norm and norm > self.config.max_grad_norm:
                self.gradient *= self.config.max_grad_norm / norm
            for group in self.inner.param_groups:
                group["lr"] = lr
            self.inner.step()
            self.updates_applied += 1
        self.scaler.update()
        self.gradient.zero_()
        return norm

    @property
    def is_finding_scale(self) -> bool:
        """In fp16, overflows are how the loss scale is found; they are no fault until it has fallen to 1."""
        return self.scaler.get_scale() > 1

    @torch.no_grad()
    def update_average(self) -> dict[str, float]:
        if not (ema := self.config.ema) or self.average is None:
            return {}
        decay = ema_warmup_decay(self.updates_applied, ema.inv_gamma, ema.power, ema.decay) if ema.warmup else ema.decay
        torch._foreach_lerp_(self.average, list[Tensor](self.parameters), 1 - decay)
        return {"ema_decay": decay}

    @contextmanager
    def averaged(self) -> Iterator[None]:
        with swapped(self.parameters, self.average or []) if self.average else nullcontext(), torch.no_grad():
            yield

    def weights(self) -> tuple[Weights, Weights | None]:
        """The raw weights, and their average if there is one."""
        raw = {name: parameter.detach() for name, parameter in self.named.items()}
        return raw, dict(zip(self.named, self.average, strict=True)) if self.average else None

    def state_dict(self) -> dict[str, Any]:
        state = {name: self.inner.state.get(parameter, {}) for name, parameter in self.named.items()}
        return {"state": state, "scaler": self.scaler.state_dict(), "updates_applied": self.updates_applied}

    @torch.no_grad()
    def load(self, raw: Weights, average: Weights | None, state: dict[str, Any]) -> None:
        for index, (name, parameter) in enumerate(self.named.items()):
            parameter.copy_(raw[name])
            if self.average and average:
                self.average[index].copy_(average[name])
        name_of = {parameter: name for name, parameter in self.named.items()}
        ordered = [parameter for group in self.inner.param_groups for parameter in group["params"]]
        saved = {index: _laid_out_like(state["state"][name_of[x]], x) for index, x in enumerate(ordered)}
        self.inner.load_state_dict({**self.inner.state_dict(), "state": {k: v for k, v in saved.items() if v}})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.updates_applied = state["updates_applied"]


def _laid_out_like(state: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """Fused optimisers pair elements by their place in memory, and files hold contiguous tensors."""
    return {
        name: torch.empty_like(parameter).copy_(x) if isinstance(x, Tensor) and x.shape == parameter.shape else x
        for name, x in state.items()
    }


def _torch_optimizer(parameters: list[nn.Parameter], config: TrainConfig) -> torch.optim.Optimizer:
    # LBFGS needs a closure, and SparseAdam sparse gradients.
    unusable = ("Optimizer", "LBFGS", "SparseAdam")
    kinds = {k.lower(): v for k, v in vars(torch.optim).items() if isinstance(v, type) and k not in unusable}
    settings = config.optimizer
    if (kind := kinds.get(settings.type.lower())) is None:
        raise InputError(
            f'train.optimizer.type = "{settings.type}": not a usable torch optimiser{nearest(settings.type, kinds)}'
        )
    options = settings.model_dump(exclude={"type", "options"}, exclude_none=True) | settings.options
    if "betas" in options:
        options["betas"] = tuple(options["betas"])
    if kind in (torch.optim.AdamW, torch.optim.Adam) and "foreach" not in options:
        options.setdefault("fused", parameters[0].device.type in ("cpu", "cuda"))
    if config.weight_decay and "weight_decay" not in inspect.signature(kind).parameters:
        raise InputError(f"train.weight_decay must be 0, because {kind.__name__} has none")
    groups = [
        {"params": [x for x in parameters if x.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [x for x in parameters if x.ndim <= 1], "weight_decay": 0.0},
    ]
    try:
        return kind([group for group in groups if group["params"]], lr=config.lr, **options)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"train.optimizer: {error}") from None
