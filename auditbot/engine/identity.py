"""What makes two runs the same sweep: for shards, and for --resume."""

import os
import shlex
import uuid
import zlib
from datetime import datetime
from pathlib import Path

import msgspec

from auditbot.config import Config
from auditbot.errors import InputError
from auditbot.records.digests import unordered_digest
from auditbot.records.runs import Environment, Options, Run

_MUST_MATCH = ("library", "library_version", "commit", "torch_version", "device", "chip")


def config_digest(config: Config, library_root: str = "") -> str:
    """Return a digest of the settings that bear on what is measured, and of the library's source."""
    library = msgspec.structs.asdict(config.for_library(config.library))
    del library["helper_names"]  # Only triage reads it.
    limits = (config.catalog, config.values, config.launch_bound, config.timing, config.explain)
    return unordered_digest(
        (config.sweep.seeds, config.devices[config.device], limits, library, _sources(library_root))
    )


def _sources(library_root: str) -> list[int]:
    """A version number does not show an edit, and a commit does not show one that is uncommitted."""
    root = Path(library_root)
    files = [root] if root.is_file() else sorted(root.rglob("*.py")) if library_root else []
    return [zlib.crc32(file.read_bytes()) for file in files if file.is_file()]


def sweep_id(environment: Environment, options: Options, started: datetime) -> str:
    if not options.shard:
        return uuid.uuid4().hex[:16]
    # Shards never meet before they are merged, so each derives the id from what they share.
    occasion = os.environ.get("AUDITBOT_SWEEP") or os.environ.get("GITHUB_RUN_ID") or f"{started:%G-W%V}"
    versions = (
        environment.library,
        environment.library_version,
        environment.commit,
        environment.torch_version,
    )
    return unordered_digest(
        (occasion, versions, environment.device, options.select, options.shard[1], options.config_digest)
    )


def check_resumable(earlier: Run, environment: Environment, options: Options, folder: Path) -> None:
    pairs = ((name, getattr(earlier.environment, name), getattr(environment, name)) for name in _MUST_MATCH)
    changes = [f"{name} was {then!r} and is now {now!r}" for name, then, now in pairs if then != now]
    for then, now in zip(_as_typed(earlier.options), _as_typed(options), strict=True):
        if then != now:
            changes.append(f"it had {then}, and this has {now}")
    if earlier.options.config_digest != options.config_digest:
        changes.append("the config or the library's source has changed")
    if changes:
        raise InputError(
            f"Cannot resume the run in {folder}: {'; '.join(changes)}. That run is untouched. "
            "Resume it as it was started, or leave out --resume to start anew."
        )


def _as_typed(options: Options) -> tuple[str, str, str]:
    return (
        f"the selection {shlex.join(options.select)}" if options.select else "no selection",
        f"--shard {options.shard[0]}/{options.shard[1]}" if options.shard else "no --shard",
        f"--timeout {options.timeout_s:g}",
    )
