"""The vocabulary that all records share."""

from typing import Literal

import msgspec

# The version of every JSON file in a run folder.
FORMAT = 1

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


class Record(msgspec.Struct, frozen=True):
    """Unknown keys are ignored when one is read, so a file may hold more than a release knows."""
