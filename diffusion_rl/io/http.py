"""The package's HTTP client, for reward servers, shards and downloads."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from importlib.metadata import PackageNotFoundError, version
from typing import TypeVar
from urllib.parse import unquote, urljoin
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import BaseHTTPResponse, Retry
from urllib3.exceptions import HTTPError, InvalidHeader, LocationValueError
from urllib3.util import make_headers, parse_url

from diffusion_rl import limits
from diffusion_rl.redaction import redact

Result = TypeVar("Result")

FIRST_PAUSE = 1.0
"""The back-off's unit in seconds. The first retry is immediate, and the next ones wait 2, 4, 8... units."""

_LONGEST_PAUSE = 30
_LONGEST_RETRY_AFTER = 300
_MAX_REDIRECTS = 10
_CHUNK_BYTES = 2**16


class StatusError(ConnectionError):
    """The server answered with an error status. `reason` is the explanation that it gave, if any."""

    def __init__(self, message: str, response: BaseHTTPResponse, reason: str) -> None:
        super().__init__(message)
        self.response = response
        self.reason = reason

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
    while True:
        tries = len(policy.history) + 1
        failed = f"{redact(url)} failed after {tries} tries"
        response = None
        try:
            return attempt()
        except StatusError as error:
            if tries > retries or not error.is_temporary:
                raise StatusError(f"{failed}: {error}", error.response, error.reason) from None
            response = error.response
        except LocationValueError:
            raise ValueError(f"{redact(url)} or its proxy is not a valid address") from None
        except (FileNotFoundError, PermissionError):  # a remote file system's final answers
            raise
        except (OSError, HTTPError) as error:
            if tries > retries:
                raise ConnectionError(f"{failed}: {redact(str(error))}") from None

        policy = policy.increment()
        try:
            policy.sleep(response)
        except InvalidHeader:  # a Retry-After that is neither seconds nor a date
            policy.sleep()


def send(url: str, body: bytes | None, timeout: float, headers: Mapping[str, str]) -> BaseHTTPResponse:
    """Make one try, and return the response with its body unread. An error status raises a StatusError."""
    deadline = time.monotonic() + timeout
    headers = {"User-Agent": _user_agent(), **make_headers(basic_auth=_credentials(url)), **headers}
    response = _follow_redirects(url, body, timeout, headers)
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


def _follow_redirects(url: str, body: bytes | None, timeout: float, headers: dict[str, str]) -> BaseHTTPResponse:
    """Follow redirects here, because urllib3 would keep the first hop's proxy, and on one host its Authorization."""
    for _ in range(_MAX_REDIRECTS + 1):
        method = "GET" if body is None else "POST"
        response = _connection_pool(url).request(
            method, url, body, headers=headers, timeout=timeout, retries=False, redirect=False, preload_content=False
        )
        location = response.get_redirect_location()
        if not location:
            return response
        response.close()
        url = urljoin(url, location)
        headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
        if response.status not in (307, 308):
            body = None
    raise ConnectionError(f"more than {_MAX_REDIRECTS} redirects")


def _connection_pool(url: str) -> urllib3.PoolManager:
    """Connect through the proxy that the environment names for `url`, if there is one."""
    target = parse_url(url)
    proxy = getproxies().get(target.scheme or "")
    if not proxy or proxy_bypass(target.netloc or ""):
        return urllib3.PoolManager()
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    return urllib3.ProxyManager(proxy, proxy_headers=make_headers(proxy_basic_auth=_credentials(proxy)))


def _credentials(url: str) -> str | None:
    user_part = parse_url(url).auth
    return unquote(user_part) if user_part else None


def _user_agent() -> str:
    try:
        return f"diffusion_rl/{version('diffusion_rl')}"
    except PackageNotFoundError:  # a checkout that is not installed
        return "diffusion_rl/0"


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
    match content:
        case {"error": {"message": str(reason)}} | {"message": str(reason)}:
            return reason
        case {"error": str(reason)} | {"detail": str(reason)}:
            return reason
    return ""
