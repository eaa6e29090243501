"""HTTP requests with a deadline, a size limit and bounded retries."""

import http.client
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import TypeVar

from diffusion_rl import limits

Reply = TypeVar("Reply")
FIRST_PAUSE = 1.0


def request(
    url: str,
    body: bytes | None,
    timeout: float,
    retries: int,
    parse: Callable[[bytes], Reply],
    headers: dict[str, str] | None = None,
) -> Reply:
    """POST `body`, or GET. A reply that `parse` cannot read is tried again, like any other failure.

    Errors never quote a reply, because servers echo keys.
    """
    prepared = urllib.request.Request(url, body)
    for name, value in (headers or {}).items():
        prepared.add_unredirected_header(name, value)
    for attempt in range(retries + 1):
        time.sleep(min(FIRST_PAUSE * 2 ** (attempt - 1), 30) if attempt else 0)
        try:
            reply = _exchange(prepared, timeout)
        except urllib.error.HTTPError as error:
            error.close()
            problem = f"HTTP {error.code}"
            if error.code < 500 and error.code not in (408, 429):
                break
        except (OSError, http.client.HTTPException) as error:
            problem = str(error) if isinstance(error, OSError) else type(error).__name__
        else:
            try:
                return parse(reply)
            except Exception as error:  # nonsense can fail in any way
                problem = f"a reply that is not in the expected form ({type(error).__name__})"
    raise ConnectionError(f"{url} failed after {attempt + 1} tries: {problem}")


def _exchange(prepared: urllib.request.Request, timeout: float) -> bytes:
    deadline, reply = time.monotonic() + timeout, bytearray()
    with urllib.request.urlopen(prepared, timeout=timeout) as response:
        while part := response.read1(2**16):
            reply += part
            if len(reply) > limits.REPLY_BYTES:
                raise OSError(f"a reply over the limit of {limits.REPLY_BYTES:,} bytes")
            if time.monotonic() > deadline:
                raise TimeoutError("timed out")
    return bytes(reply)
