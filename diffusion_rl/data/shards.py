"""Finding a set of WebDataset shards, and keeping count of those that are missing."""

import glob
import math
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path

from braceexpand import braceexpand

from diffusion_rl import limits, redaction
from diffusion_rl.data.examples import Example
from diffusion_rl.data.tars import READ_ERRORS, BadEndError, CaptionReader, Sample, read_samples
from diffusion_rl.data.transfer import is_local, is_pipe, why_missing
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import hash_texts
from diffusion_rl.redaction import redact_location

log = redaction.logger(__name__)

_HASHED_BYTES = 2**28  # over all shards, so that a large set starts as quickly as a small one
_MAX_PROBES = 200
_PARALLEL_PROBES = 16


class Shards:
    """The shards that some patterns name. More than the share `max_missing` of missing ones is an InputError.

    Missing local shards are left out of `urls`. Remote ones stay in it, so that the splits and the order of the
    others do not depend on what a server answers.
    """

    def __init__(self, patterns: list[str], max_missing: float) -> None:
        named = [match for url in expand(patterns) for match in _glob(url.removeprefix("file://"))]
        self.max_missing = max_missing
        self.total = len(named)
        self.missing = {url: "" for url in named if is_local(url) and not Path(url).is_file()}
        """The reason for each missing shard, where one is known."""
        self.urls = [url for url in named if url not in self.missing]

        remote = [url for url in self.urls if not is_local(url) and not is_pipe(url)]
        probed = remote[:: math.ceil(len(remote) / _MAX_PROBES)] if remote else []
        with ThreadPoolExecutor(_PARALLEL_PROBES) as pool:
            for url, reason in zip(probed, pool.map(why_missing, probed), strict=True):
                if reason is not None:
                    self.missing[url] = reason

        if self.missing:
            checked = self.total - len(remote) + len(probed)
            self._refuse_if_too_many(checked)
            log.warning("%s", self._describe_missing(checked))

    def read(self, url: str, captions: CaptionReader | None) -> Iterator[Sample]:
        """Yield a shard's samples. A missing or damaged shard ends with one sample that has an error."""
        name = redact_location(url)
        is_empty = True
        try:
            for sample in read_samples(url, captions):
                is_empty = False
                yield sample
        except READ_ERRORS as error:
            command_failed = is_pipe(url) and isinstance(error, OSError)
            reason = "its command failed" if command_failed else str(error)
            if isinstance(error, FileNotFoundError) or (is_pipe(url) and is_empty):
                self.missing[url] = reason
                self._refuse_if_too_many(self.total)
                yield Sample(Example(name, error=f"{name}, which is missing: {reason}"))
            else:
                damage = Example(name, error=f"the rest of {name}, which is damaged: {reason}")
                # A bad end interrupts no member, so it leaves the order of the samples as it is.
                yield Sample(damage, takes_a_place=not isinstance(error, BadEndError))

    def fingerprint(self) -> str:
        """Hash each local shard's size and its start, and the number of remote ones."""
        paths = [Path(url) for url in self.urls if is_local(url)]
        parts = [str(len(self.urls))]
        for path in paths:
            with path.open("rb") as file:
                parts.append(f"{path.stat().st_size} {zlib.crc32(file.read(_HASHED_BYTES // len(paths)))}")
        return hash_texts(parts)

    def _refuse_if_too_many(self, checked: int) -> None:
        if len(self.missing) == checked or len(self.missing) > self.max_missing * checked:
            raise InputError(self._describe_missing(checked))

    def _describe_missing(self, checked: int) -> str:
        shards = "shards" if checked == self.total else "sampled shards"
        names = ", ".join(redact_location(url) for url in islice(self.missing, 20))
        report = f"{len(self.missing)} of {checked} {shards} are missing: {names}"
        first_reason = next(iter(self.missing.values()))
        return f"{report} ({first_reason})" if first_reason else report


def check_pipes(patterns: list[str], allowed: bool) -> None:
    for url in expand(patterns):
        if is_pipe(url) and not allowed:
            raise InputError(f"{redact_location(url)} runs a shell command; pass --allow-pipe if you trust it")


def expand(patterns: list[str]) -> list[str]:
    """Expand brace patterns such as `{000..099}`."""
    try:
        expanded = chain.from_iterable(braceexpand(pattern) for pattern in patterns)
        urls = list(islice(expanded, limits.SHARDS + 1))
    except ValueError:  # its message quotes the whole URL
        raise InputError(f"unbalanced braces in {', '.join(map(redact_location, patterns))}") from None
    if len(urls) > limits.SHARDS:
        raise InputError(f"{redact_location(patterns[0])}: more than the limit of {limits.SHARDS:,} shards")
    return urls


def _glob(url: str) -> list[str]:
    """Return the files that a local pattern matches. Anything else stands for itself."""
    if not is_local(url) or Path(url).exists():
        return [url]
    return sorted(glob.glob(url)) or [url]
