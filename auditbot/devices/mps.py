"""Apple's GPU."""

import torch

from auditbot.devices import macos
from auditbot.devices.base import Device


class Mps(Device):
    type = "mps"

    def absence(self) -> str | None:
        if not torch.backends.mps.is_built():
            return f"torch {torch.__version__} was built without MPS"
        return None if torch.backends.mps.is_available() else "torch finds no Metal GPU, or macOS is too old"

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
        if torch.mps.driver_allocated_memory() > torch.mps.recommended_max_memory() / 4:
            torch.mps.empty_cache()

    def is_virtual(self) -> bool:
        names = f"{self.chip()} {macos.ask('processor')}"
        return "virtual" in names.lower() or macos.ask("hypervisor") == "1"

    def machine_state(self) -> dict[str, str]:
        return macos.machine_state()

    def timing_hazards(self) -> list[str]:
        return macos.timing_hazards()
