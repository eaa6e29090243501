"""The one place where secrets are removed: from saved configs, from errors and from log messages."""

import logging
import os
import re
from typing import Any

MARK = "<redacted>"

_URL = re.compile(r"""\b[a-z][a-z0-9+.-]*://[^\s"']+""", re.IGNORECASE)
_SHARD = re.compile(r"""[^\s'"=]+\.(?:tar|tgz)\b""")
_USER_PART = re.compile(r"[^/@]*@|[^/:@]+:(?!\d+(/|$))[^@]*@")  # a password may hold a slash, and a port is none
_CONTAINER_SCHEMES = ("abfs", "abfss", "wasb", "wasbs")  # Azure writes container@account
_PASSWORD_NAME = re.compile(r"(password|secret|api[_-]?key|authorization|cookie)$", re.IGNORECASE)
_KEY_NAME = re.compile(r"(token|(^|_)key|(access|private|secret)key|(^|_)auth|credentials?)$", re.IGNORECASE)
_SHORTEST_SECRET = 8  # shorter strings would be found inside ordinary words

_known: set[str] = set()


def remember(secret: str) -> None:
    """Remove `secret` from every later message, whatever text surrounds it."""
    if len(secret) >= _SHORTEST_SECRET and secret != MARK:
        _known.add(secret)


def redact(text: str) -> str:
    """`text` with no user part or query in its URLs, and with no known secret, such as the environment's keys."""
    from_environment = {value.strip() for name, value in os.environ.items() if _is_secret(name, value)}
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
        holds_secrets = _names_a_secret(name)
        return {key: redact_config(value, name if holds_secrets else str(key)) for key, value in node.items()}
    if isinstance(node, list):
        return [redact_config(item, name) for item in node]
    if not isinstance(node, str):
        return node
    if _is_secret(name, node):
        remember(node.rpartition(" ")[2])  # without a scheme such as Bearer
        return MARK
    is_text = "prompt" in name or name == "caption"
    return _redact_urls(node) if is_text else redact_location(node)


def remember_secrets(config: Any) -> None:
    """Keep the secrets of a config's JSON out of every later message."""
    redact_config(config)


def _names_a_secret(name: str) -> bool:
    name = name.replace("-", "_")
    return bool(_PASSWORD_NAME.search(name) or _KEY_NAME.search(name))


def _is_secret(name: str, value: str) -> bool:
    """A short key or token, or one in angle brackets, is an ordinary word, as in `"trigger_token": "sks"`."""
    is_a_word = len(value) < _SHORTEST_SECRET or value.startswith("<")
    return bool(_PASSWORD_NAME.search(name)) or (_names_a_secret(name) and not is_a_word)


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
    user_part = _USER_PART.match(address)
    if user_part and scheme not in _CONTAINER_SCHEMES:
        remember(user_part[0].removesuffix("@").rpartition(":")[2])
        address = f"{MARK}@{address[user_part.end() :]}"
    if not query:
        return f"{scheme}://{address}"
    parameters = query.rstrip(":,;.)")
    punctuation = query[len(parameters) :]  # of the sentence around the URL
    return f"{scheme}://{address}?{_redact_query(parameters)}{punctuation}"


def _redact_query(query: str) -> str:
    """A query stays only if all of it is plainly harmless, as `download=true` is."""
    is_harmless = query != MARK
    for parameter in query.split("&"):
        name, _, value = parameter.partition("=")
        is_credential = _names_a_secret(name) or "sig" in name.lower()
        if is_credential:
            remember(value)
        if is_credential or not (len(value or name) < _SHORTEST_SECRET or _SHARD.fullmatch(value)):
            is_harmless = False
    return query if is_harmless else MARK


def logger(name: str) -> logging.Logger:
    """A logger whose messages are redacted before any handler sees them."""
    found = logging.getLogger(name)
    found.addFilter(_redact_record)
    return found


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg = redact(record.getMessage())
    record.args = None
    return True
