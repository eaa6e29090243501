"""The race's prompts and rewards. Every contender's environment imports them, so they need little besides torch."""

import io
from functools import cache

import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import nn

CLASSIFIER = "runs/bench/convolutional.safetensors"
# Each prompt's Fashion-MNIST label, and the area that about one in ten of the miniatures' pictures of it exceeds.
PROMPTS = {
    "a red t-shirt": {"label": 0, "large": 0.455},
    "a green dress": {"label": 3, "large": 0.365},
    "a blue pullover": {"label": 2, "large": 0.52},
    "a yellow sandal": {"label": 5, "large": 0.27},
    "a purple coat": {"label": 4, "large": 0.515},
    "a white bag": {"label": 8, "large": 0.51},
}


def convolutional():
    def block(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.ReLU()]

    return nn.Sequential(*block(1, 16), *block(16, 32), *block(32, 64), nn.Flatten(), nn.Linear(1024, 10))


@cache
def _classifier():
    with torch.random.fork_rng():
        network = convolutional()
    network.load_state_dict(load_file(CLASSIFIER))
    return network.requires_grad_(False)


def _each(prompts, field):
    return torch.tensor([PROMPTS[prompt][field] for prompt in prompts])


def _grey(images):
    """Every tint has one channel at full strength."""
    return images.amax(1, keepdim=True)


def jpeg(images, prompts):
    """Minus the file's size in kB."""
    sizes = []
    for pixels in (255 * images).round().byte().permute(0, 2, 3, 1).numpy():
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG", quality=95)
        sizes.append(file.tell() / 1000)
    return -torch.tensor(sizes)


def following(images, prompts):
    """A classifier's log-probability of the prompted item."""
    return -F.cross_entropy(_classifier()(_grey(images)), _each(prompts, "label"), reduction="none")


def size(images, prompts):
    """1 for a large item, and 0 for any other."""
    area = (_grey(images) > 0.25).float().mean((1, 2, 3))
    return (area > _each(prompts, "large")).float()


def lighting(images, prompts):
    """How much brighter the item is in the picture's upper half than in its lower half."""

    def brightness(half):
        is_item = half > 0.15
        return (half * is_item).sum((1, 2, 3)) / is_item.sum((1, 2, 3)).clamp(min=1)

    upper, lower = _grey(images).chunk(2, dim=2)
    return brightness(upper) - brightness(lower)
