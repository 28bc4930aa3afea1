"""The fresh folder of one run of the Action, through which its steps meet."""

from __future__ import annotations

import json
import tempfile
from dataclasses import asdict
from pathlib import Path

from auditbot.action.inputs import Inputs
from auditbot.action.runner import path_in

BASELINE = "baseline"  # In a run folder, the sweep that it is compared with.
REPLAY = "replay"  # In a run folder, the replay that is filed with it.


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.run = root / "run"
        self.downloads = root / "downloads"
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
