"""Apple's GPU, and what macOS says about the machine."""

import math
import os
import re
import subprocess
from contextlib import suppress

import psutil
import torch
from packaging.version import Version

from auditbot.devices.base import Device

_FOR_BUFFERS = 0.75  # of a worker's memory. The rest is for torch, and the CPU's side of a case.
_RECOMMENDED = 0.75  # of a Mac's memory. Metal recommends no more, and torch's limits are shares of that.
_HIGH, _LOW = "PYTORCH_MPS_HIGH_WATERMARK_RATIO", "PYTORCH_MPS_LOW_WATERMARK_RATIO"
_UNKNOWN = "unknown"
_TIMEOUT_S = 5
_COMMANDS = {
    "macos": "sw_vers -productVersion",
    "macos_build": "sw_vers -buildVersion",
    "processor": "sysctl -n machdep.cpu.brand_string",
    "model": "sysctl -n hw.model",
    "memory_bytes": "sysctl -n hw.memsize",
    "performance_cores": "sysctl -n hw.perflevel0.physicalcpu",
    "load": "sysctl -n vm.loadavg",
    "swap": "sysctl -n vm.swapusage",
    "hypervisor": "sysctl -n kern.hv_vmm_present",
    "rosetta": "sysctl -n sysctl.proc_translated",
    "power_source": "pmset -g batt",
    "power_settings": "pmset -g",
    # `pmset -g therm` records nothing on Apple silicon, even while it throttles.
    "thermal_pressure": "notifyutil -g com.apple.system.thermalpressurelevel",
}
# A question, the answer that makes times misleading, and the remedy.
_HAZARDS = (
    ("power_source", "Battery Power", "The Mac runs on its battery. Plug it in."),
    ("power_settings", r"\b(low)?powermode\s+1\b", "Low Power Mode is on. Turn it off in System Settings."),
    ("thermal_pressure", r"\s[1-4]$", "The Mac is under thermal pressure. Let it cool."),
    ("rosetta", "^1$", "Python runs under Rosetta. Install an arm64 Python."),
)


class Mps(Device):
    type = "mps"
    _buffer_bytes = math.inf  # the most that this process may hold on the GPU

    def absence(self) -> str | None:
        if not torch.backends.mps.is_built():
            return f"torch {torch.__version__} was built without MPS"
        # The wheel still installs on macOS 14, and would run without its workarounds.
        major, release = _ask("macos").partition(".")[0], Version(torch.__version__).release[:2]
        is_old, is_new = (major.isdigit() and int(major) < 15), (major.isdigit() and int(major) > 15)
        if is_old and release >= (2, 15):
            return f"torch {torch.__version__} needs macOS 15 or later, and this is macOS {major}"
        # On GitHub's hosted Macs, macOS 14 hangs, and macOS 26 cannot compile these releases' shaders.
        if (is_old or (is_new and release in ((2, 14), (2, 15)))) and self.is_virtual():
            return f"the virtual GPU of macOS {major} does not work with torch {torch.__version__}"
        return None if torch.backends.mps.is_available() else "torch finds no Metal GPU, or macOS is too old"

    def is_expected(self) -> bool:
        return _ask("macos") != _UNKNOWN

    def what_works(self) -> str:
        hosted = "Of GitHub's hosted Macs, use `runs-on: macos-15` with `torch: 2.14.0`. "
        return hosted * self.is_virtual() + super().what_works()

    def limit_memory(self, size_bytes: float) -> None:
        """torch reads both limits once, and frees its cache only above the lower one."""
        recommended = _RECOMMENDED * psutil.virtual_memory().total
        self._buffer_bytes = min(recommended, _FOR_BUFFERS * size_bytes)
        high = float(os.environ.setdefault(_HIGH, f"{self._buffer_bytes / recommended:.3f}"))
        os.environ.setdefault(_LOW, f"{high / 2:.3f}")

    def start(self) -> None:
        with suppress(OSError):  # It prevents idle sleep for as long as this process lives.
            subprocess.Popen(["caffeinate", "-i", "-w", str(os.getpid())])

    def chip(self) -> str:
        try:
            return torch.backends.mps.get_name()
        except (AttributeError, RuntimeError):  # The function exists even where it cannot answer.
            return _ask("processor")

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def release_memory(self) -> None:
        super().release_memory()
        # Emptying the cache drops compiled graphs too, so wait until it matters.
        if torch.mps.driver_allocated_memory() > self._buffer_bytes / 2:
            torch.mps.empty_cache()

    def is_virtual(self) -> bool:
        names = f"{self.chip()} {_ask('processor')}"
        return "virtual" in names.lower() or _ask("hypervisor") == "1"

    def machine_state(self) -> dict[str, str]:
        return {question: _ask(question) for question in _COMMANDS}

    def timing_hazards(self) -> list[str]:
        return [text for question, pattern, text in _HAZARDS if re.search(pattern, _ask(question))]


def _ask(question: str) -> str:
    try:
        done = subprocess.run(
            _COMMANDS[question].split(), capture_output=True, errors="replace", timeout=_TIMEOUT_S, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return _UNKNOWN
    return done.stdout.strip() or _UNKNOWN
