"""Finds syncs that could be one: several selections with one mask, or reads of one small tensor."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Literal

import torch
from torch import Tensor

from auditbot.protocol.library_source import LibrarySource
from auditbot.records.base import Frame
from auditbot.records.measurements import LineCount, Repeats
from auditbot.worker.tensors import flat_tensors
from auditbot.worker.trace import Lineage, LiveCall

_How = Literal["mask", "read"]
_TOP_LINES = 6


class RepeatedSyncs:
    def __init__(self, source: LibrarySource, small_elements: int) -> None:
        self._source, self._small_elements = source, small_elements
        # A mask is marked with how it was computed, so that `x == 1`, written twice, is one mask.
        self._tensors = Lineage[Hashable]()
        # The lines that waited, by function, by how they did, and by the tensor that they waited for.
        self._waits: dict[tuple[str, _How], dict[Hashable, list[Frame]]] = defaultdict(dict)

    def note(self, call: LiveCall) -> None:
        """Take note of a call on the device that has run."""
        if call.name == "_local_scalar_dense" and self._is_small(call.inputs[0]):
            self._add("read", self._tensors.node(call.inputs[0]))
        elif call.name in ("index", "nonzero", "masked_select") and call.waits:
            masks = [tensor for tensor in flat_tensors(call.args[-1]) if tensor.dtype == torch.bool]
            self._add("mask", tuple(map(self._identity, masks)) or object())
        for output in call.outputs:
            if any(output is tensor for tensor in call.inputs):  # It was written to, so it is another now.
                self._tensors.forget(output)
            elif output.dtype == torch.bool and call.inputs:
                numbers = (repr(value) for value in call.args if not flat_tensors(value))
                self._tensors.node(output).mark = (call.name, *numbers, *map(self._identity, call.inputs))

    def _is_small(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().nbytes() <= self._small_elements * tensor.element_size()

    def _identity(self, tensor: Tensor) -> Hashable:
        node = self._tensors.node(tensor)
        return node.mark or node, tensor.storage_offset(), tensor.shape, tensor.stride()

    def _add(self, how: _How, tensor: Hashable) -> None:
        if frame := self._source.innermost_culprit(self._source.stack()):
            self._waits[frame.function, how].setdefault(tensor, []).append(frame)

    def worst(self) -> Repeats | None:
        """Return the function's that could spare the most."""
        found = []
        for (_, how), by_tensor in self._waits.items():
            if repeated := [frames for frames in by_tensor.values() if len(frames) > 1]:
                times = Counter(frame for frames in repeated for frame in frames)
                lines = (LineCount(frame, 0, syncs) for frame, syncs in times.most_common(_TOP_LINES))
                in_order = tuple(sorted(lines, key=lambda line: line.frame.line))
                found.append(Repeats(how, in_order, times.total() - len(repeated)))
        return max(found, key=lambda repeats: repeats.spare, default=None)
