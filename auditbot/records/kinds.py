"""The kinds of finding, and what the rest of the program needs to know about each."""

from dataclasses import dataclass
from typing import Literal

from auditbot.records.base import Step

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
# How people describe a problem in their own issues. They do not tell the kinds of slowness apart.
Complaint = Literal["placement", "dtype", "missing", "speed", "wrong", "abort", "hang", "exception"]


@dataclass(frozen=True)
class Traits:
    step: Step  # the step that has to run clean before such a finding is gone
    complaint: Complaint
    tier: int | None = None  # its place in the ranking; None for speed, which ranks by its figures
    may_be_chance: bool = False  # an unlucky draw can cause it, so every seed must show it
    may_be_a_kernels: bool = False  # one of torch's kernels can be to blame, so they are searched
    is_on_the_host: bool = False  # torch raises it before the GPU works, so any GPU shows it truly
    has_rewrites: bool = False  # the rewrite patterns are tried on it

    @property
    def is_speed(self) -> bool:
        return self.tier is None


KINDS: dict[Kind, Traits] = {
    # Wrong values rank first because nobody notices them.
    "wrong-result": Traits("probe", "wrong", tier=0, may_be_chance=True, may_be_a_kernels=True),
    "crash": Traits("probe", "exception", tier=1, may_be_chance=True, may_be_a_kernels=True),
    "device-placement": Traits("probe", "placement", tier=2, is_on_the_host=True),
    "unsupported-dtype": Traits("probe", "dtype", tier=3, is_on_the_host=True),
    "missing-op": Traits(
        "probe", "missing", tier=4, is_on_the_host=True, may_be_a_kernels=True, has_rewrites=True
    ),
    "slow-path": Traits("time", "speed", has_rewrites=True),
    "launch-bound": Traits("count", "speed"),
    "inefficient": Traits("time", "speed", has_rewrites=True),
}
