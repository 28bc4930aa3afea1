"""Reads what triage is given, and leaves its findings in `--out`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from auditbot.errors import InputError
from auditbot.records.findings import Finding
from auditbot.records.runs import Sweep
from auditbot.runs import folder
from auditbot.runs.audit import Audit
from auditbot.runs.merging import merge_sweeps
from auditbot.runs.ranking import figures_of


def read_runs(folders: Sequence[Path]) -> Audit:
    sweeps = {path: folder.read_sweep(path) for path in {path.resolve(): path for path in folders}.values()}
    for path, sweep in sweeps.items():
        _check(sweep.findings, path / folder.FINDINGS)
    return Audit.from_sweep(merge_sweeps(sweeps))


def read_findings_file(path: Path, library: str) -> Audit:
    findings = folder.read_findings(path)
    _check(findings, path)
    return Audit.from_findings(findings, library)


def save_findings(audit: Audit, sources: Sequence[Path], out: Path) -> bool:
    """Write findings.json, unless it is the one source. Return whether another run had to make room."""
    target = out.resolve() / folder.FINDINGS
    given = {source.parent.resolve() / source.name for source in sources}
    if given == {target}:
        return False
    holds_another_run = target not in given and (out / folder.RUN).exists()
    if holds_another_run:
        # The other run moves away, or these findings would later be read as its own.
        previous = out / folder.PREVIOUS
        if previous.is_symlink() or any(source.is_relative_to(previous.resolve()) for source in given):
            raise InputError(
                f"{out} holds another run, which cannot move to {previous}. Choose another --out."
            )
        folder.set_aside(out)
    folder.write_findings(out, audit.findings)
    return holds_another_run


def _check(findings: Sequence[Finding], path: Path) -> None:
    for finding_id, count in Counter(finding.id for finding in findings).items():
        if count > 1 or not finding_id.strip():
            raise InputError(f"{path}: {count} findings have the id {finding_id!r:.80}. Give each its own.")
    for finding in findings:
        timings = [t for at in figures_of(finding) for t in (at.timing, at.first_timing) if t]
        gains = [gain for fix in (finding.evidence.fixes if finding.evidence else ()) for gain in fix.gains]
        sides = [side for timing in timings for side in (timing.cpu, timing.device)]
        sides += [side for gain in gains for side in (gain.before, gain.after)]
        if any(min(side, default=0) <= 0 for side in sides):
            raise InputError(
                f"{path}: finding {finding.id!r:.80} has a timing with no valid samples. Sweep again."
            )


def read_merged(folders: Sequence[Path]) -> Sweep:
    audit = read_runs(folders)
    assert audit.sweep
    return Sweep(audit.sweep.run, audit.sweep.measurements, audit.findings)
