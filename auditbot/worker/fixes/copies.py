"""Imports a patched copy of the library in the place of the library. The original is only read."""

import importlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from auditbot.protocol.library_source import LibrarySource, root_of
from auditbot.records.explanations import Rewrite
from auditbot.worker.bench import Bench, Refused
from auditbot.worker.catalog.weights import Weights
from auditbot.worker.fixes.patching import edited_file


@contextmanager
def patched_copy(rewrite: Rewrite, bench: Bench) -> Iterator[Bench]:
    """Yield the bench for the copy. Afterwards the original is the library again."""
    config = bench.config
    package = config.library.partition(".")[0]
    root = Path(root_of(sys.modules[package]))
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, root.name)
        if root.is_dir():
            shutil.copytree(root, copy, ignore_dangling_symlinks=True, ignore=shutil.ignore_patterns(".*"))
        target = Path(folder, rewrite.file)
        for path in (target.parent, target.parent / "__pycache__"):
            if path.exists():
                path.chmod(0o700)  # The original may be read-only.
        for stale in (target, *target.parent.glob(f"__pycache__/{target.stem}.*")):
            stale.unlink(missing_ok=True)
        target.write_bytes(edited_file(root.parent / rewrite.file, rewrite.edits).encode())
        originals = _unloaded(package)
        sys.path.insert(0, folder)
        try:
            importlib.import_module(config.library)
            if Path(root_of(sys.modules[package])) != copy:
                raise Refused("Python imports the library itself, and not the patched copy")
            Weights(config.workers.weights).install(package)
            yield replace(bench, source=LibrarySource(str(copy), config.for_library(config.library).checks))
        finally:
            sys.path.remove(folder)
            _unloaded(package)
            sys.modules.update(originals)


def _unloaded(package: str) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}
