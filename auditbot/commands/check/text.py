"""What `auditbot check` prints. The tables are Markdown, for a pull request."""

from collections.abc import Iterator

from auditbot.commands.check.command import Checked
from auditbot.commands.check.comparing import ShapeRow
from auditbot.protocol.messages import Compared, SnapshotTaken
from auditbot.records.cases import Case
from auditbot.render.markdown import code, duration, fence
from auditbot.render.wording import headline, where_it_ran

_TOP_LINES = 3
_MAX_CALL = 600  # characters


def describe(checked: Checked) -> str:
    parts = (_outcome(checked), _changes(checked), _table(checked), _top_lines(checked), _fixes(checked))
    return "\n\n".join(filter(None, ("\n".join(lines) for lines in parts)))


def _outcome(checked: Checked) -> Iterator[str]:
    seen = checked.environment
    device = f"{seen.device}{' (predicted)' if seen.predicted else ''}"
    count = len(checked.findings)
    verdict = f"{count} finding{'s' if count > 1 else ''}" if count else "no finding"
    verdict = "unknown" if (checked.is_inconclusive or not checked.rows) and not count else verdict
    yield f"{code(checked.op.name)} in {seen.library} {code(checked.version)} on {device}: {verdict}."
    for finding in checked.findings:
        owner = ", in torch" if finding.owner == "torch" else ", minor" if finding.tracker_only else ""
        where = f"at {code(finding.location)}: {code(headline(finding))} (finding {code(finding.id)})"
        reason = checked.accepted.get(finding.id)
        yield f"- {finding.kind}{owner}, {where}{f', accepted: {code(reason)}' if reason else ''}"
    doubts = (f"- Unknown {where_it_ran(m.case)}: {code(m.reason)}" for m in checked.doubts if m.case)
    yield from dict.fromkeys(doubts)


def _changes(checked: Checked) -> Iterator[str]:
    compared = [outcome for outcome in checked.outcomes if outcome.here and not outcome.is_unknown]
    changed = [outcome for outcome in compared if outcome.differs]
    if changed and (here := changed[0].here):
        how = f"outputs: {_difference(here.values)}; gradients: {_difference(here.gradients)}"
        how = f"here it raises {code(here.error)}" if here.error else how
        yield (
            f"**The results differ** from the other checkout's in {len(changed)} of {len(compared)} cases. "
            f"This is the first ({how}):\n\n{_source(changed[0].case)}"
        )
    elif compared:
        yield f"No output or gradient changed in the {len(compared)} cases that both checkouts run."
    for outcome in checked.outcomes:
        if outcome.here and outcome.is_unknown:
            yield f"- Not compared {where_it_ran(outcome.case)}: {code(outcome.here.error)}"


def _source(case: Case) -> str:
    return fence(f"{case.setup}\n{case.statement()}", "python", _MAX_CALL)


def _table(checked: Checked) -> Iterator[str]:
    if not checked.rows:
        return
    seen = checked.environment
    sides = ["cpu", seen.device_type] if seen.timed else ["cpu"]
    headings = ["Shape", "Kernel calls", "Launches", "Syncs", *(f"{side.upper()} time" for side in sides)]
    others = len({m.case.call for m in checked.measurements if m.case}) - 1
    yield f"The table is for this call{f'; a finding may come from {others} more' if others else ''}:\n"
    yield f"{_source(checked.rows[0].case)}\n"
    if checked.other_version:
        yield (
            f"Each arrow goes from the other checkout, {code(checked.other_version)}, "
            f"to {code(checked.version)}. The last two columns are the largest absolute differences "
            "between the two, on the CPU, and on the device where the other was right.\n"
        )
        headings += ["Outputs", "Gradients"]
    yield f"| {' | '.join(headings)} |"
    yield "|---" + "|--:" * (len(headings) - 1) + "|"
    compared = {(o.case.setup, o.case.invocation): o.here for o in checked.outcomes}
    for row in checked.rows:
        yield f"| {' | '.join(_cells(row, sides, compared.get((row.case.setup, row.case.invocation))))} |"
    errors = {("There", row.there.error) for row in checked.rows if row.there and row.there.error}
    errors |= {("Here", row.here.error) for row in checked.rows if row.here.error}
    yield from (f"\n{where} it fails with {code(error)}" for where, error in sorted(errors))


def _cells(row: ShapeRow, sides: list[str], compared: SnapshotTaken | None) -> list[str]:
    here = _figures(row.here, sides)
    if row.there is None:
        return [row.case.shape, *here]
    pairs = zip(_figures(row.there, sides), here, strict=True)
    differences = (compared.values, compared.gradients) if compared else (None, None)
    return [row.case.shape, *(f"{old} → {new}" for old, new in pairs), *map(_difference, differences)]


def _difference(compared: Compared | None) -> str:
    if compared is None:
        return "not compared"
    if compared.is_same:
        return f"{compared.largest:.3g} (rounding)" if compared.largest else "equal"
    return f"{compared.largest:.3g}" if compared.largest else "another shape or dtype, or NaN elsewhere"


def _figures(taken: SnapshotTaken, sides: list[str]) -> list[str]:
    if not (counts := taken.counts):
        return ["fails"] * (3 + len(sides))
    times = (duration(taken.seconds[side]) for side in sides)
    return [f"{counts.aten_calls:,}", f"{counts.launches:,}", f"{counts.syncs:,}", *times]


def _top_lines(checked: Checked) -> Iterator[str]:
    counted = [
        (row.case.shape, row.here.counts) for row in checked.rows if row.here.counts and row.here.counts.lines
    ]
    if counted:
        shape, counts = max(counted, key=lambda pair: pair[1].events)
        lines = (
            f"{at.frame.file}:{at.frame.line}, launches: {at.launches:,}, syncs: {at.syncs:,}\n"
            f"    {at.frame.source}"
            for at in counts.lines[:_TOP_LINES]
        )
        yield f"The busiest lines at {shape}:\n"
        yield fence("\n".join(lines))
    attributed = [(m.case.shape, m.attribution) for m in checked.measurements if m.case and m.attribution]
    if attributed:
        shape, found = max(attributed, key=lambda pair: sum(kernel.device_s for kernel in pair[1].kernels))
        yield f"\nThe costliest kernels at {shape}:"
        for kernel in found.kernels[:_TOP_LINES]:
            place = code(
                f"{kernel.frame.file}:{kernel.frame.line}" if kernel.frame else "outside the library"
            )
            yield f"- {place}, {code(kernel.kernel)}: {duration(kernel.device_s)}"


def _fixes(checked: Checked) -> Iterator[str]:
    for finding in checked.findings:
        for fix in finding.evidence.fixes[:1] if finding.evidence else ():
            yield f"A verified fix: {fix.rewrite.summary}.\n\n{fence(fix.rewrite.diff, 'diff')}"
