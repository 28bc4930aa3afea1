"""The emulated MPS device."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from auditbot.devices.base import Device
from auditbot.devices.emulated import hooks


class EmulatedMps(Device):
    type = "mps"
    predicted = True
    timed = False
    survives_fork = True

    def absence(self) -> str | None:
        return None

    def start(self) -> None:
        # Scripted code would see the carrier, and miss its MPS branch.
        torch.jit._state.disable()
        # A Mac has neither. Seeding one that has not started formats the whole stack, at every case.
        for other_gpu in (torch.cuda, torch.xpu):
            vars(other_gpu)["manual_seed_all"] = lambda seed: None

    def chip(self) -> str:
        return f"emulated on {platform.machine()}"

    def synchronize(self) -> None:
        pass

    @contextmanager
    def active(self) -> Iterator[None]:
        dispatcher, _ = hooks.install()
        dispatcher.kernel = self.kernel
        with hooks.emulating(dispatcher):
            yield

    def kernel(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Compute one aten call from CPU values. A subclass may plant a fault here."""
        return op(*args, **kwargs)
