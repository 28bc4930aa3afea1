"""What triage works on: one sweep, joined from its shards and replays, or a file of findings."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import islice
from pathlib import Path

from msgspec.structs import replace
from packaging.specifiers import SpecifierSet

from auditbot.config.schema import Accepted, FilingConfig
from auditbot.errors import InputError
from auditbot.records.base import digest, error_gist
from auditbot.records.causes import namesakes
from auditbot.records.findings import Finding, joined
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import is_about_nan
from auditbot.records.replays import ReplayVariant
from auditbot.records.runs import IN_ANOTHER_SHARD, OpTotals, Run, Sweep
from auditbot.records.state import Stamp
from auditbot.records.verdicts import Reason
from auditbot.runs import folder
from auditbot.runs.coverage import Coverage
from auditbot.runs.order import VIRTUAL, figures_of, lane_name, moment, rank, ranked, version


@dataclass(frozen=True)
class Audit:
    library: str
    findings: tuple[Finding, ...]  # by rank
    stamp: Stamp
    sweep: Sweep | None  # None for a findings file
    url: str | None = None  # of the workflow run that files it
    accepted: Mapping[str, str] = field(default_factory=dict)  # the reason, by finding id
    notes: tuple[str, ...] = ()  # about entries of `accepted` that accept nothing, or about a trace
    is_emulated: bool = False  # for a trace, which has no run and may have no finding to tell

    @classmethod
    def from_sweep(cls, sweep: Sweep) -> "Audit":
        run, on = sweep.run, sweep.run.environment
        stamp = Stamp(run.id, on.library_version, on.commit_date, on.torch_version, run.started)
        return cls(on.library, tuple(ranked(sweep.findings)), stamp, sweep).dated(on.commit_date)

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

    def is_doubtful(self, finding: Finding) -> bool:
        """Tell whether a virtual GPU shows it, and may be its cause. A broken import needs no GPU."""
        is_on_the_host = KINDS[finding.kind].is_on_the_host or finding.subjects == (self.library,)
        return bool(self.run and self.run.environment.virtual) and not is_on_the_host

    @property
    def run(self) -> Run | None:
        return self.sweep.run if self.sweep else None

    @property
    def lane(self) -> str | None:
        if self.run is None:
            return None
        on = self.run.environment
        return lane_name(self.library, VIRTUAL * on.virtual + on.device, self.stamp.torch_version)

    def lane_of(self, finding: Finding) -> str:
        device = f"emulated-{finding.device}" if finding.predicted else finding.device
        return self.lane or lane_name(self.library, device, None)

    @property
    def predicted(self) -> bool:
        if self.run:
            return self.run.environment.predicted
        return self.is_emulated or (
            bool(self.findings) and all(finding.predicted for finding in self.findings)
        )

    @cached_property
    def coverage(self) -> Coverage | None:
        return Coverage(self.sweep) if self.sweep else None


def broken_runner(audit: Audit, filing: FilingConfig) -> str | None:
    """Return a message if so many ops fail with one error that the machine must be at fault."""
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

    names = ((op, name) for op in _ops(finding) for name in (op, *namesakes(op, finding.aliases)))
    return {op for op, name in names if fnmatchcase(name, entry.op or "*")}


_NAMED_SHARDS = 20


def read_merged(folders: Sequence[Path]) -> Sweep:
    sweeps = {path: folder.read_sweep(path) for path in {path.resolve(): path for path in folders}.values()}
    for path, sweep in sweeps.items():
        _check(sweep.findings, path / folder.FINDINGS)
    return merge_sweeps(sweeps)


def read_findings_file(path: Path, library: str) -> Audit:
    """The stamp is a digest of the findings, so that giving them twice writes once."""
    findings = folder.read_findings(path)
    _check(findings, path)
    in_order = tuple(ranked(findings))
    return Audit(library, in_order, Stamp(digest(in_order)), None)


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


def merge_sweeps(by_folder: Mapping[Path, Sweep]) -> Sweep:
    """Return one sweep, the same in whatever order its shards are given."""
    _check_one_sweep({path: sweep.run for path, sweep in by_folder.items()})
    sweeps = sorted(
        by_folder.values(),
        key=lambda sweep: (sweep.run.replay is not None, sweep.run.options.shard or (0, 0), sweep.run.id),
    )
    by_id: dict[str, list[Finding]] = defaultdict(list)
    for sweep in sweeps:
        for finding in sweep.findings:
            predicted = finding.predicted or sweep.run.environment.predicted
            by_id[finding.id].append(replace(finding, predicted=predicted))
    return Sweep(
        _merge_runs([sweep.run for sweep in sweeps]),
        tuple(measurement for sweep in sweeps for measurement in sweep.measurements),
        tuple(ranked(map(_merge_findings, by_id.values()))),
    )


def _identity(run: Run) -> dict[str, object]:
    """Return what the parts of one sweep share. A replay has an id of its own, and no shards."""
    on = run.environment
    lane: dict[str, object] = {
        "library": (on.library, on.library_version, on.commit),
        "torch": on.torch_version,
        "device": on.device,
    }
    if run.replay:
        return lane
    return {"id": run.id, **lane, "number of shards": run.options.shard and run.options.shard[1]}


def _check_one_sweep(runs: Mapping[Path, Run]) -> None:
    first = min(runs, key=lambda path: runs[path].replay is not None)
    expected = _identity(runs[first])
    folder_by_shard: dict[tuple[int, int] | None, Path] = {}
    for path, run in runs.items():
        for what, value in _identity(run).items():
            if value != expected[what]:
                raise InputError(
                    f"{first} and {path} are of different sweeps: their {what} is {expected[what]} "
                    f"and {value}. Give --run the shards of one sweep, and triage the others on their own."
                )
        twin = path if run.replay else folder_by_shard.setdefault(run.options.shard, path)
        if twin != path:
            raise InputError(f"{twin} and {path} hold the same part of one sweep. Give only one of them.")


def _merge_runs(runs: Sequence[Run]) -> Run:
    notes = tuple(dict.fromkeys((*_missing_shards(runs), *(note for run in runs for note in run.notes))))
    if len(runs) == 1:
        return replace(runs[0], notes=notes)
    exercised = {op for run in runs for op in run.exercised}
    reasons = [(op, why) for run in runs for op, why in run.skipped.items() if op not in exercised]
    skipped = dict(reasons) | {op: why for op, why in reasons if why != IN_ANOTHER_SHARD}
    return replace(
        runs[0],
        started=min((run.started for run in runs), key=moment),
        environment=replace(runs[0].environment, virtual=any(run.environment.virtual for run in runs)),
        ops=OpTotals(
            public=max(run.ops.public for run in runs),
            exercised=len(exercised),
            scaled=sum(run.ops.scaled for run in runs),
            unchecked=sum(run.ops.unchecked for run in runs),
            untimed=sum(run.ops.untimed for run in runs),
        ),
        exercised=tuple(sorted(exercised)),
        skipped=skipped,
        notes=notes,
    )


def _missing_shards(runs: Sequence[Run]) -> list[str]:
    shards = {run.options.shard for run in runs if run.options.shard}
    total = max((count for _, count in shards), default=0)
    absent = (f"{index}/{total}" for index in range(1, total + 1) if (index, total) not in shards)
    missing = ", ".join(islice(absent, _NAMED_SHARDS))
    more = " and more" if total - len(shards) > _NAMED_SHARDS else ""
    note = f"Missing shard {missing}{more}: the ops there are unknown, and nothing changes for them."
    return [note] if missing else []


def _merge_findings(parts: Sequence[Finding]) -> Finding:
    """Join what several runs found under one id. Evidence that needs no timing is preferred."""

    def fitness_to_show(part: Finding) -> tuple[object, ...]:
        replay = part.evidence.replay if part.evidence else None
        is_variant = replay is not None and replay.variant != ReplayVariant.AS_RECORDED
        return part.minor, part.rests_on_timing, is_about_nan(part.error), is_variant, rank(part)

    return joined(sorted(parts, key=fitness_to_show)) if len(parts) > 1 else parts[0]
