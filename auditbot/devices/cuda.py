"""An NVIDIA GPU."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from auditbot.devices.base import Device, intercepting_warnings


class Cuda(Device):
    type = "cuda"
    reports_syncs = True

    def absence(self) -> str | None:
        if not torch.backends.cuda.is_built():
            return f"torch {torch.__version__} was built without CUDA"
        return None if torch.cuda.is_available() else "torch finds no CUDA GPU"

    def start(self) -> None:
        # TF32 rounds products to 10 bits, which would read as wrong results.
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False

    def chip(self) -> str:
        return torch.cuda.get_device_name()

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def release_memory(self) -> None:
        super().release_memory()
        torch.cuda.empty_cache()

    def flags(self) -> dict[str, str]:
        return super().flags() | {"tf32": "on" if torch.backends.cudnn.allow_tf32 else "off"}

    @contextmanager
    def watching_syncs(self, on_sync: Callable[[], None]) -> Iterator[None]:
        with intercepting_warnings(".*called a synchronizing CUDA operation", lambda _: on_sync()):
            with warnings.catch_warnings(action="ignore"):  # It warns that it is a prototype.
                torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
