"""What triage works on: one sweep, or findings alone."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from msgspec.structs import replace

from auditbot.config.schema import Accepted, FilingConfig
from auditbot.records.digests import digest, error_gist
from auditbot.records.findings import Finding
from auditbot.records.runs import Run, Sweep
from auditbot.records.state import Stamp
from auditbot.runs.accepting import accepted_reasons, idle_entries
from auditbot.runs.coverage import Coverage
from auditbot.runs.ordering import lane_name, moment
from auditbot.runs.ranking import ranked


@dataclass(frozen=True)
class Audit:
    library: str
    findings: tuple[Finding, ...]  # by rank
    stamp: Stamp
    sweep: Sweep | None  # None for a findings file
    url: str | None = None  # of the workflow run that files it
    accepted: Mapping[str, str] = field(default_factory=dict)  # the reason, by finding id
    notes: tuple[str, ...] = ()  # about entries of `accepted` that accept nothing

    @classmethod
    def from_sweep(cls, sweep: Sweep) -> "Audit":
        run, on = sweep.run, sweep.run.environment
        stamp = Stamp(run.id, on.library_version, on.commit_date, on.torch_version, run.started)
        findings = (replace(f, predicted=f.predicted or on.predicted) for f in sweep.findings)
        return cls(on.library, tuple(ranked(findings)), stamp, sweep).dated(on.commit_date)

    @classmethod
    def from_findings(cls, findings: tuple[Finding, ...], library: str) -> "Audit":
        """The same findings are the same sweep, so that giving them twice writes once."""
        in_order = tuple(ranked(findings))
        return cls(library, in_order, Stamp(digest(in_order)), None)

    def dated(self, date: datetime | None) -> "Audit":
        """Give the findings the date of the library's code, unless they have one."""
        findings = (replace(f, audited=f.audited or (date and moment(date))) for f in self.findings)
        return dataclasses.replace(self, findings=tuple(findings))

    def accepting(self, entries: Sequence[Accepted]) -> "Audit":
        reasons = accepted_reasons(self.findings, entries, self.stamp.torch_version)
        notes = tuple(idle_entries(self.sweep, entries)) if self.sweep else ()
        return dataclasses.replace(self, accepted=reasons, notes=notes)

    def why_unwanted(self, finding: Finding, filing: FilingConfig) -> str:
        """Return why the config rules out an issue for a finding, or nothing if it does not."""
        if reason := self.accepted.get(finding.id):
            return f"accepted: {reason}"
        return "" if finding.kind in filing.kinds else f"`filing.kinds` leaves out {finding.kind}"

    @property
    def run(self) -> Run | None:
        return self.sweep.run if self.sweep else None

    @property
    def lane(self) -> str | None:
        if self.run is None:
            return None
        return lane_name(self.library, self.run.environment.device, self.stamp.torch_version)

    def lane_of(self, finding: Finding) -> str:
        device = f"emulated-{finding.device}" if finding.predicted else finding.device
        return self.lane or lane_name(self.library, device, None)

    @property
    def predicted(self) -> bool:
        if self.run:
            return self.run.environment.predicted
        return bool(self.findings) and all(finding.predicted for finding in self.findings)

    @cached_property
    def coverage(self) -> Coverage | None:
        return Coverage(self.sweep) if self.sweep else None


def broken_runner(audit: Audit, filing: FilingConfig) -> str | None:
    """Return why the machine, not the library, must be at fault."""
    if audit.sweep is None:
        return None
    ops_by_error: dict[str, set[str]] = defaultdict(set)
    for measurement in audit.sweep.measurements:
        for fault in (fault for fault in measurement.faults if not fault.case):  # Settings fail alike.
            ops_by_error[error_gist(fault.error)].add(measurement.op)
    tried = set(audit.sweep.run.exercised).union(*ops_by_error.values())
    error, failed = max(ops_by_error.items(), key=lambda item: len(item[1]), default=("", set()))
    if len(tried) < filing.broken_min_ops or len(failed) <= filing.broken_share * len(tried):
        return None
    return (
        f"The runner looks broken: {len(failed)} of {len(tried)} ops fail with one error ({error}). "
        "Check the machine and its torch, then sweep again."
    )
