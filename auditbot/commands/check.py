"""`auditbot check`: sweeps a few ops, and compares them with another checkout."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from pkgutil import iter_modules

from auditbot.commands.checkouts import Repository, import_folder
from auditbot.config import Config
from auditbot.config.loading import SweepRequest
from auditbot.engine.findings import Symptom
from auditbot.engine.process import INSTALLED, Source
from auditbot.engine.runner import opened
from auditbot.engine.selection import failed_recipes, find_op, unmatched_names
from auditbot.engine.sides import Side
from auditbot.engine.sweep import SweepStages
from auditbot.engine.verification import compare
from auditbot.errors import AuditError, InputError
from auditbot.git import git
from auditbot.protocol.cases import make_case
from auditbot.protocol.messages import Compare, Count, Time
from auditbot.records.cases import Case, Op, Placement, Setting, Shape
from auditbot.records.causes import verdict_on
from auditbot.records.explanations import Compared
from auditbot.records.findings import Finding
from auditbot.records.measurements import Measurement, calls_of
from auditbot.records.runs import Environment
from auditbot.records.verdicts import FAIL, Reason, Verdict, undecided, worst
from auditbot.runs.audit import accepted_reasons
from auditbot.terminal import note

# Cases that say nothing about the op, and so leave no doubt.
_NO_DOUBT = (Reason.FAILS_ON_CPU, Reason.CASE_MISPLACED, Reason.NEVER_ON_DEVICE, Reason.NOT_APPLICABLE)


@dataclass(frozen=True)
class Checked:
    op: Op
    environment: Environment
    version: str  # with the commit, and a word about uncommitted edits
    other_version: str | None
    findings: list[Finding]
    accepted: dict[str, str]  # the reason, by finding id
    measurements: list[Measurement]
    doubts: list[tuple[Case, Verdict]]  # the cases that could hide a finding
    # The first call at each shape: its count and its timing, in the other checkout and then in this one.
    table: dict[Case, list[tuple[Measurement, Measurement]]]
    compared: dict[Case, list[Compared]]  # the cases that the other checkout runs

    @property
    def changes(self) -> dict[Case, Verdict]:
        return {case: worst(each.verdict for each in found) for case, found in self.compared.items()}

    @property
    def verdict(self) -> Verdict:
        # The library can do nothing about a finding that is torch's alone.
        verdicts = [FAIL for f in self.findings if f.owner == "library" and f.id not in self.accepted]
        if not self.table:
            reason = next((m.reason for m in self.measurements if m.reason), "no call of it is known")
            remedy = "A recipe in the config can say how to call it"
            verdicts.append(undecided(Reason.OTHER, f"it did not run: {reason}. {remedy}"))
        if self.other_version and not self.compared:
            verdicts.append(undecided(Reason.OTHER, "no call of it gives a result in the other checkout"))
        return worst([*verdicts, *self.changes.values(), *(verdict for _, verdict in self.doubts)])


def check_ops(
    wanted: Sequence[str], request: SweepRequest, config: Config, against: str | None
) -> list[Checked]:
    library = request.library or config.library
    with ExitStack() as stack:
        checkout = None if against is None else stack.enter_context(other_checkout(against, library))
        runner = stack.enter_context(opened(request, config, None, checkout.ours if checkout else INSTALLED))
        here, config, on = runner.side, runner.config, runner.environment
        ops = list(dict.fromkeys(find_op(name, here.survey.ops, library) for name in wanted))
        note(f"Checking {', '.join(op.name for op in ops)} in {here.library_root}")
        there = checkout and stack.enter_context(Side(config, checkout.theirs))
        if there and there.library_root.resolve() == here.library_root.resolve():
            raise InputError(
                f"--against names {here.library_root}, which is the copy being checked. "
                "Name another checkout, or a git ref such as HEAD."
            )
        here.record(ops)
        if there:
            there.recorded = here.recorded
        stages = SweepStages(here, ops, request.settings)
        findings, measurements = stages.run(), here.pool.journal.measurements()
        about_the_config = (*unmatched_names(config, here.survey.ops), *failed_recipes(measurements))
        for text in (*here.recorded.notes, *about_the_config):
            note(f"Note: {text}")
        confirmed = {finding.id for finding in findings}
        unconfirmed = [each for each in stages.symptoms() if each.cause.id(on.library) not in confirmed]
        sides = [there, here] if there else [here]
        for side in sides if on.timed else ():
            side.worker.use_for_timing()

        def checked(op: Op) -> Checked:
            own = [measurement for measurement in measurements if measurement.op == op.name]
            found = [finding for finding in findings if op.name in finding.subjects]
            table = {
                case: [(s.run(Count(case)), s.run(Time(case))) for s in sides] for case in _first_call(own)
            }
            return Checked(
                op,
                on,
                _version(here),
                _version(there, checkout.commit) if there and checkout else None,
                found,
                accepted_reasons(findings, config.accepted, on.torch_version),
                own,
                list(_doubts(own, [each for each in unconfirmed if each.case.op == op.name], found, request)),
                table,
                _compared(op, list(table), own, there, here) if there else {},
            )

        return list(map(checked, ops))


def exit_status(checked: Sequence[Checked]) -> int:
    """A failure outranks an unknown outcome, which is raised."""
    unknown = (each for each in checked if each.verdict.unknown)
    doubts = [f"It is unknown whether {each.op.name} passes: {each.verdict.unknown}." for each in unknown]
    outcome = worst(each.verdict for each in checked).outcome
    if outcome == "unknown":
        raise AuditError(" ".join(doubts))
    for text in doubts:
        note(f"Note: {text}")
    return int(outcome == "fail")


def _doubts(
    measurements: list[Measurement], unconfirmed: list[Symptom], found: list[Finding], request: SweepRequest
) -> Iterator[tuple[Case, Verdict]]:
    """Yield the cases that were not judged. A large shape counts only if it showed a fault once."""
    steps = ["probe"] if any(m.counts for m in measurements) else ["probe", "count"]
    # Rounding moves most results in half precision, so it counts only in a setting that was named.
    strict = (Setting.PLAIN, *request.settings)
    for m in measurements:
        if m.outcome == "unknown" and m.step in steps and m.case and m.code:
            is_large_probe = m.step == "probe" and m.case.shape != Shape.BASE
            is_rounded = m.code == Reason.ROUNDING and m.case.setting not in strict
            if m.code not in _NO_DOUBT and not is_large_probe and not is_rounded:
                yield m.case, undecided(m.code, m.detail)
    for symptom in (each for each in unconfirmed if each.evidence.fault):
        again = [m for m in measurements if m.confirms and m.case == symptom.case]
        if (verdict := verdict_on(symptom.cause, again)).unknown:
            yield symptom.case, verdict
        elif verdict == FAIL and all(finding.kind != symptom.kind for finding in found):
            yield symptom.case, undecided(Reason.HIDDEN, "a fresh process failed too, in another function")


def _first_call(measurements: Sequence[Measurement]) -> list[Case]:
    """Return the first call at its own size and at each shape."""
    ran = [m.case for m in measurements if m.case and not m.confirms and (m.counts or m.on_device)]
    ran = [case for case in ran if case.setting == Setting.PLAIN]
    if not ran:
        return []
    counted = [m.case for m in measurements if m.case and m.counts and not m.confirms]
    usual = (Placement.FUNCTION, Placement.TO)
    first = min(counted or ran, key=lambda case: (case.call, case.placement not in usual))
    by_shape = {c.shape: c for c in ran if (c.call, c.placement) == (first.call, first.placement)}
    return [by_shape[shape] for shape in Shape if shape in by_shape]


def _compared(
    op: Op, in_table: Sequence[Case], measurements: Sequence[Measurement], there: Side, here: Side
) -> dict[Case, list[Compared]]:
    """Compare the table's cases, and every other call at its own size."""
    calls = list(calls_of(measurements))
    if op.name in there.ops:  # A call that the edit broke is not found here any more.
        calls += (call for call in there.run(there.finding_calls(there.ops[op.name])).calls if call.trusted)
    cases: dict[tuple[str, str], Case] = {}
    for case in (*in_table, *(make_case(op.name, c, next(iter(c.builds))) for c in calls if c.builds)):
        cases.setdefault((case.setup, case.invocation), case)
    compared = {}
    for case in cases.values():
        # A fix may draw its random numbers on another device than before.
        device_types = ["cpu"] if case.random else ["cpu", here.environment.device_type]
        compared[case] = compare(there.run, here.run, Compare(case, allows="fixes"), device_types)
    return {case: found for case, found in compared.items() if found}


def _version(side: Side, commit: str | None = None) -> str:
    on, root = side.environment, side.library_root
    is_edited = on.commit and git(root.parent, "status", "--porcelain", "--", root.name, ":(exclude)*.pyc")
    edits = " with uncommitted edits" if is_edited else ""
    commit = commit or on.commit
    return on.library_version + (f" at {commit[:8]}{edits}" if commit else "")


@dataclass(frozen=True)
class Checkout:
    theirs: Source
    ours: Source = INSTALLED
    commit: str | None = None  # for the files of a git ref


@contextmanager
def other_checkout(against: str, library: str) -> Iterator[Checkout]:
    """Take a path, or else a git ref. With a ref, our side is the checkout in the current folder."""
    package, path = library.partition(".")[0], Path(os.path.expanduser(against)).absolute()  # noqa: PTH111
    if not against.strip():
        raise InputError("--against is empty. Give it the root of a checkout, or a git ref.")
    if folder := import_folder(path, package):
        if git(Path(), "rev-parse", "--verify", "--quiet", "--end-of-options", f"{against}^{{commit}}"):
            raise InputError(
                f"--against {against!r} is ambiguous: it names a folder and a git ref. "
                f"Write ./{against} for the folder, or refs/heads/{against} for a branch."
            )
        yield Checkout(Source(folder))
        return
    try:
        repository = Repository.here(library)
        commit = repository.commit(against)
    except InputError as error:
        if os.path.exists(path):  # noqa: PTH110 - Path.exists raises for a name that is too long.
            raise InputError(f"{path} holds no {package} package. Name the root of a checkout.") from None
        raise InputError(
            f"--against {against!r:.100} is no folder, so it must be a git ref. {error}"
        ) from None
    with repository.exported(commit) as folder:
        yield Checkout(Source(folder, prefix=repository.prefix), Source(repository.folder), commit)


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
