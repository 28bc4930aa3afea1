"""The calls that replay derives from a recorded one: variants to try, and smaller forms of a failure."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from auditbot.protocol import aten_facts
from auditbot.records.base import Outcome
from auditbot.records.replays import AtenCall, Constant, Item, Layout, Operand, ReplayVariant

_NARROWER = {"float64": "float32", "complex128": "complex64"}
_MAX_ELEMENTS = 2**20  # of an operand in a variant
_OFFSET = 64
_LARGE_DIM = 2**15 + 1
# A layer's own tensors, whose sizes follow its channels and not its input.
_PARAMETERS = ("weight", "bias", "running_mean", "running_var")
_FEW_VALUES = 16  # An operand with no more than these is short enough to write out.

# Runs a call. It gives "fail" only for the failure that is being shrunk, and "unknown" for any other.
Try = Callable[[AtenCall], Outcome]
Axis = list[tuple[int, int]]  # the operands and dims that must keep one size


def narrowed(call: AtenCall) -> AtenCall:
    """Return the call without float64, which MPS lacks. Gradient checks make most backward calls in it."""

    def narrow(_: str, item: Item) -> Item:
        if isinstance(item, Operand) and item.dtype in _NARROWER:
            return replace(item, dtype=_NARROWER[item.dtype])
        return Constant(_NARROWER.get(item.name, item.name)) if isinstance(item, Constant) else item

    return call.with_items(narrow)


def variants(call: AtenCall) -> Iterator[tuple[ReplayVariant, AtenCall]]:
    if not call.operands or not all(operand.layout.elements for operand in call.operands):
        return
    made = {name: _with_layouts(call, layout_for) for name, layout_for in _LAYOUTS.items()}
    made[ReplayVariant.CPU_SCALAR] = _with_cpu_scalars(call)
    made[ReplayVariant.MANY_ELEMENTS] = with_batch_past(call, 2**13)
    made[ReplayVariant.LONG_DIM] = _grown(call, {-1: _LARGE_DIM})
    made[ReplayVariant.LARGE_PLANE] = _grown(call, {-1: 257, -2: 257})
    for name, variant in made.items():
        if variant != call and _fits(variant):
            yield name, variant


def varied_sample(calls: Sequence[AtenCall], count: int) -> list[int]:
    """Return the indices of some calls of one overload that differ in dtypes, ranks or flags."""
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


_LAYOUTS: dict[ReplayVariant, Callable[[tuple[int, ...]], Layout | None]] = {
    ReplayVariant.TRANSPOSED: _transposed,
    ReplayVariant.WITH_GAPS: _stepped,
    ReplayVariant.WITH_OFFSET: _offset,
    ReplayVariant.CHANNELS_LAST_OFFSET: lambda shape: _channels_last(shape, sliced_off=0, offset=_OFFSET),
    ReplayVariant.CHANNELS_LAST_SLICE: lambda shape: _channels_last(shape, sliced_off=1, offset=1),
    ReplayVariant.SLICED_FROM_LARGE: _rows_of_a_large_tensor,
}


def _with_cpu_scalars(call: AtenCall) -> AtenCall:
    """Leave the 0-dim operands on the CPU. A recording cannot show which ones a library would not move."""
    first, *others = call.operands
    moved = [o if o.layout.shape else replace(o.laid_out(_offset(())), on_cpu=True) for o in others]
    return call.with_operands([first, *moved])


def _can_be_resized(call: AtenCall) -> bool:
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
    if not _can_be_resized(call) or len(shape) < -min(sizes) or call.name in aten_facts.GROW_WITH_THE_SQUARE:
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


def shrink(call: AtenCall, attempt: Try) -> AtenCall:
    """Return a call that fails alike, with plainer layouts, smaller sizes and fewer values to write."""

    def better(candidate: AtenCall) -> AtenCall:
        return candidate if candidate != call and attempt(candidate) == "fail" else call

    for index in range(len(call.operands)):
        call = better(_with_operand(call, index, _plain))
    for axis in _axes(call):
        call = _shortest(call, axis, attempt)
    for index in range(len(call.operands)):
        call = better(_with_operand(call, index, _with_random_values))
        call = better(_with_operand(call, index, lambda operand: replace(operand, rebuilt=True)))
    return call


def passing_neighbour(call: AtenCall, attempt: Try) -> AtenCall | None:
    return next((near for near in _neighbours(call) if near != call and attempt(near) == "pass"), None)


def with_random_values(call: AtenCall) -> AtenCall:
    """Return the call with values that take one line to write."""
    return call.with_operands([*map(_with_random_values, call.operands)])


def _neighbours(call: AtenCall) -> Iterator[AtenCall]:
    for index in range(len(call.operands)):
        yield _with_operand(call, index, _plain)
    yield call.with_operands([*map(_plain, call.operands)])
    rank = len(call.operands[0].layout.shape) if call.operands else 0
    yield call.with_items(
        lambda name, item: item + rank if name == "dim" and type(item) is int and item < 0 else item
    )
    for name, value in call.arguments.items():
        if value is True:
            yield replace(call, arguments=call.arguments | {name: False})
    for axis in _axes(call):
        if (size := _size(call, axis)) > 1:
            yield _resized(call, axis, size - 1)
    yield with_random_values(call)


def _with_operand(call: AtenCall, index: int, change: Callable[[Operand], Operand]) -> AtenCall:
    return call.with_operands([change(o) if i == index else o for i, o in enumerate(call.operands)])


def _plain(operand: Operand) -> Operand:
    return operand.laid_out(Layout.plain(operand.layout.shape))


def _with_random_values(operand: Operand) -> Operand:
    is_worth_it = "float" in operand.dtype and operand.layout.elements > _FEW_VALUES
    return replace(operand, stored=None, rebuilt=True) if is_worth_it else operand


def _axes(call: AtenCall) -> list[Axis]:
    """Return the dims of each size together, then those that line up when broadcast; longest first."""
    if not _can_be_resized(call):
        return []
    by_size: dict[int, Axis] = {}
    lined_up: dict[tuple[int, int], Axis] = {}
    for index, operand in enumerate(call.operands):
        shape = operand.layout.shape
        for dim, size in enumerate(shape):
            by_size.setdefault(size, []).append((index, dim))
            lined_up.setdefault((size, dim - len(shape)), []).append((index, dim))
    axes = [*by_size.values(), *(axis for axis in lined_up.values() if axis not in by_size.values())]
    return sorted(axes, key=lambda axis: -_size(call, axis))


def _size(call: AtenCall, axis: Axis) -> int:
    return min(call.operands[index].layout.shape[dim] for index, dim in axis)


def _resized(call: AtenCall, axis: Axis, size: int) -> AtenCall:
    operands = call.operands
    for index, dim in axis:
        layout = operands[index].layout
        shape = (*layout.shape[:dim], size, *layout.shape[dim + 1 :])
        # A view keeps its strides, offset and storage, any of which may be the trigger.
        smaller = Layout.plain(shape) if layout.is_plain else replace(layout, shape=shape)
        operands[index] = operands[index].laid_out(smaller)
    return call.with_operands(operands)


def _shortest(call: AtenCall, axis: Axis, attempt: Try) -> AtenCall:
    """Bisect for the smallest size that fails. Size 1 is tried first, since it most often fails too."""
    too_small, failing, best = 0, _size(call, axis), call
    while failing - too_small > 1:
        size = (too_small + failing) // 2 if too_small else 1
        candidate = _resized(call, axis, size)
        if attempt(candidate) == "fail":
            failing, best = size, candidate
        else:
            too_small = size
    return best
