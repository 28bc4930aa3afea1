"""What differs between two runs: `compare.json`."""

from auditbot.records.base import FORMAT, Record


class TimeChange(Record, kw_only=True):
    """The case of one op whose time on the device changed most."""

    op: str
    placement: str
    shape: str
    old_s: float  # the median time; new_s likewise
    new_s: float
    old_launches: int  # launches and syncs; new_launches likewise
    new_launches: int

    @property
    def factor(self) -> float:
        return max(self.old_s, self.new_s) / min(self.old_s, self.new_s)


class ComparisonFile(Record, kw_only=True):
    format: int = FORMAT
    new: tuple[str, ...]  # finding ids, by rank
    fixed: tuple[str, ...]
    unknown: dict[str, str]  # by id, why a finding that only one run has is neither new nor fixed
    slower: tuple[TimeChange, ...]
    faster: tuple[TimeChange, ...]
    timed_ops: int  # how many ops have a case that both runs timed
    times_not_compared: str | None  # the reason, if no times were compared
