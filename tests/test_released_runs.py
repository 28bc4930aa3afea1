"""Run folders as released versions wrote them. Add to `data/released/`, and never change a file there.

v1-emulated is `auditbot triage --dry-run --device emulated-mps` on three ops of kornia 0.8.3.
v1-cuda holds times: it is a sweep of kornia 0.8.3 on an H100, cut down to two ops.
v1-settings is that dry run on four ops of kornia 0.9.2. It has settings, patches and siblings.
v1-uploads is that dry run on three more. It has uploads from the CPU, and a launch-bound op.
"""

import json
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from auditbot.config import load_config
from auditbot.engine.pool.journal import key_of
from auditbot.engine.running import config_digest
from auditbot.protocol.messages import Probe
from auditbot.records.findings import fingerprint
from auditbot.runs import folder
from tests.support.github.story import story

__all__ = ["story"]

RELEASED = Path(__file__).parent / "data" / "released"
RUNS = pytest.mark.parametrize("run", sorted(RELEASED.iterdir()), ids=lambda path: path.name)


def written(run, name):
    return json.loads((run / name).read_text("utf-8"))


def lost(old, new, where=""):
    """Return the places where `new` lacks what `old` holds. It may hold more."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [place for key in old for place in lost(old[key], new.get(key), f"{where}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(new) >= len(old):
        return [
            place for index, item in enumerate(old) for place in lost(item, new[index], f"{where}[{index}]")
        ]
    return [] if old == new else [where]


@RUNS
def test_every_value_is_still_read(run):
    """Unknown keys are ignored, so a field that was renamed would otherwise go unnoticed."""
    lines = map(json.loads, (run / folder.JOURNAL).read_bytes().splitlines())
    files = {
        "run": written(run, folder.RUN),
        "findings": written(run, folder.FINDINGS)["findings"],
        "measurements": list({line["key"]: line for line in lines}.values()),  # a job's last line counts
    }
    assert lost(files, json.loads(msgspec.json.encode(folder.read_sweep(run)))) == []


@RUNS
def test_its_findings_would_get_the_same_ids_today(run):
    findings = folder.read_sweep(run).findings
    assert findings
    assert all(f.id == fingerprint("kornia", f.kind, f.owner, f.culprit, f.family) for f in findings)


@RUNS
def test_triage_plans_drafts_and_reports_it(story, run):
    assert story.cli("--dry-run", "--run", run).exit_code == 0
    then, now = (written(path, folder.PLAN)["decisions"] for path in (run, story.out))
    assert {d["finding"]: d.keys() for d in then} == {d["finding"]: d.keys() & then[0].keys() for d in now}
    drafts = "".join(path.read_text("utf-8") for path in (story.out / folder.DRAFTS).iterdir())
    report = (story.out / "report.html").read_text("utf-8")
    findings = folder.read_sweep(run).findings
    shared = {d["finding"] for d in then if "shares one issue" in d["reason"]}
    drafted = [f for f in findings if f.id not in shared and not (f.tracker_only and f.family)]
    assert all(finding.repro.strip() in drafts for finding in drafted)
    assert report.count('id="finding-') == len(findings)


def test_an_interrupted_run_can_still_be_resumed():
    """--resume needs the digest of the config, and the keys of finished jobs, to be what they were."""
    assert config_digest(replace(load_config(), device="emulated-mps")) == "47116f0e37640289"
    probes = [
        m for m in folder.read_journal(RELEASED / "v1-emulated") if m.step == "probe" and not m.confirms
    ]
    assert probes
    assert all(m.key == key_of(Probe(m.case, 3 if m.case.random else 1), confirms=False) for m in probes)
