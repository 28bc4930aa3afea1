"""The trace of a case's aten calls: what each does, where its tensors come from, and how much work it is."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from auditbot.protocol import aten_facts
from auditbot.protocol.library_source import LibrarySource
from auditbot.records.base import GB
from auditbot.records.verdicts import Reason
from auditbot.worker import aten
from auditbot.worker.bench import Refused
from auditbot.worker.tensors import flat_tensors

# A CPU does about this many multiplications of a convolution in the time that it writes one byte.
_MULTIPLICATIONS_A_BYTE = 16
# With a window and an image past these sizes, oneDNN in torch 2.13 takes dozens of times as long for each.
_WIDE_WINDOW, _LARGE_PLANE, _SLOW_CONVOLUTION = 400, 2**15, 32
_SWEEPS = 20  # A decomposition costs about as much as so many products of its matrix.

_HALVES = (torch.float16, torch.bfloat16)

Mark = TypeVar("Mark")


class LiveCall:
    """An aten call that is under way. It has outputs once it has run."""

    def __init__(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.name, self.kernel = aten.short_name(op), aten.kernel_name(op)  # "sum", "aten::sum"
        self.does_work = aten.does_work(op)  # False for views and allocations
        self.is_from_data = self.name == "lift_fresh"  # `torch.tensor` shows only this call.
        self.inputs = flat_tensors(args)  # A keyword such as `out=` is not among them.
        self.outputs: list[Tensor] = []
        self._has_run = False

    def run(self) -> Any:
        """Return the result. The kernel runs only the first time."""
        if not self._has_run:
            self.set_result(self.op(*self.args, **self.kwargs))
        return self._result

    def set_result(self, result: Any) -> None:
        self._result, self.outputs, self._has_run = result, flat_tensors(result), True

    @property
    def arguments(self) -> dict[str, Any]:
        return aten.named_arguments(self.op, self.args, self.kwargs)

    @property
    def tensors(self) -> list[Tensor]:
        return self.inputs + self.outputs

    @property
    def is_transfer(self) -> bool:
        """Tell whether it only read from the device, or uploaded to it, and so launched no kernel."""
        if all_on_cpu(self.tensors):
            return False
        if self.name in aten_facts.COPIES and (source := self.inputs[-1]).is_cpu:
            # A scalar that is copied into a tensor only fills it.
            return source.dim() > 0 or len(self.inputs) == 1
        writes_in_place = self.name.endswith("_")  # Those that write to a list of tensors return nothing.
        return self.is_from_data or (all_on_cpu(self.outputs) and not writes_in_place)

    @property
    def waits(self) -> bool:
        """Tell whether the host waited for the device: in a transfer, or to learn the result's size."""
        if self.is_transfer:
            return self.name != "_assert_async" and not self.arguments.get("non_blocking")
        if self.name in aten_facts.TAKE_MASKS:
            return any(mask.dtype == torch.bool and not mask.is_cpu for mask in flat_tensors(self.args[1]))
        return torch.Tag.dynamic_output_shape in self.op.tags and self.kwargs.get("output_size") is None


class Trace(aten.Watcher):
    """Shows each aten call to a listener before it runs. To see the outputs, the listener runs it."""

    def __init__(self, listener: Callable[[LiveCall], object]) -> None:
        super().__init__()
        self._listener = listener

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = LiveCall(op, args, kwargs)
        self._listener(call)
        return call.run()


@dataclass(eq=False)
class Node(Generic[Mark]):
    """What a lineage knows of one storage, which a tensor shares with its views."""

    mark: Mark | None = None
    parents: set["Node[Mark]"] = field(default_factory=set)  # those that it was computed from


class Lineage(Generic[Mark]):
    """Follows some tensors through a trace, and keeps a mark on each, such as the line where it began."""

    def __init__(
        self, follows: Callable[[Tensor], bool] = lambda _: True, *, keeps_parents: bool = True
    ) -> None:
        """Parents are for `ancestors`. With them, it grows with every call."""
        self._follows, self._keeps_parents = follows, keeps_parents
        # Not by address, since a later tensor may get the address of one that was freed.
        self._nodes: Any = WeakIdKeyDictionary()

    def node(self, tensor: Tensor) -> Node[Mark]:
        return self._nodes.setdefault(_storage_of(tensor), Node())  # type: ignore[no-any-return]

    def forget(self, tensor: Tensor) -> None:
        self._nodes.pop(_storage_of(tensor), None)

    def nodes(self, tensors: Iterable[Tensor]) -> list[Node[Mark]]:
        """Return the nodes of those tensors that it follows."""
        return [self.node(tensor) for tensor in tensors if self._follows(tensor)]

    def first_mark(self, tensors: Iterable[Tensor]) -> Mark | None:
        return next((node.mark for node in self.nodes(tensors) if node.mark), None)

    def follow(self, call: LiveCall, begin: Callable[[Tensor], Mark | None]) -> None:
        """Run a call. Its outputs get the first mark among its inputs, or else one from `begin`."""
        parents = [] if call.is_from_data else self.nodes(call.inputs)
        inherited = next((parent.mark for parent in parents if parent.mark), None)
        call.run()
        for output in filter(self._follows, call.outputs):
            node = self.node(output)
            node.mark = inherited or begin(output)
            node.parents.update(parents if self._keeps_parents else ())

    def ancestors(self, tensors: Iterable[Tensor]) -> set[Node[Mark]]:
        """Return the tensors' own nodes, and all that they were computed from."""
        found: set[Node[Mark]] = set()
        waiting = set(self.nodes(tensors))
        while waiting:
            found |= waiting
            waiting = {parent for node in waiting for parent in node.parents} - found
        return found


def _storage_of(tensor: Tensor) -> object:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


class Work:
    """Adds up work, in bytes written, and stops the case that passes a limit.

    It goes by sizes and not by the clock, so that the same calls are too big in every run.
    """

    def __init__(self, limit_gb: float) -> None:
        self._limit_gb = limit_gb
        self.total_bytes = 0
        self.peak_bytes = 0  # in use at one time, roughly
        self._kept_for_backward = 0

    def run(self, call: LiveCall) -> int:
        """Run a call, and return its work."""
        arithmetic, inputs = _multiplications(call) // _MULTIPLICATIONS_A_BYTE, call.inputs
        self.add(arithmetic)  # Before the call, which could take minutes.
        if aten.is_pointwise(call.op) and (size := _broadcast_bytes(inputs)) > self._limit_gb * GB:
            self.add(size)
        call.run()
        # An in-place write by index touches few of its target's elements.
        is_update = len(inputs) > 1 and any(output is inputs[0] for output in call.outputs)
        written = 0 if is_update else stored_bytes(*call.outputs)
        self.add(written)
        self.peak_bytes = max(self.peak_bytes, self._kept_for_backward + written + stored_bytes(*inputs))
        if any(tensor.requires_grad for tensor in inputs):
            self._kept_for_backward += written
        return arithmetic + written

    def add(self, work: int) -> None:
        self.total_bytes += work
        if self.total_bytes > self._limit_gb * GB:
            raise Refused(f"more than {self._limit_gb:g} GB of work", Reason.OVER_BUDGET)


class WorkLimit(Trace):
    def __init__(self, limit_gb: float) -> None:
        super().__init__(lambda call: call.does_work and self.work.run(call))
        self.work = Work(limit_gb)


class Reach(WorkLimit):
    """Also notes which aten ops each line of the library calls, and whether gradients are on then."""

    def __init__(self, limit_gb: float, source: LibrarySource) -> None:
        super().__init__(limit_gb)
        self._source = source
        self.steps: Counter[tuple[tuple[str, int], Any, bool]] = Counter()
        self.ops: set[Any] = set()  # also those that no line of the library calls, as in a Sequential
        self.has_half = False

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if line := self._source.running_line():
            self.steps[line, op, torch.is_grad_enabled()] += 1
        self.ops.add(op)
        self.has_half |= any(getattr(each, "dtype", None) in _HALVES for each in args)
        return super().on_call(op, args, kwargs)


def all_on_cpu(tensors: Iterable[Tensor]) -> bool:
    return all(tensor.is_cpu for tensor in tensors)


def stored_bytes(*tensors: Tensor) -> int:
    """Return the size of dense tensors. A dim that is only expanded takes no room."""
    total = 0
    for tensor in tensors:
        if tensor.layout == torch.strided:
            stored = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
            total += math.prod(stored) * tensor.element_size()
    return total


def _broadcast_bytes(tensors: list[Tensor]) -> int:
    dims = itertools.zip_longest(*(tensor.shape[::-1] for tensor in tensors), fillvalue=1)
    return math.prod(map(max, dims)) * tensors[0].element_size() if tensors else 0


def _multiplications(call: LiveCall) -> int:
    if call.name == "convolution":
        image, weight, _, strides = call.args[:4]
        positions = image.numel() // max(image.shape[1], 1) // max(strides[0], 1) ** (image.dim() - 2)
        is_slow = math.prod(weight.shape[2:]) > _WIDE_WINDOW and math.prod(image.shape[2:]) > _LARGE_PLANE
        return int(positions * weight.numel()) * (_SLOW_CONVOLUTION if is_slow else 1)
    if call.name in aten_facts.PRODUCTS:
        left, right = call.inputs[-2:]
        return left.numel() * right.shape[-1]
    if call.name in aten_facts.DECOMPOSITIONS and call.inputs[0].dim() > 1:
        return _SWEEPS * call.inputs[0].numel() * min(call.inputs[0].shape[-2:])
    return 0
