"""Loading vision models.

The libraries are imported where they are used: each takes seconds, and a run seldom needs more than one.
"""

from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from diffusion_rl.errors import InputError
from diffusion_rl.io.hub import Repository, loading
from diffusion_rl.vision import preprocess
from diffusion_rl.vision.model import VisionModel, VisionOutput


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

    steps = preprocess.from_open_clip(network.visual.preprocess_cfg)
    if pad:
        steps = preprocess.padded(steps)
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
    steps = preprocess.from_timm(timm.data.resolve_model_data_config(network))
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


def _image_processor(repository: Repository) -> preprocess.Preprocess:
    import transformers

    with loading(f"the image processor of {repository.name}"):
        return preprocess.from_transformers(transformers.AutoImageProcessor.from_pretrained(repository.name))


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
