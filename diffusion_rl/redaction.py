"""The one place where secrets are removed: from saved configs, from errors and from log messages."""

import logging
import os
import re
from typing import Any

from diffusion_rl.trees import KeyPath, dotted, key_names, leaves, map_leaves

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


def redact_config(config: Any) -> Any:
    """A config's JSON as it may be saved. What is removed is remembered."""
    return map_leaves(_redact_value, config)


def _redact_value(path: KeyPath, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    names = key_names(path)
    name = next(filter(_names_a_secret, names), names[-1])  # a section may be named as a secret too
    if _is_secret(name, value):
        remember(value.rpartition(" ")[2])  # without a scheme such as Bearer
        return MARK
    is_text = "prompt" in name or name == "caption"
    return _redact_urls(value) if is_text else redact_location(value)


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


def redacted_keys(config: Any) -> list[str]:
    """The keys of a saved config whose values were removed."""
    return [dotted(path) for path, value in leaves(config) if isinstance(value, str) and MARK in value]


def without_addresses(text: str) -> str:
    """`text` with nothing left of a URL but its scheme, and nothing of a `pipe:` command."""
    if text.startswith("pipe:"):
        return f"pipe:{MARK}"
    return _URL.sub(lambda match: f"{match[0].partition(':')[0]}://{MARK}", text)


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
