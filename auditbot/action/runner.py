"""A step's dealings with the runner: the folder that steps share, outputs, errors and the summary."""

from __future__ import annotations

import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from auditbot.action.inputs import Inputs
from auditbot.errors import InputError

_MAX_FAILURE_CHARACTERS = 4000
# GitHub drops a step's summary that is over 1 MiB. A failure may have to follow it.
MAX_SUMMARY_BYTES = 2**20 - 8 * _MAX_FAILURE_CHARACTERS
MAX_ANNOTATIONS = 10  # GitHub shows no more of one level, for the whole Action.


def path_in(variable: str) -> Path:
    if not os.environ.get(variable):
        raise InputError(f"{variable} is not set. Outside a workflow, use the auditbot command instead.")
    return Path(os.environ[variable])


def set_outputs(outputs: Mapping[str, object]) -> None:
    end = uuid.uuid4().hex  # No value can guess it, and so none can set another output.
    _append("GITHUB_OUTPUT", "".join(f"{name}<<{end}\n{value}\n{end}\n" for name, value in outputs.items()))


def add_summary(markdown: str) -> None:
    _append("GITHUB_STEP_SUMMARY", f"{markdown}\n\n")


def report_failure(title: str, reason: str) -> None:
    annotate("error", reason, title=title)
    if os.environ.get("GITHUB_STEP_SUMMARY"):
        # Indented, it is code whatever it holds.
        add_summary(f"## {title}\n\n" + "\n".join(f"    {line}" for line in _plain(reason).split("\n")))


def warn(text: str) -> None:
    """Mark the run, which would otherwise look like any other green one."""
    annotate("warning", text, title="The audit was degraded")


def annotate(level: str, text: str, **properties: str) -> None:
    """Print one workflow command, whatever the text and the properties hold."""
    named = ",".join(f"{name}={_escaped(value, '[%:,]')}" for name, value in properties.items())
    print(f"::{level} {named}::{_escaped(text, '%')}", flush=True)


@contextmanager
def commands_stopped() -> Iterator[None]:
    """Make the runner take all that is printed meanwhile as text."""
    resume = uuid.uuid4().hex
    print(f"::stop-commands::{resume}", flush=True)
    try:
        yield
    finally:
        print(f"\n::{resume}::", flush=True)  # The last line may have had no end.


def _escaped(text: str, special: str) -> str:
    return re.sub(f"{special}|\n", lambda found: f"%{ord(found[0]):02X}", _plain(text))


def _plain(text: str) -> str:
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", " ", text[:_MAX_FAILURE_CHARACTERS])


def _append(variable: str, text: str) -> None:
    with path_in(variable).open("a", encoding="utf-8") as file:
        file.write(text)


REPLAY = "replay"  # In a run folder, the replay that is filed with it.


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.run = root / "run"
        self.downloads = root / "downloads"
        # The same path in every job, since the Actions cache tells its entries apart by their paths.
        self.cache = root.parent / "auditbot.cache"
        self.index = self.cache / "auditbot" / "reach"
        self.inputs = Inputs(**json.loads((root / "inputs.json").read_text(encoding="utf-8")))
        self.config = Path(self.inputs.config) if self.inputs.config else None

    @classmethod
    def create(cls, inputs: Inputs) -> Workspace:
        root = Path(tempfile.mkdtemp(prefix="auditbot-", dir=path_in("RUNNER_TEMP")))
        (root / "inputs.json").write_text(json.dumps(asdict(inputs)), encoding="utf-8")
        work = cls(root)
        work.run.mkdir()
        return work

    @classmethod
    def of_this_run(cls) -> Workspace:
        return cls(path_in("AUDITBOT_WORK"))
