"""Error messages: finding them in a text, and telling whether two are the same."""

import re
from dataclasses import dataclass

from auditbot.records.kinds import Complaint
from auditbot.triage.matching.symptoms import cues_in

SAME_SHARE = 0.8  # of a message's words; people trim and reword what they quote
FIRST_WORDS = 5
MAX_WORDS = 14  # torch appends advice, which changes between releases

_START = re.compile(
    r"\b\w{0,40}(?:Error|Exception): |\berror: |failed assertion|Assertion failed|Segmentation fault"
    r"|The operator '|Expected all tensors|terminating (?:with|due to)"
)
_NO_KERNEL = re.compile(r"operator\W{1,3}aten::|could not run\W{1,3}aten::", re.IGNORECASE)
_BARE_DEATH = re.compile(
    r"fatal python error|segmentation fault|^\W{0,3}abort|\bsig[a-z]{3,4}\b", re.IGNORECASE
)
_WORD = re.compile(r"[a-z]{3,}")
_FILLER = frozenset({"the", "for", "and", "but", "with", "mps", "cuda", "cpu", "torch", "device", "backend"})
_REFUSAL = frozenset({"unsupported", "not", "supported", "implemented", "currently", "yet"})
_BY_PRECEDENCE: tuple[Complaint, ...] = ("abort", "placement", "dtype", "missing", "hang")


@dataclass(frozen=True, slots=True)
class QuotedError:
    text: str
    symptom: Complaint
    words: tuple[str, ...]
    # Any op could raise it, or it only names the op, so quoting it proves nothing more.
    is_stock: bool

    def is_told_by(self, text: str) -> bool:
        return not self.is_stock and _share(self.words, text) >= SAME_SHARE

    def is_begun_in(self, text: str) -> bool:
        """Whether a text has the message's first words in a row, as prose quotes them."""
        start = self.words[:FIRST_WORDS]
        return not self.is_stock and len(start) == FIRST_WORDS and " ".join(start) in " ".join(words_of(text))

    def is_topic_of(self, title: str) -> bool:
        """Whether a title names what the message refuses, as a request for it would."""
        topic = tuple(word for word in self.words if word not in _REFUSAL)
        return not self.is_stock and len(topic) >= 2 and _share(topic, title) >= SAME_SHARE

    def is_same(self, other: "QuotedError") -> bool:
        is_its_start = len(other.words) >= 4 and other.is_told_by(self.text)
        return not self.is_stock and (is_its_start or self.is_told_by(other.text))


def read_message(text: str) -> QuotedError:
    text = " ".join(text[:2000].split())
    cues = cues_in(text)
    symptom: Complaint = next((symptom for symptom in _BY_PRECEDENCE if symptom in cues), "exception")
    words = tuple(dict.fromkeys(words_of(text)))[:MAX_WORDS]
    is_stock = (
        symptom in ("placement", "dtype", "hang")
        or len(words) < 2
        or bool(_NO_KERNEL.search(text) or _BARE_DEATH.search(text))
    )
    return QuotedError(text, symptom, words, is_stock)


def quoted_message(text: str) -> QuotedError | None:
    """Return the error that a passage quotes."""
    start = _START.search(text)
    return read_message(text[start.start() :]) if start else None


def words_of(text: str) -> list[str]:
    """Return the words that stay the same between machines: no paths, numbers or exception types."""
    tokens = (token for token in text.lower().split() if token.count("/") < 2)
    words = _WORD.findall(" ".join(tokens))
    return [word for word in words if word not in _FILLER and not word.endswith(("error", "exception"))]


def _share(words: tuple[str, ...], text: str) -> float:
    return len(set(words) & set(words_of(text))) / len(words)
