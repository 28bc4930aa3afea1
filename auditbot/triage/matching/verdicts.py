"""The answer to one question about a finding and an issue."""

from dataclasses import dataclass
from enum import IntEnum


class Level(IntEnum):
    NO = 0
    MAYBE = 1
    YES = 2


@dataclass(frozen=True, slots=True)
class Verdict:
    level: Level
    evidence: str = ""  # a phrase for the reason

    def doubted(self, why: str) -> "Verdict":
        return Verdict(min(self.level, Level.MAYBE), f"{self.evidence}, but {why}")


NO = Verdict(Level.NO)


def yes(evidence: str) -> Verdict:
    return Verdict(Level.YES, evidence)


def maybe(evidence: str) -> Verdict:
    return Verdict(Level.MAYBE, evidence)
