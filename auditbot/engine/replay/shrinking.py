"""Reduces a failing call to a small one that fails the same way, and finds a neighbour that passes."""

from collections.abc import Callable, Iterator
from typing import Literal

from msgspec.structs import replace

from auditbot.engine.replay.variants import can_be_resized
from auditbot.records.calls import AtenCall, Layout, Operand

# How a candidate ended. "same": it shows the failure that is being shrunk.
# "other": it shows another failure, is invalid, or was not tried for lack of steps.
Reproduction = Literal["same", "pass", "other"]
Try = Callable[[AtenCall], Reproduction]
Axis = list[tuple[int, int]]  # the operands and dims that must keep one size

_FEW_VALUES = 16


def shrink(call: AtenCall, attempt: Try) -> AtenCall:
    def better(candidate: AtenCall) -> AtenCall:
        return candidate if candidate != call and attempt(candidate) == "same" else call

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
    if not can_be_resized(call):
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
    """Bisect for the smallest size that fails, after a look at 1, which most often does."""
    too_small, failing, best = 0, _size(call, axis), call
    while failing - too_small > 1:
        size = (too_small + failing) // 2 if too_small else 1
        candidate = _resized(call, axis, size)
        if attempt(candidate) == "same":
            failing, best = size, candidate
        else:
            too_small = size
    return best
