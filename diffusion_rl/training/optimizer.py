"""One optimiser step: summing the gradients, loss scaling, clipping and the update."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffusion_rl import plugins
from diffusion_rl.config.messages import nearest
from diffusion_rl.config.train import TrainConfig
from diffusion_rl.errors import InputError
from diffusion_rl.parallel.strategy import Parallel, copy_into, gradients, own_part

# A loss scale that is too low lets small gradients underflow. It doubles quickly until one overflows, and then slowly.
_FIRST_GROWTH_INTERVAL, _GROWTH_INTERVAL = 2, 200
_GREATEST_SCALE = 2.0**32


class Step(NamedTuple):
    gradient_norm: float
    was_applied: bool


@dataclass
class LossScale:
    """As torch's GradScaler, which cannot read a mix of sharded and whole gradients. The names are those it saves."""

    scale: float = 2.0**16
    growth_interval: int = _FIRST_GROWTH_INTERVAL
    _growth_tracker: int = 0

    def adapt(self, has_overflowed: bool) -> None:
        self._growth_tracker += 1
        if has_overflowed:
            self.scale, self.growth_interval, self._growth_tracker = self.scale / 2, _GROWTH_INTERVAL, 0
        elif self._growth_tracker >= self.growth_interval:
            self.scale, self._growth_tracker = min(2 * self.scale, _GREATEST_SCALE), 0


class Optimizer:
    """The trained parameters are always fp32. With `fp16` the loss is scaled."""

    def __init__(self, named: Mapping[str, nn.Parameter], config: TrainConfig, parallel: Parallel, fp16: bool) -> None:
        self.named = dict(sorted(named.items()))
        self.parameters = list(self.named.values())
        self.max_norm = config.max_grad_norm
        self.parallel = parallel
        self.inner = _torch_optimizer(self.parameters, config)
        self.loss_scale = LossScale() if fp16 else None
        self.updates_applied = 0
        # Every process must have every gradient to sum, even if it had no micro-batch.
        for parameter in self.parameters:
            parameter.grad = torch.zeros_like(parameter)

    def backward(self, loss: Tensor) -> None:
        self.parallel.backward(loss * self.loss_scale.scale if self.loss_scale else loss)

    def has_finite_gradient(self, value: Tensor) -> bool:
        """Call it between updates, with the same value in every process."""
        self.parallel.backward(value)
        norm = self.parallel.total_norm(gradients(self.parameters))
        self._clear_gradients()
        return bool(norm.isfinite())

    def _own_gradients(self) -> list[Tensor]:
        return [own_part(gradient) for gradient in gradients(self.parameters)]

    def _clear_gradients(self) -> None:
        torch._foreach_zero_(self._own_gradients())

    def step(self, lr: float, loss_is_finite: bool) -> Step:
        """Apply the accumulated gradient, unless it or the loss is not finite."""
        self.parallel.sum_gradients(self.parameters)
        if self.loss_scale:
            torch._foreach_mul_(self._own_gradients(), 1 / self.loss_scale.scale)
        norm = self.parallel.total_norm(gradients(self.parameters))
        step = Step(float(norm), was_applied=loss_is_finite and math.isfinite(norm))
        if step.was_applied:
            for group in self.inner.param_groups:
                group["lr"] = lr
            with self.parallel.updating():
                if self.max_norm:
                    nn.utils.clip_grads_with_norm_(self.parameters, self.max_norm, norm)
                self.inner.step()
            self.updates_applied += 1
        if self.loss_scale:
            self.loss_scale.adapt(has_overflowed=not math.isfinite(norm))
        self._clear_gradients()
        return step

    @property
    def is_finding_scale(self) -> bool:
        """In fp16, overflows are how the loss scale is found; they are no fault until it has fallen to 1."""
        return self.loss_scale is not None and self.loss_scale.scale > 1

    def state_dict(self) -> dict[str, Any]:
        state = {name: self.inner.state.get(parameter, {}) for name, parameter in self.named.items()}
        scaler = asdict(self.loss_scale) if self.loss_scale else {}
        saved = {"state": state, "scaler": scaler, "updates_applied": self.updates_applied}
        if not type(self.inner).__module__.startswith("torch.optim"):  # Prodigy keeps its step size in its groups
            saved["groups"] = [_without(group, "params", "lr", "weight_decay") for group in self.inner.param_groups]
        return saved

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        # torch numbers the parameters in the order of their groups.
        names = {parameter: name for name, parameter in self.named.items()}
        ordered = [parameter for group in self.inner.param_groups for parameter in group["params"]]
        state = {}
        for number, parameter in enumerate(ordered):
            if own := saved["state"][names[parameter]]:
                state[number] = _laid_out_like(own, parameter)
        self.inner.load_state_dict({**self.inner.state_dict(), "state": state})
        for group, settings in zip(self.inner.param_groups, saved.get("groups", []), strict=False):
            group.update(settings)
        if self.loss_scale and saved["scaler"]:
            self.loss_scale = LossScale(*(saved["scaler"][part.name] for part in fields(LossScale)))
        self.updates_applied = saved["updates_applied"]


def _without(group: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in names}


def _laid_out_like(state: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """Fused optimisers pair elements by their place in memory, and files hold contiguous tensors."""
    laid_out = dict(state)
    for name, value in state.items():
        if isinstance(value, Tensor) and value.shape == parameter.shape:
            laid_out[name] = copy_into(torch.empty_like(parameter, dtype=value.dtype), value)
        elif isinstance(value, Tensor):
            laid_out[name] = value.clone()
    return laid_out


def _optimizer_class(name: str) -> type[torch.optim.Optimizer]:
    if "." in name or ":" in name:
        return _imported_class(name)
    # LBFGS needs a closure, and SparseAdam sparse gradients.
    unusable = ("Optimizer", "LBFGS", "SparseAdam")
    classes = {
        key.lower(): kind for key, kind in vars(torch.optim).items() if isinstance(kind, type) and key not in unusable
    }
    if name.lower() not in classes:
        raise InputError(f'train.optimizer.type = "{name}": not a usable torch optimiser{nearest(name, classes)}')
    return classes[name.lower()]


def _imported_class(path: str) -> type[torch.optim.Optimizer]:
    kind = plugins.find(path if ":" in path else ":".join(path.rsplit(".", 1)))
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        raise InputError(f'train.optimizer.type = "{path}": not a subclass of torch.optim.Optimizer')
    if hasattr(kind, "eval"):
        raise InputError(
            f'train.optimizer.type = "{path}": schedule-free optimisers are not supported, because their results are '
            "not the weights that they train; train.ema averages the weights instead"
        )
    return kind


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
