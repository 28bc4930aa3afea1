"""One aten call by itself: captured as data, written as a case that needs only torch, and replayed.

The case has the layout and values of each operand. A replay runs these same lines, so a
reproducer cannot differ from what was judged.
"""

import base64
import functools
import itertools
import keyword
import math
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from auditbot.protocol import error_kinds
from auditbot.protocol.messages import CallJob, Replay, Running, WriteCall, answer_to, unknown
from auditbot.records.cases import Case, Placement, Shape
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import Fault, Measurement
from auditbot.records.replays import VALUES, Argument, AtenCall, Constant, Layout, Number, Operand, Stored
from auditbot.records.verdicts import Reason
from auditbot.worker import aten
from auditbot.worker.bench import CPU, Bench, Prepared, Refused
from auditbot.worker.judge.kernels import KernelRun, judge_kernel
from auditbot.worker.judge.numbers import explain
from auditbot.worker.literals import Unwritable, bounds_of, numbers_source, random_within
from auditbot.worker.tensors import map_tensors

_MAX_LITERAL_VALUES = 128
# Fills the gaps in a rebuilt view's storage, so that a kernel that reads them gives wrong values.
# Among integers the filler is 0, which is a valid index.
_FLOAT_FILLER = 7

Read = Callable[[Stored], Tensor]  # gives a whole storage
Spell = Callable[[Tensor], str]  # gives an expression for a contiguous copy of a tensor

# In a sweep, a storage up to this size keeps its values. A larger one gets random ones in its range.
_KEPT_ELEMENTS = 128
_IDENTITY = ("op", "call", "call_id", "shape", "setting")  # what a kernel's case keeps of the op's case


def literal(tensor: Tensor) -> str:
    """Return an expression with a tensor's exact values. Those of a large one are compressed."""
    if not tensor.numel():
        return f"torch.empty({tuple(tensor.shape)}, dtype={tensor.dtype})"
    if tensor.numel() <= _MAX_LITERAL_VALUES:
        return f"torch.tensor({numbers_source(tensor.tolist())}, dtype={tensor.dtype})"
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten())
    packed = base64.b64encode(zlib.compress(flat.view(torch.uint8).numpy().tobytes())).decode()
    data = f'bytearray(zlib.decompress(base64.b64decode("{packed}")))'
    return f"torch.frombuffer({data}, dtype={tensor.dtype}).reshape({tuple(tensor.shape)})"


def script_of(calls: Sequence[AtenCall], read: Read, spell: Spell = literal) -> Case:
    """Return the last call as a case, which makes the others first. The operands are x0, x1 and so on."""
    *earlier, call = calls
    lines = []
    for other in earlier:
        lines += [*_setup(other, read, spell), f"{_invocation(other)}  # an earlier call", ""]
    setup = "\n".join([*lines, *_setup(call, read, spell)])
    return Case(
        op=call.kernel,
        placement=Placement.KERNEL,
        shape=Shape.BASE,
        imports="import base64, zlib\nimport torch" if "zlib.decompress" in setup else "import torch",
        setup=setup,
        invocation=_invocation(call),
    )


def argument_sources(call: AtenCall) -> dict[str, str]:
    numbers = itertools.count()

    def source(value: Argument) -> str:
        match value:
            case tuple():
                return f"[{', '.join(map(source, value))}]"
            case Operand():
                return f"x{next(numbers)}"
            case Number():
                return numbers_source(complex(value.text) if value.is_complex else float(value.text))
            case Constant():
                return "device" if value.name == "device" else str(constant(value.name))
        return repr(value)

    return {name: source(value) for name, value in call.arguments.items()}


def constant(name: str) -> Any:
    value = getattr(torch, name, None)
    if not isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        raise Refused(f"this torch has no {name}")
    return value


def _invocation(call: AtenCall) -> str:
    first = aten.argument_names(aten.resolve(call))[:1]

    def passed(index: int, name: str, source: str) -> str:
        if index == 0 and name in first:
            return source
        return f'**{{"{name}": {source}}}' if keyword.iskeyword(name) else f"{name}={source}"

    arguments = (passed(index, *pair) for index, pair in enumerate(argument_sources(call).items()))
    return f"torch.ops.aten.{call.name}.{call.overload}({', '.join(arguments)})"


def _setup(call: AtenCall, read: Read, spell: Spell) -> list[str]:
    """Move whole storages and view them there: moving a view would close its gaps and lose its offset."""
    lines: list[str] = []
    storages: dict[object, str] = {}
    identities = [_storage_identity(operand, index) for index, operand in enumerate(call.operands)]
    for index, (operand, identity) in enumerate(zip(call.operands, identities, strict=True)):
        layout, move = operand.layout, "" if operand.on_cpu else ".to(device)"
        if layout.is_plain and identities.count(identity) == 1:
            lines.append(f"x{index} = {_values(operand, layout.shape, read, spell)}{move}")
            continue
        as_view = f".as_strided({layout.shape}, {layout.strides}, {layout.offset})"
        if identity not in storages:
            name, size, dtype = f"storage{index}", layout.storage_size, constant(operand.dtype)
            storages[identity] = name
            if not operand.stored:
                lines.append(f"{name} = {_values(operand, (size,), read, spell)}{move}")
            elif not operand.rebuilt:
                lines.append(f"{name} = {spell(read(operand.stored).to(dtype))}{move}")
            else:
                filler = _FLOAT_FILLER if dtype.is_floating_point else 0
                lines += [
                    f"{name} = torch.full(({size},), {filler}, dtype={dtype})",
                    f"{name}[torch.arange({size}){as_view}] = {_values(operand, layout.shape, read, spell)}",
                    *([f"{name} = {name}{move}"] if move else []),
                ]
        lines.append(f"x{index} = {storages[identity]}{as_view}")
    return lines


def _storage_identity(operand: Operand, index: int) -> object:
    """Return a key that operands with one storage share. An empty storage has no position of its own."""
    is_shared = not operand.rebuilt and operand.layout.storage_size
    return (operand.stored.position, operand.dtype) if operand.stored and is_shared else index


def _values(operand: Operand, shape: tuple[int, ...], read: Read, spell: Spell) -> str:
    """Return a contiguous tensor of that shape: random, or the recorded view cut or repeated to fit."""
    dtype = constant(operand.dtype)
    if not math.prod(shape):
        return literal(torch.empty(shape, dtype=dtype))
    if not operand.stored:
        # The library may have changed the default dtype in this process, but not in a reproducer's.
        is_default = dtype == torch.float32 == torch.get_default_dtype()
        cast = f".to({dtype})" if not is_default and (dtype.is_floating_point or dtype.is_complex) else ""
        return random_within(operand.bounds, dtype, [*map(str, shape)] or ["()"]) + cast
    recorded = operand.stored.layout
    view = read(operand.stored).as_strided(recorded.shape, recorded.strides, recorded.offset)
    tile = view[tuple(map(slice, shape))].to(dtype)
    if tile.shape == shape:
        return spell(tile)
    repeats = [math.ceil(size / max(have, 1)) for size, have in zip(shape, tile.shape, strict=True)]
    return f"{spell(tile)}.repeat({repeats})[{', '.join(f':{size}' for size in shape)}].contiguous()"


def captured(op: Any, arguments: dict[str, Any], operand_of: Callable[[Tensor], Operand]) -> AtenCall:
    """Return a live call as data, or raise Unwritable. `operand_of` decides where values are kept."""

    def described(value: Any) -> Any:
        match value:
            case None | bool() | int() | str():
                return value
            case float() | complex():
                return Number(repr(value), isinstance(value, complex))
            case list() | tuple() if not any(isinstance(item, list | tuple) for item in value):
                return tuple(map(described, value))
            case torch.Generator():
                return None
            case torch.device() if value.type != "meta":
                return Constant("device")
            case torch.dtype() | torch.memory_format() | torch.strided:
                return Constant(_torch_name(value))
            case Tensor() if _is_dense(value):
                return operand_of(value)
        raise Unwritable("an argument that is no dense tensor or plain value")

    described_arguments = {name: described(value) for name, value in arguments.items()}
    return AtenCall(aten.short_name(op), aten.overload_name(op), described_arguments)


def stored_operand(tensor: Tensor, file: str, position: int) -> Operand:
    """Return a tensor as a view of a whole storage that is kept at that place."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    layout = Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), size)
    dtype = _torch_name(tensor.dtype)
    return Operand(dtype, layout, Stored(file, position, dtype, layout))


def kernel_case(within: Case, op: Any, arguments: dict[str, Any]) -> Case | None:
    """Return one of a case's aten calls as a case that needs only torch, if it can be written."""
    storages: dict[int, Tensor] = {}  # by address

    def operand_of(tensor: Tensor) -> Operand:
        address = tensor.untyped_storage().data_ptr()
        operand = replace(stored_operand(tensor, "memory", address), on_cpu=tensor.is_cpu)
        if (size := operand.layout.storage_size) > _KEPT_ELEMENTS:
            return replace(operand, stored=None, bounds=bounds_of(tensor.cpu()))
        storages[address] = tensor.detach().as_strided((size,), (1,), 0).cpu()
        return operand

    try:
        case = script_of([captured(op, arguments, operand_of)], lambda stored: storages[stored.position])
    except Unwritable:
        return None
    return replace(case, **{name: getattr(within, name) for name in _IDENTITY})


def _torch_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def _is_dense(tensor: Tensor) -> bool:
    """Tell whether a tensor's values are just the bytes of its storage."""
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or is_lazy)


def read_storage(folder: Path, stored: Stored) -> Tensor:
    dtype = constant(stored.dtype)
    size = stored.layout.storage_size * dtype.itemsize
    with (folder / f"{stored.file}{VALUES}").open("rb") as file:
        file.seek(stored.position)
        data = bytearray(file.read(size))
    if len(data) < size:
        raise Refused("its recorded values are cut short")
    return torch.frombuffer(data, dtype=dtype) if size else torch.empty(0, dtype=dtype)


def recorded_case(job: CallJob) -> Case:
    """Return a recorded call as a script that holds its values."""
    before = job.before if isinstance(job, WriteCall) else ()
    return script_of([*before, job.call], functools.partial(read_storage, Path(job.folder)))


def replay_job(job: Replay, bench: Bench) -> Measurement:
    """Run a recorded call on the CPU and then on the device, and compare them."""
    values: list[Tensor] = []

    def by_reference(tensor: Tensor) -> str:
        """Writing megabytes out as text, only to parse them again, would be most of a replay's time."""
        values.append(tensor)
        return f"values[{len(values) - 1}].clone(memory_format=torch.contiguous_format)"

    read = functools.partial(read_storage, Path(job.folder))
    case = job.script or script_of([job.call], read, by_reference)

    def run(device_type: str) -> KernelRun:
        with bench.on(device_type):
            prepared = Prepared(case, device_type, 0, values=values)
            operands = [prepared.variables[f"x{index}"] for index in range(len(job.call.operands))]
            return KernelRun(*map_tensors((prepared.invoke(), operands), Tensor.cpu))

    try:
        cpu = run(CPU)
    except Exception as error:
        return unknown(job, Reason.FAILS_ON_CPU, error_kinds.first_line(error))
    ran = replace(answer_to(job), on_device=True)
    with bench.catching_fallbacks() as fallbacks:
        try:
            device = run(bench.device.type)
        except Exception as error:
            return _after_error(job, ran, error)
    faults = [
        Fault(kind="missing-op", error=warning, aten_op=error_kinds.named_kernel(warning), fallback=True)
        for warning in fallbacks.values()
    ]
    bench.announce(Running(CPU, None))
    untouched = Prepared(case, CPU, 0, values=values).variables
    arguments = {name: eval(source, untouched) for name, source in argument_sources(job.call).items()}
    verdict = judge_kernel(aten.resolve(job.call), arguments, cpu, device, bench.config.values)
    if verdict.wrong:
        faults.append(Fault(kind="wrong-result", error=explain(verdict.wrong), difference=verdict.wrong))
    return ran.with_faults(faults, verdict.unknown)


def _after_error(job: Replay, ran: Measurement, error: Exception) -> Measurement:
    text = error_kinds.describe(error)
    kind = error_kinds.classify_error(error)
    if isinstance(kind, Reason):
        return unknown(job, kind, error_kinds.first_line(error))
    # The suite ran on the CPU, so the library may place or cast this call otherwise on a device.
    if not KINDS[kind].may_be_a_kernels:
        return unknown(job, Reason.OTHER, f"{kind}: {error_kinds.first_line(error)}")
    named = error_kinds.named_kernel(text) if kind == "missing-op" else None
    return ran.with_faults([Fault(kind=kind, error=text, aten_op=named)])
