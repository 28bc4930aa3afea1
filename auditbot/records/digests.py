"""Short forms that tell whether two things are the same. Issues and run folders store them."""

import hashlib
import re

import msgspec

from auditbot.records.base import to_json

_MAX_GIST = 200


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def digest(value: object) -> str:
    return short_hash(to_json(value).decode())


def unordered_digest(value: object) -> str:
    """Return a digest that the order of a mapping's keys does not change."""
    return short_hash(msgspec.json.encode(value, order="sorted").decode())


def error_gist(error: str | None) -> str:
    """Return an error without the sizes, addresses and times that differ from run to run."""
    first_line = (error or "").strip().partition("\n")[0][: 2 * _MAX_GIST]
    return re.sub(r"0x[0-9a-f]+|\d+(\.\d+)?(e[-+]?\d+)?", "N", first_line)[:_MAX_GIST]
