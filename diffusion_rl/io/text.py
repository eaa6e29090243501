"""Text files as editors, spreadsheets and shells save them."""

import codecs
import logging
import unicodedata
from pathlib import Path

from diffusion_rl import limits
from diffusion_rl.errors import InputError

log = logging.getLogger(__name__)

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def decode(raw: bytes, name: str) -> str:
    """Decode UTF-8, marked UTF-16 or UTF-32, or (with a warning) Windows-1252; lines end in \\n."""
    encoding = next((codec for mark, codec in _MARKS if raw.startswith(mark)), "utf-8")
    try:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            text = raw.decode("cp1252")
            log.warning("%s is not UTF-8; read as Windows-1252", name)
    except UnicodeDecodeError:
        raise InputError(f"{name}: unknown text encoding; save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{name}: not text, or UTF-16 with no byte-order mark; save it as UTF-8")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str | Path, max_bytes: int = limits.TEXT_FILE_BYTES) -> str:
    try:
        if Path(path).stat().st_size > max_bytes:
            raise InputError(f"{path}: larger than the limit of {max_bytes:,} bytes")
        with open(path, "rb") as file:
            return decode(file.read(max_bytes), str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def clean_line(text: str, name: str) -> str:
    """A caption or prompt as one line, with single spaces and composed accents."""
    if len(text) > limits.TEXT_CHARACTERS:
        raise InputError(f"{name}: text longer than the limit of {limits.TEXT_CHARACTERS:,} characters")
    visible = text.replace("\ufeff", "").replace("\u200b", "")
    return unicodedata.normalize("NFC", " ".join(visible.split()))
