"""What the engine asks of a device."""

import ctypes
import gc
import re
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, ClassVar

import psutil
import torch

from auditbot.protocol.error_kinds import FALLBACK_WARNING, without_origin
from auditbot.records.base import DeviceType

_SLACK_BYTES = 2**28


class Device:
    type: ClassVar[DeviceType]
    predicted: ClassVar[bool] = False
    timed: ClassVar[bool] = True
    # True if `watching_syncs` hears of every sync, so that none has to be inferred from aten calls.
    reports_syncs: ClassVar[bool] = False
    # True if a process that has started the device may still fork. No GPU driver allows that.
    survives_fork: ClassVar[bool] = False
    # True while the aten calls that a trace sees are those of torch's own detour through the CPU.
    is_falling_back = False
    _settled_bytes = _SLACK_BYTES

    def absence(self) -> str | None:
        """Return why this machine lacks the device, if it does."""
        raise NotImplementedError

    def chip(self) -> str:
        raise NotImplementedError

    def synchronize(self) -> None:
        """Wait for all queued work, and raise any error that a kernel deferred."""
        raise NotImplementedError

    def start(self) -> None:
        """Prepare this process, before any case runs."""

    def is_expected(self) -> bool:
        """Tell whether this kind of machine should have the device, so that its absence is news."""
        return False

    def limit_memory(self, size_bytes: float) -> None:
        """Make torch raise before the device's buffers pass the limit. It comes before any use."""

    def what_works(self) -> str:
        """Return advice for someone on whose machine the device cannot be used."""
        return "Without a GPU, use --device emulated-mps."

    def active(self) -> AbstractContextManager[None]:
        """Return the context in which code may use the device."""
        return nullcontext()

    def release_memory(self) -> None:
        """Hand cached memory back. It may drop compiled kernels, so never call it after a warm-up."""
        # What earlier cases left behind must not count against the next one's limit.
        if psutil.Process().memory_info().rss > self._settled_bytes + _SLACK_BYTES:
            gc.collect()
            gc.freeze()  # What is left is modules and caches, which the next collection need not walk.
            with suppress(AttributeError):  # Only glibc has it, and needs it.
                ctypes.CDLL(None).malloc_trim(0)
            self._settled_bytes = psutil.Process().memory_info().rss

    def is_virtual(self) -> bool:
        return False

    def flags(self) -> dict[str, str]:
        """Return the settings that bear on precision."""
        return {"float32_matmul_precision": torch.get_float32_matmul_precision()}

    def machine_state(self) -> dict[str, str]:
        return {}

    def timing_hazards(self) -> list[str]:
        """Return what would make times taken now misleading, each with its remedy."""
        return []

    def clock(self) -> float:
        return time.perf_counter()

    @contextmanager
    def watching_syncs(self, on_sync: Callable[[], None]) -> Iterator[None]:
        yield

    def preflight(self) -> None:
        """Raise unless the device really works: some only claim to be available."""
        with self.active():
            matrix = (torch.eye(4, dtype=torch.float32) * 2).to(self.type)
            product = matrix @ torch.linalg.inv(matrix)
            self.synchronize()
            if not torch.allclose(product.cpu(), torch.eye(4, dtype=torch.float32)):
                raise RuntimeError("a matrix times its inverse is not the identity")

    def is_healthy(self) -> bool:
        """Ask for a known answer. After a fault a GPU may return garbage, or ignore all work."""
        try:
            with self.active():
                negated = torch.arange(4.0, dtype=torch.float32).to(self.type).neg()
                return negated.cpu().tolist() == [0, -1, -2, -3]
        except RuntimeError:
            return False


@contextmanager
def intercepting_warnings(pattern: str, take: Callable[[str], object]) -> Iterator[None]:
    """Give `take` each warning that matches, with its class. All others are shown as ever."""
    with warnings.catch_warnings():
        warnings.filterwarnings("always", pattern)
        show_others = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *others: Any) -> None:
            if re.match(pattern, str(message), re.IGNORECASE):
                take(f"{category.__name__}: {without_origin(str(message))}")
            else:
                show_others(message, category, *others)

        warnings.showwarning = show  # type: ignore[assignment]
        yield


def intercepting_fallbacks(take: Callable[[str], object]) -> AbstractContextManager[None]:
    """Hear of torch's warnings that a kernel ran on the CPU instead."""
    return intercepting_warnings(FALLBACK_WARNING, take)
