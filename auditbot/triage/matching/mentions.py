"""Where an issue names an op, and whether it blames the op there."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from auditbot.triage.matching.names import Spellings
from auditbot.triage.matching.passages import Passage
from auditbot.triage.matching.reports import Report
from auditbot.triage.matching.symptoms import FAILS, cues_in

MAX_MENTIONS = 40  # of one finding in one issue


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE)


_QUALIFIER = re.compile(r"(?:[\w.]{1,60}(?:\.|::))?$")
_OTHER_LIBRARY = re.compile(r"(?:np|numpy|scipy|cv2|PIL|torchvision|tf|jax|jnp)\.")
_TORCH = re.compile(r"(?:torch|F|nn|aten|linalg|functional)(?:\.|::)")
_LONGER_BEFORE = _pattern(r"\b(?:adaptive|fractional|inverse|transposed)[ -]$")
_LONGER_AFTER = _pattern(r"[ -](?:3-?d|backward)\b|=(?!=)")
_CODE_SHAPED = re.compile(r"[_\d.]|.[A-Z]")
# Places in a title where an everyday word can only be a name.
_NAME_BEFORE = _pattern(
    r"(?:^|[:\]/] ?|\b(?:in|for|of|from|with|by|and|support|implement|add|fix|slow|vectori[sz]e|up) )$"
)
_NAME_AFTER = _pattern(
    r"/| (?:is|are|fails|gives|returns|crashes|produces|does|op|operator|kernel|function)\b"
)

_CLAUSE_END = _pattern(r";|\b(?:but|while|whereas|although|though|yet|however|only)\b|, (?:so|this)\b")
_HEALTHY = _pattern(
    r"\b(?:fine|ok|okay|happily|works?|worked|correct(?:ly)?|properly|as expected|unaffected|not affected|"
    r"no (?:problem|trouble|issue)s?|without (?:trouble|error|problem)s?|pass(?:es)|succeeds?|healthy|"
    r"(?:is|are) (?:\S{1,12} )?(?:fast(?:er)?|quick(?:er)?)|controls?|baseline|workaround)\b"
)
_SET_ASIDE = _pattern(
    r"\b(?:alone|untouched|unchanged|unrelated|separate(?:ly)?[.)]|out of scope|might|could|perhaps|maybe|"
    r"similar to|same (?:sort|family|kind)|see also|related to|(?:did not|didn't|not) (?:check|test|measure)\w{0,2})"
    r"(?!\w)"
)
_COMPARED_BEFORE = _pattern(
    r"(?:\b(?:slower|longer|worse)\b.{0,50}\bthan|\b(?:unlike|compared (?:to|with)|as (?:in|with|for)|"
    r"switch(?:ing)? to|replac\w{1,3} .{0,40}\b(?:with|by)|swapped for|(?<!to )(?<!can't )(?<!cannot )(?<!i )use)) `?$"
)
_REMEDY_AFTER = _pattern(r"[`()]{0,3} (?:would|instead\b(?! of))")
_CITATION = re.compile(r"#(\d{1,9})\b")


@dataclass(frozen=True, slots=True)
class Mention:
    written: str
    passage: Passage
    before: str  # the rest of its passage, without the module that leads to the name
    after: str
    is_plain: bool  # it could be an everyday word

    @property
    def clause(self) -> str:
        return _CLAUSE_END.split(self.before)[-1] + self.written + _CLAUSE_END.split(self.after)[0]

    @property
    def reads_as_name(self) -> bool:
        return (
            not self.is_plain
            or " " in self.written
            or bool(_NAME_BEFORE.search(self.before) or _NAME_AFTER.match(self.after))
        )

    @property
    def cites(self) -> int | None:
        """The number of the issue that its passage gives next."""
        found = _CITATION.search(self.after)
        return int(found[1]) if found else None


def mentions(report: Report, spellings: Spellings, *, of_torch: bool) -> list[Mention]:
    """Return the places that name an op, other than as a control, a remedy or a precedent."""
    found = islice(_occurrences(report, spellings, of_torch), MAX_MENTIONS)
    return [mention for mention in found if not _is_bystander(mention, report)]


def _occurrences(report: Report, spellings: Spellings, of_torch: bool) -> Iterator[Mention]:
    for passage in report.passages:
        for found in spellings.pattern.finditer(passage.text):
            start, after = found.start(), passage.text[found.end() :]
            reach = _QUALIFIER.search(passage.text, max(0, start - 62), start)
            qualifier = reach[0] if reach else ""
            before = passage.text[: start - len(qualifier)]
            if _is_another_name(qualifier, before, after, of_torch):
                continue
            is_code = qualifier or before.endswith(("`", "| ")) or after.startswith(("(", "`"))
            is_plain = not (is_code or (" " not in found[0] and _CODE_SHAPED.search(found[0])))
            # A tracker lists bare names; elsewhere in a body, a bare word is only a word.
            if not is_plain or passage.is_title or report.is_tracker:
                yield Mention(found[0], passage, before, after, is_plain)


def _is_another_name(qualifier: str, before: str, after: str, of_torch: bool) -> bool:
    is_module = bool(
        re.match(r"\.py\b|/\w{1,60}(?:/|\.py)", after)
        or (not of_torch and re.match(r"\.[a-z]\w{0,60}\.", after))
    )
    is_foreign = not of_torch and bool(_TORCH.match(qualifier))
    return (
        is_module
        or is_foreign
        or bool(_OTHER_LIBRARY.match(qualifier))
        or bool(_LONGER_BEFORE.search(before[-20:]) or _LONGER_AFTER.match(after))
    )


def _is_bystander(mention: Mention, report: Report) -> bool:
    if mention.passage.is_code:
        return bool(_HEALTHY.search(mention.after.partition("#")[2]))
    if _COMPARED_BEFORE.search(mention.before[-80:]) or _REMEDY_AFTER.match(mention.after):
        return True
    clause = mention.clause
    if mention.passage.is_title:
        # A title's one clause is its claim, also where it tells of the cure: "X works on CUDA".
        return clause != mention.passage.text and _is_healthy(clause)
    return _is_precedent(clause, report) or _is_healthy(clause) or bool(_SET_ASIDE.search(clause))


def _is_precedent(clause: str, report: Report) -> bool:
    """Whether the op belongs to another issue. With a file beside it, that is the change that broke it."""
    return bool(_CITATION.search(clause)) and ".py" not in clause and not report.is_tracker


def _is_healthy(clause: str) -> bool:
    # "Works on the CPU" is the first half of a complaint.
    if not _HEALTHY.search(clause) or "cpu" in clause.lower():
        return False
    rest = _HEALTHY.sub("", clause)
    return not (FAILS.search(clause) or set(cues_in(rest)) - {"speed"})
