"""Pretrained vision models from timm, transformers or open_clip, behind one interface.

The libraries are imported where they are used: each takes seconds, and a run seldom needs more than one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as transforms

from diffusion_rl.errors import InputError
from diffusion_rl.io.images import to_uint8
from diffusion_rl.models.source import Source, loading


@dataclass(frozen=True)
class Preprocess:
    """A model's own resize, centre crop and normalisation, on 8-bit images as PIL would see them."""

    resize: Sequence[int]
    crop: int
    mean: Sequence[float]
    std: Sequence[float]
    interpolation: str = "bicubic"

    def __call__(self, images: Tensor) -> Tensor:
        resized = transforms.resize(to_uint8(images), list(self.resize), InterpolationMode(self.interpolation))
        return transforms.normalize(transforms.center_crop(resized, [self.crop]) / 255, list(self.mean), list(self.std))

    def __str__(self) -> str:
        side = "short side" if len(self.resize) == 1 else "both sides"
        return f"antialiased {self.interpolation}, {side} to {self.resize[0]}, centre crop {self.crop}"


@dataclass
class VisionModel:
    """`run` maps the network and preprocessed images to features [B, D] and, for a classifier, logits [B, K]."""

    name: str
    network: Any
    preprocess: Callable[[Tensor], Tensor]
    run: Callable[[Any, Tensor], tuple[Tensor, Tensor | None]]
    labels: list[str] = field(default_factory=list)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def to(self, device: torch.device) -> Self:
        self.network.to(device)
        self.device = device
        return self

    @torch.no_grad()
    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        features, logits = self.run(self.network, self.preprocess(images.to(self.device)))
        return features.float(), None if logits is None else logits.float()

    def features(self, images: Tensor) -> Tensor:
        return self(images)[0]


def load_vision(name: str) -> VisionModel:
    """A hub id or folder, whose files say which library it is for, or `open_clip:ARCHITECTURE/TAG`."""
    if name.startswith("open_clip:"):
        architecture, _, tag = name.removeprefix("open_clip:").partition("/")
        return load_open_clip(architecture, tag)
    source = Source(name)
    prefix = "local-dir" if Path(name).is_dir() else "hf-hub"
    config = source.json("config.json", "open_clip_config.json")
    if "model_type" in config:
        return _load_transformers(source, config)
    if "architecture" in config:
        return _load_timm(name, prefix, config)
    if "model_cfg" in config:
        return load_open_clip(f"{prefix}:{name}", "")
    raise InputError(f"{name} is not a timm, transformers or open_clip model")


def load_open_clip(architecture: str, pretrained: str) -> VisionModel:
    import open_clip

    own_weights = ":" in architecture
    name = architecture if own_weights else f"{architecture}/{pretrained}"
    with loading(f"the open_clip model {name}"):
        needs_quick_gelu = not own_weights and open_clip.get_pretrained_cfg(architecture, pretrained).get("quick_gelu")
        if needs_quick_gelu and not open_clip.get_model_config(architecture).get("quick_gelu"):  # open_clip only warns
            raise InputError(f"{name} would score wrongly: these weights need {architecture}-quickgelu")
        network = open_clip.create_model(architecture, None if own_weights else pretrained, require_pretrained=True)
    settings = network.visual.preprocess_cfg
    size = settings["size"] if isinstance(settings["size"], int) else settings["size"][0]
    resize = [size, size] if settings["resize_mode"] == "squash" else [size]
    preprocess = Preprocess(resize, size, settings["mean"], settings["std"], settings["interpolation"])
    return VisionModel(name, network.eval(), preprocess, lambda network, x: (network.encode_image(x), None))


def imagenet_labels() -> list[str]:
    """The 1,000 classes, each as its whole line of synonyms."""
    from timm.data import ImageNetInfo

    return list(ImageNetInfo().label_descriptions())


def _load_timm(name: str, prefix: str, config: dict[str, Any]) -> VisionModel:
    import timm

    def run(network: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
        maps = network.forward_features(x)
        return network.forward_head(maps, pre_logits=True), network.forward_head(maps) if network.num_classes else None

    with loading(name):
        network: Any = timm.create_model(f"{prefix}:{name}", pretrained=True).eval()
    settings = timm.data.resolve_model_data_config(network)
    crop = settings["input_size"][-1]
    resize = [int(crop / settings["crop_pct"])] * (2 if settings["crop_mode"] == "squash" else 1)
    preprocess = Preprocess(resize, crop, settings["mean"], settings["std"], settings["interpolation"])
    numbers = [str(index) for index in range(network.num_classes)]
    labels = config.get("label_names") or (imagenet_labels() if len(numbers) == 1000 else numbers)
    return VisionModel(name, network, preprocess, run, labels)


def _load_transformers(source: Source, config: dict[str, Any]) -> VisionModel:
    import transformers

    classifies = any("ForImageClassification" in name for name in config.get("architectures") or [])

    def run(network: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
        if hasattr(network, "get_image_features"):
            return network.get_image_features(pixel_values=x).pooler_output, None
        outputs: list[Any] = []
        # A classifier returns logits alone, so its features are caught on their way to its head.
        with network.base_model.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
            result = network(pixel_values=x)
        pooled = outputs[0].get("pooler_output")
        return outputs[0].last_hidden_state[:, 0] if pooled is None else pooled.flatten(1), result.get("logits")

    network = source.network(transformers.AutoModelForImageClassification if classifies else transformers.AutoModel)
    with loading(f"the image processor of {source.name}"):
        processor: Any = transformers.AutoImageProcessor.from_pretrained(source.name)
    short = processor.size.get("shortest_edge")
    resize = [short] if short else [processor.size["height"], processor.size["width"]]
    crop = processor.crop_size["height"] if getattr(processor, "do_center_crop", False) else resize[0]
    if short and getattr(processor, "crop_pct", None):
        resize = [int(short / processor.crop_pct)] if short < 384 else [short, short]
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0.0], [1.0])
    preprocess = Preprocess(resize, crop, mean, std, "bilinear" if processor.resample == 2 else "bicubic")
    labels = [network.config.id2label[index] for index in range(network.config.num_labels)] if classifies else []
    return VisionModel(source.name, network, preprocess, run, labels)
