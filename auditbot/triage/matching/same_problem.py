"""Does an issue describe a finding's problem?"""

import re
from collections.abc import Iterable

from auditbot.records.kinds import Complaint
from auditbot.triage.matching.pairs import Pair
from auditbot.triage.matching.same_backend import on_same_backend
from auditbot.triage.matching.symptoms import FAILS, HOST_LOOP, MEMORY, Cues, cues_in, dtypes_in, words_for
from auditbot.triage.matching.trackers import lists_problem
from auditbot.triage.matching.verdicts import NO, Level, Likeness, maybe, says, yes

# What one person calls the first, another may call the second.
_LOOKS_LIKE: dict[Complaint, Complaint] = {
    "hang": "speed",
    "speed": "hang",
    "abort": "exception",
    "dtype": "missing",
    "placement": "missing",
}
_OTHER_MODE = re.compile(
    r"\b(?:compil\w{1,5}|dynamo|inductor|onnx|torchscript|jit|tensorrt|export\w{0,3}|dataparallel|ddp|"
    r"multi-gpu|doc(?:s|strings?|umentation))\b",
    re.IGNORECASE,
)
_EAGER_IS_FINE = re.compile(
    r"\beager(?: mode)?,? (?:it )?(?:is (?:fine|ok)|works|runs)|\b(?:fine|works|runs) (?:in eager|eagerly)"
    r"|\bonly (?:under|with|when|after) (?:torch\.)?compil",
    re.IGNORECASE,
)
_ON_CUDA = re.compile(r"\b(?:on|for) (?:the )?(?:cuda|gpu)\b", re.IGNORECASE)
_GAIN = re.compile(r"\d ?[x×%] (?:faster|speed ?-?up)", re.IGNORECASE)
_GPU = re.compile(r"\b(?:gpu|mps|cuda)\b", re.IGNORECASE)
_CPU = re.compile(r"\bcpus?\b", re.IGNORECASE)
_HARDWARE = re.compile(r"\b(?:cpu|device)", re.IGNORECASE)
_NEW_FEATURE = re.compile(r"\W{0,3}(?:feat|add|new|implement)", re.IGNORECASE)
_LOW_PRECISION = re.compile(r"\b(?:b?float16|[bf][fp]16|half(?! an?\b)|autocast|amp)\b", re.IGNORECASE)


def same_problem(pair: Pair) -> Likeness:
    if pair.has_error:
        verdict = yes("gives the same error")
    else:
        verdict = lists_problem(pair) if pair.report.is_tracker else _in_report(pair)
    if verdict.level is Level.NO:
        return NO
    if _blames_launches_for_a_kernel(pair):
        verdict = verdict.doubted("not of the kernel that holds the time")
    return on_same_backend(_in_mode(verdict, pair), pair)


def _blames_launches_for_a_kernel(pair: Pair) -> bool:
    """One op can be both launch-bound and slow in one kernel, and each needs its own fix."""
    evidence, report = pair.target.finding.evidence, pair.report
    if not (evidence and evidence.kernel) or pair.target.kernel.pattern.search(report.text):
        return False
    return HOST_LOOP.search(report.text) is not None


def _in_report(pair: Pair) -> Likeness:
    report, ours = pair.report, pair.target.symptoms
    if _asks_for_argument(pair):
        return yes("asks for the unsupported argument in its title")
    if said := _said(report.symptoms, ours):
        return _in_detail(yes(said), pair)
    # CUDA has every kernel, so to ask for an op there is to say that it mixes devices.
    is_request = report.symptoms.keys() == {"missing"} and not report.messages
    if ours == ("placement",) and is_request and _ON_CUDA.search(report.title):
        return yes("asks for it on CUDA in its title")
    if pair.target.finding.kind == "inefficient" and (memory := MEMORY.search(report.title)):
        return yes(says(memory[0]))
    is_failure = not {"speed", "wrong"}.intersection(ours)
    # An error of another sort settles it. Prose does not: one issue may report two things.
    if is_failure and report.messages:
        return _other_failure(pair)
    beside_name = (_said(report.cues(mention.passage), ours) for mention in pair.in_body)
    if said := next(filter(None, beside_name), ""):
        return maybe(f"{said} among other things")
    if any(report.remarks[symptom] > 1 for symptom in ours):
        return maybe("speaks of this problem among other things")
    look_alikes = tuple(_LOOKS_LIKE[symptom] for symptom in ours if symptom in _LOOKS_LIKE)
    if not report.kernels and (said := _said(report.symptoms, look_alikes)):
        return maybe(said)
    return NO if report.symptoms else _unexplained(pair, is_failure)


def _asks_for_argument(pair: Pair) -> bool:
    message, report = pair.target.message, pair.report
    if message is None or pair.target.finding.kind != "missing-op":
        return False
    return report.headline.keys() <= {"missing"} and message.is_topic_of(report.title)


def _in_detail(verdict: Likeness, pair: Pair) -> Likeness:
    """Weigh a symptom of the same sort by what sets such problems apart."""
    report, message, kind = pair.report, pair.target.message, pair.target.finding.kind
    if "speed" in pair.target.symptoms:
        return _in_speed(verdict, pair)
    if kind == "unsupported-dtype" and message:
        ours, theirs = dtypes_in(message.text), dtypes_in(report.text)
        return NO if ours and theirs and not ours & theirs else verdict
    if kind not in ("missing-op", "crash") or message is None:
        return verdict
    quoted = [other for other in report.messages if other.symptom == message.symptom]
    if message.symptom == "abort":
        # Python's last words are the same for every abort, and the driver's change between releases.
        differs = not message.is_stock and any(not other.is_stock for other in quoted)
        return verdict.doubted("with another message") if differs else verdict
    if message.is_stock:
        return NO if quoted and not any(_is_about_kernel(other.text, pair) for other in quoted) else verdict
    return NO if quoted else verdict.doubted("does not give this error")


def _in_speed(verdict: Likeness, pair: Pair) -> Likeness:
    report = pair.report
    if pair.target.finding.kind == "launch-bound" and (loop := HOST_LOOP.search(report.text)):
        verdict = yes(says(loop[0]))
    if report.headline:
        return verdict
    # New code is often praised for its speed, which is no complaint.
    if _NEW_FEATURE.match(report.title):
        return NO
    is_its_gain = report.issue.is_pull_request and pair.in_title and _GAIN.search(report.prose)
    return verdict if report.remarks["speed"] > 1 or is_its_gain else verdict.doubted("in passing")


def _is_about_kernel(error: str, pair: Pair) -> bool:
    kernel = pair.target.kernel
    return not kernel.names or bool(kernel.pattern.search(error)) or pair.target.finding.kind == "crash"


def _other_failure(pair: Pair) -> Likeness:
    """An abort may follow any error that the driver prints."""
    message = pair.target.message
    is_bare_abort = message is not None and message.symptom == "abort" and message.is_stock
    said = _said(cues_in(pair.report.text), ("abort",)) if is_bare_abort else ""
    return maybe(said) if said else NO


def _unexplained(pair: Pair, is_failure: bool) -> Likeness:
    """Judge an issue in which no symptom was recognised."""
    report, kind = pair.report, pair.target.finding.kind
    if not report.backends - {"cpu"}:
        return NO
    if "speed" in pair.target.symptoms:
        # Slowness has few names, so only a title with the op and the device may still mean it.
        is_unclear = (
            pair.in_title and _GPU.search(report.title) and not (report.failure or _CPU.search(report.prose))
        )
        return maybe("its problem is unclear") if is_unclear and not report.issue.is_pull_request else NO
    if not (report.failure and is_failure):
        return _without_failure(pair)
    said = f"{says(report.failure)} on the GPU"
    # CUDA has every kernel and dtype, so what fails only there has mixed its devices.
    if kind == "device-placement" and "mps" not in report.backends and not _LOW_PRECISION.search(report.text):
        return yes(said)
    is_crash = "abort" in pair.target.symptoms and "crash" in report.failure.lower()
    return yes(said) if is_crash else maybe(f"{said}, with no error")


def _without_failure(pair: Pair) -> Likeness:
    """Judge an issue that names a GPU, and neither a symptom nor a failure of the finding's sort."""
    report = pair.report
    if not pair.in_title or FAILS.search(report.title):
        return NO
    is_fix = "fix" in report.title.lower()
    is_complaint = is_fix or not report.issue.is_pull_request
    is_device_in_title = report.headline_backends or "gpu" in report.title.lower()
    # Wrong values are described in endless ways, but nearly always beside the CPU's.
    is_contrast = is_complaint and report.headline_backends and _CPU.search(report.prose)
    if pair.target.symptoms == ("wrong",) and is_contrast and not report.failure:
        return yes("sets the device's result against the CPU's")
    # Many people say what they run on, whatever their issue is about.
    is_about_device = (
        is_device_in_title or is_fix or _HARDWARE.search(report.prose) or "bug" in report.text.lower()
    )
    is_unclear = is_about_device and (is_complaint or is_device_in_title)
    return maybe("its problem is unclear") if is_unclear else NO


def _in_mode(verdict: Likeness, pair: Pair) -> Likeness:
    """Findings come from eager calls, and the library's from float32 inputs."""
    report, target = pair.report, pair.target
    if report.is_tracker or pair.has_error:
        return verdict
    if mode := _OTHER_MODE.search(report.title):
        is_alike = verdict.level is Level.YES and bool(report.messages) and not pair.in_torch
        return (
            verdict.doubted(f'under "{mode[0]}"')
            if is_alike and not _EAGER_IS_FINE.search(report.prose)
            else NO
        )
    if target.finding.kind == "wrong-result" and not target.is_kernel and _LOW_PRECISION.search(report.title):
        return verdict.doubted("in half precision")
    return verdict


def _said(cues: Cues, symptoms: Iterable[Complaint]) -> str:
    words = words_for(cues, symptoms)
    return says(words) if words else ""
