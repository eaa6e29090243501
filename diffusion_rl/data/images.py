"""Transforms, crops and aspect-ratio buckets."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple

import torch
from PIL import Image
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes, Mask

from diffusion_rl import redaction
from diffusion_rl.config.data import Transform
from diffusion_rl.errors import InputError
from diffusion_rl.io.images import Size

log = redaction.logger(__name__)


_LARGEST_STEP = 64
_NOTICEABLE_CROP = 0.05
_LARGEST_STRETCH = 0.07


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


@dataclass(frozen=True)
class Buckets:
    sizes: tuple[Size, ...]

    @classmethod
    def only(cls, size: Size) -> "Buckets":
        return cls((size,))

    @classmethod
    def around(cls, size: Size, multiple: int) -> "Buckets":
        """As in kohya's scripts: sides in steps of 64, from half to twice the square's, and no larger an area."""
        area = size.height * size.width
        side = math.isqrt(area)
        step = multiple * math.ceil(min(_LARGEST_STEP, side / 8) / multiple)
        sizes = {Size(side // step * step, side // step * step)} if size.height != size.width else set()
        for width in range(step * math.ceil(side / 2 / step), 2 * side + 1, step):
            height = min(2 * side // step, area // (width * step)) * step
            if height >= side / 2:
                sizes |= {Size(height, width), Size(width, height)}
        largest_first = sorted(sizes - {size}, key=lambda other: (-other.height * other.width, other))
        return cls((size, *largest_first))

    def nearest(self, original: Size) -> Size:
        """The bucket that crops the least away."""
        return _nearest(self.sizes, original)

    def report(self, source: str, originals: Sequence[Size], counted: str = "pictures") -> None:
        """Say what becomes of pictures of these sizes."""
        lost = fmean(cropped_share(original, self.nearest(original)) for original in originals)
        if len(self.sizes) > 1:
            counts = sorted(Counter(map(self.nearest, originals)).items(), key=lambda item: item[0].width)
            lines = [f"  {size.height} x {size.width}: {count}" for size, count in counts]
            title = f"{source}: buckets (height x width) of {len(originals)} {counted}; cropping takes {lost:.0%} away"
            log.info("%s", "\n".join([title, *lines]))
        elif lost >= 0.005:
            height, width = self.sizes[0]
            say = log.warning if lost >= _NOTICEABLE_CROP else log.info
            say(
                "%s: cropping to %d x %d takes %.0f%% of the %s away, on average; data.buckets keeps their shapes",
                *(source, height, width, 100 * lost, counted),
            )


def cropped_share(original: Size, size: Size) -> float:
    """The share of a picture that is lost when it is scaled to cover `size` and then cropped."""
    ratio = (original.width * size.height) / (original.height * size.width)
    return 1 - min(ratio, 1 / ratio)


def check_same_shape(result: Size, source: Size, name: str) -> None:
    """Stock pipelines stretch a source by a few per cent to a size that they know, and so does the loader."""
    if cropped_share(source, result) > _LARGEST_STRETCH:
        raise InputError(
            f"{name} is {result.width} x {result.height}, and its source {source.width} x {source.height}. Give them "
            "one shape, or set data.crop_sources to crop each source about its centre"
        )


@lru_cache(maxsize=2**12)
def _nearest(sizes: tuple[Size, ...], original: Size) -> Size:
    return min(sizes, key=lambda size: cropped_share(original, size))
