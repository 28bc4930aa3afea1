"""Does a report from one backend hold for a finding's?"""

from auditbot.triage.matching.pairs import Pair
from auditbot.triage.matching.symptoms import HOST_LOOP, any_of
from auditbot.triage.matching.verdicts import NO, Likeness

_DEVICE = any_of(r"cpus?|devices?")
_EVERYWHERE = any_of(
    r"on (?:both )?cpu and (?:on )?(?:mps|cuda|gpu)|on (?:both )?(?:mps|cuda|gpu) and (?:on )?(?:the )?cpu",
    r"on (?:every|all|any) (?:device|backend)s?",
)


def on_same_backend(verdict: Likeness, pair: Pair) -> Likeness:
    """Return the verdict on a problem, lowered by what the backend takes from it."""
    finding, report = pair.target.finding, pair.report
    # Those who write only "GPU" nearly always mean CUDA.
    backends = {"cuda" if backend == "gpu" else backend for backend in report.backends}
    if finding.device in backends:
        return _unlike_cpu(verdict, pair) if finding.kind == "wrong-result" else verdict
    if finding.owner == "library":
        return _in_library(verdict, pair, is_elsewhere=bool(backends - {"cpu"}))
    # Each backend has kernels of its own.
    if backends:
        return NO
    return verdict if pair.has_error else verdict.doubted("names no backend")


def _unlike_cpu(verdict: Likeness, pair: Pair) -> Likeness:
    """A wrong result is a difference from the CPU. A mistake in the logic, seen on a GPU, is not."""
    report = pair.report
    if _EVERYWHERE.search(report.title):
        return verdict.doubted("on the CPU too")
    is_about_device = report.headline_backends or _DEVICE.search(report.prose)
    return verdict if is_about_device else verdict.doubted("not that the CPU differs")


def _in_library(verdict: Likeness, pair: Pair, *, is_elsewhere: bool) -> Likeness:
    """The library's code is the same on every backend, and so are some of its faults."""
    kind, text = pair.target.finding.kind, pair.report.text
    if kind in ("launch-bound", "inefficient") or pair.has_error:
        return verdict
    if kind == "device-placement":
        return verdict if is_elsewhere or _DEVICE.search(text) else NO
    if kind == "slow-path":
        return (
            verdict if not is_elsewhere or HOST_LOOP.search(text) else verdict.doubted("on another backend")
        )
    if kind in ("unsupported-dtype", "missing-op") and not is_elsewhere:
        return verdict.doubted("names no backend")
    return NO
