"""Does edited code give the same results? One side saves them, and the edited side judges its own."""

import dataclasses
from contextlib import suppress
from pathlib import Path

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from auditbot.protocol.error_kinds import classify_error, describe
from auditbot.protocol.messages import Compare, answer_to, unknown
from auditbot.records.base import to_json
from auditbot.records.cases import Case
from auditbot.records.explanations import Compared
from auditbot.records.measurements import Fault, Measurement
from auditbot.records.verdicts import FAIL, PASS, Reason
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench
from auditbot.worker.judge.outputs import judge_edit, unsteady_parts
from auditbot.worker.judge.results import Part, Result, result_of
from auditbot.worker.measure.mending import run_past_a_missing_kernel
from auditbot.worker.settings.backward import gradient_case, gradients_of
from auditbot.worker.settings.lines import Lines
from auditbot.worker.trace import Trace

_NO_GRADIENT = 1e-7


@dataclasses.dataclass(frozen=True)
class _Saved:
    """What the code gave before the edit, on one device."""

    results: dict[str, Result]  # "values", and "gradients" unless the backward pass failed
    unsteady: dict[str, set[str]]  # of each, the parts that differ between two runs on the CPU
    lacked_a_kernel: bool
    gradient_case: str  # as JSON


def compare(job: Compare, bench: Bench) -> Measurement:
    """Only an error in running the case is the code's own. One in saving or judging is left to the caller."""
    saved = _load(job, job.device_type) if job.is_edited else None
    with bench.source.lines_run() as lines:
        try:
            cases = _cases(job, bench)
            results, lacked_a_kernel = _results_past_missing_kernels(cases, job, bench, saved)
        except (Exception, SystemExit) as error:
            return replace(_failure(job, error, bench), lines=frozenset(lines))
    if saved:
        return replace(answer_to(job), compared=_judged(job, saved, results), lines=frozenset(lines))
    before = _Saved(results, {}, lacked_a_kernel, to_json(cases.get("gradients")).decode())
    torch.save(_worth_comparing(before, cases, job, bench), Path(job.folder, job.device_type))
    return replace(answer_to(job), lines=frozenset(lines))


def _failure(job: Compare, error: BaseException, bench: Bench) -> Measurement:
    code, frames = classify_error(error), tuple(frame for _, frame in bench.source.raised_through(error))
    raised = Reason.FAILS_ON_CPU if job.device_type == CPU else Reason.HIDDEN
    answer = unknown(job, code if isinstance(code, Reason) else raised, describe(error))
    return replace(answer, faults=(Fault(kind="crash", error=describe(error), frames=frames),))


def _results_past_missing_kernels(
    cases: dict[str, Case], job: Compare, bench: Bench, saved: _Saved | None
) -> tuple[dict[str, Result], bool]:
    """The CPU serves a kernel that the old code lacks, on both sides. Tell whether it had to."""
    if not (saved and saved.lacked_a_kernel):
        try:
            return _results(cases, job, bench), False
        except RuntimeError as error:
            if saved or job.device_type == CPU or classify_error(error) != "missing-op":
                raise
    with Trace(run_past_a_missing_kernel):
        return _results(cases, job, bench), True


def _worth_comparing(saved: _Saved, cases: dict[str, Case], job: Compare, bench: Bench) -> _Saved:
    results = saved.results
    if job.device_type == CPU:
        again = results if job.runs_twice else {}
        unsteady = {what: unsteady_parts(results[what], cases[what], job.seed, bench) for what in again}
        return dataclasses.replace(saved, unsteady=unsteady)
    on_cpu = _load(job, CPU)
    if job.allows == "fixes":  # Keep only what was right on the device. A fix is meant to change the rest.
        shared = results.keys() & on_cpu.results.keys()
        results = {w: results[w] for w in shared if judge_edit(on_cpu.results[w], results[w])[0] == PASS}
    return dataclasses.replace(saved, results=results, unsteady=on_cpu.unsteady)


def _load(job: Compare, device_type: str) -> _Saved:
    with torch.serialization.safe_globals([_Saved, Result, Part]):
        saved: _Saved = torch.load(Path(job.folder, device_type), weights_only=True)
    return saved


def _judged(job: Compare, saved: _Saved, results: dict[str, Result]) -> tuple[Compared, ...]:
    def judged(what: str, old: Result, new: Result | None) -> Compared:
        if new is None:
            return Compared(what, job.device_type, FAIL, error="the backward pass fails")
        is_cast = [t.dtype for t in old.tensors.values()] != [t.dtype for t in new.tensors.values()]
        if job.allows == "fixes":
            old = _with_nan_mended(old, new)
        elif job.allows == "casts" and job.dtype != "float32":
            old, new = (_in_narrower_dtype(each, getattr(torch, job.dtype)) for each in (old, new))
        verdict, largest = judge_edit(old, new, lambda: saved.unsteady.get(what, ()))
        found = Compared(what, job.device_type, verdict, None if largest == torch.inf else largest, is_cast)
        if what == "gradients" and verdict.wrong and _has_a_gradient(old) and not _has_a_gradient(new):
            return replace(found, lost_in=msgspec.json.decode(saved.gradient_case, type=Case))
        return found

    pairs = ((what, old, results.get(what)) for what, old in saved.results.items())
    found = (judged(what, old, new) for what, old, new in pairs if _holds_any(old) or _holds_any(new))
    return tuple(each for each in found if each.verdict != PASS or not _is_empty(results["values"]))


def _has_a_gradient(result: Result) -> bool:
    """Rounding leaves a trace of one where the true gradient is zero."""
    return any(not (tensor.abs() <= _NO_GRADIENT).all() for tensor in result.tensors.values())


def _holds_any(result: Result | None) -> bool:
    """A method may only check its arguments, and an op may have no gradients."""
    return bool(result and (result.written or any(p.type != "NoneType" for p in result.returned.values())))


def _is_empty(result: Result) -> bool:
    """Two empty results and their gradients agree whatever was computed, as when a matcher finds nothing."""
    sizes = [part.value.numel() for part in result.returned.values() if isinstance(part.value, Tensor)]
    return bool(sizes) and not any(sizes) and not result.written


def _cases(job: Compare, bench: Bench) -> dict[str, Case]:
    """Return the lines that give the values on the job's inputs, and those that give the gradients."""
    cast = "" if job.dtype == "float32" else f".to(torch.{job.dtype})"

    def lines_of(case: Case) -> Lines:
        lines = Lines.of(case)
        return lines.with_values(lambda m: job.change.format(m.source) if lines.is_like_main(m) else None)

    cases = {"values": job.case}
    if job.change or cast:
        cases["values"] = lines_of(job.case).written(lambda m: cast * (m.is_float or m.tensor is None))
    with suppress(*CASE_ERRORS):  # Some ops refuse inputs that need gradients.
        # The call gets clones, since autograd lets no op write to the tensors that it differentiates by.
        clones = (f"{n}={n}.clone() if torch.is_tensor({n}) else {n}" for n in job.case.form.inputs)
        on_clones = f"(lambda {', '.join(clones)}: {job.case.invocation})()"
        lines = lines_of(replace(job.case, invocation=on_clones))
        gradients = gradients_of(lines, bench, with_weights=True) or "None"
        cases["gradients"] = gradient_case(lines, gradients, cast)
    return cases


def _results(cases: dict[str, Case], job: Compare, bench: Bench) -> dict[str, Result]:
    results = {"values": result_of(cases["values"], job.device_type, job.seed, bench)}
    try:
        results["gradients"] = result_of(cases["gradients"], job.device_type, job.seed, bench)
    except Exception as error:  # An op need not have a backward pass. Only the machine's errors count.
        if classify_error(error) in (Reason.OUT_OF_MEMORY, Reason.MACHINE):
            raise
    return results


def _with_nan_mended(old: Result, new: Result) -> Result:
    """Give the old result the new values where it had NaN: a NaN that became a number is a fix."""

    def mended(part: Part, now: Part | None) -> Part:
        ours, theirs = part.value, now and now.value
        if isinstance(ours, Tensor) and isinstance(theirs, Tensor) and ours.is_same_size(theirs):
            return dataclasses.replace(part, value=torch.where(ours.isnan(), theirs.to(ours.dtype), ours))
        return part

    returned = {name: mended(part, new.returned.get(name)) for name, part in old.returned.items()}
    return dataclasses.replace(old, returned=returned)


def _in_narrower_dtype(result: Result, dtype: torch.dtype) -> Result:
    """A cast of a module reaches its buffers, so a result that used to stay float32 may now follow it."""
    narrower = min(dtype, torch.float32, key=lambda each: each.itemsize)

    def cast(part: Part) -> Part:
        if isinstance(part.value, Tensor) and part.value.is_floating_point():
            return dataclasses.replace(part, value=part.value.to(narrower))
        return part

    return result.with_parts(cast)
