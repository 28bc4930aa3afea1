"""How firmly an issue names an op: outright, by a part of its name, or only by its error."""

from auditbot.triage.matching.mentions import Mention
from auditbot.triage.matching.names import words_in
from auditbot.triage.matching.pairs import Pair
from auditbot.triage.matching.reports import Report
from auditbot.triage.matching.symptoms import FAILS, any_of, cues_in
from auditbot.triage.matching.verdicts import NO, Likeness, best, maybe, yes

_LIKEWISE = any_of(
    r"too|also|as well|likewise|alike|affect(?:s|ed)|siblings?",
    r"same (?:problem|error|way|thing|bug|issue|for|goes|happens|pattern|loop)",
)


def by_name(pair: Pair) -> Likeness:
    return best(_in_title(pair), _in_body(pair))


def by_hint(pair: Pair) -> Likeness:
    """Judge by a part of the name, and by the file. Neither counts where the issue names other ops."""
    if pair.rivals or pair.names_other_ops:
        return NO
    in_file = f"points at {pair.target.path.name}" if pair.has_file and not pair.target.is_kernel else ""
    if not pair.has_hint:
        return maybe(in_file) if in_file else NO
    hinted = f'has "{pair.hints[0].written}" in its title'
    return yes(f"{hinted}, {in_file}") if in_file else maybe(hinted)


def by_error(pair: Pair) -> Likeness:
    """Judge an issue that gives the error and not the op."""
    target = pair.target
    if not pair.has_error:
        return NO
    if pair.culprit_mentions and not target.is_method:
        return yes(f"names the caller `{target.function}`")
    if pair.rivals or (pair.report.private_names and not pair.in_torch):
        return NO
    # One kernel rejects an argument in its own words; a driver's failure strikes any of them.
    is_telling = target.finding.kind == "missing-op" and target.is_kernel
    return (yes if is_telling else maybe)("names no op in its title")


def _in_title(pair: Pair) -> Likeness:
    # An everyday word loses to a real name beside it, except in torch, whose names are such words.
    is_outshone = bool(pair.rivals) and not pair.in_torch
    for mention in pair.in_title:
        if not mention.is_plain or pair.in_body or (mention.reads_as_name and not is_outshone):
            return yes(f"names `{mention.written}` in its title")
    if pair.in_title and not pair.rivals:
        return maybe(f'has "{pair.in_title[0].written}" in its title')
    return NO


def _in_body(pair: Pair) -> Likeness:
    if not pair.in_body:
        return NO if pair.rivals else _in_passing(pair)
    blamed = [mention for mention in pair.in_body if _is_blamed(mention, pair.report)]
    named = f"names `{(blamed or pair.in_body)[0].written}`"
    if blamed and (pair.has_error or any(mention.is_in_error for mention in blamed)):
        return yes(named)
    if pair.rivals:
        return maybe(f"{named} beside `{pair.rivals[0]}`") if blamed or pair.has_error else NO
    return yes(named) if _is_backed(pair, blamed) else maybe(f"{named} in its body")


def _in_passing(pair: Pair) -> Likeness:
    if pair.asides:
        return maybe(f"names `{pair.asides[0].written}` in an aside")
    if pair.target.is_kernel or pair.names_other_ops:
        return NO
    # Without backticks a name looks like any word, so it counts only beside a complaint.
    for passage in pair.report.passages[1:]:
        word = pair.target.names.pattern.search(passage.text)
        if word and not passage.text[: word.start()].endswith((".", "`")) and FAILS.search(passage.text):
            return maybe(f'has "{word[0]}" in its body')
    return NO


def _is_blamed(mention: Mention, report: Report) -> bool:
    """Whether the clause that names the op also says that it is affected."""
    if mention.passage.is_code or mention.is_in_error:
        return mention.is_in_error
    clause = mention.clause
    shares_symptom = cues_in(clause).keys() & report.symptoms.keys()
    return bool(shares_symptom or FAILS.search(clause) or _LIKEWISE.search(clause))


def _is_backed(pair: Pair, blamed: list[Mention]) -> bool:
    """Whether more than its name ties the op to an issue whose title names none."""
    if pair.has_file or pair.has_hint or pair.has_error:
        return True
    title_words = {word for word in words_in(pair.report.title) if len(word) > 3}
    if any(title_words.intersection(words_in(mention.written)) for mention in pair.in_body):
        return True
    # Every script calls many kernels, so one of them needs a symptom beside it.
    if pair.target.is_kernel:
        return any(pair.report.cues(mention.passage) for mention in blamed)
    # Among other ops, one short word may as well be a variable.
    return any(len(words_in(mention.written)) > 1 for mention in blamed) or not pair.names_other_ops
