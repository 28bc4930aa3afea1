"""Writes a pytest file that fails while a fault stands, and runs it."""

import re
import textwrap
from contextlib import suppress

import torch
from msgspec.structs import replace
from torch import Tensor

from auditbot.protocol.error_kinds import describe
from auditbot.protocol.messages import WriteTest
from auditbot.records.base import error_gist
from auditbot.records.cases import Case, Placement, Setting
from auditbot.records.explanations import RegressionTest
from auditbot.records.measurements import Fault
from auditbot.records.verdicts import PASS
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench, Refused
from auditbot.worker.judge.outputs import judge_edit, unsteady_parts
from auditbot.worker.judge.results import Part, is_private, result_of
from auditbot.worker.literals import with_short_literals, wrapped
from auditbot.worker.settings.lines import Lines
from auditbot.worker.settings.trial import RULES

# The only lines that need pytest. A worker runs the file without them.
_IMPORT = "import pytest\n"
_SKIP = (
    'pytestmark = pytest.mark.skipif(not getattr(torch, device).is_available(), reason=f"needs {device}")\n'
)
_HAS_GRADIENTS = """\
gradients = [gradient for gradient in result if gradient is not None]
assert gradients and all(gradient.isfinite().all() for gradient in gradients)"""
_MAX_PARTS = 3


def write_test(job: WriteTest, bench: Bench) -> RegressionTest:
    fault = job.fault
    case = fault.case or job.case
    reference, is_half = fault.reference or case, False
    if job.setting and not fault.assertion:
        variants = RULES[job.case.setting].variants(Lines.of(job.setting.case), job.setting, bench)
        variant = next(each for each in variants if each.write(each.plain) == case)
        reference, is_half = variant.write_reference(variant.plain), variant.dtype != torch.float32
    if case.setting == Setting.BACKWARD and reference == case and fault.on_cpu_too and not fault.assertion:
        fault = replace(fault, assertion=_HAS_GRADIENTS)  # No device gives gradients to compare with.
    source, _ = _source(case, reference, fault, is_half, bench)
    shorter = with_short_literals(case)
    # A tolerance holds only for the values that gave it.
    if shorter != case and not fault.difference and not fault.fatal:
        with suppress(*CASE_ERRORS):
            short_source, are_finite = _source(shorter, with_short_literals(reference), fault, is_half, bench)
            failure = are_finite and _failure_of(short_source, bench)
            if failure and error_gist(failure) == error_gist(_failure_of(source, bench)):
                source, case = short_source, shorter
    return RegressionTest(source, replace(case, setup=wrapped(case.setup)))


def run_test(test: RegressionTest, bench: Bench) -> RegressionTest:
    return replace(test, failure=_failure_of(test.source, bench))


def _failure_of(source: str, bench: Bench) -> str:
    """Run a test file on the device. Return its error, or nothing if it passes."""
    names: dict[str, object] = {}
    try:
        with bench.on(bench.device.type):
            exec(compile(source.removeprefix(_IMPORT).replace(_SKIP, ""), "<test>", "exec"), names)
            [test] = (value for name, value in names.items() if name.startswith("test_") and callable(value))
            test()
    except Exception as error:
        return describe(error)
    return ""


def _source(case: Case, reference: Case, fault: Fault, is_half: bool, bench: Bench) -> tuple[str, bool]:
    """Return the file, and whether the values that it expects are finite."""
    returned, checks, are_finite = "result", [fault.assertion or ""], True
    if (wrong := fault.difference) and not fault.assertion:
        returned = wrong.output
        checks = [wrapped(wrong.assertion("result.cpu()" if wrong.is_tensor else "result", "expected"))]
    elif not fault.assertion:
        parts = _parts_to_check(reference, fault.seed, bench)
        has_own_values = is_half or _draws_on_the_device(case, bench)
        places = [f"[{index}]" for index in range(len(parts))] if len(parts) > 1 else [""]
        pairs = zip(places, parts.values(), strict=True)
        checks = [line for place, part in pairs for line in _checks(place, part, case, has_own_values)]
        returned, are_finite = ", ".join(parts), all(part.is_finite for part in parts.values())

    name = f"test_{re.sub(r'[^a-z0-9]+', '_', case.op.rpartition('.')[2].lower())}()"
    runs = {"run": case} | ({} if reference == case else {"run_plainly": reference})
    functions = [
        _block(f"def {run}(device)", _lines(each, fault), f"return {returned}") for run, each in runs.items()
    ]
    both = f"""result, expected = run(device), {[*runs][-1]}({"device" if fault.assertion else '"cpu"'})"""
    if fault.assertion and not fault.reference:
        functions, both = [], _lines(case, fault)
    body = "\n\n\n".join([*functions, _block(f"def {name}", both, *checks)])
    return f'{_IMPORT}{case.imports}\n\ndevice = "{bench.device.type}"\n{_SKIP}\n\n{body}\n', are_finite


def _block(head: str, *lines: str) -> str:
    return f"{head}:\n" + textwrap.indent("\n".join(lines), "    ")


def _lines(case: Case, fault: Fault) -> str:
    lines = f"torch.manual_seed({fault.seed})\n" + f"{wrapped(case.setup)}\n{case.statement()}".strip()
    if case.placement != Placement.DEFAULT_DEVICE:
        return lines
    return f"{_block('try', lines)}\n{_block('finally', 'torch.set_default_device(None)')}"


def _parts_to_check(case: Case, seed: int, bench: Bench) -> dict[str, Part]:
    """Return a few parts of the right result, each under its expression. Raise Refused if none is fit."""
    result = result_of(case, CPU, seed, bench)
    unsteady = unsteady_parts(result, case, seed, bench)

    def numbers_in(parts: dict[str, Part]) -> dict[str, Part]:
        return {
            name: part
            for name, part in parts.items()
            if isinstance(part.value, Tensor) and part.value.numel()
        }

    written = numbers_in({name: part for name, part in result.written.items() if not is_private(name)})
    texts = {name: part for name, part in result.returned.items() if part.type in ("str", "set")}
    choices = [numbers_in(result.returned), written, texts]
    if next(iter(result.returned.values())).type == case.op.rpartition(".")[2]:
        choices.insert(0, written)  # A method that returns its object computed only what it wrote.
    for parts in choices:
        if names := [name for name in parts if name not in unsteady]:
            # A generator gives its items only once.
            most = 1 if any("list(" in name for name in names) else _MAX_PARTS
            return {name: parts[name] for name in names[:most]}
    raise Refused("the call gives nothing that a test could compare")


def _draws_on_the_device(case: Case, bench: Bench) -> bool:
    """Under a default device, a module that depends on the seed is built from other random numbers."""
    if case.random or case.placement != Placement.DEFAULT_DEVICE:
        return case.random
    built = (result_of(replace(case, invocation="module"), CPU, seed, bench) for seed in (0, 1))
    return judge_edit(next(built), next(built))[0] != PASS


def _checks(place: str, part: Part, case: Case, has_own_values: bool) -> list[str]:
    """Where a right result has other values than the CPU's, its form is compared."""
    found, expected = f"result{place}", f"expected{place}"
    if not isinstance(part.value, Tensor):
        return [f"assert {found} == {expected}"]
    if not part.is_tensor:
        found, expected = f"torch.tensor({found})", f"torch.tensor({expected})"
    if has_own_values:
        form = ".dim()" if case.random else ".shape"
        is_finite = [f"assert {found}.isfinite().all()"] if part.is_finite else []
        return [f"assert {found}{form} == {expected}{form}", *is_finite]
    scale = float(part.value.abs().max()) if part.is_finite and part.value.is_floating_point() else 1
    options = f"rtol=1e-3, atol={1e-3 * (scale or 1):.1g}" + ("" if part.is_finite else ", equal_nan=True")
    options += ", check_dtype=False" * (part.is_tensor and part.value.dtype == torch.float64)  # MPS has none.
    return [wrapped(f"torch.testing.assert_close({found}{'.cpu()' * part.is_tensor}, {expected}, {options})")]
