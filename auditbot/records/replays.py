"""One aten call as plain data, and what a replay adds to a run, to its journal and to a finding."""

import math
from collections.abc import Callable
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from auditbot.records.base import Code, Frame, Record

Name = Annotated[str, Meta(pattern=r"\A[A-Za-z_]\w*\Z")]
Size = Annotated[int, Meta(ge=0)]

# The endings of the three files that each pytest process records into.
CALLS, VALUES, TALLY = ".calls.jsonl", ".values", ".tally.json"

_NAMED_OPERANDS = 6  # A list of tensors can be hundreds long.


class Layout(Record, array_like=True):
    """How a tensor views its storage. Sizes and offsets are in elements, not bytes."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size
    storage_size: Size

    @classmethod
    def plain(cls, shape: tuple[int, ...]) -> "Layout":
        strides = tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))
        return cls(shape, strides, 0, math.prod(shape))

    @property
    def is_plain(self) -> bool:
        return self == Layout.plain(self.shape)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class Stored(Record, array_like=True):
    """Where a whole storage was saved, and how the recorded tensor viewed it."""

    file: Name
    position: Size
    dtype: Name
    layout: Layout


class Operand(Record, tag=True, omit_defaults=True):
    dtype: Name
    layout: Layout
    stored: Stored | None  # None stands for random values
    # True once its layout was changed. It then has a storage of its own, which holds the
    # recorded values, cut or repeated to the new shape.
    rebuilt: bool = False
    on_cpu: bool = False
    bounds: tuple[float, float] = (0, 1)  # of random values

    def laid_out(self, layout: Layout) -> "Operand":
        return self if layout == self.layout else replace(self, layout=layout, rebuilt=True)

    def describe(self) -> str:
        at = self.layout
        view = f" (strides {list(at.strides)}, offset {at.offset} of {at.storage_size})"
        place = " on the CPU" if self.on_cpu else ""
        return f"{self.dtype}{list(at.shape)}{'' if at.is_plain else view}{place}"


class Number(Record, tag=True, omit_defaults=True):
    """A float or a complex number. It is text, since JSON has neither infinity nor NaN."""

    text: str
    is_complex: bool = False


class Constant(Record, tag=True):
    name: Name  # under `torch`: a dtype, a layout, a memory format, or "device" for the one in use


Item = bool | int | str | Number | Constant | Operand | None
Argument = Item | tuple[Item, ...]


class AtenCall(Record):
    name: Name  # "sum"
    overload: Name  # "dim_IntList"
    arguments: dict[Name, Argument]  # as passed, by their names in the schema

    @property
    def kernel(self) -> str:
        return f"aten::{self.name}"

    @property
    def items(self) -> list[tuple[str, Item]]:
        """Return each argument, or each element of one that is a list, with the argument's name."""
        return [
            (name, item)
            for name, value in self.arguments.items()
            for item in (value if isinstance(value, tuple) else (value,))
        ]

    @property
    def operands(self) -> list[Operand]:
        return [item for _, item in self.items if isinstance(item, Operand)]

    @property
    def elements(self) -> int:
        return max((operand.layout.elements for operand in self.operands), default=0)

    @property
    def shapes(self) -> str:
        """Return what names a call from one run to the next, whatever random scalars it has."""
        shapes = (str(list(operand.layout.shape)) for operand in self.operands[:_NAMED_OPERANDS])
        return f"{self.name}.{self.overload}({', '.join(shapes)})"

    def with_items(self, change: Callable[[str, Item], Item]) -> "AtenCall":
        arguments: dict[str, Argument] = {
            name: tuple(change(name, item) for item in value)
            if isinstance(value, tuple)
            else change(name, value)
            for name, value in self.arguments.items()
        }
        return replace(self, arguments=arguments)

    def with_operands(self, operands: list[Operand]) -> "AtenCall":
        new = iter(operands)
        return self.with_items(lambda _, item: next(new) if isinstance(item, Operand) else item)

    def describe(self) -> str:
        return f"{self.name}({', '.join(f'{name}={_text(value)}' for name, value in self.arguments.items())})"


class RecordedCall(Record, omit_defaults=True):
    """The first call that a suite made with a given overload, scalars and layouts (its signature)."""

    signature: str
    call: AtenCall
    test: str
    backward: bool = False
    frames: tuple[Frame, ...] = ()  # the library's outermost and innermost


def _text(value: Argument) -> str:
    match value:
        case tuple():
            return f"[{', '.join(map(_text, value))}]"
        case Operand():
            return value.describe()
        case Number():
            return value.text
        case Constant():
            return value.name
    return repr(value)


# Starts the subject of a kernel that no public op of the library was seen to call.
KERNEL_SUBJECT = "torch.ops.aten."


class ReplayVariant(Code):
    """How a replayed call differs from the recorded one."""

    AS_RECORDED = "as recorded"
    IN_FLOAT32 = "in float32"
    TRANSPOSED = "transposed"
    WITH_GAPS = "with gaps"
    WITH_OFFSET = "with an offset"
    CHANNELS_LAST_OFFSET = "channels_last with an offset"
    CHANNELS_LAST_SLICE = "channels_last with a slice of channels"
    SLICED_FROM_LARGE = "sliced from a large tensor"
    CPU_SCALAR = "with a scalar on the CPU"
    MANY_ELEMENTS = "past 2^13 elements"
    LONG_DIM = "past 2^15 in one dim"
    LARGE_PLANE = "past 2^16 in the last two dims"
    ENLARGED_TO_TIME = "past 2^18 elements"
    SHRINKING = "shrinking"  # a step on the way to a small reproducer


class Tally(Record, kw_only=True):
    """What one pytest process has recorded so far."""

    collected: int = 0
    tests: int = 0
    failed: int = 0
    calls: int = 0
    left_out: dict[str, int] = {}  # signatures, by reason
    uncounted_calls: int = 0  # calls with a new signature after replay.max_signatures was reached
    library_root: str | None = None


class ReplayTotals(Record, kw_only=True):
    partial: bool  # the suite did not run to its end
    tally: Tally
    signatures: int  # distinct calls that were recorded
    overloads: int
    float64: int  # signatures that use float64, and are replayed in float32
    outcomes: dict[str, int] = {}  # how many signatures had each outcome
    variants: int = 0  # how many variants ran on the device


class Replayed(Record, array_like=True):
    """Which recorded call, in which variant, a journal line is about."""

    signature: str
    variant: ReplayVariant
    shapes: str  # "mm.default([24, 4], [4, 3])"


class ReplayEvidence(Record, kw_only=True):
    variant: ReplayVariant  # AS_RECORDED if the suite really makes the failing call
    test: str
    frame: Frame | None  # the library line that made it
    backward: bool
    recorded: str  # the call that the suite made
    smallest: str  # the call in the reproducer
    neighbour: str | None = None  # a similar call that passes
    order_dependent: bool = False  # it fails only after the earlier calls in the reproducer
    signatures: int = 1  # how many recorded calls showed the finding
