"""Finding and reading WebDataset shards. Members stay bytes: nothing in a shard is unpickled."""

import glob
import http.client
import logging
import posixpath
import re
import tarfile
import urllib.request
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

import fsspec
from braceexpand import braceexpand
from webdataset.gopen import gopen
from webdataset.tariterators import group_by_keys

from diffusion_rl import limits
from diffusion_rl.data.examples import Example
from diffusion_rl.data.image_files import EXTENSIONS, is_hidden
from diffusion_rl.errors import InputError
from diffusion_rl.io.text import clean_line, decode

log = logging.getLogger(__name__)

_TIMEOUT = 60
_READ_ERRORS = (OSError, EOFError, tarfile.TarError, zlib.error, http.client.HTTPException)


def is_local(url: str) -> bool:
    return not url.startswith("pipe:") and "://" not in url


def redacted(url: str) -> str:
    """The URL without a password or signature, for messages."""
    return url if is_local(url) else re.sub(r"(?<=://)[^/@]*@|\?\S*", "", url)


def check_pipes(patterns: list[str], allowed: bool) -> None:
    for url in expand(patterns):
        if url.startswith("pipe:") and not allowed:
            raise InputError(f"{redacted(url)} runs a shell command; pass --allow-pipe if you trust it")


def expand(patterns: list[str]) -> list[str]:
    try:
        urls = list(islice((url for pattern in patterns for url in braceexpand(pattern)), limits.SHARDS + 1))
    except ValueError as error:
        raise InputError(f"bad brace pattern: {error}") from None
    if len(urls) > limits.SHARDS:
        raise InputError(f"{redacted(patterns[0])}: more than the limit of {limits.SHARDS:,} shards")
    return urls


def find_shards(patterns: list[str], max_missing: float) -> list[str]:
    """Expand the patterns. Missing local shards are listed now; remote ones are known when they are opened."""
    urls = []
    for url in (url.removeprefix("file://") for url in expand(patterns)):
        is_pattern = is_local(url) and not Path(url).exists()
        urls += (sorted(glob.glob(url)) if is_pattern else []) or [url]
    if missing := {url: None for url in urls if is_local(url) and not Path(url).is_file()}:
        report = f"{len(missing)} of {len(urls)} shards are missing: {', '.join(islice(missing, 20))}"
        if len(missing) == len(urls) or len(missing) > max_missing * len(urls):
            raise InputError(report)
        log.warning(report)
    return [url for url in urls if url not in missing]


def _open(url: str) -> IO[bytes]:
    if url.startswith("pipe:"):
        return gopen(url)
    if url.startswith(("http://", "https://")):  # webdataset's own opener needs curl, and never times out
        return urllib.request.urlopen(url, timeout=_TIMEOUT)
    try:
        return fsspec.open(url).open() if "://" in url else Path(url).open("rb")
    except (ImportError, ValueError) as error:
        raise InputError(f"{redacted(url)}: {error}") from None


def _key_and_extension(name: str) -> tuple[str, str]:
    """Split at the last dot, unlike webdataset, so that `photo.v2.jpg` pairs with `photo.v2.txt`."""
    key, extension = posixpath.splitext(posixpath.normpath(name))
    stem, inner = posixpath.splitext(key)
    return stem if inner[1:].lower() in EXTENSIONS else key, extension[1:].lower()


def _members(url: str) -> Iterator[dict[str, Any]]:
    with closing(_open(url)) as stream, tarfile.open(fileobj=stream, mode="r|*") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
            if member.size > limits.TAR_MEMBER_BYTES:
                raise InputError(
                    f"{redacted(url)}: {member.name} is over the limit of {limits.TAR_MEMBER_BYTES:,} bytes"
                )
            wanted = _key_and_extension(member.name)[1] in (*EXTENSIONS, "txt", "npy")
            if member.isreg() and wanted and not is_hidden(member.name) and (file := archive.extractfile(member)):
                yield {"fname": member.name, "data": file.read(), "__url__": redacted(url)}


def read_shard(url: str, read_captions: bool) -> Iterator[tuple[Example, str, bytes | None]]:
    """Each sample with its key and its .npy member. A damaged shard ends with one example that has an error."""
    bare: set[str] = set()
    try:
        for sample in group_by_keys(_members(url), keys=_key_and_extension):
            key = sample["__key__"]
            name = f"{redacted(url)}: {key}"
            content = next((sample[extension] for extension in EXTENSIONS if extension in sample), None)
            if (content is None or "txt" not in sample) and read_captions:
                if key in bare:
                    raise InputError(f"{name}: its image and caption are not next to each other; use tar --sort=name")
                bare.add(key)
            try:
                if not content:
                    raise InputError(f"{name}: no image")
                caption = clean_line(decode(sample["txt"], name), name) if read_captions and "txt" in sample else None
                example = Example(name, content, caption)
            except InputError as error:
                example = Example(name, error=str(error))
            yield example, key, sample.get("npy")
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{redacted(url)}: {error.args[0].partition(' in tar file')[0]}") from None
    except _READ_ERRORS as error:
        reason = str(error).replace(url, redacted(url))
        yield Example(redacted(url), error=f"the rest of {redacted(url)}: {reason}"), "", None


def count_images(url: str) -> int:
    """The samples of a local shard, from its headers."""
    keys = set()
    with suppress(*_READ_ERRORS), tarfile.open(url) as archive:  # damage is reported when the shard is read
        for member in archive:
            key, extension = _key_and_extension(member.name)
            if extension in EXTENSIONS and member.isreg() and not is_hidden(member.name):
                keys.add(key)
    return len(keys)
