"""Bisects a finding: one that a sweep has, or one that an op shows at either end."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from auditbot.commands.bisect.lines import CommitLine, Ends, Line, TorchEnds, TorchLine
from auditbot.commands.bisect.search import (
    Narrowing,
    OutOfTime,
    checked_ends,
    describe,
    finding_line,
)
from auditbot.commands.bisect.steps import (
    FixedCase,
    Memory,
    Stepper,
    fixed_case_of,
    installed_in,
    op_now,
)
from auditbot.commands.check import find_op
from auditbot.commands.checkouts import for_workers
from auditbot.config import Config
from auditbot.config.loading import SweepRequest, with_request
from auditbot.engine.pool import Journal, Pool
from auditbot.engine.runner import source_digest
from auditbot.engine.sweep import SweepStages
from auditbot.errors import AuditError, InputError
from auditbot.protocol.messages import BrokenImport, Surveyed
from auditbot.records.base import unordered_digest
from auditbot.records.cases import Op
from auditbot.records.causes import Cause
from auditbot.records.changes import Bisection
from auditbot.records.findings import Finding
from auditbot.records.runs import Sweep
from auditbot.records.verdicts import TRANSIENT
from auditbot.runs import folder
from auditbot.terminal import note, say


def bisect_op(op: str, finding_id: str | None, ends: Ends, config: Config, out: Path) -> Bisection:
    with _stepper(ends, config, out, math.inf) as stepper:
        bisection = Narrowing(choose(op, finding_id, stepper), stepper).run()
    folder.write_json(out / folder.BISECTION, bisection)
    say(describe(bisection, stepper.line.label))
    note(f"Wrote {out / folder.BISECTION}.")
    return bisection


def bisect_finding(
    finding: Finding, sweep: Sweep, ends: Ends, config: Config, deadline: float = math.inf
) -> Bisection:
    """Bisect a finding of a sweep, on that sweep's device and with the case that showed it there.

    `ends` is a CommitEnds or a TorchEnds. At `deadline`, on the monotonic clock, it returns the range
    that is left, with `exact` false. It prints its progress, and writes no file but its cache of torch.
    It raises AuditError (or InputError) where there is no answer: an end is unknown or cannot be
    judged in time, the ends do not differ, or the finding has no case, as that of a replay.
    """
    on = sweep.run.environment
    config = with_request(config, SweepRequest(device=on.device, library=on.library))
    fixed = fixed_case_of(finding, sweep.measurements, config)
    try:
        with _stepper(ends, config, None, deadline) as stepper:
            return Narrowing(fixed, stepper).run()
    except OutOfTime:
        raise AuditError("The time ran out before both ends were checked.") from None


@contextmanager
def _stepper(ends: Ends, config: Config, out: Path | None, deadline: float) -> Iterator[Stepper]:
    installed = installed_in(ends.python, config.library)
    line: Line
    if isinstance(ends, TorchEnds):
        line = TorchLine(ends, config, installed.versions.get("torch"), deadline)
    else:
        line = CommitLine(ends, config.library)
    if out:
        folder.prepare(out, folder.OF_BISECT, hide_from_git=True)
    with for_workers(line.library_folder):
        sources = []
        if line.over == "torch":  # No version shows an edit to the library.
            for root in installed_in(ends.python, config.library).library:
                note(f"Using {config.library} in {root}")
                sources.append(source_digest(Path(root)))
        key = unordered_digest((line.over, config, installed.versions, sources, os.environ["PYTHONPATH"]))
        with closing(Stepper(line, config, ends.python, Memory(out, key), deadline)) as stepper:
            yield stepper


def choose(wanted: str, finding_id: str | None, stepper: Stepper) -> FixedCase:
    old, new = stepper.line.steps[0], stepper.line.steps[-1]
    found: dict[str, dict[str, FixedCase]] = {}
    for end in (new, old):
        found[end] = {fixed.finding.id: fixed for fixed in _cases_at(end, wanted, stepper)}
        if finding_id and (fixed := found[end].get(finding_id.strip().lower())):
            return fixed
    every = found[old] | found[new]
    if finding_id is not None:
        others = f"Choose one of:\n{_listed(every.values())}" if every else "It has none. Try other ends."
        raise InputError(f"{wanted} has no finding {finding_id!r:.80} at either end. {others}")
    at_one_end = [fixed for key, fixed in every.items() if (key in found[old]) != (key in found[new])]
    if not at_one_end:
        both = (
            f"the same findings at both:\n{_listed(every.values())}\n" if every else "no finding at either. "
        )
        raise InputError(f"The ends do not differ: {wanted} has {both}Choose ends that are further apart.")
    return _the_one_that_differs(_without_twins(at_one_end), stepper)


def _the_one_that_differs(cases: Sequence[FixedCase], stepper: Stepper) -> FixedCase:
    """An id can be at one end only because its function moved, or because another fault hid it."""
    differing, problems = [], []
    for fixed in cases:
        try:
            checked_ends(fixed, stepper)
            differing.append(fixed)
        except InputError as error:
            problems.append(str(error))
    if not differing:
        raise InputError("\n".join(problems))
    weighty = [fixed for fixed in differing if not fixed.finding.minor] or differing
    if len(weighty) > 1:
        raise InputError(
            f"Several findings differ between the ends. Choose one with --finding:\n{_listed(differing)}"
        )
    if minor := [fixed for fixed in differing if fixed is not weighty[0]]:
        note(f"Note: minor findings differ too. --finding chooses one:\n{_listed(minor)}")
    return weighty[0]


def _without_twins(cases: Iterable[FixedCase]) -> list[FixedCase]:
    """A missing kernel is a finding of the library and one of torch. Both have one answer."""
    by_cause: dict[str, FixedCase] = {}
    for fixed in sorted(cases, key=lambda each: (each.finding.minor, each.finding.owner)):
        finding = fixed.finding
        kernel = finding.aten_op if finding.kind in ("missing-op", "slow-path") else None
        by_cause.setdefault(f"{finding.kind} {finding.family} {kernel or finding.id}", fixed)
    return list(by_cause.values())


def _listed(cases: Iterable[FixedCase]) -> str:
    return "\n".join(f"  {finding_line(fixed.finding)}" for fixed in cases)


def _cases_at(end: str, wanted: str, stepper: Stepper) -> tuple[FixedCase, ...]:
    key = f"{wanted} {end}"
    if key not in stepper.memory.known.cases:
        is_import = wanted == stepper.config.library
        cases = _import_at(end, stepper) if is_import else _swept_at(end, wanted, stepper)
        stepper.memory.known.cases[key] = tuple(cases)
        stepper.memory.save()
    return stepper.memory.known.cases[key]


def _import_at(end: str, stepper: Stepper) -> list[FixedCase]:
    found = stepper.visit_end(end).found
    if not isinstance(found, BrokenImport) or not (culprit := found.fault.culprit):
        return []
    on = found.environment
    finding = Finding(
        id=Cause("crash", "library", culprit.function).id(on.library),
        kind="crash",
        owner="library",
        device=on.device_type,
        subjects=(on.library,),
        location=culprit.location,
        error=found.fault.error,
        predicted=on.predicted,
    )
    return [FixedCase(finding=finding, op=on.library, fault=found.fault)]


def _swept_at(end: str, wanted: str, stepper: Stepper) -> list[FixedCase]:
    if not (op := op_now(_find(wanted, end, stepper).name, _survey_at(end, stepper).ops)):
        return []
    note(f"Sweeping {op.name} at {stepper.line.label(end)}")
    visit = stepper.visit(end)
    with closing(Pool(visit.worker, Journal(None))) as pool:
        pool.shows_progress = False
        stages = SweepStages([op], visit.environment, pool, stepper.config)
        if visit.environment.timed:
            findings = stages.run()
        else:  # The same findings, without the time that patches take.
            stages.measure()
            findings = stages.findings(lambda _: True, fixes=False)
    measurements = pool.journal.measurements()
    if trouble := next((m for m in measurements if m.code in TRANSIENT), None):
        raise AuditError(f"The sweep of {op.name} was disturbed: {trouble.reason}. Run the command again.")
    if not findings and not any(m.on_device for m in measurements):
        reason = next((m.reason for m in measurements if m.reason), "no call of it is known")
        note(f"Note: it did not run there: {reason}. A recipe in the config can say how to call it.")
    return [fixed_case_of(finding, measurements, stepper.config) for finding in findings]


def _find(wanted: str, end: str, stepper: Stepper) -> Op:
    """The op may have its name at only one of the ends."""
    problems = []
    for step in dict.fromkeys([end, stepper.line.steps[0], stepper.line.steps[-1]]):
        ops = _survey_at(step, stepper).ops
        try:
            return find_op(wanted, ops, stepper.config.library)
        except InputError as error:
            problems.append(error)
    raise problems[0]


def _survey_at(end: str, stepper: Stepper) -> Surveyed:
    found, library = stepper.visit_end(end).found, stepper.config.library
    if isinstance(found, BrokenImport):
        raise InputError(
            f"{library} does not import at {stepper.line.label(end)}: {found.fault.error.splitlines()[0]}. "
            f"Choose another end, or find where the import broke with `auditbot bisect {library}`."
        )
    return found
