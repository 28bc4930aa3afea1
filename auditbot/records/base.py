"""The vocabulary that all records share, and the digests that tell whether two things are the same."""

import hashlib
import json
import re
from enum import StrEnum
from typing import Literal, Self, dataclass_transform

import msgspec

# The version of every JSON file in a run folder.
FORMAT = 1
MB, GB = 2**20, 2**30

Owner = Literal["library", "torch"]
DeviceType = Literal["mps", "cuda"]
Outcome = Literal["pass", "fail", "unknown"]
# The jobs that a worker does. catalog: find calls that pass on the CPU. probe: errors and values.
# count: launches and syncs. attribute: where the time goes. propose and verify: rewrites.
# replay: a recorded aten call.
Step = Literal["catalog", "probe", "count", "time", "attribute", "propose", "verify", "replay"]
SourceLines = frozenset[tuple[str, int]]  # each is a file, as a frame has it, and a number


# msgspec passes `frozen` on to subclasses; this tells type checkers so.
@dataclass_transform(frozen_default=True, field_specifiers=(msgspec.field,))
class Record(msgspec.Struct, frozen=True):
    """A frozen value that can be stored as JSON. Keys that this release does not know are ignored."""


class Code(StrEnum):
    """An enumeration whose values are stored in run folders and in issues, and so never change.

    A value that is not listed is accepted too, since a config or a later release may bring its own.
    """

    @classmethod
    def _missing_(cls, value: object) -> Self:
        unlisted = str.__new__(cls, value)
        unlisted._name_ = unlisted._value_ = str(value)
        return unlisted


class Frame(Record):
    """A line of the audited library."""

    function: str  # "kornia.image.draw:draw_line"
    file: str  # "kornia/image/draw.py"; from the top of the checkout, if the library is in one
    line: int
    source: str

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def location(self) -> str:
        return f"{self.file}:{self.function.partition(':')[2]}"


def to_json(value: object) -> bytes:
    """Encode records. A lone surrogate, which Python's text may hold and UTF-8 may not, becomes "?"."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return json.dumps(msgspec.to_builtins(value), ensure_ascii=False).encode(errors="replace")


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
