"""From images to scores: features, FID and KID, and gains in reward."""

import io
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from diffusion_rl import redaction
from diffusion_rl.config.sections import EvaluateConfig
from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.probe import Table
from diffusion_rl.functional import metrics
from diffusion_rl.functional.randomness import generator
from diffusion_rl.io.hub import loading
from diffusion_rl.io.images import to_uint8
from diffusion_rl.models.vision import VisionModel, VisionOutput, load_vision

log = redaction.logger(__name__)


INCEPTION = "inception"


class _InceptionInput:
    """The network resizes for itself, as the TensorFlow original does."""

    def __call__(self, images: Tensor) -> Tensor:
        return to_uint8(images)

    def __str__(self) -> str:
        return "TensorFlow 1 bilinear, both sides to 299"


def load_extractor(name: str, inception_layer: int = 2048) -> VisionModel:
    if name == INCEPTION or Path(name).is_file():
        return _load_inception(name, inception_layer)
    if Path(name).suffix in (".pth", ".pt", ".safetensors"):
        raise InputError(f"{name}: no such file of Inception weights")
    if inception_layer != 2048:
        raise InputError(f"inception_layer has no effect, because the features are those of {name}")
    return load_vision(name)


def _load_inception(name: str, layer: int) -> VisionModel:
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3  # slow to import

    advice = (
        "Give --features (evaluate.features) a local copy of weights-inception-2015-12-05-6726825d.pth, "
        "or a timm, transformers or open_clip model such as facebook/dinov2-small"
    )
    with loading(f"the Inception weights{'' if name == INCEPTION else ' in ' + name}", advice):
        weights = None
        if name != INCEPTION:
            # torch-fidelity would unpickle the file in full, so it gets a copy that holds only tensors.
            state = load_file(name) if name.endswith(".safetensors") else torch.load(name, "cpu", weights_only=True)
            weights = io.BytesIO()
            torch.save(state, weights)
            weights.seek(0)
        network: Any = FeatureExtractorInceptionV3(INCEPTION, [str(layer), "logits_unbiased"], weights, verbose=False)
    label = f"{INCEPTION}-{layer}" + ("" if name == INCEPTION else f" ({Path(name).name})")
    classes = [str(index) for index in range(1008)]
    return VisionModel(label, network, _InceptionInput(), lambda x: VisionOutput(*network(x)), classes)


@dataclass
class ImageSet:
    """A set of images as the metrics see it. Saved statistics may have `moments` and no table."""

    table: Table = field(default_factory=dict)
    moments: tuple[Tensor, Tensor] | None = None

    def __len__(self) -> int:
        return len(next(iter(self.table.values()), ()))

    def means(self, prefix: str) -> dict[str, float]:
        return {name: float(column.nanmean()) for name, column in self.table.items() if name.startswith(prefix)}


class Measurer:
    def __init__(self, settings: EvaluateConfig, device: torch.device, seed: int) -> None:
        self.settings = settings
        self.device = device
        self.seed = seed
        self.extractor = self.lpips = None
        self._warned = False
        if settings.needs_features:
            self.extractor = load_extractor(settings.features, settings.inception_layer).to(device)
            if "is" in settings.metrics and not self.extractor.labels:
                raise InputError(f"the Inception Score needs a classifier, and {settings.features} is not one")
        if "lpips" in settings.metrics:
            from torchmetrics.image import LearnedPerceptualImagePatchSimilarity  # slow to import

            advice = "Put torchvision's weights file for it in $TORCH_HOME/hub/checkpoints"
            with loading(f"LPIPS's {settings.lpips_net} backbone", advice):
                self.lpips = LearnedPerceptualImagePatchSimilarity(settings.lpips_net).net.to(device)

    def measure(self, images: Tensor) -> Table:
        if self.extractor is None:
            return {"count": torch.ones(len(images))}
        features, logits = self.extractor(images)
        # A copy, because a feature vector is often a view that keeps a whole activation alive.
        table = {"features": features.cpu().clone()}
        if logits is not None and "is" in self.settings.metrics:
            table["logits"] = logits.cpu()
        return table

    def check_pair_size(self, side: int) -> None:
        if self.lpips and side < 32:
            raise InputError(f"LPIPS needs images of at least 32 px, and these have {side}")

    @torch.no_grad()
    def measure_pairs(self, first: Tensor, second: Tensor) -> Table:
        if self.lpips is None:
            return {}
        self.check_pair_size(min(first.shape[-2:]))
        return {"lpips": self.lpips(first.to(self.device), second.to(self.device), normalize=True).flatten().cpu()}

    def compare(self, real: ImageSet, fake: ImageSet, same_seeds: bool = False) -> dict[str, float]:
        """With `same_seeds`, row i of both sets was drawn from one seed, and KID leaves such pairs out."""
        wanted = self.settings.metrics
        scores = {}
        if self.extractor and any(len(part) < 2 and part.moments is None for part in (real, fake)):
            raise InputError(f"each set needs at least two images, and these have {len(real)} and {len(fake)}")
        if "fid" in wanted:
            scores["fid"] = self._fid(real, fake)
        if "kid" in wanted or self.settings.max_drift:
            x = _column(real, "features", "kid")
            y = _column(fake, "features", "kid")
            size = min(self.settings.kid_subset_size, len(x), len(y))
            rng = generator(self.seed, "kid")
            kid = metrics.kernel_distance(x, y, self.settings.kid_subsets, size, rng, same_seeds)
            scores["kid_mean"], scores["kid_std"] = kid
            if (
                size == len(x) == len(y)
            ):  # the one subset has no spread, but halves vary about as much as the whole does
                _, spread = metrics.kernel_distance(x, y, self.settings.kid_subsets, max(2, size // 2), rng, same_seeds)
                scores["kid_std"] = spread if size >= 4 else math.nan
        if same_seeds and self.extractor:
            scores["diversity"] = metrics.diversity(fake.table["features"], real.table["features"])
        if "is" in wanted:
            logits = _column(fake, "logits", "is")
            splits = max(1, min(self.settings.is_splits, len(logits) // 10))
            scores["is_mean"], scores["is_std"] = metrics.inception_score(logits, splits, generator(self.seed, "is"))
        if "lpips" in fake.table:
            scores["lpips"] = float(fake.table["lpips"].mean())
        return scores

    def _fid(self, real: ImageSet, fake: ImageSet) -> float:
        first, second = (part.moments or metrics.moments(part.table["features"]) for part in (real, fake))
        width = len(first[0])
        if len(second[0]) != width:
            raise InputError(f"one set has {width} features and the other {len(second[0])}")
        sizes = [len(part) for part in (real, fake) if len(part)]  # saved statistics may not say
        if sizes and min(sizes) <= width and not self._warned:
            self._warned = True
            log.warning("FID of %d images and %d features is biased upwards; prefer KID", min(sizes), width)
        return metrics.frechet_distance(first, second)

    def method(self, real: ImageSet, fake: ImageSet) -> dict[str, Any]:
        """How the scores were made, to be kept with them."""
        method: dict[str, Any] = {
            "real_samples": len(real) or None,
            "fake_samples": len(fake) or None,
            "seed": self.seed,
        }
        if self.extractor:
            method |= {"extractor": self.extractor.name, "resizing": str(self.extractor.preprocess)}
            if not self.extractor.name.startswith(f"{INCEPTION}-2048"):
                method["note"] = (
                    "These are not the standard Inception features: it cannot be compared with published FID."
                )
        if "kid" in self.settings.metrics:
            method["kid_subset_size"] = min(self.settings.kid_subset_size, len(real), len(fake))
        return method | ({"lpips_net": self.settings.lpips_net} if self.lpips else {})


def _column(images: ImageSet, name: str, metric: str) -> Tensor:
    if name not in images.table:
        raise InputError(f"{metric} needs each image's {name}, which these saved statistics lack; choose other metrics")
    return images.table[name]


def reward_scores(images: ImageSet, start: ImageSet) -> dict[str, float]:
    """The mean and gain, with standard errors, of the trained sum `reward` and of each column `reward/NAME`."""
    scores = {}
    for column in sorted(name for name in images.table if name.startswith("reward")):
        ending = column.removeprefix("reward")
        rewards = images.table[column]
        scores[f"reward{ending}"] = float(rewards.nanmean())
        scores[f"reward_stderr{ending}"] = _standard_error(rewards)
        if column in start.table:
            gains = rewards - start.table[column]
            scores[f"reward_gain{ending}"] = float(gains.nanmean())
            scores[f"reward_gain_stderr{ending}"] = _standard_error(gains)
    return scores


def _standard_error(values: Tensor) -> float:
    """One value has none, and NaN stands for a picture that a reward skipped."""
    values = values[~values.isnan()]
    return float(values.std() / len(values) ** 0.5) if len(values) > 1 else float("nan")
