"""Runs the real command line, with real workers."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml

from auditbot.devices.emulated.kernels import support
from auditbot.records.cases import FAMILIES

ROOT = Path(__file__).parents[2]
LIBRARIES = Path(__file__).parent / "libraries"
WITHOUT_PATCHES = ("--config", Path(__file__).with_name("without-patches.yaml"))
AUDITBOT = [sys.executable, "-m", "auditbot"]


def old_kornia():
    folder = os.environ.get("AUDITBOT_TEST_OLD_KORNIA")
    if not folder:
        pytest.skip("needs kornia 0.8.3, which `make test` installs")
    if not hasattr(torch.jit, "script"):
        pytest.skip(f"kornia 0.8.3 needs torch.jit.script, which torch {torch.__version__} lacks")
    return Path(folder).absolute()


def recent_kornia():
    folder = os.environ.get("AUDITBOT_TEST_RECENT_KORNIA")
    if not folder:
        pytest.skip("needs kornia 0.9.2, which `make test` installs")
    return Path(folder).absolute()


# Tests of a missing kernel use channel_shuffle, which MPS lacks in torch 2.13 to 2.16.
SHUFFLE_IS_MISSING = support("channel_shuffle")[0] == "missing"
needs_a_missing_kernel = pytest.mark.skipif(
    not SHUFFLE_IS_MISSING, reason=f"torch {torch.__version__} has an MPS kernel for channel_shuffle"
)


def environment(*search_path, **variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("GH_", "GITHUB_"))}
    # With no `gh` on the path, no token can be found.
    fixed = {"PATH": "", "COLUMNS": "200"}
    folders = (*search_path, LIBRARIES, ROOT)  # The last, in case that another auditbot is installed.
    return kept | fixed | {"PYTHONPATH": os.pathsep.join(map(str, folders))} | variables


def keep_to_one_core():
    """Beside other tests, a worker for each core would only import torch more often."""
    if (name := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[int(name.removeprefix("gw")) % len(cores)]})


def auditbot(*arguments, path=(), **variables):
    command = [*AUDITBOT, *map(str, arguments)]
    return subprocess.run(
        command,
        capture_output=True,
        text=True,
        env=environment(*path, **variables),
        timeout=400,
        preexec_fn=keep_to_one_core,
    )


def config_with_device(folder, backend, memory_gb=1.75, work_gb=1.5, **settings):
    device = {"backend": backend, "memory_gb": memory_gb, "work_gb": work_gb, "variables": {}}
    settings.setdefault("workers", {"count": 1})  # Each imports torch, and other tests need the cores.
    settings.setdefault("libraries", {}).setdefault("default", {"supports": [*map(str, FAMILIES)]})
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump({"device": "planted", "devices": {"planted": device}, **settings}))
    return path


def selecting(*names):
    return [word for name in names for word in ("--select", f"*.{name}")]


@dataclass
class Folder:
    path: Path

    @property
    def run(self):
        return json.loads((self.path / "run.json").read_text())

    @property
    def findings(self):
        return json.loads((self.path / "findings.json").read_text())["findings"]

    @property
    def journal(self):
        return [json.loads(line) for line in (self.path / "results.jsonl").read_text().splitlines()]

    def causes(self):
        """Return (kind, culprit without its module) with the short names of the subjects."""
        return {
            (finding["kind"], finding["culprit"].rpartition(":")[2]): short_names(finding)
            for finding in self.findings
        }

    def finding(self, kind, culprit):
        [found] = [
            f for f in self.findings if f["kind"] == kind and f["culprit"].rpartition(":")[2] == culprit
        ]
        return found


def short_names(finding):
    return {subject.rpartition(".")[2] for subject in finding["subjects"]}


def sweep(out, *arguments, path=(), **variables):
    device = () if "--config" in arguments else ("--device", "emulated-mps")
    done = auditbot("sweep", "--out", out, *device, *arguments, path=path, **variables)
    assert done.returncode == 0, done.stderr
    return Folder(out)


_RAISING = """
import json, sys, torch
from auditbot.devices.emulated.device import EmulatedMps
from auditbot.protocol.error_kinds import describe
device, raised = EmulatedMps(), {}
device.start()
for key, script in json.load(sys.stdin).items():
    with device.active():
        try:
            exec(script, {})
        except Exception as error:
            raised[key] = describe(error)
print(json.dumps(raised))
"""


def raised_by_reproducers(findings, *search_path):
    """Run each finding's reproducer on the emulator, and return the errors by finding."""
    scripts = json.dumps({finding["id"]: finding["repro"] for finding in findings})
    command = [sys.executable, "-c", _RAISING]
    return json.loads(
        subprocess.check_output(command, input=scripts, env=environment(*search_path), text=True)
    )
