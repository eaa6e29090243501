"""One interface to the frozen vision models of timm, transformers and open_clip.

The libraries are imported where they are used: each takes seconds, and a run seldom needs more than one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as transforms

from diffusion_rl.errors import InputError
from diffusion_rl.io.hub import Repository, loading
from diffusion_rl.io.images import to_uint8


class VisionOutput(NamedTuple):
    features: Tensor  # [B, D]
    logits: Tensor | None = None  # [B, K], from a classifier


@dataclass
class VisionModel:
    """A frozen network with its preprocessing. `run` takes images that are already preprocessed."""

    name: str
    network: Any
    preprocess: Callable[[Tensor], Tensor]
    run: Callable[[Tensor], VisionOutput]
    labels: list[str] = field(default_factory=list)
    embed_texts: Callable[[list[str]], Tensor] | None = None
    """For CLIP and its like: embeddings [B, D] in the space of the images' features."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def __post_init__(self) -> None:
        self.network.eval().requires_grad_(False)

    def to(self, device: torch.device) -> Self:
        self.network.to(device)
        self.device = device
        return self

    def forward(self, images: Tensor) -> VisionOutput:
        """The output for 8-bit images, or with a gradient for floats in [0, 1]."""
        return self.run(self.preprocess(images.to(self.device)))

    @torch.no_grad()
    def __call__(self, images: Tensor) -> VisionOutput:
        """The fp32 output for the images as they would be saved, in 8 bits."""
        features, logits = self.forward(to_uint8(images))
        return VisionOutput(features.float(), None if logits is None else logits.float())

    def features(self, images: Tensor) -> Tensor:
        return self(images).features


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


def load_vision(name: str) -> VisionModel:
    """A hub id or folder, whose files say which library it is for, or `open_clip:ARCHITECTURE/TAG`."""
    if name.startswith("open_clip:"):
        architecture, _, tag = name.removeprefix("open_clip:").partition("/")
        return load_open_clip(architecture, tag)
    repository = Repository(name)
    prefix = "local-dir" if Path(name).is_dir() else "hf-hub"
    config = repository.json("config.json", "open_clip_config.json")
    if "model_type" in config:
        return _load_transformers(repository, config)
    if "architecture" in config:
        return _load_timm(name, prefix, config)
    if "model_cfg" in config:
        return load_open_clip(f"{prefix}:{name}", "")
    raise InputError(f"{name} is not a timm, transformers or open_clip model")


def is_open_clip_name(name: str) -> bool:
    """Whether `name` is one of open_clip's architectures or locations, rather than a hub id or a folder."""
    if name.startswith(("hf-hub:", "local-dir:")):
        return True
    if Path(name).is_dir():
        return False
    if "/" not in name:
        return True
    if name.startswith(("ViT-", "RN")):  # open_clip reads OpenAI's spelling, ViT-L/14, as ViT-L-14
        import open_clip

        return name.replace("/", "-") in open_clip.list_models()
    return False


def load_open_clip(architecture: str, pretrained: str, pad: bool = False) -> VisionModel:
    """`pretrained` is a tag or a file. With `pad`, an image that is not square is padded instead of cropped."""
    import open_clip

    has_own_weights = ":" in architecture
    name = architecture if has_own_weights else f"{architecture}/{pretrained}"
    with loading(f"the open_clip model {name}"):
        if not has_own_weights and open_clip.get_pretrained_cfg(architecture, pretrained).get("quick_gelu"):
            has_quick_gelu = open_clip.get_model_config(architecture).get("quick_gelu")
            if not has_quick_gelu:  # open_clip only warns
                raise InputError(f"{name} would score wrongly: these weights need {architecture}-quickgelu")
        weights = None if has_own_weights else pretrained
        network = open_clip.create_model(architecture, weights, require_pretrained=True, weights_only=True)

    @cache
    def tokenizer() -> Any:
        with loading(f"the tokenizer of {architecture}"):
            return open_clip.get_tokenizer(architecture)

    def embed_texts(texts: list[str]) -> Tensor:
        return network.encode_text(tokenizer()(texts).to(network.logit_scale.device))

    def run(x: Tensor) -> VisionOutput:
        return VisionOutput(network.encode_image(x))

    steps = from_open_clip(network.visual.preprocess_cfg)
    if pad:
        steps = padded(steps)
    return VisionModel(name, network, steps, run, embed_texts=embed_texts)


def load_transformers_clip(name: str, processor: str) -> VisionModel:
    """A CLIP whose tokenizer and image processor are in another repository."""
    import transformers

    network = Repository(name).network(transformers.AutoModel)
    if not hasattr(network, "logit_scale"):
        raise InputError(f"{name} is a {type(network).__name__}, not a CLIP")
    return _text_image_model(name, network, Repository(processor))


def imagenet_labels() -> list[str]:
    """The 1,000 classes, each as its whole line of synonyms."""
    from timm.data import ImageNetInfo

    return list(ImageNetInfo().label_descriptions())


def _load_timm(name: str, prefix: str, config: dict[str, Any]) -> VisionModel:
    import timm

    with loading(name):
        network: Any = timm.create_model(f"{prefix}:{name}", pretrained=True)

    def run(x: Tensor) -> VisionOutput:
        maps = network.forward_features(x)
        logits = network.forward_head(maps) if network.num_classes else None
        return VisionOutput(network.forward_head(maps, pre_logits=True), logits)

    if config.get("label_names"):
        labels = config["label_names"]
    elif network.num_classes == 1000:
        labels = imagenet_labels()
    else:
        labels = [str(index) for index in range(network.num_classes)]
    steps = from_timm(timm.data.resolve_model_data_config(network))
    return VisionModel(name, network, steps, run, labels)


def _load_transformers(repository: Repository, config: dict[str, Any]) -> VisionModel:
    import transformers

    classifies = any("ForImageClassification" in name for name in config.get("architectures") or [])
    network = repository.network(transformers.AutoModelForImageClassification if classifies else transformers.AutoModel)
    if hasattr(network, "get_text_features"):
        return _text_image_model(repository.name, network, repository)

    def run(x: Tensor) -> VisionOutput:
        outputs: list[Any] = []
        # A classifier returns logits alone, so its features are caught on their way to its head.
        with network.base_model.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
            logits = network(pixel_values=x).get("logits")
        pooled = outputs[0].get("pooler_output")
        features = outputs[0].last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
        return VisionOutput(features, logits)

    labels = [network.config.id2label[index] for index in range(network.config.num_labels)] if classifies else []
    return VisionModel(repository.name, network, _image_processor(repository), run, labels)


def _image_processor(repository: Repository) -> Preprocess:
    import transformers

    with loading(f"the image processor of {repository.name}"):
        return from_transformers(transformers.AutoImageProcessor.from_pretrained(repository.name))


def _text_image_model(name: str, network: Any, processor: Repository) -> VisionModel:
    import transformers

    @cache
    def tokenizer() -> Any:
        return processor.tokenizer(transformers.AutoTokenizer)

    def embed_texts(texts: list[str]) -> Tensor:
        # SigLIP pools at the last position, so it must see the padding that it was trained with.
        length = network.config.text_config.max_position_embeddings
        tokens = tokenizer()(texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        return network.get_text_features(**tokens.to(network.device)).pooler_output

    def run(x: Tensor) -> VisionOutput:
        return VisionOutput(network.get_image_features(pixel_values=x).pooler_output)

    return VisionModel(name, network, _image_processor(processor), run, embed_texts=embed_texts)
