"""Transforming a picture and fitting it to the model's size, while keeping track of the crop."""

from typing import NamedTuple

import torch
from PIL import Image
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes, Mask

from diffusion_rl.config.data import Transform
from diffusion_rl.io.images import Size


class Geometry(NamedTuple):
    """The original picture's size, and the corner of the crop in output pixels. SDXL is conditioned on it."""

    height: int
    width: int
    top: int = 0
    left: int = 0


def is_random(transform: Transform) -> bool:
    return transform.type not in ("Resize", "CenterCrop")


def to_torchvision(transform: Transform) -> v2.Transform:
    return getattr(v2, transform.type)(**transform.model_dump(exclude={"type"}))


def apply_transforms(
    image: Image.Image, mask: Image.Image | None, transforms: list[v2.Transform]
) -> tuple[Image.Image, Image.Image | None, Geometry]:
    """Apply torchvision transforms. A box around the whole picture goes through them too, and shows the crop."""
    corners = torch.tensor([[0, 0, image.width, image.height]], dtype=torch.float32)
    outline = BoundingBoxes(corners, format="XYXY", canvas_size=(image.height, image.width), clamping_mode=None)
    transformed, outline, moved_mask = v2.Compose(transforms)(image, outline, Mask(mask) if mask else None)
    left_edge, top_edge, _, _ = outline[0].tolist()
    geometry = Geometry(image.height, image.width, top=round(-top_edge), left=round(-left_edge))
    return transformed, v2.functional.to_pil_image(moved_mask) if mask else None, geometry


def fit(image: Image.Image, geometry: Geometry, size: Size) -> tuple[Image.Image, Geometry]:
    """Crop the centre to the shape of `size` and resize it. The crop adds to the one in `geometry`."""
    height = min(image.height, max(1, image.width * size.height // size.width))
    width = min(image.width, max(1, image.height * size.width // size.height))
    top = (image.height - height) // 2
    left = (image.width - width) // 2
    if (image.height, image.width) != size:
        box = (left, top, left + width, top + height)
        image = image.resize((size.width, size.height), Image.Resampling.BICUBIC, box)

    # A transform that pads gives a negative offset, which is no crop.
    total_top = max(0, geometry.top + top)
    total_left = max(0, geometry.left + left)
    return image, geometry._replace(top=total_top * size.height // height, left=total_left * size.width // width)
