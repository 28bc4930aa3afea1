"""The vocabulary that all records share."""

from typing import Literal, dataclass_transform

import msgspec

# The version of every JSON file in a run folder.
FORMAT = 1
MB, GB = 2**20, 2**30

Kind = Literal[
    "device-placement",
    "unsupported-dtype",
    "missing-op",
    "launch-bound",
    "slow-path",
    "inefficient",
    "wrong-result",
    "crash",
]
Owner = Literal["library", "torch"]
DeviceType = Literal["mps", "cuda"]
Outcome = Literal["pass", "fail", "unknown"]


# msgspec passes `frozen` on to subclasses; this tells type checkers so.
@dataclass_transform(frozen_default=True, field_specifiers=(msgspec.field,))
class Record(msgspec.Struct, frozen=True):
    """Unknown keys are ignored when one is read, so a file may hold more than a release knows."""


class Frame(Record):
    function: str  # "kornia.image.draw:draw_line"
    file: str  # "kornia/image/draw.py"
    line: int
    source: str

    @property
    def location(self) -> str:
        return f"{self.file}:{self.function.partition(':')[2]}"
