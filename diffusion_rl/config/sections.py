"""The `sample`, `evaluate`, `watch`, `tracker` and `load` sections, and all sections but `trainer` together."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, Tag, field_validator, model_validator

from diffusion_rl.config.base import (
    REQUIRED,
    Count,
    Images,
    Location,
    Name,
    Natural,
    NonNegative,
    Off,
    Positive,
    Prompt,
    Prompts,
    Section,
    Share,
    Sides,
    Width,
    by_type,
    key,
)
from diffusion_rl.config.data import DataConfig, ImagesConfig
from diffusion_rl.config.model import ModelConfig, SchedulerConfig, UNetConfig
from diffusion_rl.config.rewards import RewardConfig
from diffusion_rl.config.train import TrainConfig

DEFAULT_GUIDANCE_SCALE = 5.0
MULTISTEP = "dpm++2m"

Metric = Literal["fid", "kid", "is", "lpips"]


class SamplerChanges(Section):
    """Sampler settings that replace those of the `sample` section."""

    steps: Count | None = key(None, "Denoising steps. Default: `sample.steps`.")
    guidance_scale: NonNegative | None = key(None, "Classifier-free guidance. Default: `sample.guidance_scale`.")


class EvaluationSampler(SamplerChanges):
    """Sampler settings for evaluation, previews and `diffusion-rl sample`."""

    eta: Share | None = key(None, "Noise added at each step. Default: 0, as in stock DDIM and Euler samplers.")


class SampleConfig(Section):
    """How images are drawn. `trainer.sample` and `evaluate.sample` may change it for their own images."""

    steps: Count = key(50, "Denoising steps. Default for `critic`: 20; for a few-step model, its own.")
    sampler: Literal["ddim", "euler", "euler_a", "dpm++2m", "lcm"] | None = key(
        None,
        "Default: `ddim`; `euler` for a flow; a distilled model's own. `dpm++2m` is sharp in few steps, and the "
        "critic's rounds default to it. Other trainers' rollouts cannot use it, and keep the default.",
    )
    timesteps: Annotated[list[Positive], Field(min_length=1)] | None = key(
        None, "The exact timesteps to visit, noisiest first, such as `[999, 749, 499, 249]`. They set `steps`."
    )
    guidance_scale: NonNegative | None = key(
        None, "Guidance; 1 or less is none. Default: 5, or the stock pipeline's for the large flows; for `nft`, 1."
    )
    negative_prompt: Prompt = key("", "The prompt that guidance steers away from.")
    eta: Share = key(
        1.0,
        "Noise added at each step of rollouts and class images: 0 is deterministic, 1 is DDPM. Default for "
        "`branch`, `reward_backprop` and `nft`: 0. Set for a trainer with no rollouts, it applies to previews and "
        "evaluation.",
    )
    size: Sides | None = key(None, "The images' side, or [height, width], in training too. Default: the checkpoint's.")
    batch_size: Count = key(
        8, "Images in one network call of one process. Changes memory and speed only.", resumable=True
    )
    previews: int = key(8, "Images in a preview grid; 0 switches previews off.", ge=0, le=1024, resumable=True)
    publish_sources: bool = key(False, "Let the model card show source pictures and their edits.", resumable=True)
    preview_prompts: Prompts | None = key(None, "Prompts for previews. Default: taken from the data.", resumable=True)

    @model_validator(mode="after")
    def _timesteps_are_the_steps(self) -> Self:
        if self.timesteps is None:
            return self
        if self.timesteps != sorted(set(self.timesteps), reverse=True):
            raise ValueError("timesteps must fall, from the noisiest")
        if "steps" in self.model_fields_set and self.steps != len(self.timesteps):
            raise ValueError(f"steps is {self.steps}, but there are {len(self.timesteps)} timesteps")
        vars(self).update(steps=len(self.timesteps))
        self.model_fields_set.add("steps")
        return self

    @property
    def is_unguided(self) -> bool:
        return self.guidance_scale is not None and self.guidance_scale <= 1

    def passes_for(self, steps: float) -> float:
        """Roughly what an image of so many steps costs, in forward passes. Decoding and scoring it count as two."""
        return steps * (1 if self.is_unguided else 2) + 2

    def with_changes(self, changes: SamplerChanges | None) -> "SampleConfig":
        if changes is None:
            return self
        return self.model_copy(update=changes.model_dump(exclude_none=True))


class EvaluateConfig(Section):
    """Scores of images drawn from held-out seeds, at the start, on a schedule and at the end."""

    all_resumable = True

    every_steps: Count | None = key(None, "Updates between evaluations. Default: only the start and the end.")
    every_epochs: Count | None = key(None, "Epochs between evaluations instead.")
    samples: Images = key(256, "Images in an evaluation.", ge=2, resumable=False)
    sample: EvaluationSampler = key(
        EvaluationSampler(), "Where evaluation and previews differ from the `sample` section.", resumable=False
    )
    prompts: Prompts | None = key(
        None, "Held-out prompts for a trainer with rewards. Default: its own.", resumable=False
    )
    metrics: list[Metric] = key(["fid", "kid"], "Against held-out images; with rewards, against the starting model's.")
    rewards: list[RewardConfig] = key([], "Rewards to score besides the trainer's own.")
    features: Location = key(
        "inception", "`inception`, a file of its weights, or a timm, transformers or open_clip model."
    )
    inception_layer: Literal[64, 192, 768, 2048] = key(2048, "Width of the Inception layer; published FID uses 2048.")
    kid_subsets: Images = key(100, "Subsets that KID averages over.")
    kid_subset_size: Count = key(1000, "Images in each, at most.", ge=2)
    is_splits: Count = key(10, "Parts that the Inception Score averages over, at most.")
    lpips_net: Literal["alex", "vgg", "squeeze"] = key("alex", "LPIPS's backbone.")
    max_drift: Positive | None = key(
        None, "With rewards: export the best checkpoint whose KID from the start is within this."
    )
    stop_on_drift: bool = key(True, "Stop the run once that KID passes `max_drift`.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.at_most_one("every_steps", "every_epochs")
        if self.max_drift and not (self.every_steps or self.every_epochs):
            raise ValueError("max_drift needs every_steps or every_epochs")
        if not self.stop_on_drift and not self.max_drift:
            raise ValueError("stop_on_drift needs max_drift")
        for metric in ("kid", "is", "lpips"):
            names = [name for name in type(self).model_fields if name.startswith(f"{metric}_")]
            if metric not in self.metrics and (unused := self.changed(*names)):
                raise ValueError(f'{unused[0]} needs "{metric}" in metrics')
        if not self.needs_features and (unused := self.changed("features", "inception_layer")):
            raise ValueError(f"{unused[0]} needs fid, kid or is in metrics, or max_drift")
        return self

    @property
    def needs_features(self) -> bool:
        return bool(self.max_drift or {"fid", "kid", "is"} & set(self.metrics))


class WatchConfig(Section):
    """A look at a run, prompt by prompt, on fixed held-out seeds. It needs no download."""

    all_resumable = True

    every_steps: Count | None = key(None, "Updates between looks. Default: as often as a tenth of the time allows.")
    max_prompts: Count = key(16, "Prompts that are watched, at most.")
    seeds: Width | None = key(None, "Images of each prompt. Default: from 4 to 16, for about 32 in all.", ge=2)
    steps: Count | None = key(None, "Denoising steps. Default: those of evaluation, and 10 at most.")
    min_variety: Share = key(0.5, "A prompt that keeps less of its variety or of its contrast has collapsed.")
    rewards: list[RewardConfig] = key([], "Rewards that are watched and not trained.")

    @model_validator(mode="after")
    def _rewards_stand_alone(self) -> Self:
        for reward in self.rewards:
            reward.refuse("weight", because="watched rewards are not summed")
        if len({reward.label for reward in self.rewards}) < len(self.rewards):
            raise ValueError("each watched reward needs its own name")
        return self


class ConsoleConfig(Section):
    """Progress on the terminal. metrics.jsonl is written with any tracker."""

    type: Literal["console"] = key("console", "Progress bars, or plain lines when the output is not a terminal.")


class WandbConfig(Section):
    """Weights & Biases. The key comes from `WANDB_API_KEY` or `wandb login`."""

    type: Literal["wandb"] = key(REQUIRED, "Log to Weights & Biases.")
    project: Name = key("diffusion_rl", "The project.")
    entity: Name | None = key(None, "The user or team. Default: the account's.")
    name: Name | None = key(None, "The run's name. Default: the output folder's.")
    offline: bool = key(False, "Write to the run folder only, for `wandb sync`.")
    upload_checkpoints: bool = key(False, "Upload each checkpoint as an artifact.")
    console: bool = key(True, "Show progress on the terminal too.")
    extra: dict[str, Any] = key({}, "Values to record beside the config.")


class TensorBoardConfig(Section):
    """TensorBoard, besides the progress on the terminal. It needs the `tensorboard` package."""

    type: Literal["tensorboard"] = key(REQUIRED, "Write event files to `tensorboard/` in the run folder.")


TrackerConfig = Annotated[
    Annotated[ConsoleConfig, Tag("console")]
    | Annotated[WandbConfig, Tag("wandb")]
    | Annotated[TensorBoardConfig, Tag("tensorboard")],
    by_type("console"),
]


class LoadConfig(Section):
    """An earlier run, or a LoRA, to start from."""

    source: Literal["file", "wandb"] = key("file", "Where it is.")
    path: Location | None = key(
        None,
        "A run, checkpoint or export folder; another tool's LoRA file or folder; or ENTITY/PROJECT/RUN_ID. "
        "Default: `output_dir`.",
    )
    resume: bool = key(False, "Continue it exactly. Otherwise only its weights and added tokens are taken.")

    @model_validator(mode="after")
    def _has_a_path(self) -> Self:
        if self.source == "wandb" and len((self.path or "").split("/")) != 3:
            raise ValueError("path must be ENTITY/PROJECT/RUN_ID")
        if self.path is None and not self.resume:
            raise ValueError("needs a path, or resume")
        return self


class Sections(Section):
    """Every section but `trainer`, whose settings are checked against these."""

    seed: Natural = key(0, "Every random draw of the run is derived from this.")
    output_dir: Location = key("runs/default", "The run folder.", resumable=True)
    model: ModelConfig = key(ModelConfig(), "The checkpoint to start from.")
    unet: UNetConfig = key(UNetConfig(), "The denoising network and how it is trained.")
    scheduler: SchedulerConfig = key(SchedulerConfig(), "The noise schedule.")
    data: DataConfig | None = key(None, "Prompts or images.")
    sample: SampleConfig = key(SampleConfig(), "How images are drawn.")
    train: TrainConfig = key(TrainConfig(), "The loop.")
    evaluate: EvaluateConfig | None = key(None, "Evaluation during training. Default, or when empty: none.")
    watch: WatchConfig | Off = key(
        WatchConfig(), "On by default, for rewards and for teaching a model that reads text.", resumable=True
    )
    tracker: TrackerConfig = key(ConsoleConfig(), "Where progress is shown.", resumable=True)
    load: LoadConfig | None = key(None, "An earlier run to resume or to take weights from.", resumable=True)

    @field_validator("evaluate", "load", mode="before")
    @classmethod
    def _empty_is_absent(cls, value: Any) -> Any:
        return None if value == {} else value

    @property
    def has_validation(self) -> bool:
        return isinstance(self.data, ImagesConfig) and bool(self.data.splits and self.data.splits.val)
