"""Joins the shards of one sweep, and replays of the same versions on the same device."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from auditbot.errors import InputError
from auditbot.records.findings import Finding
from auditbot.records.replays import Variant
from auditbot.records.runs import IN_ANOTHER_SHARD, OpTotals, Run, Sweep
from auditbot.runs.ordering import moment
from auditbot.runs.ranking import rank, ranked

_NAMED_SHARDS = 20


def merge_sweeps(by_folder: Mapping[Path, Sweep]) -> Sweep:
    """Return one sweep, the same in whatever order its shards are given."""
    _check_one_sweep({folder: sweep.run for folder, sweep in by_folder.items()})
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
    first = min(runs, key=lambda folder: runs[folder].replay is not None)
    expected = _identity(runs[first])
    folder_by_shard: dict[tuple[int, int] | None, Path] = {}
    for folder, run in runs.items():
        for what, value in _identity(run).items():
            if value != expected[what]:
                raise InputError(
                    f"{first} and {folder} are of different sweeps: their {what} is {expected[what]} "
                    f"and {value}. Give --run the shards of one sweep, and triage the others on their own."
                )
        twin = folder if run.replay else folder_by_shard.setdefault(run.options.shard, folder)
        if twin != folder:
            raise InputError(f"{twin} and {folder} hold the same part of one sweep. Give only one of them.")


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
    """The strongest part gives the evidence, and one that needs no timing is the strongest."""
    best = min(
        parts, key=lambda part: (part.tracker_only, part.rests_on_timing, _is_variant(part), rank(part))
    )
    if len(parts) == 1:
        return best
    return replace(
        best,
        subjects=tuple(sorted({op for part in parts for op in part.subjects})),
        aliases=tuple(sorted({alias for part in parts for alias in part.aliases})),
        settings=tuple(dict.fromkeys(setting for part in (best, *parts) for setting in part.settings)),
        sightings=tuple(sorted({sighting for part in parts for sighting in part.sightings})),
    )
