"""Is an issue about a finding's op?"""

import re

from auditbot.triage.matching.kernels import dimension_of
from auditbot.triage.matching.mentions import Mention
from auditbot.triage.matching.names import key_of, words_in
from auditbot.triage.matching.pairs import Pair
from auditbot.triage.matching.reports import Report
from auditbot.triage.matching.symptoms import FAILS
from auditbot.triage.matching.verdicts import NO, Level, Verdict, maybe, yes

FEW_SUBJECTS = 4  # with more, a report of one of them may well have another cause

_SPEED_KINDS = ("slow-path", "launch-bound", "inefficient")
_LIKEWISE = re.compile(
    r"\b(?:too|also|as well|likewise|alike|the same|affect(?:s|ed)|siblings?)\b", re.IGNORECASE
)
_DIMENSION = re.compile(r"(?<!\d)([123])-?d\b", re.IGNORECASE)
_BACKWARD = re.compile(r"backward|\bgrad(?:ient)?s?\b", re.IGNORECASE)
_PRIVATE_NAME = re.compile(r"(?<![\w/])_[a-z]{1,30}_\w")


def same_op(pair: Pair) -> Verdict:
    if pair.report.is_tracker:
        return _listed(pair)
    if pair.target.is_kernel:
        return _same_kernel(pair)
    by_name = _by_name(pair)
    if by_name.level is Level.YES and (doubt := _other_cause(pair)):
        by_name = by_name.doubted(doubt)
    return max(by_name, _by_culprit(pair), _by_hint(pair), key=lambda verdict: verdict.level)


def _listed(pair: Pair) -> Verdict:
    for mention in pair.mentions:
        if not mention.is_plain or mention.before.endswith((", ", ": ", "; ", "- ", "] ")):
            listed = yes(f"lists `{mention.written}`")
            doubt = None if pair.target.is_kernel else _other_cause(pair)
            return listed.doubted(doubt) if doubt else listed
    if pair.has_hint and pair.target.is_kernel:
        return maybe("lists ops of its family")
    return NO if pair.target.is_kernel else _by_culprit(pair)


def _same_kernel(pair: Pair) -> Verdict:
    if _is_sibling_kernel(pair):
        return NO
    verdict = max(_by_name(pair), _by_hint(pair), _by_error(pair), key=lambda verdict: verdict.level)
    if pair.in_torch or pair.target.finding.kind not in _SPEED_KINDS:
        return verdict
    # A library's slow function says little of the kernels that it calls.
    if not pair.in_title:
        return NO
    if all(op.startswith(("torch.", "linalg.", "F.")) for op in pair.rivals):
        return verdict
    return (
        verdict.doubted("is about its caller")
        if pair.target.callers.pattern.search(pair.report.title)
        else NO
    )


def _is_sibling_kernel(pair: Pair) -> bool:
    """Whether the title is about the backward pass or another rank, which one Python name also covers."""
    title, aten_op = pair.report.title, pair.target.aten_op
    ours, theirs = dimension_of(aten_op), set(_DIMENSION.findall(title))
    is_exact = any(_DIMENSION.search(mention.written) for mention in pair.mentions)
    if ours and theirs and ours not in theirs and not is_exact:
        return True
    is_forward = not _BACKWARD.search(aten_op) and "forward" not in title.lower()
    return is_forward and bool(_BACKWARD.search(title)) and not pair.has_error


def _by_name(pair: Pair) -> Verdict:
    for mention in pair.in_title:
        if not mention.is_plain or pair.in_body or (mention.reads_as_name and not _is_outshone(pair)):
            return yes(f"names `{mention.written}` in its title")
    if pair.in_title and not pair.rivals:
        return maybe(f'has the word "{pair.in_title[0].written}" in its title')
    if not pair.in_body:
        return NO
    blamed = [mention for mention in pair.in_body if _is_blamed(mention, pair.report)]
    named = f"names `{(blamed or pair.in_body)[0].written}`"
    if blamed and (pair.has_error or any(map(_is_in_error, blamed))):
        return yes(named)
    if pair.rivals:
        return maybe(f"{named} beside `{pair.rivals[0]}`") if blamed or pair.has_error else NO
    return yes(named) if _is_backed(pair, blamed) else maybe(f"{named} in its body")


def _is_outshone(pair: Pair) -> bool:
    """Whether an everyday word stands beside a real name. In torch, most real names are such words."""
    return bool(pair.rivals) and not pair.in_torch


def _is_blamed(mention: Mention, report: Report) -> bool:
    """Whether the sentence that names the op also says that it is affected."""
    if _is_in_error(mention):
        return True
    text = mention.passage.text
    shares_symptom = report.cues(mention.passage).keys() & report.symptoms.keys()
    return not mention.passage.is_code and bool(
        shares_symptom or FAILS.search(text) or _LIKEWISE.search(text)
    )


def _is_in_error(mention: Mention) -> bool:
    return mention.before.endswith(("operator '", "not run '"))


def _is_backed(pair: Pair, blamed: list[Mention]) -> bool:
    """Whether more than its name ties the op to an issue whose title names none."""
    if pair.has_file or pair.has_hint or pair.has_error:
        return True
    title_words = {word for word in words_in(pair.report.title) if len(word) > 3}
    if any(title_words.intersection(words_in(mention.written)) for mention in pair.in_body):
        return True
    if pair.target.is_kernel:
        return any(pair.report.cues(mention.passage) for mention in blamed)
    return bool(blamed) or {key_of(name) for name in pair.report.library_calls} <= pair.target.names.keys


def _other_cause(pair: Pair) -> str | None:
    """Return why an issue about one of the subjects may have another cause than the finding."""
    target, report = pair.target, pair.report
    if (
        not target.function
        or pair.culprit_mentions
        or any(path.endswith(target.path.name) for _, path in report.files)
    ):
        return None
    named = {key_of(mention.written) for mention in pair.mentions}
    own_code = (key_of(target.path.stem), key_of(target.function), *map(key_of, target.classes))
    if any(part and part in name for name in named for part in own_code):
        return None
    if len(target.subjects.keys) > FEW_SUBJECTS and len(named) == 1:
        return f"only that one of {len(target.subjects.keys)} ops"
    points_elsewhere = any(f"{pair.package}/" in path for _, path in report.files) or _PRIVATE_NAME.search(
        report.text
    )
    return (
        f"points at other code than `{target.function}`"
        if points_elsewhere and not report.is_tracker
        else None
    )


def _by_culprit(pair: Pair) -> Verdict:
    target, found = pair.target, pair.culprit_mentions
    if not found:
        return NO
    # Files move between folders, so beside its function the file's own name is enough.
    lines = {
        passage.line for passage, path in pair.report.files if path.rpartition("/")[2] == target.path.name
    }
    is_private = target.function.startswith("_") and not target.function.endswith("__")
    is_shared_name = target.is_method and not is_private
    if any(mention.passage.line in lines for mention in found) and (pair.has_file or not is_shared_name):
        verdict = yes(f"points at `{target.function}` in {target.path.name}")
    elif is_shared_name:
        return NO
    elif is_private or any(mention.passage.is_title and not mention.is_plain for mention in found):
        verdict = yes(f"names the culprit `{target.function}`")
        if target.is_method and pair.rivals and not pair.has_file:
            return verdict.doubted(f"is about `{pair.rivals[0]}`")
    else:
        return maybe(f"names `{target.function}`") if not pair.rivals else NO
    frames = pair.report.frames(pair.package)
    passes_through = target.function in frames[:-1]
    if pair.rivals and not pair.in_title and (is_shared_name or passes_through):
        return verdict.doubted(f"is about `{pair.rivals[0]}`")
    return verdict


def _by_hint(pair: Pair) -> Verdict:
    if pair.rivals:
        return NO
    if pair.has_hint and pair.has_file:
        return yes(f"points at {pair.target.path.name}, and says so in its title")
    if pair.has_hint:
        return maybe("has a part of its name in its title")
    if pair.has_file and not pair.target.is_kernel:
        return maybe(f"points at {pair.target.path.name}")
    return _by_error(pair)


def _by_error(pair: Pair) -> Verdict:
    """Judge an issue that gives the error and not the op."""
    if not pair.has_error:
        return NO
    report, target = pair.report, pair.target
    if pair.culprit_mentions and not target.is_method:
        return yes(f"names the caller `{target.function}`")
    if pair.rivals:
        return NO
    # One kernel rejects an argument in its own words; a driver's failure strikes any of them.
    if target.finding.kind == "missing-op" and target.is_kernel:
        return yes("names no other op")
    return (
        NO if _PRIVATE_NAME.search(report.text) and not pair.in_torch else maybe("names no op in its title")
    )
