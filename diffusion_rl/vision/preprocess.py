"""A vision model's own preprocessing, as tensor operations that a gradient can pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as transforms


@dataclass(frozen=True)
class Preprocess:
    """Resize, centre crop and normalise. `resize` is the short side, or the height and the width."""

    resize: Sequence[int]
    crop: int
    mean: Sequence[float]
    std: Sequence[float]
    interpolation: str = "bicubic"

    def __call__(self, images: Tensor) -> Tensor:
        """8-bit images are resized as PIL would resize them. Floats in [0, 1] skip its rounding."""
        resized = transforms.resize(images, self._resized_size(images), InterpolationMode(self.interpolation))
        cropped = transforms.center_crop(resized, [self.crop])
        scaled = cropped / 255 if cropped.dtype == torch.uint8 else cropped.clamp(0, 1)
        return transforms.normalize(scaled, list(self.mean), list(self.std))

    def _resized_size(self, images: Tensor) -> list[int]:
        return list(self.resize)

    def __str__(self) -> str:
        side = "short side" if len(self.resize) == 1 else "both sides"
        return f"antialiased {self.interpolation}, {side} to {self.resize[0]}, centre crop {self.crop}"


class PaddedPreprocess(Preprocess):
    """Keeps the whole image: its long side becomes `crop`, and the centre crop pads its short side with black."""

    def _resized_size(self, images: Tensor) -> list[int]:
        sides = images.shape[-2:]
        zoom = self.crop / max(sides)
        return [round(side * zoom) for side in sides]

    def __str__(self) -> str:
        return f"antialiased {self.interpolation}, long side to {self.crop}, padded with black"


def from_open_clip(settings: dict[str, Any]) -> Preprocess:
    size = settings["size"] if isinstance(settings["size"], int) else settings["size"][0]
    resize = [size, size] if settings["resize_mode"] == "squash" else [size]
    return Preprocess(resize, size, settings["mean"], settings["std"], settings["interpolation"])


def padded(steps: Preprocess) -> PaddedPreprocess:
    return PaddedPreprocess(steps.resize, steps.crop, steps.mean, steps.std, steps.interpolation)


def from_timm(settings: dict[str, Any]) -> Preprocess:
    crop = settings["input_size"][-1]
    size = int(crop / settings["crop_pct"])
    resize = [size, size] if settings["crop_mode"] == "squash" else [size]
    return Preprocess(resize, crop, settings["mean"], settings["std"], settings["interpolation"])


def from_transformers(processor: Any) -> Preprocess:
    short_side = processor.size.get("shortest_edge")
    resize = [short_side] if short_side else [processor.size["height"], processor.size["width"]]
    crop = processor.crop_size["height"] if getattr(processor, "do_center_crop", False) else resize[0]
    if short_side and getattr(processor, "crop_pct", None):  # ConvNeXt's processor, which ResNets use too
        resize = [int(short_side / processor.crop_pct)] if short_side < 384 else [short_side, short_side]
    interpolation = "bilinear" if processor.resample == 2 else "bicubic"
    if not processor.do_normalize:
        return Preprocess(resize, crop, [0.0], [1.0], interpolation)
    return Preprocess(resize, crop, processor.image_mean, processor.image_std, interpolation)
