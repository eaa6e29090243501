"""Reading text files as editors, spreadsheets and shells save them."""

import re
import unicodedata
from pathlib import Path

from charset_normalizer import from_bytes

from diffusion_rl import limits, redaction
from diffusion_rl.errors import InputError

log = redaction.logger(__name__)

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# Any bytes pass for Windows-1252, in which other alphabets come out as whole words of accents or signs among letters.
_NOT_WESTERN = re.compile(r"[\xc0-\xff]{4}|\b[\xc0-\xff]{3}\b|[^\x00-\x7f]{6}|[\xb1\xb3\xb6\xb9\xbe][a-z]")
_INSTRUCTION = re.compile(r"(?<!\S)--[a-zA-Z][\w-]*|<(?:lora|lyco|hypernet):[^>]*>")
_BYTE_ORDER_MARK = "\ufeff"
_ZERO_WIDTH_SPACE = "\u200b"
_DOS_END_OF_FILE = "\x1a"
_SURROGATE = re.compile("[\ud800-\udfff]")


def decode(raw: bytes, name: str) -> str:
    """Decode UTF-8, marked UTF-16 or UTF-32, or Windows-1252. The result has Unix line endings."""
    # With no sample to score, the first encoding that fits wins. Scores mistake some short UTF-8 for Windows-1252.
    match = from_bytes(raw, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False).best()
    if match is None or "\0" in str(match):
        raise InputError(f"{name}: not text, or in an unknown encoding; save it as UTF-8")
    if match.encoding == "cp1252" and _NOT_WESTERN.search(str(match)):
        raise InputError(f"{name}: in an older encoding of another alphabet; save it as UTF-8")
    text = str(match).lstrip(_BYTE_ORDER_MARK).rstrip(_DOS_END_OF_FILE)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str | Path, max_bytes: int = limits.TEXT_FILE_BYTES, may_be_a_pipe: bool = False) -> str:
    try:
        if not may_be_a_pipe and (Path(path).is_fifo() or Path(path).is_char_device()):
            raise InputError(f"{path} is a pipe or a device, and not a file")
        if Path(path).stat().st_size > max_bytes:
            raise InputError(f"{path}: larger than the limit of {max_bytes:,} bytes")
        with open(path, "rb") as file:
            return decode(file.read(max_bytes), str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def check_prompt(text: str, name: str) -> None:
    """Refuse what other tools read as an instruction, and a text encoder would read as words."""
    if found := _INSTRUCTION.findall(text):
        raise InputError(
            f"{name}: {', '.join(found):.80} looks like another tool's option, and would be read as words. Delete it; "
            "sample.negative_prompt, sample.size and model.loras take the place of such options. Prompts in a .jsonl "
            "file are read as they are"
        )


def clean_line(text: str, name: str) -> str:
    """Return a caption or prompt as one line, with single spaces and composed accents."""
    if len(text) > limits.TEXT_CHARACTERS:
        raise InputError(f"{name}: text longer than the limit of {limits.TEXT_CHARACTERS:,} characters")
    if _SURROGATE.search(text):  # JSON can hold half of an emoji, which tokenizers refuse
        log.warning("%s: an incomplete character is left out", name)
        text = _SURROGATE.sub("", text)
    visible = text.replace(_BYTE_ORDER_MARK, "").replace(_ZERO_WIDTH_SPACE, "")
    return unicodedata.normalize("NFC", " ".join(visible.split()))
