"""Issues that hold many problems, where only the words around a name count."""

import re

from auditbot.triage.matching.mentions import Mention
from auditbot.triage.matching.pairs import Pair
from auditbot.triage.matching.reports import Report
from auditbot.triage.matching.same_code import by_culprit, with_same_cause
from auditbot.triage.matching.symptoms import Cues, cues_in, words_for
from auditbot.triage.matching.verdicts import NO, Likeness, maybe, says, yes

_ITEM_START = (", ", ": ", "; ", "- ", "] ")
_ITEM_END = re.compile(r"[,;] | and ")


def lists_op(pair: Pair) -> Likeness:
    is_kernel = pair.target.is_kernel
    if entries := _entries(pair):
        listed = yes(f"lists `{entries[0].written}`")
        return listed if is_kernel else with_same_cause(listed, pair)
    if _families(pair):
        return maybe("lists ops of its family")
    return NO if is_kernel else by_culprit(pair)


def lists_problem(pair: Pair) -> Likeness:
    message = pair.target.message
    found = _entries(pair) or _families(pair) or pair.culprit_mentions
    around = [_cues_around(mention, pair.report) for mention in found]
    for cues in around:
        if words := words_for(cues, pair.target.symptoms):
            said = yes(says(words))
            return said if message is None or message.is_stock else said.doubted("does not give this error")
    return NO if around and all(around) else maybe("its problem is unclear")


def _entries(pair: Pair) -> list[Mention]:
    """Return the mentions that are items of a list: no word of its prose, nor a call in a script."""
    return [
        mention
        for mention in pair.mentions
        if (not mention.is_plain or not mention.before or mention.before.endswith(_ITEM_START))
        and (not mention.passage.is_code or pair.report.cues(mention.passage))
    ]


def _families(pair: Pair) -> list[Mention]:
    is_kernel = pair.target.is_kernel
    return [
        hint for hint in pair.hints if hint.after.startswith(".*") or (is_kernel and hint.passage.is_title)
    ]


def _cues_around(mention: Mention, report: Report) -> Cues:
    """Return the nearest symptoms: of its item, sentence, line or section, else the only one of all."""
    passage = mention.passage
    if passage.is_title:
        nearest = [
            cues_in(mention.before.rpartition(",")[2] + mention.written + mention.after.partition(",")[0])
        ]
    else:
        earlier = [other for other in reversed(report.passages[1:]) if other.line <= passage.line]
        line = [other for other in earlier if other.line == passage.line]
        heading = [other for other in earlier if other.is_heading][:1]
        nearest = [cues_in(_ITEM_END.split(mention.after)[0]), cues_in(mention.clause)]
        nearest += map(report.cues, [passage, *line, *heading])
    return next(filter(None, nearest), report.symptoms if len(report.symptoms) == 1 else {})
