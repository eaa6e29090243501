"""Images: finding and decoding users' files, and laying out our own. It is imported before torch is.

Between modules they are floats [B, 3, H, W] in [0, 1].
"""

from __future__ import annotations

import io
import math
import os
import posixpath
import re
import textwrap
import unicodedata
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageDraw, ImageOps
from PIL.PngImagePlugin import PngInfo

from diffusion_rl import limits
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import atomic

if TYPE_CHECKING:
    from torch import Tensor

pillow_heif.register_heif_opener()
# limits.IMAGE_PIXELS takes the place of this warning. The filter is set once, because threads share the filters.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

EXTENSIONS = ("jpg", "jpeg", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "heic", "heif", "avif", "ppm", "pgm")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF", "PPM")
_JUNK_FOLDERS = ("__MACOSX", "$RECYCLE.BIN", "@eaDir")

LABEL = re.compile(r"(?P<stem>.+)-(?P<kind>mask|cond)label\.\w+", re.IGNORECASE)
_SMALLEST_CELL = 96
_GAP = 2


class Size(NamedTuple):
    """An image's size in pixels."""

    height: int
    width: int

    @classmethod
    def of(cls, sides: int | Sequence[int]) -> Size:
        return cls(sides, sides) if isinstance(sides, int) else cls(*sides)


class Box(NamedTuple):
    """A part of a picture, as Pillow crops it."""

    left: int
    top: int
    right: int
    bottom: int


def is_hidden(name: str) -> bool:
    """Say whether any part of a relative path is one that file managers hide or leave behind."""
    parts = [part for part in name.split("/") if part not in (".", "..")]
    return any(part.startswith(".") or part in _JUNK_FOLDERS for part in parts)


def comparable(name: str) -> str:
    """Spell a relative path so that it compares alike on Windows, macOS and Linux."""
    forward_slashes = name.strip().replace("\\", "/")
    return posixpath.normpath(unicodedata.normalize("NFC", forward_slashes))


def without_labels(names: Collection[str]) -> list[str]:
    """The pictures that are not OneTrainer's masks or conditioning images."""
    return [name for name in names if not LABEL.fullmatch(name)]


def list_files(folder: Path) -> dict[str, Path]:
    """Return every visible file under `folder` by its relative name, sorted alike on every file system."""
    files = {}
    visited = set()  # symbolic links can form a cycle
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        visited.add(Path(parent).resolve())
        visible = [name for name in subfolders if not is_hidden(name)]
        subfolders[:] = sorted(name for name in visible if Path(parent, name).resolve() not in visited)
        for name in names:
            if not is_hidden(name):
                path = Path(parent, name)
                if path.suffix[1:].lower() in EXTENSIONS and path.exists() and not path.is_file():
                    raise InputError(f"{path} is a pipe or a device, and not a file; move it away")
                files[comparable(path.relative_to(folder).as_posix())] = path
    return dict(sorted(files.items()))


def images_among(files: dict[str, Path]) -> dict[str, Path]:
    """The images, without the overview grids that `diffusion-rl sample` writes beside its own."""
    grids = {name.replace("-000.png", "-grid.png") for name in files if re.search(r"(^|/)\d{4,}-000\.png$", name)}
    return {name: path for name, path in files.items() if path.suffix[1:].lower() in EXTENSIONS and name not in grids}


def example_files(key: str, folder: str) -> list[Path]:
    """The pictures in the folder that a config's `key` names."""
    if not Path(folder).is_dir():
        raise InputError(f"{key}: {folder} is not a folder")
    images = images_among(list_files(Path(folder)))
    files = [images[name] for name in without_labels(images)]
    if not files:
        raise InputError(f"{key}: {folder} holds no pictures")
    for file in files:
        if not file.exists():
            raise InputError(f"{key}: {file} is a link that leads nowhere")
    return files


def decode_image(content: Path | bytes, name: str) -> Image.Image:
    """Return the picture upright, in 8-bit sRGB, with transparency over white."""
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    try:
        with Image.open(file, formats=_FORMATS) as opened:
            if opened.width * opened.height > limits.IMAGE_PIXELS:
                raise Image.DecompressionBombError
            return _to_srgb(ImageOps.exif_transpose(opened))
    except Image.DecompressionBombError:
        raise InputError(f"{name}: more pixels than the limit of {limits.IMAGE_PIXELS:,}") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{name}: not an image") from None
    except Exception as error:  # the decoders raise nearly anything on a damaged file
        raise InputError(f"{name}: unreadable image ({error})") from None


def encode(image: Image.Image, format: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def fitted(picture: Image.Image, height: int, width: int) -> Image.Image:
    """The picture, scaled and cropped about its centre to this size."""
    return ImageOps.fit(picture, (width, height), Image.Resampling.LANCZOS)


def _to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("RGB", "L", "CMYK"):
        opaque_mode = "L" if image.mode == "LA" else "RGB"
        image = image.convert("RGBA").convert(opaque_mode)
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers ignore a broken profile too
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    image = image.convert("RGB")
    if alpha is None:
        return image
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale a 16-bit or float picture down. Pillow's `convert` would clip it."""
    values = np.nan_to_num(np.asarray(image), posinf=0)
    white = _white_level(values.max()) if image.mode == "F" else 65535
    scaled = values * (255 / white)
    return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))


def _white_level(brightest: float) -> int:
    """Infer the range of a float picture, which its file does not state. Filters may overshoot the range a little."""
    if brightest <= 2:
        return 1
    if brightest <= 2 * 255:
        return 255
    return 65535


def to_uint8(images: Tensor) -> Tensor:
    if not images.is_floating_point():
        return images
    return (images * 255).round().clamp(0, 255).byte()


def to_pil(images: Tensor) -> list[Image.Image]:
    channels_last = to_uint8(images).permute(0, 2, 3, 1).contiguous()
    return [Image.fromarray(pixels) for pixels in channels_last.cpu().numpy()]


def _shown_size(images: Tensor) -> Size:
    zoom = math.ceil(_SMALLEST_CELL / images.shape[-1])
    return Size(zoom * images.shape[-2], zoom * images.shape[-1])


def enlarged(images: Tensor) -> list[Image.Image]:
    """The images to look at. Small ones are enlarged, with no smoothing."""
    height, width = _shown_size(images)
    return [image.resize((width, height), Image.Resampling.NEAREST) for image in to_pil(images)]


def cell(images: Tensor, row: int, column: int) -> Box:
    """Where a grid of these images has that row and column."""
    height, width = _shown_size(images)
    left = _GAP + column * (width + _GAP)
    top = _GAP + row * (height + _GAP)
    return Box(left, top, left + width, top + height)


def grid(images: Tensor, columns: int = 8) -> Image.Image:
    """Lay the images out in one picture."""
    columns = min(columns, len(images))
    rows = math.ceil(len(images) / columns)
    last = cell(images, rows - 1, columns - 1)

    sheet = Image.new("RGB", (last.right + _GAP, last.bottom + _GAP), "white")
    for index, image in enumerate(enlarged(images)):
        sheet.paste(image, cell(images, *divmod(index, columns)))
    return sheet


def labelled(rows: dict[str, Image.Image]) -> Image.Image:
    """Stack pictures one above the other, each under its label."""
    width = max(image.width for image in rows.values())
    font_size = max(14, width // 60)
    label_height = 2 * font_size
    height = sum(label_height + image.height for image in rows.values())

    sheet = Image.new("RGB", (width, height), "white")
    top = 0
    for label, image in rows.items():
        ImageDraw.Draw(sheet).text((_GAP, top + font_size // 2), label, "black", font_size=font_size)
        sheet.paste(image, (0, top + label_height))
        top += label_height + image.height
    return sheet


def headed(sheet: Image.Image, headings: Sequence[str]) -> Image.Image:
    """Write each heading above its equal share of the sheet's width."""
    width = sheet.width // len(headings)
    font_size = max(12, min(width // 20, sheet.width // 60))
    wrapped = [textwrap.wrap(text, int(1.8 * width / font_size), max_lines=4, placeholder="...") for text in headings]
    top = round(1.3 * font_size * max(map(len, wrapped))) + 2 * _GAP
    whole = ImageOps.expand(sheet, (0, top, 0, 0), "white")
    for column, lines in enumerate(wrapped):
        ImageDraw.Draw(whole).text((_GAP + column * width, _GAP), "\n".join(lines), "black", font_size=font_size)
    return whole


def save_png(image: Image.Image, path: Path, **texts: str) -> None:
    """PIL gives `texts` back in the image's `info`."""
    notes = PngInfo()
    for name, text in texts.items():
        notes.add_text(name, text)
    with atomic(path, durable=False) as partial:
        image.save(partial, "PNG", pnginfo=notes)
