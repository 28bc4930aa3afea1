"""What a worker may see, reach and use: few variables, no token, no network, and a share of the machine."""

import ctypes
import functools
import os
import re
import shutil
import site
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from auditbot.config import Config
from auditbot.records.base import GB

_PASSED = (
    *("PATH", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "USER", "LOGNAME", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE"),
    *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "DYLD_FALLBACK_LIBRARY_PATH"),
    *("CUDA_HOME", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"),
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"),
)
# For downloaders that are not written in Python, or that run in another process.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "PIP_NO_INDEX": "1"}
_FIXED = {
    "PYTORCH_JIT": "0",  # Scripted functions hide their frames, and would be blamed differently.
    "PYTHONHASHSEED": "0",
    "PYTHONIOENCODING": "utf-8:replace",
    **_OFFLINE,
}
# Page faults take half the time of a large call on Linux, unless glibc keeps what is freed.
# Users do not have this, so a worker that times does not either.
QUICK_ALLOCATION = {
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
    "THP_MEM_ALLOC_ENABLE": "1",
}
# The names of variables that hold secrets: OPENAI_API_KEY, but not TOKENIZERS_PARALLELISM or KEYBOARD.
_SECRET = re.compile(r"(?i)TOKEN(?!IZ)|SECRET|PASSW(OR)?D|CREDENTIAL|APIKEY|(^|_)(KEY|PAT|AUTH)(_|$)")
_NETWORK_EVENTS = {"socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"}
_THIS_HOST = (None, "", "localhost", "127.0.0.1", "::1")


def worker_environment(config: Config, scratch: Path) -> dict[str, str]:
    names = (*_PASSED, *(name for name in config.workers.pass_variables if not _SECRET.search(name)))
    variables = {name: os.environ[name] for name in names if name in os.environ} | _FIXED
    if config.device != "auto":
        variables |= config.devices[config.device].variables
    search_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    variables["PYTHONPATH"] = os.pathsep.join(str(Path(part).absolute()) for part in search_path)
    # With a home of its own, a worker neither finds the user's credentials and weights nor leaves files.
    return variables | {"HOME": str(scratch), "TMPDIR": str(scratch), "PYTHONUSERBASE": site.getuserbase()}


def withheld_variables(config: Config) -> list[str]:
    """Return the names in `workers.pass_variables` that workers do not get, since they name secrets."""
    return list(filter(_SECRET.search, config.workers.pass_variables))


def suite_environment() -> dict[str, str]:
    """Return the variables for a recorded test suite: all of the user's, but for secrets and proxies."""
    kept = {n: v for n, v in os.environ.items() if not _SECRET.search(n) and not n.lower().endswith("_proxy")}
    return kept | _OFFLINE


def refuse_other_hosts() -> None:
    """Like `refuse_network`, but a test may talk to a server or a process that it started."""

    def on_event(event: str, arguments: Any) -> None:
        if event in _NETWORK_EVENTS:
            # A look-up names a host; the others have a socket, then a path or a host with its port.
            address = arguments if event.startswith("socket.get") else arguments[1]
            if isinstance(address, tuple) and address[0] not in _THIS_HOST:
                raise RuntimeError(f"auditbot records without a network, and refused to reach {address[0]}")

    sys.addaudithook(on_event)


def refuse_network(refusal: type[BaseException]) -> None:
    def on_event(event: str, _: Any) -> None:
        # urllib would load every certificate before it connects, for each of a library's many tries.
        if event in _NETWORK_EVENTS or event == "urllib.Request":
            raise refusal("needs the network, as for model weights, and workers have none")

    sys.addaudithook(on_event)


# macOS's `rusage_info_v0` as 64-bit words, and the place of `ri_phys_footprint` among them.
_RUSAGE_WORDS, _FOOTPRINT = 12, 9
_CS_DARWIN_USER_TEMP_DIR = 65537


def worker_count(config: Config) -> int:
    device = config.devices[config.device]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    fitting = int(psutil.virtual_memory().total / (device.memory_gb * GB))
    return config.workers.count or max(1, min(cores, fitting, device.max_workers or cores))


def is_alone(config: Config) -> bool:
    """Tell whether one worker has the whole machine, as on a Mac."""
    return config.device != "auto" and worker_count(config) == 1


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
