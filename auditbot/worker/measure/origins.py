"""Finds where a fault begins: in one kernel, at one line, or in the function that misplaced a tensor."""

import inspect
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, takewhile
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from auditbot.protocol.error_kinds import classify, describe, lacks_cuda, without_origin
from auditbot.protocol.library_source import tracing
from auditbot.records.base import Frame
from auditbot.records.cases import Case
from auditbot.records.kinds import KINDS, Kind
from auditbot.records.measurements import Fault
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench, Prepared
from auditbot.worker.judge.numbers import is_close
from auditbot.worker.judge.shadow import BadKernel, shadowed
from auditbot.worker.literals import with_short_literals
from auditbot.worker.measure.mending import marked_kind, run_marking_errors
from auditbot.worker.tensors import flat_tensors, map_tensors, named_tensors, values_of, widened
from auditbot.worker.trace import Lineage, LiveCall, Trace

_SAMPLED_VALUES = 256
_MAX_REPEATS = 16  # of one line in one call, and of one function
_MAX_TENSORS_SHOWN = 16


def located(fault: Fault, case: Case, bench: Bench) -> Fault:
    """Add the kernel that shows a fault by itself, if one does, and the line where a wrong value begins."""
    if fault.behind:  # The search for a kernel would end at the call's first error.
        return fault
    is_named = fault.kind == "missing-op" and fault.aten_op is not None
    fault = replace(fault, in_kernel=is_named)
    can_shadow = KINDS[fault.kind].may_be_a_kernels and not fault.fallback
    if not can_shadow or not bench.device.is_healthy():
        return fault
    kernel = shadowed(case, fault.seed, bench).kernel_showing(fault.kind)
    if fault.kind == "wrong-result":
        frames = kernel.frames if kernel else first_wrong_line(case, case, CPU, fault.seed, 0, bench)
        fault = replace(fault, frames=frames, culprit=bench.source.innermost_culprit(frames))
    if not kernel:
        return fault
    fault = replace(fault, aten_op=fault.aten_op or kernel.name, in_kernel=True)
    for alone in dict.fromkeys([with_short_literals(kernel.alone), kernel.alone] if kernel.alone else []):
        if again := _shown_alone(alone, kernel, fault, bench):
            return replace(fault, alone=alone, alone_difference=again.difference)
    return fault


def _shown_alone(alone: Case, kernel: BadKernel, fault: Fault, bench: Bench) -> BadKernel | None:
    """Return the same fault as a script of the kernel alone shows it, if it does."""
    if not bench.device.is_healthy():
        return None
    try:
        bench.run(alone, CPU, fault.seed)  # Random values may be invalid, and upset the device.
    except CASE_ERRORS:
        return None
    again = shadowed(alone, fault.seed, bench).kernel_showing(fault.kind)
    return again if again and (again.name, again.error) == (kernel.name, kernel.error) else None


_Values = dict[str, list[Tensor]]  # samples of the tensors in each variable


@dataclass
class _Invocation:
    """One call of a library function: its variables before each line that ran, and its result."""

    callers: tuple[Frame, ...]
    steps: dict[tuple[int, int], _Values] = field(default_factory=dict)  # by line, and which time it ran
    result: _Values = field(default_factory=dict)


def first_wrong_line(
    case: Case, reference: Case, reference_on: str, seed: int, tolerance: float, bench: Bench
) -> tuple[Frame, ...]:
    """Return the stack at the first function that gets the same values in both runs, and returns others.

    Its line is the last that both runs reached with the same values. So where only the failing run
    takes a branch, it is the `if`.
    """
    limits = replace(bench.config.values, min_error=max(tolerance, bench.config.values.min_error))

    def agree(ours: _Values, theirs: _Values) -> bool:
        pairs = (
            pair
            for name in ours.keys() & theirs.keys()
            for pair in zip(ours[name], theirs[name], strict=False)
        )
        return all(is_close(*pair, limits) for pair in pairs)

    expected = _invocations(reference, reference_on, seed, bench)
    for (code, number), found in _invocations(case, bench.device.type, seed, bench).items():
        other = expected.get((code, number))
        if other and not agree(found.result, other.result):
            shared = (step for step in found.steps if step in other.steps)
            if alike := list(takewhile(lambda step: agree(found.steps[step], other.steps[step]), shared)):  # noqa: B023
                return (*found.callers, bench.source.frame_of(code, alike[-1][0]))
    return ()


def _invocations(
    case: Case, device_type: str, seed: int, bench: Bench
) -> dict[tuple[CodeType, int], _Invocation]:
    """Return the library's calls in the order in which they returned."""
    returned: dict[tuple[CodeType, int], _Invocation] = {}
    calls: Counter[CodeType] = Counter()

    def on_call(frame: FrameType, *_: Any) -> Any:
        if not bench.source.file_of(frame.f_code.co_filename) or calls[frame.f_code] >= _MAX_REPEATS:
            return None
        invocation, lines = _Invocation(bench.source.stack()[:-1]), Counter[int]()

        def on_event(frame: FrameType, event: str, value: Any) -> Any:
            if event == "line" and lines[frame.f_lineno] < _MAX_REPEATS:
                lines[frame.f_lineno] += 1
                variables = {name: _samples(value) for name, value in frame.f_locals.items()}
                invocation.steps[frame.f_lineno, lines[frame.f_lineno]] = variables
            elif event == "return":
                calls[frame.f_code] += 1
                invocation.result["result"] = _samples(value)
                returned[frame.f_code, calls[frame.f_code]] = invocation
            return on_event

        return on_event

    with suppress(*CASE_ERRORS), bench.on(device_type):
        prepared = Prepared(case, device_type, seed)
        with tracing(on_call):
            prepared.invoke()
    return returned


def _samples(values: Any) -> list[Tensor]:
    samples = (t.detach().flatten()[:: t.numel() // _SAMPLED_VALUES + 1] for t in flat_tensors(values))
    # Widened, since a helper may rightly pick its dtype by device.
    return [widened(sample) for sample in map(values_of, samples) if sample is not None]


def origin_of(case: Case, seed: int, is_bad: Callable[[Tensor], bool], bench: Bench) -> tuple[Frame, ...]:
    """Return the library's stack where the first bad tensor of the result began."""
    lineage = Lineage[tuple[Frame, ...]](is_bad)

    def stack_for(tensor: Tensor) -> tuple[Frame, ...]:
        return bench.source.stack_that_places() if tensor.is_cpu else bench.source.stack()

    with suppress(*CASE_ERRORS), bench.on(bench.device.type):
        with Trace(lambda call: lineage.follow(call, stack_for) if call.does_work else None):
            result = Prepared(case, bench.device.type, seed).invoke()
        return lineage.first_mark(tensor for _, tensor in named_tensors(result, "")) or ()
    return ()


def insists_on_cuda(error: BaseException, bench: Bench) -> bool:
    """Tell whether the library sent a tensor to CUDA, on a machine that has none."""
    frames = bench.source.raised_through(error)
    return bool(lacks_cuda(error) and frames) and "torch.cuda." not in frames[-1][1].source


def aten_ops_of(case: Case, bench: Bench) -> set[str]:
    """Return the names of the aten ops that a case calls on the CPU."""
    called: set[str] = set()
    with suppress(*CASE_ERRORS), Trace(lambda call: called.add(call.name)):
        bench.run(case, CPU)
    return called


def kind_by_arguments(case: Case, seed: int, bench: Bench) -> Kind | None:
    """Run a failing case again, and return the kind of error that the failing kernel's arguments show."""
    try:
        with _marking_errors(bench):
            bench.run(case, bench.device.type, seed)
    except CASE_ERRORS as error:
        return marked_kind(error)
    return None


def _marking_errors(bench: Bench) -> Trace:
    return Trace(lambda call: run_marking_errors(call, bench.device.type))


def kernel_that_falls_back(case: Case, seed: int, warning: str, bench: Bench) -> str | None:
    """Return the aten op that gives a warning, for a kernel that falls back by itself and names none."""
    names: list[str] = []

    def listen(call: LiveCall) -> None:
        with warnings.catch_warnings(record=True, action="always") as said:
            call.run()
        names.extend(call.kernel for each in said or () if without_origin(str(each.message)) in warning)

    with suppress(*CASE_ERRORS), Trace(listen):
        bench.run(case, bench.device.type, seed)
    return next(iter(names), None)


def blame_placement(case: Case, seed: int, bench: Bench) -> tuple[Frame, dict[str, str]] | None:
    """Return the culprit and where its tensors are, or None if the case itself misplaced one.

    The function that raised is often healthy, and was handed the tensor. So each function in the
    traceback is called again with its CPU arguments on the device. The first that still fails is to blame.
    """
    entered_with: dict[FrameType, dict[str, Any]] = {}  # By the time of the error, arguments may be rebound.

    def note_arguments(frame: FrameType, *_: Any) -> None:
        if bench.source.file_of(frame.f_code.co_filename):
            entered_with[frame] = dict(frame.f_locals)

    with bench.on(bench.device.type):
        try:
            with _marking_errors(bench), tracing(note_arguments):
                Prepared(case, bench.device.type, seed).invoke()
        except CASE_ERRORS as error:
            steps = bench.source.raised_through(error)
            for live, frame in reversed(steps):
                # The op itself can be blamed even if it is named like a check, or only forwards.
                is_candidate = bench.source.can_be_blamed(frame) or live is steps[0][0]
                if is_candidate and not _was_handed_it(live, entered_with[live], bench):
                    return frame, _tensor_devices(live)
    return None


def _was_handed_it(frame: FrameType, entered_with: dict[str, Any], bench: Bench) -> bool:
    code = frame.f_code
    if code.co_name.startswith("<"):
        return True  # A comprehension or a lambda: the function around it decides.
    names = inspect.getargs(code)
    # Tensors in a dict or in `self` do not count as handed over: the function should move those itself.
    given = {name: entered_with[name] for name in names.args if name != "self"}
    given |= entered_with.get(names.varkw or "", {}) | {"*": entered_with.get(names.varargs or "", ())}
    values = [value for value in given.values() if not isinstance(value, dict)]
    got_one = any(tensor.is_cpu for tensor in flat_tensors(values))
    if got_one and _passes_once_moved(frame, entered_with, bench):
        return True
    holders = [value for value in values if not flat_tensors(value)]
    return any(tensor.is_cpu for _, tensor in named_tensors(holders, "", depth=2))


def _passes_once_moved(frame: FrameType, entered_with: dict[str, Any], bench: Bench) -> bool:
    def moved(value: Any) -> Any:
        return value if isinstance(value, dict) else map_tensors(value, lambda t: t.to(bench.device.type))

    code = frame.f_code
    names = inspect.getargs(code)
    cells = tuple(CellType(entered_with.get(name)) for name in code.co_freevars)
    function = FunctionType(code, frame.f_globals, closure=cells)
    positional = [entered_with[name] for name in names.args[: code.co_argcount]]
    positional += entered_with.get(names.varargs or "", ())
    named = {name: entered_with[name] for name in names.args[code.co_argcount :]}
    named |= entered_with.get(names.varkw or "", {})
    try:
        with _marking_errors(bench):
            function(*map(moved, positional), **{name: moved(value) for name, value in named.items()})
    except CASE_ERRORS as error:
        return not is_misplacement(error, bench)
    return True


def is_misplacement(error: BaseException, bench: Bench) -> bool:
    kind = marked_kind(error) or classify(describe(error))
    if kind != "crash":
        return kind == "device-placement"
    # The error of a library's own check may not mention devices, so read the check's source.
    return any(bench.source.compares_devices(frame) for _, frame in bench.source.raised_through(error)[-1:])


def _tensor_devices(frame: FrameType) -> dict[str, str]:
    """Return where the frame's tensors are: first those on the failing line, then those left behind."""
    line = "".join((inspect.getframeinfo(frame).code_context or [])[:1])
    tensors = [pair for name, value in frame.f_locals.items() for pair in named_tensors(value, name, depth=3)]
    tensors.sort(key=lambda pair: (pair[0] not in line, not (pair[0].startswith("self.") and pair[1].is_cpu)))
    return {name: tensor.device.type for name, tensor in islice(tensors, _MAX_TENSORS_SHOWN)}
