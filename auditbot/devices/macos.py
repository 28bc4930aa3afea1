"""What macOS says about the machine. Nothing here imports torch."""

import os
import re
import subprocess
from contextlib import suppress

UNKNOWN = "unknown"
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


def ask(question: str) -> str:
    try:
        done = subprocess.run(
            _COMMANDS[question].split(), capture_output=True, errors="replace", timeout=_TIMEOUT_S, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return UNKNOWN
    return done.stdout.strip() or UNKNOWN


def machine_state() -> dict[str, str]:
    return {question: ask(question) for question in _COMMANDS}


def timing_hazards() -> list[str]:
    hazards = []
    if "Battery Power" in ask("power_source"):
        hazards.append("The Mac runs on its battery. Plug it in.")
    if re.search(r"^\s*(low)?powermode\s+1\b", ask("power_settings"), re.MULTILINE):
        hazards.append("Low Power Mode is on. Turn it off in System Settings.")
    if re.search(r"\s[1-4]$", ask("thermal_pressure")):
        hazards.append("The Mac is under thermal pressure. Let it cool.")
    if ask("rosetta") == "1":
        hazards.append("Python runs under Rosetta. Install an arm64 Python.")
    return hazards


def stay_awake() -> None:
    """Prevent idle sleep for as long as this process lives."""
    with suppress(OSError):
        subprocess.Popen(["caffeinate", "-i", "-w", str(os.getpid())])
