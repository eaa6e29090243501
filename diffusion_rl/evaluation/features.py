"""Feature extractors. One that cannot be loaded is an error; no other takes its place."""

import io
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from diffusion_rl.errors import InputError
from diffusion_rl.io.hub import loading
from diffusion_rl.io.images import to_uint8
from diffusion_rl.vision.loading import load_vision
from diffusion_rl.vision.model import VisionModel, VisionOutput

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
