"""The `evaluate` section."""

from typing import Literal, Self

from pydantic import model_validator

from diffusion_rl.config.base import Count, Positive, Prompts, Section, key
from diffusion_rl.config.locations import Location
from diffusion_rl.config.rewards import RewardConfig
from diffusion_rl.config.sample import EvaluationSampler

Metric = Literal["fid", "kid", "is", "lpips"]


class EvaluateConfig(Section):
    """Scores of images drawn from held-out seeds, at the start, on a schedule and at the end."""

    all_resumable = True

    every_steps: Count | None = key(None, "Updates between evaluations. Default: only the start and the end.")
    every_epochs: Count | None = key(None, "Epochs between evaluations instead.")
    samples: Count = key(256, "Images in an evaluation.", ge=2, resumable=False)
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
    kid_subsets: Count = key(100, "Subsets that KID averages over.")
    kid_subset_size: Count = key(1000, "Images in each, at most.", ge=2)
    is_splits: Count = key(10, "Parts that the Inception Score averages over, at most.")
    lpips_net: Literal["alex", "vgg", "squeeze"] = key("alex", "LPIPS's backbone.")
    max_drift: Positive | None = key(None, "With rewards: export the best checkpoint whose drift is within this.")
    stop_on_drift: bool = key(True, "Stop the run once the drift passes `max_drift`.")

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
