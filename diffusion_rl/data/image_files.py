"""Decode image files to what a viewer shows."""

import io
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps

from diffusion_rl import limits
from diffusion_rl.errors import InputError

pillow_heif.register_heif_opener()

EXTENSIONS = ("jpg", "jpeg", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "heic", "heif", "avif", "ppm", "pgm")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF", "PPM")


def is_hidden(name: str) -> bool:
    """Whether any part of a relative path is one that file managers hide or leave behind."""
    junk = ("__MACOSX", "$RECYCLE.BIN", "@eaDir")
    return any(part in junk or (part.startswith(".") and part not in (".", "..")) for part in name.split("/"))


def decode_image(content: Path | bytes, name: str) -> Image.Image:
    """8-bit sRGB, upright, with transparency over white."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            opened = Image.open(io.BytesIO(content) if isinstance(content, bytes) else content, formats=_FORMATS)
        with opened:
            if opened.width * opened.height > limits.IMAGE_PIXELS:
                raise Image.DecompressionBombError
            return _as_shown(ImageOps.exif_transpose(opened))
    except Image.DecompressionBombError:
        raise InputError(f"{name}: more pixels than the limit of {limits.IMAGE_PIXELS:,}") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{name}: not an image") from None
    except Exception as error:  # the decoders raise nearly anything on a damaged file
        raise InputError(f"{name}: unreadable image ({error})") from None


def _as_shown(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":  # `convert` would clip these
        scaled = np.asarray(image) * (255 if image.mode == "F" else 1 / 257)
        image = Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGBA").convert("L" if image.mode == "LA" else "RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers ignore a broken profile too
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    image = image.convert("RGB")
    return image if alpha is None else Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
