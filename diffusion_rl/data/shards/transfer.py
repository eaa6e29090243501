"""Opening a shard's bytes: from a file, an http(s) or fsspec URL, or a `pipe:` command."""

import io
from collections.abc import Callable
from contextlib import closing
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec
from urllib3 import BaseHTTPResponse
from webdataset.gopen import gopen

from diffusion_rl.errors import InputError, RunError
from diffusion_rl.io import http

Result = TypeVar("Result")

_TIMEOUT = 60
_RETRIES = 6  # about a minute of back-off
_CHUNK_BYTES = 2**16


def is_pipe(url: str) -> bool:
    return url.startswith("pipe:")


def is_local(url: str) -> bool:
    return not is_pipe(url) and "://" not in url


def open_shard(url: str) -> IO[bytes]:
    """Open a shard for reading. One that does not exist, or that its server refuses, raises FileNotFoundError."""
    if is_local(url):
        return Path(url).open("rb")
    if is_pipe(url):
        return gopen(url)
    try:
        return io.BufferedReader(_RemoteFile(url), _CHUNK_BYTES)
    except (ImportError, ValueError) as error:  # a malformed address, or a protocol that fsspec lacks
        raise InputError(f"{url}: {error}") from None


class _RemoteFile(io.RawIOBase):
    """A download that reconnects when it breaks off, and goes on from the byte at which it stopped."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.offset = 0
        self.stream: BaseHTTPResponse | IO[bytes] | None = None
        self._retrying(self._connected)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._retrying(lambda: self._read(len(buffer)))
        buffer[: len(chunk)] = chunk
        self.offset += len(chunk)
        return len(chunk)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _read(self, size: int) -> bytes:
        stream = self._connected()
        try:
            if isinstance(stream, BaseHTTPResponse):
                return stream.read1(size)  # `read` would lose the bytes that came just before a break
            return stream.read(size)
        except Exception:
            self._disconnect()
            raise

    def _connected(self) -> BaseHTTPResponse | IO[bytes]:
        if self.stream is None:
            is_http = self.url.startswith(("http://", "https://"))
            self.stream = _open_http(self.url, self.offset) if is_http else _open_fsspec(self.url, self.offset)
        return self.stream

    def _disconnect(self) -> None:
        if self.stream is not None:
            self.stream.close()
            self.stream = None

    def _retrying(self, attempt: Callable[[], Result]) -> Result:
        try:
            return http.with_retries(attempt, self.url, _RETRIES)
        except (ConnectionError, PermissionError) as error:
            is_final_status = isinstance(error, http.StatusError) and not error.is_temporary
            is_refusal = is_final_status or isinstance(error, PermissionError)
            if is_refusal and self.offset == 0:
                raise FileNotFoundError(str(error)) from None
            raise RunError(f"a shard cannot be read: {error}") from None


def _open_http(url: str, offset: int) -> BaseHTTPResponse:
    headers = {"Range": f"bytes={offset}-"} if offset else {}
    response = http.send(url, None, _TIMEOUT, headers)
    response.decode_content = False  # offsets count the bytes as they are sent, and tarfile reads gzip itself
    if response.status != HTTPStatus.PARTIAL_CONTENT:  # the server ignored the range
        _skip(response, offset)
    return response


def _skip(response: BaseHTTPResponse, size: int) -> None:
    while size > 0:
        chunk = response.read1(min(size, _CHUNK_BYTES))
        if not chunk:
            raise ConnectionError("the reply ended early")
        size -= len(chunk)


def _open_fsspec(url: str, offset: int) -> IO[bytes]:
    stream = fsspec.open(url).open()
    if offset:
        stream.seek(offset)
    return stream


def why_missing(url: str) -> str | None:
    """Open a remote shard and close it again. Return the reason if it is missing."""
    try:
        with closing(open_shard(url)):
            return None
    except FileNotFoundError as error:
        return str(error)
