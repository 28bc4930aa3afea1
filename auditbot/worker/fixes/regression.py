"""Writes a pytest file that fails while a fault stands, and runs it."""

import ast
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from auditbot.protocol.error_kinds import describe
from auditbot.protocol.messages import WriteTest
from auditbot.records.base import error_gist
from auditbot.records.cases import Case, Setting
from auditbot.records.explanations import RegressionTest
from auditbot.records.measurements import Fault
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench, Prepared, Refused
from auditbot.worker.literals import with_short_literals, wrapped
from auditbot.worker.settings.lines import Lines
from auditbot.worker.settings.trial import RULES
from auditbot.worker.tensors import named_tensors

_FILE = """\
import pytest
{imports}

device = "{device}"
pytestmark = pytest.mark.skipif(not getattr(torch, device).is_available(), reason=f"needs {{device}}")


{functions}
"""
_DEFAULT_DEVICE = "torch.set_default_device(device)"
_HAS_GRADIENTS = "assert all(gradient is None or gradient.isfinite().all() for gradient in result)"
_MAX_OUTPUTS = 3


def write_test(job: WriteTest, bench: Bench) -> RegressionTest:
    fault = job.fault
    case = fault.case or job.case
    reference = fault.reference or (case if fault.assertion else _reference_of(job, bench))
    if case.setting == Setting.BACKWARD and reference == case and fault.on_cpu_too and not fault.assertion:
        fault = replace(fault, assertion=_HAS_GRADIENTS)  # No device gives gradients to compare with.
    source = _source(case, reference, fault, bench)
    shorter = with_short_literals(case)
    # A tolerance holds only for the values that gave it.
    if shorter != case and not fault.difference and not fault.fatal:
        with suppress(*CASE_ERRORS):
            short_source = _source(shorter, with_short_literals(reference), fault, bench, must_be_finite=True)
            failure = failure_of(short_source, bench)
            if failure and error_gist(failure) == error_gist(failure_of(source, bench)):
                return RegressionTest(short_source, replace(shorter, setup=wrapped(shorter.setup)))
    return RegressionTest(source, replace(case, setup=wrapped(case.setup)))


def run_test(test: RegressionTest, bench: Bench) -> RegressionTest:
    return replace(test, failure=failure_of(test.source, bench) or "")


def failure_of(source: str, bench: Bench) -> str | None:
    """Run a test file on the device, and return its error. pytest need not be installed."""
    tree = ast.parse(source)
    tree.body = [node for node in tree.body if not re.match("import pytest$|pytestmark", ast.unparse(node))]
    names: dict[str, object] = {}
    try:
        with bench.on(bench.device.type):
            exec(compile(tree, "<test>", "exec"), names)
            [test] = (value for name, value in names.items() if name.startswith("test_") and callable(value))
            test()
    except Exception as error:
        return describe(error)
    return None


def _reference_of(job: WriteTest, bench: Bench) -> Case:
    """Return the lines that give the right result on the CPU."""
    if not job.setting or not job.fault.case:
        return job.case
    for way in RULES[job.setting.case.setting].variants(Lines.of(job.setting.case), job.setting, bench):
        if way.write(way.plain) == job.fault.case:
            return way.write_reference(way.plain)
    raise Refused("the setting no longer gives those lines")


def _source(case: Case, reference: Case, fault: Fault, bench: Bench, *, must_be_finite: bool = False) -> str:
    run = _function("run(device)", _lines(case, fault.seed), "return result")
    expected = "run"
    functions = [run]
    if (reference.setup, reference.statement()) != (case.setup, case.statement()):
        expected = "run_plainly"
        functions.append(_function("run_plainly(device)", _lines(reference, fault.seed), "return result"))
    name = f"test_{re.sub(r'[^a-z0-9]+', '_', case.op.rpartition('.')[2].lower())}()"
    if fault.assertion and not fault.reference:
        functions = [_function(name, _lines(case, fault.seed), fault.assertion)]
    elif fault.assertion:
        functions.append(
            _function(name, f"result, expected = run(device), {expected}(device)", fault.assertion)
        )
    else:
        checks = _checks(case, reference, fault, bench, must_be_finite=must_be_finite)
        functions.append(_function(name, f'result, expected = run(device), {expected}("cpu")', *checks))
    return _FILE.format(imports=case.imports, device=bench.device.type, functions="\n\n\n".join(functions))


def _function(signature: str, *lines: str) -> str:
    return f"def {signature}:\n" + textwrap.indent("\n".join(lines), "    ")


def _lines(case: Case, seed: int) -> str:
    """A default device becomes a `with`, so that it does not outlast the test."""
    start, sets_default, rest = f"{wrapped(case.setup)}\n{case.statement()}".partition(f"{_DEFAULT_DEVICE}\n")
    within = f"with torch.device(device):\n{textwrap.indent(rest, '    ')}" if sets_default else ""
    return f"torch.manual_seed({seed})\n" + f"{start}{within}".strip()


def _checks(
    case: Case, reference: Case, fault: Fault, bench: Bench, *, must_be_finite: bool
) -> Iterator[str]:
    if wrong := fault.difference:
        tolerance = wrong.device_error / 2 if wrong.device_error else max(wrong.scale, 1)
        if not wrong.output.startswith("result"):
            raise Refused("the wrong value is in an input, which the test does not return")
        yield _close(wrong.output, f"rtol=0, atol={tolerance:.3g}, equal_nan=True")
        return
    outputs, draws_on_device = _outputs(reference, fault.seed, bench)
    is_half = bool(re.search(r"\.half\(\)|float16", case.setup + case.context + case.invocation))
    for name, tensor in outputs.items():
        is_finite = bool(tensor.isfinite().all())
        if must_be_finite and not is_finite:
            raise Refused("the shorter inputs are invalid")
        if case.random or draws_on_device or is_half:  # A right result has other values than the CPU's.
            yield (
                f"assert {name}.dim() == {_of_expected(name)}.dim()"
                if case.random
                else (f"assert {name}.shape == {_of_expected(name)}.shape")
            )
            yield from [f"assert {name}.isfinite().all()"] * is_finite
        else:
            scale = float(tensor.abs().max()) if is_finite and tensor.is_floating_point() else 1
            tolerances = f"rtol=1e-3, atol={1e-3 * (scale or 1):.1g}"
            yield _close(name, tolerances + ("" if is_finite else ", equal_nan=True"))
    if not outputs:
        yield "assert type(result) is type(expected)"


def _of_expected(name: str) -> str:
    return name.replace("result", "expected", 1)


def _close(name: str, tolerances: str) -> str:
    return wrapped(f"torch.testing.assert_close({name}.cpu(), {_of_expected(name)}, {tolerances})")


def _outputs(case: Case, seed: int, bench: Bench) -> tuple[dict[str, Tensor], bool]:
    """Return the tensors to assert on, and whether a default device would draw some of the numbers."""
    with bench.on(CPU):
        prepared = Prepared(case, CPU, seed)
        held = {name: value for name, value in prepared.variables.items() if not name.startswith("__")}
        given = [tensor for _, tensor in named_tensors(held, "", depth=6)]
        result = prepared.invoke()
        found = list(named_tensors(result, "result"))
        if isinstance(result, int | float):
            found = [("torch.tensor(result)", torch.tensor(result))]
        usable = [(name, t) for name, t in found if t.numel() and t.layout == torch.strided]
    usable = [pair for pair in usable if not re.search(r"\.\d", pair[0])]  # A layer's number is no attribute.
    # A method may return its object, of which only what the call computed says anything.
    computed = [pair for pair in usable if not any(pair[1] is tensor for tensor in given)]
    module = prepared.variables.get("module")
    has_weights = isinstance(module, nn.Module) and any(True for _ in module.parameters())
    _, sets_default, later = case.setup.partition(_DEFAULT_DEVICE)
    return dict((computed or usable)[:_MAX_OUTPUTS]), bool(sets_default) and (has_weights or "rand" in later)
