"""The options of a sweep, as typed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SweepRequest:
    """What was left out comes from the config."""

    device: str | None = None
    library: str | None = None
    select: tuple[str, ...] = ()
    timeout_s: float | None = None
    budget_s: float | None = None
    shard: tuple[int, int] | None = None
    resume: bool = False
