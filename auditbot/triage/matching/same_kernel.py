"""Is an issue about the kernel of a finding that torch owns?"""

import re

from auditbot.triage.matching.kernels import dimension_of, mode_of
from auditbot.triage.matching.naming import by_error, by_hint, by_name
from auditbot.triage.matching.pairs import TORCH_PREFIXES, Pair
from auditbot.triage.matching.symptoms import any_of
from auditbot.triage.matching.verdicts import NO, Likeness, best, yes

_VOLUMES = any_of(r"[35]-?d|volum\w{1,6}|trilinear")
_DIMENSION = re.compile(r"(?<!\d)([123])-?d\b", re.IGNORECASE)
_MODES = re.compile(r"\b(nearest|(?:bi|tri)?linear|bicubic|reflect|replicat|constant|circular)")
_MODE_ARGUMENT = re.compile(rf"\bmode ?= ?['\"]{_MODES.pattern}")
_BACKWARD = re.compile(r"backward|\bgrad(?:ient)?s?\b", re.IGNORECASE)


def same_kernel(pair: Pair) -> Likeness:
    if _is_other_direction(pair):
        return NO
    named = best(by_name(pair), by_error(pair), _by_family(pair))
    verdict = _in_dimension(named, pair)
    return verdict if pair.in_torch or pair.has_error else _in_library_issue(verdict, pair)


def _in_library_issue(verdict: Likeness, pair: Pair) -> Likeness:
    """An issue of the library's is mostly about a caller of the kernel, which is another finding."""
    is_speed = "speed" in pair.target.symptoms
    # A slow function says little of the kernels that it calls.
    if is_speed and not any(pair.in_body or not mention.is_plain for mention in pair.in_title):
        return NO
    if all(op.startswith(TORCH_PREFIXES) for op in pair.rivals):
        return verdict
    if is_speed and not pair.target.callers.pattern.search(pair.report.title):
        return NO
    return verdict.doubted("is about a caller")


def _by_family(pair: Pair) -> Likeness:
    """One Python function may pick its kernel by a mode."""
    ours = mode_of(pair.target.aten_op)
    modes = _MODES.findall(pair.report.title.lower()) or _MODE_ARGUMENT.findall(pair.report.text)
    if not (ours and modes and pair.has_hint):
        return best(by_hint(pair), _by_forward_name(pair))
    if not any(mode.startswith(ours) for mode in modes):
        return NO
    named = yes(f"names `{pair.hints[0].written}` in its title")
    return named if len(set(modes)) == 1 else named.doubted("with several modes")


def _by_forward_name(pair: Pair) -> Likeness:
    """People know a backward kernel only as the gradient of its op."""
    if pair.has_hint and "backward" in pair.target.aten_op:
        return yes(f"names the gradient of `{pair.hints[0].written}` in its title")
    return NO


def _is_other_direction(pair: Pair) -> bool:
    """One Python name covers the forward kernel and the backward one."""
    title = pair.report.title
    if "backward" in pair.target.aten_op:
        return not (pair.mentions or _BACKWARD.search(title))
    return bool(_BACKWARD.search(title)) and "forward" not in title.lower() and not pair.has_error


def _in_dimension(verdict: Likeness, pair: Pair) -> Likeness:
    """One Python name may also cover a kernel for images and one for volumes."""
    ours = dimension_of(pair.target.aten_op)
    if not ours or any(_DIMENSION.search(mention.written) for mention in pair.mentions):
        return verdict
    theirs = _DIMENSION.findall(pair.report.title)
    if theirs and ours not in theirs:
        return NO
    is_unsaid = ours == "3" and not (pair.has_error or _VOLUMES.search(pair.report.text))
    return verdict.doubted("not for volumes") if is_unsaid else verdict
