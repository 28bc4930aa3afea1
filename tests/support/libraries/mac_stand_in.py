"""The real Mps class, on a stand-in for `torch.mps`: the emulator. The macOS commands come from PATH."""

import os
from contextlib import contextmanager
from unittest import mock

import torch

from auditbot.devices.emulated.device import EmulatedMps
from auditbot.devices.mps import Mps


class StandInMac(Mps):
    name = "Apple M2"

    def __init__(self):
        for owner, answers in (
            (torch.backends.mps, {"is_built": True, "is_available": True, "get_name": self.name}),
            (
                torch.mps,
                {
                    "driver_allocated_memory": 2**33,
                    "empty_cache": None,
                },
            ),
        ):
            for function, answer in answers.items():
                mock.patch.object(owner, function, return_value=answer).start()

    @contextmanager
    def active(self):
        high, low = (float(os.environ[f"PYTORCH_MPS_{level}_WATERMARK_RATIO"]) for level in ("HIGH", "LOW"))
        if low > high:
            raise RuntimeError(f"invalid low watermark ratio {low}")
        with EmulatedMps().active():
            yield


class VirtualMac(StandInMac):
    name = "Apple Paravirtual device"


class MacThatCannotAllocate(StandInMac):
    def active(self):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 0 bytes, other allocations: 0 bytes)")
