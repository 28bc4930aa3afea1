"""Where an issue names an op, and whether it blames the op there."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from auditbot.triage.matching.names import Spellings
from auditbot.triage.matching.passages import Passage
from auditbot.triage.matching.reports import Report
from auditbot.triage.matching.symptoms import FAILS, any_of, cues_in

MAX_MENTIONS = 40  # of one finding in one issue


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE)


_QUALIFIER = re.compile(r"(?:[\w.]{1,60}(?:\.|::))?$")
_OTHER_LIBRARY = re.compile(r"(?:np|numpy|scipy|cv2|PIL|torchvision|tf|jax|jnp)\.")
_TORCH = re.compile(r"(?:torch|F|nn|aten|linalg|functional)(?:\.|::)")
_LONGER_BEFORE = _pattern(r"\b(?:adaptive|fractional|inverse|transposed)[ -]$")
_LONGER_AFTER = _pattern(r"[ -]3-?d\b|=(?!=)")
_CODE_SHAPED = re.compile(r"[_\d.]|.[A-Z]")
# Places in a title where an everyday word can only be a name.
_NAME_BEFORE = _pattern(
    r"(?:^|[:\]/] ?|\b(?:in|for|of|from|support|implement|add|fix|native|slow|vectori[sz]e|up) )$"
)
_NAME_AFTER = _pattern(r"/| (?:is|are|fails|gives|returns|crashes|produces|does)\b")
_CODE_BEFORE = _pattern(r"(?:`|\| |/\w{1,60}/)$")  # a code span, a table's cell, or a path
_CALLED_AN_OP = _pattern(r"[(`]| (?:op|operator|function)\b")
_MODULE_AFTER = _pattern(r"(?:/\w{1,60}){0,6}\.py\b")

# In "works here but fails there", the clause goes on: its subject is the same.
_CLAUSE_END = _pattern(
    r";|\b(?:while|whereas|although|though|yet|however)\b|, (?:so|this|and (?:the|it))\b"
    r"|\bbut\b(?! (?:it|not|then|on|with|for|(?!this|others)[a-z]{2,12}s)\b)"
)
_HEALTHY = any_of(
    r"fine|ok|okay|happily|works?|worked|correct(?:ly)?|properly|as expected|unaffected|not affected",
    r"(?:no|without) (?:problem|trouble|issue|error)s?|passes|succeeds?|healthy",
    r"(?:is|are) (?:\S{1,12} )?(?:fast(?:er)?|quick(?:er)?)|controls?|baseline|workaround",
)
_SET_ASIDE = any_of(
    r"alone|untouched|unchanged|unrelated|out of scope|might|could(?! not)|perhaps|maybe",
    r"similar to|same (?:sort|family|kind)|see also|related to|(?:not|didn't) (?:check|test|measure)\w{0,2}",
)
_COMPARED_BEFORE = _pattern(
    r"\b(?:(?:slower|longer|worse)\b.{0,50}\bthan|unlike|where(?:as)?|while|compared (?:to|with)"
    r"|as (?:in|with|for)|switch(?:ing)? to|replac\w{1,3} .{0,40}\b(?:with|by)|swapped for"
    r"|(?<!to )(?<!can't )(?<!cannot )(?<!i )(?<!we )use) `?$"
)
_REMEDY_AFTER = _pattern(r"[`()]{0,3} (?:would|does[.,]|instead\b(?! of))")
_NEGATION = any_of(r"not|never|\w{1,6}n't|cannot")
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
        return not self.is_plain or bool(_NAME_BEFORE.search(self.before) or _NAME_AFTER.match(self.after))

    @property
    def is_aside(self) -> bool:
        """Whether it is a guess, or belongs to another issue."""
        if self.passage.is_title or self.passage.is_code:
            return False
        clause = self.clause
        # Beside a file, a number is rather the change that broke it.
        return bool(_SET_ASIDE.search(clause)) or (bool(_CITATION.search(clause)) and ".py" not in clause)

    @property
    def is_in_error(self) -> bool:
        """Whether torch itself names it, as the kernel that it lacks."""
        return self.before.endswith(("operator '", "not run '"))

    @property
    def cites(self) -> int | None:
        """The number of the issue that its entry in a list ends with."""
        found = _CITATION.search(self.after.partition(";")[0])
        return int(found[1]) if found else None


def mentions(report: Report, spellings: Spellings, *, of_torch: bool) -> list[Mention]:
    """Return the places that name an op, other than as a healthy control or a remedy."""
    found = list(islice(_occurrences(report, spellings, of_torch), MAX_MENTIONS))
    kept = [mention for mention in found if not _is_control(mention, report)]
    # What the title holds up as a control stays one in the body.
    was_in_title, is_in_title = (any(mention.passage.is_title for mention in each) for each in (found, kept))
    return [] if was_in_title and not is_in_title else kept


def _occurrences(report: Report, spellings: Spellings, of_torch: bool) -> Iterator[Mention]:
    for passage in report.passages:
        for found in spellings.pattern.finditer(passage.text):
            start, after = found.start(), passage.text[found.end() :]
            reach = _QUALIFIER.search(passage.text, max(0, start - 62), start)
            qualifier = reach[0] if reach else ""
            before = passage.text[: start - len(qualifier)]
            if _is_another_name(qualifier, before, after, of_torch):
                continue
            is_code = qualifier or _CODE_BEFORE.search(before[-64:]) or _CALLED_AN_OP.match(after)
            is_plain = not (is_code or (" " not in found[0] and _CODE_SHAPED.search(found[0])))
            # A tracker lists bare names; elsewhere in a body, a bare word is only a word.
            if not is_plain or passage.is_title or report.is_tracker:
                yield Mention(found[0], passage, before, after, is_plain)


def _is_another_name(qualifier: str, before: str, after: str, of_torch: bool) -> bool:
    is_module = bool(_MODULE_AFTER.match(after))
    is_foreign = not of_torch and bool(_TORCH.match(qualifier))
    return (
        is_module
        or is_foreign
        or bool(_OTHER_LIBRARY.match(qualifier))
        or bool(_LONGER_BEFORE.search(before[-20:]) or _LONGER_AFTER.match(after))
    )


def _is_control(mention: Mention, report: Report) -> bool:
    if mention.passage.is_code:
        return _is_healthy(mention.after.partition("#")[2])
    if _COMPARED_BEFORE.search(mention.before[-80:]) or _REMEDY_AFTER.match(mention.after):
        return True
    clause = mention.clause
    if mention.passage.is_title:
        # With no other op to blame, "X works on CUDA" tells of a fix or begins a complaint.
        return _is_healthy(clause) and any(op.rpartition(".")[2] not in clause for op in report.title_ops)
    return _is_healthy(clause)


def _is_healthy(clause: str) -> bool:
    # "Works on the CPU" is the first half of a complaint.
    if not _HEALTHY.search(clause) or "cpu" in clause.lower():
        return False
    rest = _HEALTHY.sub("", clause)
    return not (FAILS.search(rest) or _NEGATION.search(rest) or set(cues_in(rest)) - {"speed"})
