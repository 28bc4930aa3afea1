"""How many workers a machine takes, how large each may grow, and what each really uses."""

import ctypes
import functools
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from auditbot.config import Config
from auditbot.records.base import GB

# macOS's `rusage_info_v0` as 64-bit words, and the place of `ri_phys_footprint` among them.
_RUSAGE_WORDS, _FOOTPRINT = 12, 9
_CS_DARWIN_USER_TEMP_DIR = 65537


def worker_count(config: Config) -> int:
    device = config.devices[config.device]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    fitting = int(psutil.virtual_memory().total / (device.memory_gb * GB))
    return config.workers.count or max(1, min(cores, fitting, device.max_workers or cores))


def memory_limit(config: Config) -> float:
    """Return the bytes that one worker may use."""
    device = config.devices[config.device]
    if not device.memory_share:
        return device.memory_gb * GB
    return min(
        device.memory_gb * GB, device.memory_share * psutil.virtual_memory().total / worker_count(config)
    )


def footprint(pid: int) -> int:
    """Return the bytes that a process uses. On macOS its RSS leaves out the GPU's buffers."""
    if sys.platform == "darwin":
        usage = (ctypes.c_uint64 * _RUSAGE_WORDS)()
        if ctypes.CDLL(None).proc_pid_rusage(pid, 0, usage) == 0:
            return int(usage[_FOOTPRINT])
    return int(_process(pid).memory_info().rss)


_process = functools.lru_cache(maxsize=64)(psutil.Process)


def remove_metal_leftovers(pid: int) -> None:
    """MPSGraph ignores TMPDIR, and a killed process leaves its folders behind."""
    if sys.platform == "darwin":
        with suppress(OSError):
            temporary = os.confstr(_CS_DARWIN_USER_TEMP_DIR)
            for folder in Path(temporary).glob(f"mpsgraph-{pid}-*") if temporary else ():
                shutil.rmtree(folder, ignore_errors=True)
