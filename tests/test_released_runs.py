"""Run folders as released versions wrote them. Add to `data/released/`, and never change a file there.

bc6eb1c and d0642df are whole folders of those releases: `auditbot triage --dry-run --device emulated-mps` on
one op of kornia 0.8.3, with the report cut off after its title. The second also holds a review.
v1-emulated is `auditbot triage --dry-run --device emulated-mps` on three ops of kornia 0.8.3.
v1-cuda holds times: it is a sweep of kornia 0.8.3 on an H100, cut down to two ops.
v1-settings is that dry run on four ops of kornia 0.9.2. It has settings, patches and siblings.
v1-uploads is that dry run on three more. It has uploads from the CPU, and a launch-bound op.
v1-real-inputs is that dry run on four ops of kornia 0.10.0. It has real inputs, skipped settings and seals.
"""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from auditbot.records.causes import Cause
from auditbot.runs import folder
from tests.support.checkouts import files_in
from tests.support.github.story import story
from tests.support.sweeping import Folder, auditbot, sweep

__all__ = ["story"]

RELEASED = Path(__file__).parent / "data" / "released"
RUNS = pytest.mark.parametrize("run", sorted(RELEASED.iterdir()), ids=lambda path: path.name)


def written(run, name):
    return json.loads((run / name).read_text("utf-8"))


def was_compared(run, line):
    """The first two releases kept a flag for that."""
    return "written_by" in written(run, folder.RUN) or line.get("values_checked")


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
    lines = list(map(json.loads, (run / folder.JOURNAL).read_bytes().splitlines()))
    for line in lines:  # The outcome now says what the flag did. Only a running sweep read `accepted`.
        line.pop("accepted", None)
        line.pop("seal", None)
        if not was_compared(run, line) and (line["step"], line["outcome"]) == ("probe", "pass"):
            line["outcome"] = "unknown"
        line.pop("values_checked", None)
    files = {
        "run": {key: value for key, value in written(run, folder.RUN).items() if key != "seal"},
        "findings": written(run, folder.FINDINGS)["findings"],
        "measurements": list({line["key"]: line for line in lines}.values()),  # a job's last line counts
    }
    assert lost(files, json.loads(msgspec.json.encode(folder.read_sweep(run)))) == []


@RUNS
def test_its_findings_would_get_the_same_ids_today(run):
    findings = folder.read_sweep(run).findings
    assert findings
    assert all(f.id == Cause.of_finding(f).id("kornia") for f in findings)


@RUNS
def test_triage_plans_drafts_and_reports_it(story, run):
    assert story.cli("--dry-run", "--run", run).exit_code == 0
    then, now = (written(path, folder.PLAN)["decisions"] for path in (run, story.out))
    assert {d["finding"]: d.keys() for d in then} == {d["finding"]: d.keys() & then[0].keys() for d in now}
    drafts = "".join(path.read_text("utf-8") for path in (story.out / folder.DRAFTS).iterdir())
    report = (story.out / "report.html").read_text("utf-8")
    findings = folder.read_sweep(run).findings
    shared = {d["finding"] for d in then if "shares one issue" in d["reason"]}
    drafted = [f for f in findings if f.id not in shared and not (f.minor and f.family)]
    assert all(finding.repro.strip() in drafts for finding in drafted)
    assert report.count('id="finding-') == len(findings)


@RUNS
def test_a_pass_whose_values_were_not_compared_is_read_as_unknown(run):
    lines = {line["key"]: line for line in map(json.loads, (run / folder.JOURNAL).read_bytes().splitlines())}
    for measurement in folder.read_sweep(run).measurements:
        line = lines[measurement.key]
        if line["step"] == "probe" and line["outcome"] == "pass":
            assert measurement.outcome == ("pass" if was_compared(run, line) else "unknown")


@RUNS
def test_every_file_is_known_as_auditbots_own(run):
    files = [path for path in files_in(run) if path.name != ".gitignore"]
    assert [path for path in files if not folder.is_own(path)] == []


@pytest.mark.parametrize("release", ["bc6eb1c", "d0642df"])
def test_a_run_of_a_release_is_not_resumed_but_moves_aside_whole(tmp_path, release):
    def contents(place):
        return {path.relative_to(place): data for path, (data, _) in files_in(place).items()}

    (tmp_path / "shades.py").write_text("def darken(image):\n    return image / 2\n")
    out = shutil.copytree(RELEASED / release, tmp_path / "out", ignore=shutil.ignore_patterns("review"))
    before, options = contents(out), ("--library", "shades", "--device", "emulated-mps", "--setting=plain")
    refused = auditbot("sweep", "--out", out, *options, "--resume", path=[tmp_path])
    assert (refused.returncode, contents(out)) == (2, before)
    assert "another version of auditbot began it" in refused.stderr

    sweep(out, *options, path=[tmp_path])
    before.pop(Path(folder.KNOWN_CALLS), None)  # It belongs to no one run.
    assert contents(out / folder.PREVIOUS) == before
    assert Folder(out).run["exercised"] == ["shades.darken"]
