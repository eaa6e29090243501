"""The package's HTTP client, for reward servers, shards and downloads."""

import json
import os
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cache
from typing import TypeVar

import requests
from urllib3 import BaseHTTPResponse, Retry
from urllib3.exceptions import HTTPError, InvalidHeader, LocationValueError, MaxRetryError

from diffusion_rl import limits
from diffusion_rl.redaction import redact
from diffusion_rl.trees import dotted
from diffusion_rl.version import __version__

Result = TypeVar("Result")

FIRST_PAUSE = 1.0
"""The back-off's unit in seconds. The first retry is immediate, and the next ones wait 2, 4, 8... units."""

_QUOTA_PAUSES, _QUOTA_PAUSE = 4, 20  # quotas run by the minute
_LONGEST_PAUSE = 30
_LONGEST_RETRY_AFTER = 300
_CHUNK_BYTES = 2**16


class StatusError(ConnectionError):
    """The server answered with an error status. `reason` is the explanation that it gave, if any."""

    def __init__(self, message: str, response: BaseHTTPResponse, reason: str) -> None:
        super().__init__(message)
        self.response = response
        self.reason = reason

    @property
    def is_over_quota(self) -> bool:
        """Whether the server asks for fewer requests, and does not say how long to wait."""
        return self.response.status == 429 and "Retry-After" not in self.response.headers

    @property
    def is_temporary(self) -> bool:
        return self.response.status >= 500 or self.response.status in (408, 429)


def request(
    url: str,
    body: bytes | None,
    timeout: float,
    retries: int,
    parse: Callable[[bytes], Result],
    headers: Mapping[str, str] | None = None,
) -> Result:
    """POST `body`, or GET if there is none, and parse the reply. A reply that `parse` cannot read is retried too."""

    def attempt() -> Result:
        deadline = time.monotonic() + timeout
        with closing(send(url, body, timeout, headers or {})) as response:
            reply = _read_reply(response, deadline)
        try:
            return parse(reply)
        except Exception as error:  # the error's own text is left out, because it may quote a key
            raise ConnectionError(f"a reply that is not in the expected form ({type(error).__name__})") from None

    return with_retries(attempt, url, retries)


def with_retries(attempt: Callable[[], Result], url: str, retries: int) -> Result:
    """Call `attempt` until it succeeds, backing off between tries. The last failure raises a ConnectionError."""
    policy = Retry(
        total=retries, backoff_factor=FIRST_PAUSE, backoff_max=_LONGEST_PAUSE, retry_after_max=_LONGEST_RETRY_AFTER
    )
    quota_pauses = 0
    while True:
        tries = len(policy.history) + 1
        failed = f"{redact(url)} failed after {tries} tries"
        response = None
        try:
            return attempt()
        except StatusError as error:
            if error.is_over_quota and retries and quota_pauses < _QUOTA_PAUSES:
                quota_pauses += 1
                time.sleep(_QUOTA_PAUSE * FIRST_PAUSE)
                continue
            if tries > retries or not error.is_temporary:
                raise StatusError(f"{failed}: {error}", error.response, error.reason) from None
            response = error.response
        except (LocationValueError, requests.exceptions.InvalidURL):
            raise ValueError(f"{redact(url)} or its proxy is not a valid address") from None
        except (FileNotFoundError, PermissionError):  # a remote file system's final answers
            raise
        except (OSError, HTTPError) as error:
            if tries > retries:
                raise ConnectionError(f"{failed}: {redact(str(_first_cause(error)))}") from None

        policy = policy.increment()
        try:
            policy.sleep(response)
        except InvalidHeader:  # a Retry-After that is neither seconds nor a date
            policy.sleep()


def _first_cause(error: BaseException) -> BaseException:
    """requests wraps it in errors that quote the URL's query, which may hold a key."""
    while isinstance(error, requests.RequestException | MaxRetryError) and error.__context__:
        error = error.__context__
    return error


def send(url: str, body: bytes | None, timeout: float, headers: Mapping[str, str]) -> BaseHTTPResponse:
    """Make one try, and return the response with its body unread. An error status raises a StatusError."""
    deadline = time.monotonic() + timeout
    method = "GET" if body is None else "POST"
    # With no `auth`, requests would replace an Authorization header with what ~/.netrc has for the host.
    auth = (lambda request: request) if "Authorization" in headers else None
    session = _session(os.getpid())
    response = session.request(method, url, data=body, headers=headers, auth=auth, timeout=timeout, stream=True).raw
    if response.status < 300:
        return response

    with closing(response):
        reason = _stated_reason(_read_reply(response, deadline))
    if "Authorization" in headers:  # servers echo keys
        key = headers["Authorization"].removeprefix("Bearer ")
        reason = reason.replace(key, "***")
    reason = " ".join(reason.split())[:400]
    message = f"HTTP {response.status}: {reason}" if reason else f"HTTP {response.status}"
    raise StatusError(message, response, reason)


class _Session(requests.Session):
    def should_strip_auth(self, old_url: str, new_url: str) -> bool:
        """A key is for the address that it was given with, and not for another on the same host."""
        return True


@cache
def _session(_process: int) -> requests.Session:
    """It keeps connections open. A forked process must not share them, so each has its own."""
    session = _Session()
    session.headers.update({"User-Agent": f"diffusion_rl/{__version__}", "Accept-Encoding": "identity"})
    return session


def _read_reply(response: BaseHTTPResponse, deadline: float) -> bytes:
    reply = bytearray()
    while chunk := response.read1(_CHUNK_BYTES):
        reply += chunk
        if len(reply) > limits.REPLY_BYTES:
            raise ConnectionError(f"a reply over the limit of {limits.REPLY_BYTES:,} bytes")
        if time.monotonic() > deadline:
            raise TimeoutError("timed out")
    return bytes(reply)


def _stated_reason(reply: bytes) -> str:
    """Find the explanation in a JSON error, as OpenAI, vLLM, Ollama and FastAPI write it. Other text is not quoted."""
    try:
        content = json.loads(reply)
    except (ValueError, RecursionError):
        return ""
    match content[0] if isinstance(content, list) and content else content:  # Google's errors may come in a list
        case {"error": {"message": str(reason)}} | {"message": str(reason)}:
            return reason
        case {"error": str(reason)} | {"detail": str(reason)}:
            return reason
        case {"detail": [{"msg": str(reason), "loc": list(place)}, *_]}:
            return f"{dotted(tuple(place))}: {reason}"
    return ""
