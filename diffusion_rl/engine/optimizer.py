"""One optimiser step: summing the gradients, loss scaling, clipping and the update."""

import inspect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffusion_rl.config.messages import nearest
from diffusion_rl.config.train import TrainConfig
from diffusion_rl.errors import InputError
from diffusion_rl.parallel.strategy import Parallel


class Step(NamedTuple):
    gradient_norm: float
    was_applied: bool


class Optimizer:
    """The trained parameters and their optimiser state are always fp32. With `fp16` the loss is scaled."""

    def __init__(self, named: Mapping[str, nn.Parameter], config: TrainConfig, parallel: Parallel, fp16: bool) -> None:
        self.named = dict(sorted(named.items()))
        self.parameters = list(self.named.values())
        self.max_norm = config.max_grad_norm
        self.parallel = parallel
        self.inner = _torch_optimizer(self.parameters, config)
        self.scaler = torch.amp.GradScaler(parallel.device.type, enabled=fp16)
        self.updates_applied = 0
        # Every process must have every gradient to sum, even if it had no micro-batch.
        for parameter in self.parameters:
            parameter.grad = torch.zeros_like(parameter)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(self, lr: float, loss_is_finite: bool) -> Step:
        """Apply the accumulated gradient, unless it or the loss is not finite."""
        self.parallel.sum_gradients(self.parameters)
        if self.scaler.is_enabled():
            self.scaler.scale(self.parameters[0].new_zeros(()))  # starts the scaler if there was no micro-batch
            self.scaler.unscale_(self.inner)
        norm = self.parallel.gradient_norm(self.parameters)
        step = Step(float(norm), was_applied=loss_is_finite and math.isfinite(norm))
        if step.was_applied:
            if self.max_norm:
                nn.utils.clip_grads_with_norm_(self.parameters, self.max_norm, norm)
            for group in self.inner.param_groups:
                group["lr"] = lr
            self.inner.step()
            self.updates_applied += 1
        self.scaler.update()
        self.inner.zero_grad(set_to_none=False)
        return step

    @property
    def is_finding_scale(self) -> bool:
        """In fp16, overflows are how the loss scale is found; they are no fault until it has fallen to 1."""
        return self.scaler.get_scale() > 1

    def state_dict(self) -> dict[str, Any]:
        state = {name: self.inner.state.get(parameter, {}) for name, parameter in self.named.items()}
        return {"state": state, "scaler": self.scaler.state_dict(), "updates_applied": self.updates_applied}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        # torch numbers the parameters in the order of their groups.
        names = {parameter: name for name, parameter in self.named.items()}
        ordered = [parameter for group in self.inner.param_groups for parameter in group["params"]]
        state = {}
        for number, parameter in enumerate(ordered):
            if own := saved["state"][names[parameter]]:
                state[number] = _laid_out_like(own, parameter)
        self.inner.load_state_dict({**self.inner.state_dict(), "state": state})
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        self.updates_applied = saved["updates_applied"]


def _laid_out_like(state: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """Fused optimisers pair elements by their place in memory, and files hold contiguous tensors."""
    laid_out = dict(state)
    for name, value in state.items():
        if isinstance(value, Tensor) and value.shape == parameter.shape:
            laid_out[name] = torch.empty_like(parameter).copy_(value)
    return laid_out


def _optimizer_class(name: str) -> type[torch.optim.Optimizer]:
    # LBFGS needs a closure, and SparseAdam sparse gradients.
    unusable = ("Optimizer", "LBFGS", "SparseAdam")
    classes = {
        key.lower(): kind for key, kind in vars(torch.optim).items() if isinstance(kind, type) and key not in unusable
    }
    if name.lower() not in classes:
        raise InputError(f'train.optimizer.type = "{name}": not a usable torch optimiser{nearest(name, classes)}')
    return classes[name.lower()]


def _torch_optimizer(parameters: list[nn.Parameter], config: TrainConfig) -> torch.optim.Optimizer:
    kind: Any = _optimizer_class(config.optimizer.type)
    options = config.optimizer.model_dump(exclude={"type", "options"}, exclude_none=True) | config.optimizer.options
    if "betas" in options:
        options["betas"] = tuple(options["betas"])
    if kind in (torch.optim.AdamW, torch.optim.Adam) and "foreach" not in options:
        options.setdefault("fused", parameters[0].device.type in ("cpu", "cuda"))
    if config.weight_decay and "weight_decay" not in inspect.signature(kind).parameters:
        raise InputError(f"train.weight_decay must be 0, because {kind.__name__} has none")
    groups = [
        {"params": [parameter for parameter in parameters if parameter.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    try:
        return kind([group for group in groups if group["params"]], lr=config.lr, **options)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"train.optimizer: {error}") from None
