"""Reading the samples of one WebDataset shard. Members stay bytes, so nothing in a shard is unpickled."""

import posixpath
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import IO, Any, NamedTuple, cast

from webdataset.tariterators import group_by_keys

from diffusion_rl import limits
from diffusion_rl.data.examples import Example
from diffusion_rl.data.image_files import EXTENSIONS, is_hidden
from diffusion_rl.data.transfer import is_local, open_shard
from diffusion_rl.errors import InputError
from diffusion_rl.io.text import clean_line, decode
from diffusion_rl.redaction import redact_location

READ_ERRORS = (OSError, EOFError, tarfile.TarError, zlib.error)

Member = dict[str, Any]
"""A file of the tar, in the form that webdataset groups into samples."""

_WANTED = (*EXTENSIONS, "txt", "npy")
_END_MARKER_BYTES = 2 * tarfile.BLOCKSIZE
_LARGEST_RECORD_BYTES = 2**22


class Sample(NamedTuple):
    example: Example
    key: str = ""
    npy: bytes | None = None
    takes_a_place: bool = True  # in the training order


class BadEndError(tarfile.ReadError):
    """Every member was read, but the tar does not end as a whole one does."""


def read_samples(url: str, read_captions: bool) -> Iterator[Sample]:
    """Yield the samples of a shard. A missing or damaged shard raises one of READ_ERRORS."""
    unpaired: set[str] = set()
    for files in _grouped(url):
        key = files["__key__"]
        name = f"{redact_location(url)}: {key}"
        image = next((files[extension] for extension in EXTENSIONS if extension in files), None)
        caption = files.get("txt") if read_captions else None
        if read_captions and (image is None or caption is None):
            if key in unpaired:
                raise InputError(f"{name}: its image and caption are not next to each other; use tar --sort=name")
            unpaired.add(key)
        yield Sample(_example(name, image, caption), key, files.get("npy"))


def count_images(path: str) -> int:
    """Count the samples of a local shard from its headers."""
    keys = set()
    with suppress(*READ_ERRORS), tarfile.open(path) as archive:  # damage is reported when the shard is read
        for member in archive:
            key, extension = _key_and_extension(member.name)
            if extension in EXTENSIONS and _is_visible_file(member):
                keys.add(key)
    return len(keys)


def _example(name: str, image: bytes | None, caption: bytes | None) -> Example:
    if not image:
        return Example(name, error=f"{name}: no image")
    if caption is None:
        return Example(name, image)
    try:
        return Example(name, image, clean_line(decode(caption, name), name))
    except InputError as error:
        return Example(name, error=str(error))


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
            if extension in _WANTED and _is_visible_file(member):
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
    """Split at the last dot, unlike webdataset, so that `photo.v2.jpg` pairs with `photo.v2.txt`."""
    key, extension = posixpath.splitext(posixpath.normpath(name))
    stem, inner_extension = posixpath.splitext(key)
    if inner_extension[1:].lower() in EXTENSIONS:  # as in photo.jpg.txt
        key = stem
    return key, extension[1:].lower()
