"""The sizes that pictures are fitted to: the model's own, or one of about that area for each aspect ratio."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

from diffusion_rl import redaction
from diffusion_rl.io.images import Size

log = redaction.logger(__name__)

_LARGEST_STEP = 64
_NOTICEABLE_CROP = 0.05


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


@lru_cache(maxsize=2**12)
def _nearest(sizes: tuple[Size, ...], original: Size) -> Size:
    return min(sizes, key=lambda size: cropped_share(original, size))
