"""What triage works on: one sweep, or findings alone, with those that the config's `accepted` covers."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase
from functools import cached_property

from msgspec.structs import replace
from packaging.specifiers import SpecifierSet

from auditbot.config.schema import Accepted, FilingConfig
from auditbot.records.base import digest, error_gist
from auditbot.records.findings import Finding
from auditbot.records.runs import IN_ANOTHER_SHARD, Run, Sweep
from auditbot.records.state import Stamp
from auditbot.records.verdicts import Reason
from auditbot.runs.coverage import Coverage
from auditbot.runs.ordering import lane_name, moment, version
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


def accepted_reasons(
    findings: Iterable[Finding], entries: Sequence[Accepted], torch_version: str | None
) -> dict[str, str]:
    """Return the reason by finding id. Accepting one op does not accept the cause for its other ops."""
    reasons = {}
    for finding in findings:
        covering = {entry: ops for entry in entries if (ops := _covered(entry, finding, torch_version))}
        if set().union(*covering.values()) == _ops(finding):
            reasons[finding.id] = "; ".join(dict.fromkeys(entry.reason.strip() for entry in covering))
    return reasons


def idle_entries(sweep: Sweep, entries: Sequence[Accepted]) -> Iterator[str]:
    """Yield a note for each entry that accepts nothing, if the sweep is whole enough to tell."""
    if not entries or not _is_whole(sweep):
        return
    torch_version = sweep.run.environment.torch_version
    accepted = accepted_reasons(sweep.findings, entries, torch_version)
    for number, entry in enumerate(entries, 1):
        name = f"Entry {number} of `accepted` ({entry.finding or entry.op or entry.kind})"
        matched = [finding for finding in sweep.findings if _covered(entry, finding, torch_version)]
        if not matched:
            advice = "Remove it, unless another device or torch needs it."
            yield f"{name} matches no finding with torch {torch_version}. {advice}"
        elif not any(finding.id in accepted for finding in matched):
            yield f"{name} covers only some ops of finding {matched[0].id}. To accept them all, give that id."


def _is_whole(sweep: Sweep) -> bool:
    run = sweep.run
    is_part = run.options.select or run.options.settings or IN_ANOTHER_SHARD in run.skipped.values()
    was_cut_short = any(measurement.code == Reason.OUT_OF_TIME for measurement in sweep.measurements)
    return bool(run.ops.exercised) and not (is_part or was_cut_short)


def _ops(finding: Finding) -> set[str]:
    return set(finding.subjects) or {finding.aten_op or finding.id}


def _covered(entry: Accepted, finding: Finding, torch_version: str | None) -> set[str]:
    """Return the finding's ops that the entry covers."""
    if entry.finding not in (None, finding.id) or entry.kind not in (None, finding.kind):
        return set()
    # A nightly counts as its release. A file of findings has no version, and then any range holds.
    if entry.torch and torch_version and version(torch_version).base_version not in SpecifierSet(entry.torch):
        return set()

    def names(op: str) -> list[str]:
        return [op, *(alias for alias in finding.aliases if alias.endswith(f".{op.rpartition('.')[2]}"))]

    return {op for op in _ops(finding) if any(fnmatchcase(name, entry.op or "*") for name in names(op))}
