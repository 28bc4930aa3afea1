"""Describes the library, torch and the machine, for `run.json`."""

import os
import platform
import subprocess
from contextlib import suppress
from datetime import datetime
from importlib import metadata
from pathlib import Path
from types import ModuleType

import torch

from auditbot.records.runs import Environment
from auditbot.worker.core.bench import Bench
from auditbot.worker.measure.timing import cpu_threads


def describe_environment(library: ModuleType, root: Path, bench: Bench) -> Environment:
    device = bench.device
    commit, commit_date = _commit(root)
    prefixes = ("PYTORCH_JIT", f"PYTORCH_{device.type.upper()}_", f"PYTORCH_ENABLE_{device.type.upper()}_")
    variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    return Environment(
        library=bench.config.library,
        library_version=_version(library),
        commit=commit,
        commit_date=commit_date,
        torch_version=str(torch.__version__),
        torch_git_version=getattr(torch.version, "git_version", None) or None,
        python_version=platform.python_version(),
        platform=platform.platform(),
        device=bench.config.device,
        device_type=device.type,
        chip=device.chip(),
        predicted=device.predicted,
        virtual=device.is_virtual(),
        timed=device.timed and not device.is_virtual(),
        cpu_threads=cpu_threads(bench.config.timing),
        flags=device.flags() | variables,
        machine=device.machine_state(),
    )


def _version(library: ModuleType) -> str:
    with suppress(AttributeError):
        return str(library.__version__)
    with suppress(KeyError, metadata.PackageNotFoundError):
        return metadata.version(metadata.packages_distributions()[library.__name__][0])
    return "unknown"


def _commit(root: Path) -> tuple[str | None, datetime | None]:
    def git(*arguments: str) -> str:
        command = ["git", "-C", str(root.parent), *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout

    with suppress(OSError, subprocess.SubprocessError, ValueError):
        # An installed copy can lie inside another project's checkout, which does not track it.
        git("ls-files", "--error-unmatch", root.name)
        commit, date = git("log", "-1", "--format=%H %cI").split()
        return commit, datetime.fromisoformat(date)
    return None, None
