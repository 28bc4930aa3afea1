"""Does an issue describe a finding's problem, on a backend where it is the same problem?"""

import re

from auditbot.records.base import Kind
from auditbot.triage.matching.mentions import Mention
from auditbot.triage.matching.names import Target
from auditbot.triage.matching.pairs import Pair
from auditbot.triage.matching.reports import Report
from auditbot.triage.matching.symptoms import FAILS, HOST_LOOP, Cues, Symptom, cues_in, dtypes_in
from auditbot.triage.matching.verdicts import NO, Level, Verdict, maybe, yes

MAX_QUOTE = 70  # characters

# People do not tell the three kinds of slowness apart.
_SYMPTOM_BY_KIND: dict[Kind, Symptom] = {
    "device-placement": "placement",
    "unsupported-dtype": "dtype",
    "missing-op": "missing",
    "launch-bound": "speed",
    "slow-path": "speed",
    "inefficient": "speed",
    "wrong-result": "wrong",
}
_CRASHES: tuple[Symptom, ...] = ("abort", "hang", "exception")
# What one person calls the first, another may call the second.
_LOOKS_LIKE: dict[Symptom, Symptom] = {"hang": "speed", "dtype": "missing", "placement": "missing"}
_OTHER_MODE = re.compile(
    r"\b(?:compil\w{1,5}|dynamo|inductor|onnx|torchscript|jit|tensorrt|export\w{0,3}|dataparallel|ddp|"
    r"multi-gpu|doc(?:s|strings?|umentation))\b",
    re.IGNORECASE,
)
_LOW_PRECISION = re.compile(r"\b(?:b?float16|[bf][fp]16|half(?! an?\b)|autocast|amp)\b", re.IGNORECASE)


def same_problem(pair: Pair) -> Verdict:
    verdict = _in_tracker(pair) if pair.report.is_tracker else _in_report(pair)
    if verdict.level is Level.NO:
        return NO
    return _on_backend(_in_mode(verdict, pair), pair)


def _symptoms_of(target: Target) -> tuple[Symptom, ...]:
    if target.finding.kind != "crash":
        return (_SYMPTOM_BY_KIND[target.finding.kind],)
    if target.message is None:
        return _CRASHES
    return (target.message.symptom if target.message.symptom in _CRASHES else "exception",)


def _in_report(pair: Pair) -> Verdict:
    if pair.has_error:
        return yes("gives the same error")
    report, ours = pair.report, _symptoms_of(pair.target)
    if said := _said(report.symptoms, ours):
        return _in_detail(yes(said), pair)
    is_failure = not {"speed", "wrong"}.intersection(ours)
    # An error of another sort settles it. Prose does not: one issue may report two things.
    if is_failure and report.messages:
        return _other_failure(pair)
    beside_name = (_said(report.cues(mention.passage), ours) for mention in pair.in_body)
    if said := next(filter(None, beside_name), ""):
        return maybe(f"{said} among other things")
    if any(report.remarks[symptom] > 1 for symptom in ours):
        return maybe("speaks of this problem among other things")
    if said := _said(
        report.symptoms, tuple(_LOOKS_LIKE[symptom] for symptom in ours if symptom in _LOOKS_LIKE)
    ):
        return maybe(said)
    return NO if report.symptoms else _unexplained(pair, is_failure)


def _in_detail(verdict: Verdict, pair: Pair) -> Verdict:
    """Weigh a symptom of the same sort by what sets such problems apart."""
    report, message, kind = pair.report, pair.target.message, pair.target.finding.kind
    if kind == "launch-bound" and (loop := HOST_LOOP.search(report.text)):
        return yes(_says(loop[0]))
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


def _is_about_kernel(error: str, pair: Pair) -> bool:
    kernel = pair.target.kernel
    return not kernel.names or bool(kernel.pattern.search(error)) or pair.target.finding.kind == "crash"


def _other_failure(pair: Pair) -> Verdict:
    """An abort may follow any error that the driver prints."""
    message = pair.target.message
    is_bare_abort = message is not None and message.symptom == "abort" and message.is_stock
    said = _said(cues_in(pair.report.text), ("abort",)) if is_bare_abort else ""
    return maybe(said) if said else NO


def _unexplained(pair: Pair, is_failure: bool) -> Verdict:
    """Judge an issue in which no symptom was recognised."""
    report, kind = pair.report, pair.target.finding.kind
    if not report.backends - {"cpu"}:
        return NO
    if not report.failure:
        return maybe("its problem is unclear")
    if not is_failure:
        return NO if FAILS.search(report.title) else maybe("its problem is unclear")
    said = f"{_says(report.failure)} on the GPU"
    # CUDA has every kernel and dtype, so what fails only there has mixed its devices.
    if kind == "device-placement" and "mps" not in report.backends and not _LOW_PRECISION.search(report.text):
        return yes(said)
    is_crash = kind == "crash" and "abort" in _symptoms_of(pair.target) and "crash" in report.failure.lower()
    return yes(said) if is_crash else maybe(f"{said}, with no error")


def _in_tracker(pair: Pair) -> Verdict:
    """A tracker holds many problems, so only the words around the name count."""
    ours = _symptoms_of(pair.target)
    around = [_cues_around(mention, pair.report) for mention in pair.mentions or pair.culprit_mentions]
    for cues in around:
        if said := _said(cues, ours):
            message = pair.target.message
            is_told = message is None or message.is_stock or pair.has_error
            return yes(said) if is_told else yes(said).doubted("does not give this error")
    return NO if around and all(around) else maybe("its problem is unclear")


def _cues_around(mention: Mention, report: Report) -> Cues:
    passage = mention.passage
    if passage.is_title:
        item = mention.before.rpartition(",")[2] + mention.written + mention.after.partition(",")[0]
        nearest = [cues_in(item)]
    else:
        earlier = [other for other in reversed(report.passages[1:]) if other.line <= passage.line]
        line = [other for other in earlier if other.line == passage.line]
        heading = [other for other in earlier if other.is_heading][:1]
        nearest = [cues_in(mention.clause), *map(report.cues, [passage, *line, *heading])]
    overall = report.symptoms if len(report.symptoms) == 1 else {}
    return next(filter(None, nearest), overall)


def _in_mode(verdict: Verdict, pair: Pair) -> Verdict:
    """Findings come from eager calls, and the library's from float32 inputs."""
    report, target = pair.report, pair.target
    if report.is_tracker or pair.has_error:
        return verdict
    if mode := _OTHER_MODE.search(report.title):
        is_alike = verdict.level is Level.YES and bool(report.messages) and not pair.in_torch
        return verdict.doubted(f'under "{mode[0]}"') if is_alike else NO
    if target.finding.kind == "wrong-result" and not target.is_kernel and _LOW_PRECISION.search(report.title):
        return verdict.doubted("in half precision")
    return verdict


def _on_backend(verdict: Verdict, pair: Pair) -> Verdict:
    finding, backends = pair.target.finding, pair.report.backends
    if finding.device in backends:
        return verdict
    if backends == {"gpu"}:
        # Those who write only "GPU" nearly always mean CUDA.
        if finding.device == "cuda":
            return verdict
        backends = {"cuda"}
    if finding.owner == "torch":
        if pair.has_error and not backends:
            return verdict
        return NO if backends else verdict.doubted("names no backend")
    if finding.kind in ("device-placement", "launch-bound", "inefficient") or pair.has_error:
        return verdict
    is_elsewhere = bool(backends - {"cpu"})
    if finding.kind == "slow-path":
        is_general = not is_elsewhere or HOST_LOOP.search(pair.report.text)
        return verdict if is_general else verdict.doubted("on another backend")
    if finding.kind in ("unsupported-dtype", "missing-op") and not is_elsewhere:
        return verdict.doubted("names no backend")
    return NO


def _said(cues: Cues, symptoms: tuple[Symptom, ...]) -> str:
    return next((_says(cues[symptom]) for symptom in symptoms if symptom in cues), "")


def _says(words: str) -> str:
    """Quote a few words, without the characters that would mention, link or mark up."""
    plain = " ".join(re.sub(r"[^\w .,:'()×-]", " ", words).split())
    if len(plain) > MAX_QUOTE:
        plain = plain[:MAX_QUOTE].rpartition(" ")[0] + "..."
    return f'says "{plain}"'
