"""`auditbot check`: sweeps a few ops, and compares them with another checkout."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from pkgutil import iter_modules
from tempfile import TemporaryDirectory

from auditbot.commands.checkouts import Repository, for_workers, git, has_uncommitted_edits, import_folder
from auditbot.config import Config
from auditbot.config.loading import SweepRequest
from auditbot.engine.process import Source, Worker
from auditbot.engine.runner import opened
from auditbot.engine.selection import failed_recipes, unmatched_names
from auditbot.engine.sides import Side
from auditbot.engine.sweep import SweepStages
from auditbot.errors import AuditError, InputError, did_you_mean
from auditbot.protocol.cases import make_case
from auditbot.protocol.messages import Compared, FindCalls, Measured, Snapshot, SnapshotTaken
from auditbot.records.cases import FAMILIES, Call, Case, Op, Placement, Setting, Shape
from auditbot.records.findings import Finding
from auditbot.records.measurements import Measurement, calls_of
from auditbot.records.runs import Environment
from auditbot.records.verdicts import Reason
from auditbot.render.templates import code, fence
from auditbot.render.wording import duration, headline, where_it_ran
from auditbot.runs.audit import accepted_reasons
from auditbot.terminal import note


@dataclass(frozen=True)
class ShapeRow:
    """The counts and times of a case."""

    case: Case
    here: SnapshotTaken
    there: SnapshotTaken | None


@dataclass(frozen=True)
class Outcome:
    """How a case's outputs and gradients compare with the other checkout's."""

    case: Case
    here: SnapshotTaken | None  # None if it fails in the other checkout, on the CPU too

    @property
    def is_unknown(self) -> bool:
        return self.here is not None and self.here.is_unknown

    @property
    def differs(self) -> bool:
        if self.here is None or self.is_unknown:
            return False
        parts = (self.here.values, self.here.gradients)
        return bool(self.here.error) or any(part and not part.is_same for part in parts)


@dataclass(frozen=True)
class Checked:
    op: Op
    environment: Environment
    version: str  # with the commit, and a word about uncommitted edits
    other_version: str | None
    findings: list[Finding]
    accepted: dict[str, str]  # the reason, by finding id
    measurements: list[Measurement]
    rows: list[ShapeRow]
    outcomes: list[Outcome]

    @property
    def fails(self) -> bool:
        """The library can do nothing about a finding that is torch's alone."""
        remains = any(f.owner == "library" and f.id not in self.accepted for f in self.findings)
        return remains or any(outcome.differs for outcome in self.outcomes)

    @property
    def why_unknown(self) -> str | None:
        name = self.op.name
        if not self.rows:
            reason = next((m.reason for m in self.measurements if m.reason), "no call of it is known")
            return f"{name} did not run: {reason}. A recipe in the config can say how to call it."
        if self.is_inconclusive or any(outcome.is_unknown for outcome in self.outcomes):
            return f"It is unknown whether {name} passes; the lines above say why."
        if self.other_version and not any(outcome.here for outcome in self.outcomes):
            return f"{name} was not compared: no call of it runs in the other checkout, even on the CPU."
        return None

    @property
    def doubts(self) -> list[Measurement]:
        """Return the cases whose outcome is unknown, and that could hide a finding."""
        unknown = [
            m for m in self.measurements if m.outcome == "unknown" and m.step in ("probe", "count", "time")
        ]
        return [m for m in unknown if m.code not in (Reason.NEVER_ON_DEVICE, Reason.NOT_APPLICABLE)]

    @property
    def is_inconclusive(self) -> bool:
        """Tell whether a finding could be hidden. One shape that is too large to run does not count."""
        base = [m for m in self.doubts if m.case and m.case.shape == Shape.BASE]
        harmless = (Reason.FAILS_ON_CPU, Reason.CASE_MISPLACED, Reason.RANDOM_VALUES)
        # In half precision, rounding often moves values too far to judge them.
        rounded = [m for m in base if m.code == Reason.NOT_JUDGED and m.case and m.case.setting in FAMILIES]
        device_trouble = any(m.code not in harmless and m not in rounded for m in base)
        counted = [m.counts for m in self.measurements if m.step == "count"]
        return device_trouble or (bool(counted) and not any(counted))


def check_ops(
    wanted: Sequence[str], request: SweepRequest, config: Config, against: str | None
) -> list[Checked]:
    library = request.library or config.library
    with ExitStack() as stack:
        checkout = None if against is None else stack.enter_context(other_checkout(against, library))
        runner = stack.enter_context(opened(request, config, None))
        config, worker, on = runner.config, runner.side.worker, runner.environment
        ops = list(dict.fromkeys(find_op(name, runner.side.survey.ops, library) for name in wanted))
        note(f"Checking {', '.join(op.name for op in ops)} in {runner.side.library_root}")
        other, other_version, other_ops = None, None, []
        if checkout:
            there = stack.enter_context(Side(config, Source(checkout.folder)))
            other, survey = there.worker, there.survey
            other_version = _version(survey.environment, other.start().library_root, checkout.commit)
            other_ops = survey.ops
        pool = runner.side.pool
        findings = SweepStages(ops, on, pool, config, request.settings).run()
        measurements = pool.journal.measurements()
        for text in (*unmatched_names(config, runner.side.survey.ops), *failed_recipes(measurements)):
            note(f"Note: {text}")
        version = _version(on, str(runner.side.library_root))
        accepted = accepted_reasons(findings, config.accepted, on.torch_version)

        def checked(op: Op) -> Checked:
            own = [measurement for measurement in measurements if measurement.op == op.name]
            rows, compared = shape_rows(own, worker, other), []
            if other:
                calls = (*calls_of(own), *calls_there(op, other_ops, other))
                compared = outcomes(op, rows, calls, worker, other)
            found = [finding for finding in findings if op.name in finding.subjects]
            return Checked(op, on, version, other_version, found, accepted, own, rows, compared)

        return list(map(checked, ops))


def exit_status(checked: Sequence[Checked]) -> int:
    """A failure outranks an unknown outcome, which is raised."""
    unknown = [reason for each in checked if not each.fails and (reason := each.why_unknown)]
    if not any(each.fails for each in checked):
        if unknown:
            raise AuditError(" ".join(unknown))
        return 0
    for reason in unknown:
        note(f"Note: {reason}")
    return 1


def _version(on: Environment, library_root: str, commit: str | None = None) -> str:
    edits = " with uncommitted edits" if on.commit and has_uncommitted_edits(library_root) else ""
    commit = commit or on.commit
    return on.library_version + (f" at {commit[:8]}{edits}" if commit else "")


@dataclass(frozen=True)
class Checkout:
    folder: Path  # what goes on the search path
    commit: str | None = None  # for the files of a git ref


@contextmanager
def other_checkout(against: str, library: str) -> Iterator[Checkout]:
    """Take a path, or else a git ref. With a ref, workers import the checkout in the current folder."""
    package, path = library.partition(".")[0], Path(os.path.expanduser(against)).absolute()  # noqa: PTH111
    if not against.strip():
        raise InputError("--against is empty. Give it the root of a checkout, or a git ref.")
    if folder := import_folder(path, package):
        with for_workers():
            yield Checkout(folder)
        return
    commit = git(Path(), "rev-parse", "--verify", "--quiet", "--end-of-options", f"{against}^{{commit}}")
    if not commit:
        raise InputError(_why_unknown(against, path, package))
    repository = Repository.here(library)
    with TemporaryDirectory(prefix="auditbot-") as scratch:
        if not (folder := repository.export(commit, Path(scratch))):
            raise InputError(f"{repository.top} holds no {package} package at {against}. Name a later ref.")
        with for_workers(repository.folder):
            yield Checkout(folder, commit)


def _why_unknown(against: str, path: Path, package: str) -> str:
    if os.path.exists(path):  # noqa: PTH110 - Path.exists raises for a name that is too long.
        return f"{path} holds no {package} package. Give --against the root of a checkout of {package}."
    if git(Path(), "rev-parse", "--show-toplevel"):
        return f"--against {against!r:.100} is no folder, and no git ref here. Correct it, or fetch it first."
    return (
        f"--against {against!r:.100} is no folder, and git finds no checkout here. "
        f"For a git ref, install git and run this in a checkout of {package}."
    )


def shape_rows(measurements: Sequence[Measurement], worker: Worker, other: Worker | None) -> list[ShapeRow]:
    return [
        ShapeRow(case, _snapshot(worker, Snapshot(case)), _snapshot(other, Snapshot(case)) if other else None)
        for case in _first_call(measurements)
    ]


def _first_call(measurements: Sequence[Measurement]) -> list[Case]:
    """Return the first call at its own size and at each shape."""
    ran = [m.case for m in measurements if m.case and not m.confirms and (m.counts or m.on_device)]
    ran = [case for case in ran if case.setting == Setting.PLAIN]
    counted = [m.case for m in measurements if m.case and m.counts and not m.confirms]
    if not ran:
        return []
    first = min(
        counted or ran, key=lambda case: (case.call, case.placement not in (Placement.FUNCTION, Placement.TO))
    )
    by_shape = {
        case.shape: case for case in ran if (case.call, case.placement) == (first.call, first.placement)
    }
    return [by_shape[shape] for shape in Shape if shape in by_shape]


def calls_there(op: Op, ops: Sequence[Op], other: Worker) -> list[Call]:
    """Return the other checkout's valid calls. One that an edit broke is not found here any more."""
    twin = next((twin for twin in ops if twin.name == op.name), None)
    reply = twin and other.ask(FindCalls(twin), other.config.sweep.timeout_s)
    return [call for call in reply.measurement.calls if call.trusted] if isinstance(reply, Measured) else []


def outcomes(
    op: Op, rows: Sequence[ShapeRow], calls: Iterable[Call], worker: Worker, other: Worker
) -> list[Outcome]:
    """Compare the table's cases, and every other call at its own size."""
    cases = [row.case for row in rows]
    cases += [make_case(op.name, call, next(iter(call.builds))) for call in calls if call.builds]
    distinct: dict[tuple[str, str], Case] = {}
    for case in cases:
        distinct.setdefault((case.setup, case.invocation), case)
    return [_outcome(case, worker, other) for case in distinct.values()]


def _outcome(case: Case, worker: Worker, other: Worker) -> Outcome:
    with TemporaryDirectory(prefix="auditbot-") as folder:
        file = str(Path(folder, "results.pt"))
        if _snapshot(other, Snapshot(case, save_to=file)).error:
            return Outcome(case, None)
        return Outcome(case, _snapshot(worker, Snapshot(case, compare_with=file)))


def _snapshot(worker: Worker, request: Snapshot) -> SnapshotTaken:
    worker.use_for_timing()
    reply = worker.ask(request, worker.config.sweep.timeout_s)
    return (
        reply
        if isinstance(reply, SnapshotTaken)
        else SnapshotTaken(error="the process died, or hung", is_unknown=True)
    )


def find_op(wanted: str, ops: Sequence[Op], library: str) -> Op:
    """Take a whole dotted name, or its end; letter case counts only where it tells ops apart."""

    def ends_with(name: str, end: str) -> bool:
        return f".{name}".endswith(f".{end}")

    for matches in (
        lambda name: name == wanted,
        lambda name: ends_with(name, wanted),
        lambda name: ends_with(name.lower(), wanted.lower()),
    ):
        found = [op for op in ops if any(map(matches, (op.name, *op.aliases)))]
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(
                f"{wanted!r} names several ops. Choose one of {', '.join(op.name for op in found)}."
            )
    nearest = did_you_mean(wanted.rpartition(".")[2], (op.name.rpartition(".")[2] for op in ops))
    hint = nearest or " For an op of another library, give its whole dotted name."
    raise InputError(f"{library} has no public op {wanted!r}.{hint}")


def library_of(wanted: Sequence[str], configured: str) -> str:
    """Return the library that the dotted names start with, or else the configured one."""
    named = sorted({library for name in wanted if (library := _named_library(name, configured))})
    if len(named) > 1:
        raise InputError(f"These ops are of {' and '.join(named)}. Check one library at a time.")
    return named[0] if named else configured


def _named_library(wanted: str, configured: str) -> str | None:
    first, dot, _ = wanted.partition(".")
    if not dot or not first.isidentifier():
        return None
    if first == configured.partition(".")[0]:
        return configured
    package = find_spec(configured.partition(".")[0])
    folders = package.submodule_search_locations if package else None
    is_part = any(module.name == first for module in iter_modules(folders or []))
    return first if not is_part and (find_spec(first) or import_folder(Path.cwd(), first)) else None


_TOP_LINES = 3
_MAX_CALL = 600  # characters


def describe(checked: Checked) -> str:
    parts = (_headline(checked), _changes(checked), _table(checked), _top_lines(checked), _fixes(checked))
    return "\n\n".join(filter(None, ("\n".join(lines) for lines in parts)))


def _headline(checked: Checked) -> Iterator[str]:
    seen = checked.environment
    device = f"{seen.device}{' (predicted)' if seen.predicted else ''}"
    count = len(checked.findings)
    verdict = f"{count} finding{'s' if count > 1 else ''}" if count else "no finding"
    verdict = "unknown" if (checked.is_inconclusive or not checked.rows) and not count else verdict
    yield f"{code(checked.op.name)} in {seen.library} {code(checked.version)} on {device}: {verdict}."
    for finding in checked.findings:
        owner = ", in torch" if finding.owner == "torch" else ", minor" if finding.minor else ""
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
