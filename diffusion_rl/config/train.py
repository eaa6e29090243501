"""The `train` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from diffusion_rl.config.base import Count, Images, Name, Natural, NonNegative, Off, Positive, Section, Share, key

Decay = Annotated[float, Field(ge=0, lt=1)]

_WARMUP = ["warmup_steps", "warmup_epochs"]
_SCHEDULE_KEYS = {
    "constant": [],
    "constant_with_warmup": _WARMUP,
    "linear": _WARMUP,
    "cosine": _WARMUP,
    "cosine_with_restarts": [*_WARMUP, "cycles"],
    "polynomial": [*_WARMUP, "power"],
    "one_cycle": [*_WARMUP, "start_factor", "warmup_shape", "warmup_power", "anneal_shape", "power"],
}


class LrScheduleConfig(Section):
    """How the learning rate moves."""

    type: Literal[
        "constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial", "one_cycle"
    ] = key("constant", "The schedule.")
    warmup_steps: Natural | None = key(None, "Updates of warm-up. Default: none; a tenth of the run for `one_cycle`.")
    warmup_epochs: NonNegative | None = key(None, "The warm-up in epochs instead.")
    cycles: Count = key(1, "Cycles of `cosine_with_restarts`.")
    power: Positive = key(1.0, "Exponent of the decay of `polynomial` and `one_cycle`.")
    start_factor: Share = key(0.04, "`one_cycle` starts at this share of the peak.")
    warmup_shape: Literal["linear", "cos"] = key("cos", "Shape of `one_cycle`'s rise.")
    warmup_power: Positive = key(1.0, "Exponent of `one_cycle`'s rise.")
    anneal_shape: Literal["linear", "half_cos", "cos"] = key("cos", "Shape of `one_cycle`'s fall.")

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        self.at_most_one(*_WARMUP)
        if self.type == "constant_with_warmup":
            self.exactly_one(*_WARMUP)
        others = sorted(set(type(self).model_fields) - {"type", *_SCHEDULE_KEYS[self.type]})
        if unused := self.changed(*others):
            raise ValueError(f"{unused[0]} does not apply to the {self.type} schedule")
        return self


class OptimizerConfig(Section):
    """The optimiser. A key that is left out takes the class's default."""

    type: Name = key("AdamW", "A class in `torch.optim`, or any by its path, such as `bitsandbytes.optim:AdamW8bit`.")
    betas: Annotated[list[Decay], Field(min_length=2, max_length=2)] | None = key(None, "Adam's two decay rates.")
    eps: Positive | None = key(None, "Adam's epsilon.")
    amsgrad: bool | None = key(None, "Use AMSGrad.")
    options: dict[str, Any] = key({}, "Further keyword arguments, such as SGD's `momentum`.")

    @field_validator("options")
    @classmethod
    def _not_set_elsewhere(cls, options: dict[str, Any]) -> dict[str, Any]:
        for name in ("lr", "weight_decay"):
            if name in options:
                raise ValueError(f"set {name} as train.{name}")
        return options


class EmaConfig(Section):
    """A moving average of the trained weights, which validation, previews and the export use."""

    all_resumable = True

    decay: Decay = key(0.9999, "The decay; with `warmup`, its ceiling.")
    warmup: bool = key(True, "Use 1 - (1 + step / inv_gamma)^-power until it reaches `decay`.")
    inv_gamma: Positive = key(1.0, "Time scale of the warm-up.")
    power: Positive = key(0.8, "Exponent of the warm-up.")

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        if not self.warmup and (unused := self.changed("inv_gamma", "power")):
            raise ValueError(f"{unused[0]} needs warmup")
        return self


class TrainConfig(Section):
    """The loop: length, batches, optimiser and what is saved when."""

    all_resumable = True

    epochs: Count = key(100, "Passes over the data; for trainers with rewards, rollouts.")
    max_steps: Count | None = key(None, "Optimiser updates. When set, it replaces `epochs`.")
    batch_size: Images = key(4, "Samples in an update, over all processes. Default for `ddpo`: 64.", resumable=False)
    micro_batch_size: Count = key(4, "Samples in one backward pass of one process. Changes memory and speed only.")
    lr: Positive = key(
        3e-4, "Peak learning rate. The default depends on the trainer and on what trains; `--check` shows it."
    )
    lr_schedule: LrScheduleConfig = key(LrScheduleConfig(), "Default: constant; `one_cycle` for new tokens.")
    optimizer: OptimizerConfig = key(OptimizerConfig(), "The optimiser.", resumable=False)
    weight_decay: NonNegative = key(1e-4, "Weight decay, never on biases and norms. Default for new tokens: 0.")
    max_grad_norm: Positive | Off = key(1.0, "Clip the gradient to this norm.")
    ema: EmaConfig | Off = key(False, "Average the weights. On by default for new tokens.", resumable=False)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = key(
        "auto",
        "Precision of the networks. `auto`: bf16 where the hardware has it, else fp16 on a GPU, else fp32. It avoids "
        "bf16 for `ddpo` with several updates a rollout, and fp16 for models that overflow in it.",
    )
    compile: bool = key(False, "Compile the denoiser's blocks with `torch.compile`.")
    sharding: Literal["fsdp", "hsdp"] | None = key(
        None,
        "Split the denoiser, its gradients and the optimiser's state over all processes (`fsdp`), or over each "
        "machine's (`hsdp`). Default: each process holds them whole.",
    )
    tf32: bool = key(True, "Allow TF32 matrix products on NVIDIA GPUs.")
    save_every_steps: Count | None = key(
        None, "Updates between checkpoints. Default: 100, and the latest step is also saved by the clock."
    )
    save_every_samples: Count | None = key(None, "Samples between checkpoints instead.")
    save_every_epochs: Count | None = key(None, "Epochs between checkpoints instead.")
    keep_checkpoints: Count | Literal["all"] | None = key(
        None,
        "How many of the latest checkpoints stay. Default: two, and those of the previewed steps, unless these are "
        "more than ten or the trained weights are over 1 GiB.",
    )
    keep_best: bool = key(
        True, "Also keep the best: the lowest validation loss, or the highest held-out reward with no collapse."
    )
    export_best: bool | None = key(
        None,
        "`true` exports the best checkpoint, and `false` the last. Default: the last, but a run with rewards whose "
        "last step has collapsed exports its best sound one. `evaluate.max_drift` implies `true`.",
    )
    export_every_steps: Count | None = key(None, "Updates between extra exports into `snapshots/`.")
    export_every_epochs: Count | None = key(None, "Epochs between extra exports instead.")
    preview_every_steps: Count | None = key(None, "Updates between preview grids. Default: a fifth of the run.")
    preview_every_epochs: Count | None = key(None, "Epochs between preview grids instead.")
    validate_every_steps: Count | None = key(None, "Updates between validation losses. Default: 100.")
    validate_every_epochs: Count | None = key(None, "Epochs between validation losses instead.")

    @field_validator("lr_schedule", "optimizer", mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value

    @field_validator("ema", mode="before")
    @classmethod
    def _true_is_the_default(cls, value: Any) -> Any:
        return {} if value is True else value

    @model_validator(mode="after")
    def _optimizer_takes_shards(self) -> Self:
        if self.sharding and self.optimizer.type.lower() not in ("adamw", "adam", "sgd"):
            raise ValueError(f"sharding works with AdamW, Adam and SGD, and not with {self.optimizer.type}")
        return self

    @model_validator(mode="after")
    def _one_unit_each(self) -> Self:
        self.at_most_one("save_every_steps", "save_every_samples", "save_every_epochs")
        for event in ("export", "preview", "validate"):
            self.at_most_one(f"{event}_every_steps", f"{event}_every_epochs")
        return self
