"""What a runner keeps of its sweeps. Each job has a fresh folder, so it goes where the runner keeps tools.

All of it is optional: a hosted runner keeps nothing, and what is damaged counts as missing.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from auditbot.action.inputs import Inputs, is_nightly
from auditbot.engine.known_calls import KnownCalls
from auditbot.errors import InputError
from auditbot.reading import read_json
from auditbot.records.base import digest
from auditbot.records.runs import Sweep
from auditbot.runs import folder


def restore_known_calls(inputs: Inputs, out: Path) -> None:
    """Only this runner's own sweeps write to its cache, so the copy gets a seal."""
    if kept := _known_calls(inputs, out):
        out.mkdir(exist_ok=True)
        with suppress(InputError):
            folder.write_json(out / folder.KNOWN_CALLS, read_json(kept, KnownCalls, remedy=""))


def keep_known_calls(inputs: Inputs, out: Path) -> None:
    if kept := _known_calls(inputs, out):
        with suppress(OSError):  # Without the file, a finding can still close by an equivalent call.
            kept.parent.mkdir(exist_ok=True)
            shutil.copyfile(out / folder.KNOWN_CALLS, kept)


def last_sweep(inputs: Inputs, library: str) -> Sweep | None:
    if kept := _last_sweep(inputs, library):
        with suppress(InputError):
            return folder.read_sweep(kept)
    return None


def keep_sweep(inputs: Inputs, library: str, out: Path) -> None:
    if kept := _last_sweep(inputs, library):
        with suppress(OSError):
            shutil.rmtree(kept, ignore_errors=True)
            kept.mkdir(parents=True)
            for name in (folder.JOURNAL, folder.FINDINGS, folder.RUN):  # Only the last makes it a run.
                shutil.copyfile(out / name, kept / name)


def _known_calls(inputs: Inputs, out: Path) -> Path | None:
    return _place(f"{inputs.upload_name}-{inputs.device}-{out.name}.json")


def _last_sweep(inputs: Inputs, library: str) -> Path | None:
    """A trial with a few ops or another torch must not take the place of the weekly sweep."""
    torch = "nightly" if is_nightly(inputs.torch) else inputs.torch
    alike = (library, inputs.kornia, inputs.device, torch, inputs.select)
    return _place(f"{inputs.upload_name}-last-{digest(alike)}")


def _place(name: str) -> Path | None:
    cache = os.environ.get("RUNNER_TOOL_CACHE")
    return Path(cache, "auditbot", name) if cache else None
