"""Calls that the suite did not make, but that lie next to one that it did."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from auditbot.protocol import aten_facts
from auditbot.records.calls import AtenCall, Constant, Item, Layout, Operand
from auditbot.records.replays import Variant

_NARROWER = {"float64": "float32", "complex128": "complex64"}
_MAX_ELEMENTS = 2**20
_OFFSET = 64
_LARGE_DIM = 2**15 + 1
# A layer's own tensors, whose sizes follow its channels and not its input.
_PARAMETERS = ("weight", "bias", "running_mean", "running_var")


def narrowed(call: AtenCall) -> AtenCall:
    """Return the call without float64, which MPS lacks. Gradient checks make most backward calls in it."""

    def narrow(_: str, item: Item) -> Item:
        if isinstance(item, Operand) and item.dtype in _NARROWER:
            return replace(item, dtype=_NARROWER[item.dtype])
        return Constant(_NARROWER.get(item.name, item.name)) if isinstance(item, Constant) else item

    return call.with_items(narrow)


def variants(call: AtenCall) -> Iterator[tuple[Variant, AtenCall]]:
    if not call.operands or not all(operand.layout.elements for operand in call.operands):
        return
    made = {name: _with_layouts(call, layout_for) for name, layout_for in _LAYOUTS.items()}
    made[Variant.CPU_SCALAR] = _with_cpu_scalars(call)
    made[Variant.MANY_ELEMENTS] = with_batch_past(call, 2**13)
    made[Variant.LONG_DIM] = _grown(call, {-1: _LARGE_DIM})
    made[Variant.LARGE_PLANE] = _grown(call, {-1: 257, -2: 257})
    for name, variant in made.items():
        if variant != call and _fits(variant):
            yield name, variant


def varied_sample(calls: Sequence[AtenCall], count: int) -> list[int]:
    """Return the places of a few calls of one overload that differ in kind, small ones first."""
    by_kind: dict[str, list[int]] = {}
    for index in sorted(range(len(calls)), key=lambda index: _smallness(calls[index])):
        kind = [_kind_of(item) for _, item in calls[index].items]
        by_kind.setdefault(repr(kind), []).append(index)
    in_turns = itertools.chain.from_iterable(itertools.zip_longest(*by_kind.values()))
    return [index for index in in_turns if index is not None][:count]


def _smallness(call: AtenCall) -> tuple[bool, int, str]:
    # Calls of under 8 values come last, since their layout can hardly be varied.
    return call.elements < 8, call.elements, call.shapes


def _kind_of(item: Item) -> object:
    if isinstance(item, Operand):
        return item.dtype, len(item.layout.shape)
    return item < 0 if type(item) is int else item if isinstance(item, bool | str | Constant) else type(item)


def _fits(call: AtenCall) -> bool:
    return all(max(o.layout.storage_size, o.layout.elements) <= _MAX_ELEMENTS for o in call.operands)


def _with_layouts(call: AtenCall, layout_for: Callable[[tuple[int, ...]], Layout | None]) -> AtenCall:
    # A backward kernel takes the gradient and the input, and then tensors that the forward kernel saved.
    # No user chooses the layout of those, so they are not varied.
    free = 2 if aten_facts.is_backward(call.name) else len(call.operands)
    varied = [o.laid_out(layout_for(o.layout.shape) or o.layout) for o in call.operands[:free]]
    return call.with_operands([*varied, *call.operands[free:]])


def _in_order(shape: tuple[int, ...], order: Sequence[int]) -> tuple[int, ...]:
    """Return the strides of a dense tensor whose dims lie in this order, outermost first."""
    strides = Layout.plain(tuple(shape[dim] for dim in order)).strides
    return tuple(strides[order.index(dim)] for dim in range(len(shape)))


def _transposed(shape: tuple[int, ...]) -> Layout | None:
    if (rank := len(shape)) < 2:
        return None
    return Layout(shape, _in_order(shape, [*range(rank - 2), rank - 1, rank - 2]), 0, math.prod(shape))


def _stepped(shape: tuple[int, ...]) -> Layout:
    return Layout(shape, tuple(2 * stride for stride in Layout.plain(shape).strides), 0, 2 * math.prod(shape))


def _offset(shape: tuple[int, ...]) -> Layout:
    return Layout(shape, Layout.plain(shape).strides, _OFFSET, _OFFSET + math.prod(shape))


def _channels_last(shape: tuple[int, ...], *, sliced_off: int, offset: int) -> Layout | None:
    if len(shape) not in (4, 5):
        return None
    whole = (shape[0], shape[1] + sliced_off, *shape[2:])
    return Layout(shape, _in_order(whole, [0, *range(2, len(shape)), 1]), offset, offset + math.prod(whole))


def _rows_of_a_large_tensor(shape: tuple[int, ...]) -> Layout | None:
    if not shape:
        return None
    strides = Layout.plain(shape).strides
    size = max(_LARGE_DIM * shape[-1], strides[0] + math.prod(shape))
    return Layout(shape, strides, strides[0], size)


_LAYOUTS: dict[Variant, Callable[[tuple[int, ...]], Layout | None]] = {
    Variant.TRANSPOSED: _transposed,
    Variant.WITH_GAPS: _stepped,
    Variant.WITH_OFFSET: _offset,
    Variant.CHANNELS_LAST_OFFSET: lambda shape: _channels_last(shape, sliced_off=0, offset=_OFFSET),
    Variant.CHANNELS_LAST_SLICE: lambda shape: _channels_last(shape, sliced_off=1, offset=1),
    Variant.SLICED_FROM_LARGE: _rows_of_a_large_tensor,
}


def _with_cpu_scalars(call: AtenCall) -> AtenCall:
    """Leave the 0-dim operands on the CPU. A recording cannot show which ones a library would not move."""
    first, *others = call.operands
    moved = [o if o.layout.shape else replace(o.laid_out(_offset(())), on_cpu=True) for o in others]
    return call.with_operands([first, *moved])


def can_be_resized(call: AtenCall) -> bool:
    """Some kernels trust their caller about sizes, so the CPU would accept a resized call that is invalid."""
    trusts_sizes = aten_facts.is_backward(call.name) or call.name in aten_facts.TRUST_SIZES
    return bool(call.operands) and not trusts_sizes


def with_batch_past(call: AtenCall, elements: int) -> AtenCall:
    shape = call.operands[0].layout.shape if call.operands else ()
    if not shape or not math.prod(shape):
        return call
    grown = _grown(call, {-len(shape): elements // math.prod(shape[1:]) + 1})
    return grown if _fits(grown) else call


def _grown(call: AtenCall, sizes: dict[int, int]) -> AtenCall:
    """Grow dims of the first operand, counted from the last, and those that line up with them."""
    shape = call.operands[0].layout.shape
    if not can_be_resized(call) or len(shape) < -min(sizes) or call.name in aten_facts.GROW_WITH_THE_SQUARE:
        return call
    has_parameters = any(name in _PARAMETERS for name in call.arguments)
    if has_parameters and 1 - len(shape) in sizes:
        return call  # That dim holds the channels.

    def grow(name: str, item: Item) -> Item:
        if not isinstance(item, Operand) or name in (*_PARAMETERS, "indices"):
            return item
        own = item.layout.shape
        new = tuple(
            max(size, sizes[dim]) if dim in sizes and size == shape[dim] else size
            for dim, size in enumerate(own, -len(own))
        )
        return item if new == own else item.laid_out(Layout.plain(new))

    return call.with_items(grow)
