"""Reading the samples of one WebDataset shard. Members stay bytes, so nothing in a shard is unpickled."""

import json
import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain, islice
from typing import IO, Any, NamedTuple, cast

from webdataset.tariterators import group_by_keys

from diffusion_rl import limits
from diffusion_rl.data.examples import Captioner, Example, caption_columns, caption_lines
from diffusion_rl.data.shards.transfer import is_local, open_shard
from diffusion_rl.data.tables import find_column
from diffusion_rl.errors import InputError
from diffusion_rl.io.images import EXTENSIONS, is_hidden
from diffusion_rl.io.text import decode
from diffusion_rl.redaction import redact_location

READ_ERRORS = (OSError, EOFError, tarfile.TarError, zlib.error)

Member = dict[str, Any]
"""A file of the tar, in the form that webdataset groups into samples."""

Files = dict[str, Any]
"""A sample's members by extension, and its `__key__`."""

_CAPTIONS = {"txt", "caption", "json"}
_WANTED = (*EXTENSIONS, *_CAPTIONS, "npy")
_END_MARKER_BYTES = 2 * tarfile.BLOCKSIZE
_LARGEST_RECORD_BYTES = 2**22


class TarSample(NamedTuple):
    example: Example
    key: str = ""
    npy: bytes | None = None
    takes_a_place: bool = True  # in the training order


class CaptionReader:
    """Reads a sample's text member, or else a key of its JSON. A `column` that is named is always that key."""

    def __init__(self, column: str | None = None, lines: str | None = None) -> None:
        self.column = column
        self.captioner = Captioner(lines)

    def __call__(self, example: Example, files: Files) -> Example:
        name = example.name
        text = files.get("txt", files.get("caption"))
        if text is not None and not self.column:
            return self.captioner(example, caption_lines(decode(text, name), name))
        try:
            fields = json.loads(decode(files.get("json", b"{}"), name))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name}: its .json is not JSON ({error})") from None
        column = find_column(fields, caption_columns(self.column)) if isinstance(fields, dict) else None
        return self.captioner(example, caption_lines(fields[column], name)) if column else example


class BadEndError(tarfile.ReadError):
    """Every member was read, but the tar does not end as a whole one does."""


def read_tar(url: str, captions: CaptionReader | None) -> Iterator[TarSample]:
    """Yield the samples of a shard. A missing or damaged shard raises one of READ_ERRORS."""
    unpaired: set[str] = set()
    for files in chain.from_iterable(map(_samples_among, _grouped(url))):
        key = files["__key__"]
        name = f"{redact_location(url)}: {key}"
        image = _picture(files)
        if image is None and files.keys() == {"__key__", "json"}:
            continue
        if captions and (image is None or not files.keys() & _CAPTIONS):
            if key in unpaired:
                raise InputError(f"{name}: its image and caption are not next to each other; use tar --sort=name")
            unpaired.add(key)
        example = Example(
            name, image or b"", mask_content=_picture(files, "mask."), source_content=_picture(files, "source.")
        )
        yield TarSample(_checked(example, files, captions), key, files.get("npy"))


def count_images(path: str) -> int:
    """Count the samples of a local shard from its headers."""
    keys: dict[str, dict[str, Any]] = {}
    with suppress(*READ_ERRORS), tarfile.open(path) as archive:  # damage is reported when the shard is read
        for member in filter(_is_visible_file, archive):
            key, extension = _key_and_extension(member.name)
            keys.setdefault(key, {"__key__": key})[extension] = b""
    return sum(_picture(sample) is not None for files in keys.values() for sample in _samples_among(files))


def _picture(files: Files, prefix: str = "") -> bytes | None:
    return next((files[prefix + extension] for extension in EXTENSIONS if prefix + extension in files), None)


def _samples_among(files: Files) -> list[Files]:
    """Members that share a key are one sample, such as `0.jpg` and `0.mask.png`, as in webdataset.

    But `mr.smith.jpg` and `mr.jones.jpg` are samples of their own, if each has a caption or there is no `mr.jpg`.
    """
    key = files["__key__"]
    parts: dict[str, Files] = {}
    for extension, content in files.items():
        if not extension.startswith("__"):
            name, _, kind = extension.rpartition(".")
            parts.setdefault(name, {"__key__": f"{key}.{name}" if name else key})[kind] = content
    pictures = [name for name, part in parts.items() if _picture(part) is not None and name != "mask"]
    captioned = [name for name in pictures if name == "" or parts[name].keys() & _CAPTIONS]
    if len(pictures) == 1 and not captioned:  # as in `0.image.jpg` and `0.caption.txt`
        others = [part for name, part in parts.items() if name != "mask"]
        parts = {"": {kind: content for part in others for kind, content in part.items()} | {"__key__": key}}
    elif pictures:
        parts = {name: parts[name] for name in (captioned if "" in pictures else pictures)}
    if "" in parts:
        parts[""] |= {name: content for name, content in files.items() if name.startswith(("mask.", "source."))}
    return list(parts.values())


def _checked(example: Example, files: Files, captions: CaptionReader | None) -> Example:
    if not example.content:
        return Example(example.name, error=f"{example.name}: no image")
    try:
        return captions(example, files) if captions else example
    except InputError as error:
        return Example(example.name, error=str(error))


def _grouped(url: str) -> Iterator[dict[str, Any]]:
    """Yield each run of members that share a key, as their contents by extension."""
    try:
        yield from group_by_keys(_members(url), keys=_key_and_extension)
    except InputError:
        raise
    except ValueError as error:  # webdataset found one name twice
        problem = error.args[0].partition(" in tar file")[0]
        raise InputError(f"{redact_location(url)}: {problem}") from None


def _members(url: str) -> Iterator[Member]:
    """Yield each member once.

    A pipe or a reply of unstated length that breaks off looks like a cut file. So a remote shard is read again,
    and counts as damaged only when it fails twice at the same member.
    """
    delivered = 0
    last_failure = None
    while True:
        try:
            for member in islice(_read_once(url), delivered, None):
                delivered += 1
                yield member
            return
        except READ_ERRORS as error:
            if is_local(url) or isinstance(error, FileNotFoundError) or last_failure == delivered:
                if isinstance(error, BadEndError):
                    yield {}  # webdataset's sign that the last sample is complete
                raise
            last_failure = delivered


def _read_once(url: str) -> Iterator[Member]:
    with closing(open_shard(url)) as stream, tarfile.open(fileobj=stream, mode="r|*") as archive:
        for member in iter(archive.next, None):
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
            if member.size > limits.TAR_MEMBER_BYTES:
                raise InputError(
                    f"{redact_location(url)}: {member.name} is over the limit of {limits.TAR_MEMBER_BYTES:,} bytes"
                )
            _, extension = _key_and_extension(member.name)
            if extension.rpartition(".")[2] in _WANTED and _is_visible_file(member):
                file = cast(IO[bytes], archive.extractfile(member))
                yield {"fname": member.name, "data": file.read(), "__url__": redact_location(url)}
        _check_end(archive)


def _check_end(archive: tarfile.TarFile) -> None:
    """Look at what follows the last member, because tarfile takes any block that is no header for the end."""
    rest = archive.fileobj.read(_LARGEST_RECORD_BYTES + _END_MARKER_BYTES)
    size = archive.fileobj.tell()
    trailing_bytes = size - archive.offset
    if trailing_bytes < tarfile.BLOCKSIZE:
        raise BadEndError("it is cut short")
    if rest.strip(b"\0"):
        raise BadEndError("a header is unreadable, or data follows the end marker")

    # Writers pad with zeros to a whole record, which is 10 KiB or a power of two.
    largest_power_of_two = min(size & -size, _LARGEST_RECORD_BYTES)
    record_bytes = max(tarfile.RECORDSIZE, largest_power_of_two)
    if trailing_bytes >= _END_MARKER_BYTES + record_bytes:
        raise BadEndError("its tail is zeros, as in an unfinished download")


def _is_visible_file(member: tarfile.TarInfo) -> bool:
    return member.isreg() and not is_hidden(member.name)


def _key_and_extension(name: str) -> tuple[str, str]:
    """`0.mask.png` has the key `0`, as in webdataset. But a part with a digit, as in `photo.v2.jpg`, is the key's."""
    key, extension = posixpath.splitext(posixpath.normpath(name))
    stem, inner_extension = posixpath.splitext(key)
    if inner_extension[1:].lower() in EXTENSIONS:  # as in photo.jpg.txt
        key = stem
    elif re.fullmatch(r"\.[A-Za-z_]+", inner_extension):
        key, extension = stem, inner_extension + extension
    return key, extension[1:].lower()
