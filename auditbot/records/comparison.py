"""What differs between two runs: `compare.json`."""

from auditbot.records.base import FORMAT, Record


class TimeChange(Record, kw_only=True):
    """The case of one op whose time on the device changed most."""

    op: str
    placement: str
    shape: str
    old_s: float  # medians
    new_s: float
    old_launches: int  # with syncs
    new_launches: int

    @property
    def factor(self) -> float:
        return max(self.old_s, self.new_s) / min(self.old_s, self.new_s)


class ComparisonFile(Record, kw_only=True):
    format: int = FORMAT
    new: tuple[str, ...]  # finding ids, by rank
    fixed: tuple[str, ...]
    unknown: dict[str, str]  # in one run only, with why that proves nothing
    slower: tuple[TimeChange, ...]
    faster: tuple[TimeChange, ...]
    timed_ops: int  # with a case that both runs timed
    times_not_compared: str | None  # why
