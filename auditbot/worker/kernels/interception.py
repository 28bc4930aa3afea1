"""What the recorder needs from torch's private API in order to see a test suite's calls."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey

from auditbot.devices.emulated import facts, kernels
from auditbot.protocol import aten_facts
from auditbot.worker.core import aten


class Bystander(aten.Watcher):
    """A watcher that torch.compile leaves alone, where it would trace it or refuse to compile."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    # Torch shields this method from the compiler only in a class that has it as its own.
    __torch_dispatch__ = aten.Watcher.__torch_dispatch__


def with_numbers_as_tensors(op: Any, args: Any) -> list[Any]:
    return [
        torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        if isinstance(value, int | float) and isinstance(argument.type, torch.TensorType)
        else value
        for value, argument in zip(args, op._schema.arguments, strict=False)
    ]


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@functools.cache
def why_not_replayed(op: Any) -> str | None:
    if not aten.kernel_name(op).startswith("aten::"):
        return "not an aten op"
    return "a kernel that only the CPU uses" if aten.short_name(op) in aten_facts.CPU_ONLY else None


def intercept_composites(
    on_call: Callable[[Any, Callable[..., Any], Any, Any], Any],
) -> torch.library.Library:
    """Show `on_call` the ops that the CPU splits up and MPS does not, which no dispatch mode sees whole.

    It gets the op, the op's own body, and the arguments. This lasts as long as the returned object.
    """
    library = torch.library.Library("aten", "IMPL")
    for op in _whole_on_the_device():
        body = functools.partial(op._op_dk, DispatchKey.CompositeImplicitAutograd)
        library.impl(op, lambda *a, _op=op, _body=body, **k: on_call(_op, _body, a, k), "AutogradCPU")
    return library


def _whole_on_the_device() -> Iterator[Any]:
    with_mps_kernel = [name for name, text in kernels.entries().items() if re.search(r"\bMPS\b.*:", text)]
    for overload in {*with_mps_kernel, *facts.FALLBACKS, *aten_facts.PICK_THEIR_KERNEL}:
        has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, f"aten::{overload}")
        if has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"):
            yield kernels.op_of(overload)
