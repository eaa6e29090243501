"""The one place where secrets are removed: from saved configs, from errors and from log messages."""

import logging
import os
import re
from typing import Any

MARK = "<redacted>"

_URL = re.compile(r"""\b[a-z][a-z0-9+.-]*://[^\s"']+""", re.IGNORECASE)
_SHARD = re.compile(r"""[^\s'"=]+\.(?:tar|tgz)\b""")
_SECRET_NAME = re.compile(
    r"(^|[_-])(api_?key|(access|secret|private)_key|token|secret|password|authorization|cookie)$", re.IGNORECASE
)
_SHORTEST_SECRET = 8  # shorter strings would be found inside ordinary words

_known: set[str] = set()


def remember(secret: str) -> None:
    """Remove `secret` from every later message, whatever text surrounds it."""
    if len(secret) >= _SHORTEST_SECRET and secret != MARK:
        _known.add(secret)


def redact(text: str) -> str:
    """`text` with no user part or query in its URLs, and with no known secret, such as the environment's keys."""
    from_environment = {value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    for secret in sorted(_known | from_environment, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, MARK)
    return _redact_urls(text)


def redact_location(location: str) -> str:
    """A path or URL as it may be shown. Any word of a `pipe:` command may be secret, so only its shards stay."""
    location = _redact_urls(location)
    if not location.startswith("pipe:"):
        return location
    return " ".join([f"pipe:{MARK}", *_SHARD.findall(location.removeprefix("pipe:"))])


def redact_config(node: Any, name: str = "") -> Any:
    """A config's JSON, or its value under the key `name`, as it may be saved. What is removed is remembered."""
    if isinstance(node, dict):
        return {key: redact_config(value, str(key)) for key, value in node.items()}
    if isinstance(node, list):
        return [redact_config(item, name) for item in node]
    if not isinstance(node, str):
        return node
    if _SECRET_NAME.search(name):
        remember(node.rpartition(" ")[2])  # without a scheme such as Bearer
        return MARK
    is_text = "prompt" in name or name == "caption"
    return node if is_text else redact_location(node)


def redacted_keys(node: Any, path: str = "") -> list[str]:
    """The keys of a saved config whose values were removed."""
    if isinstance(node, str):
        return [path] if MARK in node else []
    if isinstance(node, list):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        return []
    return [key for name, value in node.items() for key in redacted_keys(value, f"{path}.{name}".lstrip("."))]


def _redact_urls(text: str) -> str:
    return _URL.sub(lambda match: _redact_url(match[0]), text)


def _redact_url(url: str) -> str:
    scheme, _, rest = url.partition("://")
    address, _, query = rest.partition("?")
    host, slash, path = address.partition("/")
    user, _, host = host.rpartition("@")
    if user:
        remember(user.rpartition(":")[2])
        host = f"{MARK}@{host}"
    redacted = f"{scheme}://{host}{slash}{path}"
    if not query:
        return redacted
    for parameter in query.split("&"):
        name, _, value = parameter.partition("=")
        if _SECRET_NAME.search(name) or "sig" in name.lower():
            remember(value)
    punctuation = query[len(query.rstrip(":,;.)")) :]  # of the sentence around the URL
    return f"{redacted}?{MARK}{punctuation}"


def logger(name: str) -> logging.Logger:
    """A logger whose messages are redacted before any handler sees them."""
    found = logging.getLogger(name)
    found.addFilter(_redact_record)
    return found


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg = redact(record.getMessage())
    record.args = None
    return True
