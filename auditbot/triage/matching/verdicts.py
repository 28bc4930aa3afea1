"""The answer to one question about a finding and an issue."""

import re
from dataclasses import dataclass
from enum import IntEnum

MAX_QUOTE = 70  # characters


class Level(IntEnum):
    NO = 0
    MAYBE = 1
    YES = 2


@dataclass(frozen=True, slots=True)
class Likeness:
    level: Level
    evidence: str = ""  # a phrase for the reason

    def doubted(self, why: str) -> "Likeness":
        return Likeness(min(self.level, Level.MAYBE), f"{self.evidence} (but {why})")


NO = Likeness(Level.NO)


def yes(evidence: str) -> Likeness:
    return Likeness(Level.YES, evidence)


def maybe(evidence: str) -> Likeness:
    return Likeness(Level.MAYBE, evidence)


def best(*verdicts: Likeness) -> Likeness:
    return max(verdicts, key=lambda verdict: verdict.level)


def says(words: str) -> str:
    """Quote a few words, without the characters that would mention, link or mark up."""
    plain = " ".join(re.sub(r"[^\w .,:'()×-]", " ", words).split())
    if len(plain) > MAX_QUOTE:
        plain = plain[:MAX_QUOTE].rpartition(" ")[0] + "..."
    return f'says "{plain}"'
