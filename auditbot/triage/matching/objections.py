"""An issue has a finding's op and symptom. What speaks against its being the same bug?

Each check returns None if it has no objection, a doubt with its reason, or NO.
"""

import re

from auditbot.triage.matching.claims import NO, Judgment, Pair, maybe
from auditbot.triage.matching.names import key_of
from auditbot.triage.matching.reports import TORCH_MODULE
from auditbot.triage.matching.symptoms import BACKENDS, SETTINGS, any_of, named_in

FEW_SUBJECTS = 4  # with more, a report of one of them may well have another cause

_NOT_EAGER = any_of(
    r"compil\w{1,5}|dynamo|fullgraph|inductor|onnx|torchscript|jit|tensorrt|export\w{0,3}|dataparallel|ddp",
    r"multi-gpu",
)
_NOT_CODE = any_of(r"^\W{0,3}(?:docs?|bench|tests?|ci)|docstrings?|documentation")
_MODES = re.compile(r"\b(nearest|(?:bi|tri)?linear|bicubic|reflect|replica|constan|circula)")
_PLAIN = any_of(r"float32|fp32|forward")
_DEVICE = any_of(r"cpus?|devices?")


def likeness(pair: Pair) -> Judgment:
    """Return the issue's claim, lowered by each objection. The same telling error leaves only the backend."""
    verdict = pair.claim()
    of_op = (_other_variant, _about_caller) if pair.target.is_kernel else (_other_code, _other_kernel)
    for check in (*(() if pair.has_error else (*of_op, _other_error, _other_setting)), _other_backend):
        if verdict.level and (doubt := check(pair)):
            verdict = Judgment(min(verdict.level, doubt.level), f"{verdict.evidence} (but {doubt.evidence})")
    return verdict


def _other_error(pair: Pair) -> Judgment | None:
    report, error = pair.report, pair.target.error
    if not (error and error.is_telling and pair.kind in ("crash", "missing-op")):
        return None
    # The driver's last words change between releases.
    if error.symptom == "abort":
        return maybe("with another message") if any(other.is_telling for other in report.errors) else None
    if any(other.symptom == error.symptom for other in report.errors):
        return NO
    return None if pair.target.settings or error.is_refused_in(report.title) else maybe("lacks this error")


def _other_code(pair: Pair) -> Judgment | None:
    """An op that only calls the culprit may have faults of its own."""
    target, report = pair.target, pair.report
    named = {key_of(each.written) for each in pair.mentions}
    if not target.function or pair.culprit or pair.has_file or any(map(target.is_own, named)):
        return None
    has_code = not report.is_tracker and any(f"{report.package}/" in path for path in report.files)
    if len(target.subjects.keys) > FEW_SUBJECTS and len(named) == 1:
        is_named = not all(each.is_word for each in pair.mentions)
        return NO if has_code or not is_named else maybe(f"only that one of {len(target.subjects.keys)} ops")
    return maybe(f"points at other code than `{target.function}`") if has_code else None


def _other_kernel(pair: Pair) -> Judgment | None:
    """One op can lack two kernels, or be both launch-bound and slow in one. Each needs its own fix."""
    kernel, report, evidence = pair.target.kernel, pair.report, pair.target.finding.evidence
    if kernel.all and pair.kind == "missing-op" and report.kernels and not report.is_tracker:
        return None if any(map(kernel.pattern.search, report.kernels)) else NO
    if not kernel.all or kernel.pattern.search(report.text):
        return None
    if pair.kind == "missing-op":
        lacking = " ".join(each.text for each in report.passages if "missing" in each.cues)
        names = re.findall(r"`([\w.]{1,80})|\b(\w{1,40}[_.][a-z]\w{1,40})", lacking)
        return None if all(pair.is_ours(quoted or bare) for quoted, bare in names) else NO
    is_other = evidence and evidence.kernel and pair.blames_loop
    return maybe("not of the kernel that holds the time") if is_other else None


def _other_variant(pair: Pair) -> Judgment | None:
    """One Python function covers the kernels of several modes and dimensions, and their gradients."""
    target, report = pair.target, pair.report
    if any(key_of(each.written) == key_of(target.aten_name) for each in pair.mentions):
        return None
    if "_backward" in target.aten_name and not SETTINGS["backward"].search(report.title):
        return NO
    if dimension := re.search(r"([123])d(?:_|$)", target.aten_name):
        theirs = re.findall(r"(?<!\d)([123])-?d\b", report.title, re.I)
        if (theirs or dimension[1] == "3") and dimension[1] not in theirs and "volum" not in report.prose:
            return NO
    modes = _MODES.findall(report.title.lower()) or _MODES.findall(report.text)
    if not target.mode or any(mode.startswith(target.mode) for mode in modes):
        return None
    return NO if modes else maybe("names no mode")


def _about_caller(pair: Pair) -> Judgment | None:
    """An issue of the library's is mostly about a caller of the kernel, which is another finding."""
    if pair.report.in_torch or pair.report.is_tracker:
        return None
    has_caller = any(not TORCH_MODULE.match(op) for op in pair.rivals)
    if pair.is_speed and (has_caller or not pair.in_title or pair.in_title.is_word):
        return NO
    return maybe("is about a caller") if has_caller else None


def _other_setting(pair: Pair) -> Judgment | None:
    report, ours = pair.report, pair.target.settings
    if report.is_tracker and not ours:
        return None
    # Findings come from eager calls. A change for the compiler may still remove a loop.
    removes_loop = pair.kind == "launch-bound" and pair.blames_loop
    if _NOT_CODE.search(report.title) or (_NOT_EAGER.search(report.title) and not removes_loop):
        return NO
    # The setting is in the title. That of a failure may also stand beside the body's first complaint.
    text = report.title
    if not (named_in(SETTINGS, text) or pair.is_speed or pair.kind == "device-placement"):
        text = next((each.text for each in report.passages[1:] if pair.said(each.cues)), text)
    theirs = named_in(SETTINGS, text)
    if "backward" in theirs - ours and "forward" not in text:
        return NO
    if ours:
        if not ours & SETTINGS.keys():
            return maybe("may be about another setting")
        # An issue may have it anywhere, as in its script. A pull request also lists what it tested.
        in_any_place = not (report.issue.is_pull_request or named_in(SETTINGS, report.title))
        return None if ours & (named_in(SETTINGS, report.text) if in_any_place else theirs) else NO
    if not theirs or _PLAIN.search(text):
        return None
    # A kernel is replayed in every layout and dtype, and its finding may not say in which it failed.
    if pair.target.is_kernel:
        return maybe("in half precision") if SETTINGS["precision"].search(report.title) else None
    return NO


def _other_backend(pair: Pair) -> Judgment | None:
    finding, report = pair.target.finding, pair.report
    is_here, is_about_device = finding.device in report.backends, _DEVICE.search(report.prose)
    if finding.owner == "torch":
        # Each backend has kernels of its own.
        if is_here or (pair.has_error and not report.backends):
            return None
        return NO if report.backends or is_about_device else maybe("names no backend")
    # The library's code is the same on every backend, and so are most of its faults.
    if pair.target.settings or pair.has_error or pair.kind in ("launch-bound", "inefficient"):
        return None
    if pair.kind == "device-placement":
        return None if report.backends or is_about_device or pair.said(report.headline) else NO
    if pair.kind == "slow-path":
        return None if is_here or not report.backends or pair.blames_loop else maybe("on another backend")
    if not is_here:
        return NO
    # A wrong result is a difference from the CPU. A mistake in the logic, seen on a GPU, is not.
    complaints = " ".join(each.text for each in report.passages if each.cues)
    is_contrast = report.headline_backends or _DEVICE.search(complaints) or named_in(BACKENDS, complaints)
    is_logic = not is_contrast or "both cpu" in report.title.lower()
    return maybe("not that the CPU differs") if pair.kind == "wrong-result" and is_logic else None
