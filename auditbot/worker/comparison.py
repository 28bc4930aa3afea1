"""Does edited code give the same results? One side saves them, and the edited side judges its own."""

import dataclasses
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from auditbot.protocol.error_kinds import classify_error, describe
from auditbot.protocol.messages import Compare, answer_to, unknown
from auditbot.records.cases import Case
from auditbot.records.explanations import Compared
from auditbot.records.measurements import Measurement
from auditbot.records.verdicts import FAIL, PASS, Reason
from auditbot.worker import aten
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench
from auditbot.worker.judge.outputs import judge_edit, unsteady_parts
from auditbot.worker.judge.results import Part, Result, result_of
from auditbot.worker.settings.backward import gradient_case, gradients_of
from auditbot.worker.settings.lines import Lines
from auditbot.worker.tensors import flat_tensors, map_tensors


@dataclasses.dataclass(frozen=True)
class _Saved:
    """What the code gave before the edit, on one device."""

    results: dict[str, Result]  # "values", and "gradients" unless the backward pass failed
    unsteady: dict[str, set[str]]  # of each, the parts that differ between two runs on the CPU
    lacked_a_kernel: bool


def compare(job: Compare, bench: Bench) -> Measurement:
    try:
        if job.is_edited:
            return replace(answer_to(job), compared=_judged(job, bench))
        torch.save(_before_the_edit(job, bench), Path(job.folder, job.device_type))
    except (Exception, SystemExit) as error:
        code = classify_error(error)
        raised = Reason.FAILS_ON_CPU if job.device_type == CPU else Reason.HIDDEN
        return unknown(job, code if isinstance(code, Reason) else raised, describe(error))
    return answer_to(job)


def _before_the_edit(job: Compare, bench: Bench) -> _Saved:
    cases = _cases(job, bench)
    try:
        results, lacked_a_kernel = _results(cases, job, bench), False
    except RuntimeError as error:
        if job.device_type == CPU or classify_error(error) != "missing-op":
            raise
        with CpuFallback():
            results, lacked_a_kernel = _results(cases, job, bench), True
    if job.device_type == CPU:
        unsteady = {what: unsteady_parts(results[what], cases[what], job.seed, bench) for what in results}
        return _Saved(results, unsteady, lacked_a_kernel)
    on_cpu = _load(job, CPU)
    if job.allows == "fixes":  # Keep only what was right on the device. A fix is meant to change the rest.
        shared = results.keys() & on_cpu.results.keys()
        results = {w: results[w] for w in shared if judge_edit(on_cpu.results[w], results[w])[0] == PASS}
    return _Saved(results, on_cpu.unsteady, lacked_a_kernel)


def _load(job: Compare, device_type: str) -> _Saved:
    with torch.serialization.safe_globals([_Saved, Result, Part]):
        saved: _Saved = torch.load(Path(job.folder, device_type), weights_only=True)
    return saved


def _judged(job: Compare, bench: Bench) -> tuple[Compared, ...]:
    saved, cases = _load(job, job.device_type), _cases(job, bench)
    with CpuFallback() if saved.lacked_a_kernel else nullcontext():
        results = _results(cases, job, bench)

    def judged(what: str, old: Result, new: Result | None) -> Compared:
        if new is None:
            return Compared(what, job.device_type, FAIL, error="the backward pass fails")
        is_cast = [t.dtype for t in old.tensors.values()] != [t.dtype for t in new.tensors.values()]
        if job.allows == "fixes":
            old = _with_nan_mended(old, new)
        elif job.allows == "casts" and job.dtype != "float32":
            old, new = (_in_narrower_dtype(each, getattr(torch, job.dtype)) for each in (old, new))
        verdict, largest = judge_edit(old, new, lambda: saved.unsteady.get(what, ()))
        return Compared(what, job.device_type, verdict, None if largest == torch.inf else largest, is_cast)

    pairs = ((what, old, results.get(what)) for what, old in saved.results.items())
    return tuple(judged(what, old, new) for what, old, new in pairs if _holds_any(old) or _holds_any(new))


def _holds_any(result: Result | None) -> bool:
    """A method may only check its arguments, and an op may have no gradients."""
    return bool(result and (result.written or any(p.type != "NoneType" for p in result.returned.values())))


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
        cases["gradients"] = gradient_case(
            lines, gradients_of(lines, bench, with_weights=True) or "None", cast
        )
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


class CpuFallback(aten.Watcher):
    """Lets an op run although the device lacks a kernel, which it runs on the CPU instead."""

    def __init__(self, listener: Callable[..., object] = lambda op, **call: None) -> None:
        """The listener is told of each aten call once the device has tried it."""
        super().__init__()
        self._listener = listener

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            result = op(*args, **kwargs)
        except RuntimeError as error:
            self._listener(op, args=args, kwargs=kwargs, error=error)
            if classify_error(error) != "missing-op":
                raise
            like = next(tensor for tensor in flat_tensors(args) if not tensor.is_cpu)
            args, kwargs = map_tensors((args, kwargs), Tensor.cpu)
            return map_tensors(op(*args, **kwargs), lambda t: like.new_empty(t.shape, dtype=t.dtype).copy_(t))
        self._listener(op, args=args, kwargs=kwargs)
        return result
