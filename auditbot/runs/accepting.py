"""Which findings the config's `accepted` covers, and which of its entries cover nothing."""

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from packaging.specifiers import SpecifierSet

from auditbot.config.schema import Accepted
from auditbot.records.findings import Finding
from auditbot.records.reasons import Reason
from auditbot.records.runs import IN_ANOTHER_SHARD, Sweep
from auditbot.runs.ordering import version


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
