"""Reads what triage is given, and joins shards and replays of one sweep into one run."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from auditbot.errors import InputError
from auditbot.records.findings import Finding
from auditbot.records.replays import Variant
from auditbot.records.runs import IN_ANOTHER_SHARD, OpTotals, Run, Sweep
from auditbot.runs import folder
from auditbot.runs.audit import Audit
from auditbot.runs.ordering import moment
from auditbot.runs.ranking import figures_of, rank, ranked

_NAMED_SHARDS = 20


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
            by_id[finding.id].append(finding)
    return Sweep(
        _merge_runs([sweep.run for sweep in sweeps]),
        tuple(measurement for sweep in sweeps for measurement in sweep.measurements),
        tuple(ranked(map(_merge_findings, by_id.values()))),
    )


def _identity(run: Run) -> dict[str, object]:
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
        ),
        exercised=tuple(sorted(exercised)),
        skipped=skipped,
        notes=notes,
    )


def _missing_shards(runs: Sequence[Run]) -> list[str]:
    shards = {run.options.shard for run in runs if run.options.shard}
    total = max((count for _, count in shards), default=0)
    looked_at = range(1, min(total, len(shards) + _NAMED_SHARDS) + 1)
    missing = [f"{index}/{total}" for index in looked_at if (index, total) not in shards]
    if not missing:
        return []
    more = " and more" if len(shards) + len(missing) < total else ""
    return [
        f"Missing shard {', '.join(missing)}{more}: the ops there are unknown, and nothing changes for them."
    ]


def _is_variant(finding: Finding) -> bool:
    replay = finding.evidence.replay if finding.evidence else None
    return replay is not None and replay.variant != Variant.AS_RECORDED


def _merge_findings(parts: Sequence[Finding]) -> Finding:
    """Join what several runs found under one id. Evidence that needs no timing is preferred."""
    best = min(parts, key=lambda part: (part.minor, part.rests_on_timing, _is_variant(part), rank(part)))
    if len(parts) == 1:
        return best
    return replace(
        best,
        subjects=tuple(sorted({op for part in parts for op in part.subjects})),
        aliases=tuple(sorted({alias for part in parts for alias in part.aliases})),
        sightings=tuple(sorted({sighting for part in parts for sighting in part.sightings})),
        settings=tuple(dict.fromkeys(setting for part in (best, *parts) for setting in part.settings)),
        cause=next((part.cause for part in (best, *parts) if part.cause), None),
    )
