"""Apple's GPU."""

import math

import torch
from packaging.version import Version

from auditbot.devices import macos
from auditbot.devices.base import Device

_FOR_BUFFERS = 0.75  # of a worker's memory. The rest is for torch, and the CPU's side of a case.


class Mps(Device):
    type = "mps"
    _buffer_bytes = math.inf  # the most that this process may hold on the GPU

    def absence(self) -> str | None:
        if not torch.backends.mps.is_built():
            return f"torch {torch.__version__} was built without MPS"
        # The wheel still installs on macOS 14, and would run without its workarounds.
        major = macos.ask("macos").partition(".")[0]
        if major.isdigit() and int(major) < 15 and Version(torch.__version__).release >= (2, 15):
            return f"torch {torch.__version__} needs macOS 15 or later, and this is macOS {major}"
        return None if torch.backends.mps.is_available() else "torch finds no Metal GPU, or macOS is too old"

    def is_expected(self) -> bool:
        return macos.ask("macos") != macos.UNKNOWN

    def limit_memory(self, size_bytes: float) -> None:
        recommended = torch.mps.recommended_max_memory()
        self._buffer_bytes = min(recommended, _FOR_BUFFERS * size_bytes)
        torch.mps.set_per_process_memory_fraction(self._buffer_bytes / recommended)

    def start(self) -> None:
        macos.stay_awake()

    def chip(self) -> str:
        try:
            return torch.backends.mps.get_name()
        except (AttributeError, RuntimeError):  # The function exists even where it cannot answer.
            return macos.ask("processor")

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def release_memory(self) -> None:
        super().release_memory()
        # Emptying the cache drops compiled graphs too, so wait until it matters.
        if torch.mps.driver_allocated_memory() > self._buffer_bytes / 4:
            torch.mps.empty_cache()

    def is_virtual(self) -> bool:
        names = f"{self.chip()} {macos.ask('processor')}"
        return "virtual" in names.lower() or macos.ask("hypervisor") == "1"

    def machine_state(self) -> dict[str, str]:
        return macos.machine_state()

    def timing_hazards(self) -> list[str]:
        return macos.timing_hazards()
