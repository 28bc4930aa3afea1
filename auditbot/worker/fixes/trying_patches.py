"""Does a patch mend its finding, and change nothing else? It is asked of a patched copy of the library."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from auditbot.protocol.messages import Probe, Recheck, VerifyPatch
from auditbot.records.base import Frame
from auditbot.records.cases import Case
from auditbot.records.explanations import Fix, Rewrite
from auditbot.rewrites.scopes import Scope, called_name, is_on_cpu_already
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench, Prepared
from auditbot.worker.fixes.copies import patched_copy
from auditbot.worker.fixes.patching import function_named
from auditbot.worker.fixes.regression import failure_of
from auditbot.worker.fixes.verifying import (
    NEVER_CHECKED,
    Computed,
    Rejected,
    Scenario,
    difference,
    results_of,
    trials,
)
from auditbot.worker.measure.probe import probe
from auditbot.worker.settings.trial import try_setting


@dataclass(frozen=True)
class _OnCpu:
    """What the library does on the CPU. None stands for an error."""

    results: list[Computed | None]
    states: list[list[str] | None]  # the names in the module's state dict, and of its parameters


def verify_patch(job: VerifyPatch, bench: Bench) -> Fix:
    """Return the fix, or raise Rejected."""
    left = tuple(_calls_left(job.rewrite, bench)) if job.kind in ("missing-op", "crash") else ()
    if left and job.kind == "missing-op":
        raise Rejected(f"it misses another call of that kernel, at {left[0].file}:{left[0].line}")
    scenarios = list(trials(job.small_cases, bench.config.sweep.seeds)) if job.small_cases else []
    scenarios += [
        Scenario("tensors as Parameters", _with_parameters(c), in_objects=True) for c in job.small_cases[:1]
    ]
    scenarios += [Scenario("each affected op", case) for case in job.affected]
    builds = [built for case in job.affected for built in dict.fromkeys([case, _with_parameters(case)])]
    with patched_copy(job.rewrite, bench) as patched:
        if job.test and (failure := failure_of(job.test, patched)):
            raise Rejected(f"the test still fails, with {failure:.200}")
        hindered = [text for recheck in job.rechecks for text in _hindrances(recheck, job, patched)]
        new = _on_cpu(scenarios, builds, patched)
    old = _on_cpu(scenarios, builds, bench)
    for before, after in zip(old.states, new.states, strict=True):
        if before is not None and before != after:
            raise Rejected(f"it changes the state dict or the parameters, from {before} to {after}"[:300])
    fix = _compared(job, scenarios, old, new)
    unchecked = [*hindered, *fix.unchecked]
    if bench.device.predicted:
        unchecked.append(f"a real {bench.device.type.upper()} device")
    return replace(fix, left=left, unchecked=(*dict.fromkeys(unchecked), *NEVER_CHECKED))


def _calls_left(rewrite: Rewrite, bench: Bench) -> Iterator[Frame]:
    """Yield the function's calls that are like one which the patch replaces or renames, and stay."""
    code = function_named(rewrite.function).__code__
    ends = {(edit.end_line, edit.end_column) for edit in rewrite.edits}
    calls = [node for node in Scope(code, {}, {}).nodes() if isinstance(node, ast.Call)]
    edited = [c for c in calls if any((n.end_lineno, n.end_col_offset) in ends for n in (c, c.func))]
    names = set(map(called_name, edited))
    others = (call for call in calls if call not in edited and not is_on_cpu_already(call))
    lines = {call.func.end_lineno or 0 for call in others if called_name(call) in names}
    return (bench.source.frame_of(code, line) for line in sorted(lines))


def _hindrances(recheck: Recheck, job: VerifyPatch, bench: Bench) -> Iterator[str]:
    """Run a job of the sweep again. Yield what keeps an op from working that is another finding's."""
    again, case = recheck.job, recheck.job.case
    found = probe(case, bench, again.seeds) if isinstance(again, Probe) else try_setting(again, bench)
    if found.outcome == "unknown" and not found.ran_to_its_end:
        raise Rejected(f"{case.op} cannot be judged with it: {found.reason}"[:300])
    for fault in found.faults:
        culprit = fault.culprit.function if fault.culprit else ""
        cause = f"{fault.kind} {culprit}"
        if cause in recheck.had and cause != job.cause:
            continue
        if job.cause not in recheck.had or cause == job.cause or cause not in job.known:
            raise Rejected(f"{case.op} then shows {cause.strip()}: {fault.error:.200}")
        name = case.op.rpartition(".")[2]
        yield f"`{name}` past another finding, in `{culprit.partition(':')[2] or name}`"


def _with_parameters(case: Case) -> Case:
    """Return the case with a Parameter for each float tensor that it makes."""

    class Wrap(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            if not ast.unparse(node.func).startswith("torch.") or ast.unparse(node).startswith("torch.nn."):
                return self.generic_visit(node)
            is_float = "torch.is_tensor(t) and t.is_floating_point()"
            wrap = f"(lambda t: torch.nn.Parameter(t) if {is_float} else t)({ast.unparse(node)})"
            return ast.parse(wrap, mode="eval").body

    tree = ast.parse(case.setup)
    return replace(case, setup=ast.unparse(Wrap().visit(tree)))


def _on_cpu(scenarios: list[Scenario], builds: list[Case], bench: Bench) -> _OnCpu:
    def results(scenario: Scenario) -> Computed | None:
        with suppress(*CASE_ERRORS):
            return results_of(scenario, CPU, bench)
        return None

    def state(case: Case) -> list[str] | None:
        with suppress(*CASE_ERRORS), bench.on(CPU):
            module = Prepared(case, CPU, 0).variables.get("module")
            if isinstance(module, nn.Module):
                return [*module.state_dict(), *(f"parameter {name}" for name, _ in module.named_parameters())]
        return None

    return _OnCpu(list(map(results, scenarios)), list(map(state, builds)))


def _as_asked(values: dict[str, Tensor], scenario: Scenario) -> dict[str, Tensor]:
    """A cast of a module reaches its buffers, so a result that used to stay float32 may follow it."""
    if scenario.is_float32:
        return values
    dtype = min(scenario.dtype, torch.float32, key=lambda dtype: dtype.itemsize)
    return {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in values.items()
    }


def _compared(job: VerifyPatch, scenarios: list[Scenario], old: _OnCpu, new: _OnCpu) -> Fix:
    values: list[float] = []
    gradients: list[float] = []
    checked, unchecked = [], []
    for scenario, before, after in zip(scenarios, old.results, new.results, strict=True):
        if before is None:
            name = f"`{scenario.case.op}`" if scenario.case in job.affected[1:] else scenario.name
            unchecked.append(f"{name}, which the op does not take")
            continue
        where = f"with {scenario.name} on the CPU"
        if after is None:
            raise Rejected(f"{where} it raises")
        old_values, new_values = (_as_asked(each.values, scenario) for each in (before, after))
        found = difference(old_values, new_values, f"{where} the values differ")
        values += found * scenario.is_float32
        if before.gradients is not None:
            found = difference(before.gradients, after.gradients, f"{where} the gradients differ")
            gradients += found * scenario.is_float32
        is_cast = any(after.values[name].dtype != tensor.dtype for name, tensor in before.values.items())
        checked.append(scenario.name + " (where a result now has that dtype)" * is_cast)
    if not values:
        raise Rejected("the op returns no tensor to compare")
    return Fix(
        rewrite=job.rewrite,
        shape=job.case.shape,
        gains=(),
        value_difference=max(values),
        gradient_difference=max(gradients, default=None),
        checked=(*dict.fromkeys(checked), *["the state dict"] * any(s is not None for s in old.states)),
        unchecked=(*unchecked, *["gradients"] * (not gradients)),
        on_a_copy=True,
    )
