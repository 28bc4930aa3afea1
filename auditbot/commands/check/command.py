"""Sweeps one op, and takes its figures here and in another checkout."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from pkgutil import iter_modules

from auditbot.config import Config
from auditbot.config.overrides import SweepRequest
from auditbot.engine.pool.process import Worker
from auditbot.engine.pool.survey import survey_with
from auditbot.engine.running import opened
from auditbot.engine.sweep.selection import failed_recipes, unmatched_names
from auditbot.engine.sweep.stages import SweepStages
from auditbot.errors import AuditError, InputError, did_you_mean
from auditbot.protocol.messages import Snapshot, SnapshotTaken
from auditbot.records.cases import FAMILIES, Case, Op, Placement, Setting, Shape
from auditbot.records.findings import Finding
from auditbot.records.measurements import Measurement
from auditbot.records.reasons import Reason
from auditbot.records.runs import Environment
from auditbot.terminal import note


@dataclass(frozen=True)
class ShapeRow:
    case: Case
    here: SnapshotTaken
    there: SnapshotTaken | None


@dataclass(frozen=True)
class Checked:
    op: Op
    environment: Environment
    other_environment: Environment | None
    findings: list[Finding]
    measurements: list[Measurement]
    rows: list[ShapeRow]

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


def check_op(wanted: str, request: SweepRequest, config: Config, against: Path | None) -> Checked:
    library = request.library or config.library
    other_folder = import_folder(against, library) if against else None
    with opened(request, config, None) as runner, ExitStack() as stack:
        config, worker = runner.config, runner.worker
        op = find_op(wanted, runner.survey.ops, library)
        note(f"Checking {op.name} in {runner.library_root}")
        other = stack.enter_context(closing(Worker(config, other_folder))) if other_folder else None
        if other:
            other.use_for_timing()
        other_environment = survey_with(other).environment if other else None
        pool = stack.enter_context(runner.pool(None))
        findings = SweepStages([op], runner.environment, pool, config, request.settings).run()
        measurements = pool.journal.measurements()
        for text in (*unmatched_names(config, runner.survey.ops), *failed_recipes(measurements)):
            note(f"Note: {text}")
        if not any(measurement.on_device for measurement in measurements):
            reason = next((m.reason for m in measurements if m.reason), "no call of it is known")
            raise AuditError(
                f"{op.name} did not run: {reason}. A recipe in the config can say how to call it."
            )
        rows = [_row(case, worker, other) for case in _cases_to_show(measurements)]
    return Checked(op, runner.environment, other_environment, findings, measurements, rows)


def _cases_to_show(measurements: Sequence[Measurement]) -> list[Case]:
    """Return the first call at its own size and at each shape."""
    ran = [m.case for m in measurements if m.case and not m.confirms and (m.counts or m.on_device)]
    ran = [case for case in ran if case.setting == Setting.PLAIN]
    counted = [m.case for m in measurements if m.case and m.counts and not m.confirms]
    first = min(
        counted or ran, key=lambda case: (case.call, case.placement not in (Placement.FUNCTION, Placement.TO))
    )
    by_shape = {
        case.shape: case for case in ran if (case.call, case.placement) == (first.call, first.placement)
    }
    return [by_shape[shape] for shape in Shape if shape in by_shape]


def _row(case: Case, worker: Worker, other: Worker | None) -> ShapeRow:
    if other is None:
        return ShapeRow(case, _snapshot(worker, Snapshot(case)), None)
    other.start()
    file = str(other.launcher.home / f"{case.shape.name}.pt")
    there = _snapshot(other, Snapshot(case, save_to=file))
    return ShapeRow(case, _snapshot(worker, Snapshot(case, compare_with=file)), there)


def _snapshot(worker: Worker, request: Snapshot) -> SnapshotTaken:
    worker.use_for_timing()
    reply = worker.ask(request, worker.config.sweep.timeout_s)
    return reply if isinstance(reply, SnapshotTaken) else SnapshotTaken(error="the process died, or hung")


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


def import_folder(path: Path, library: str) -> Path:
    """Return what goes on the search path, for a checkout, its `src`, or the package's own folder."""
    package = library.partition(".")[0]
    path = path.expanduser().absolute()
    for folder in (path, path / "src", *([path.parent] if path.name == package else [])):
        if (folder / package / "__init__.py").is_file() or (folder / f"{package}.py").is_file():
            return folder
    raise InputError(
        f"{path} holds no {package} package. Give --against the root of a checkout of {package}."
    )


def library_of(wanted: str, configured: str) -> str:
    """Return the library that a dotted name starts with, unless it can be a part of the configured one."""
    first, dot, _ = wanted.partition(".")
    if not dot or not first.isidentifier() or first == configured.partition(".")[0]:
        return configured
    package = find_spec(configured.partition(".")[0])
    folders = package.submodule_search_locations if package else None
    is_part = any(module.name == first for module in iter_modules(folders or []))
    return first if find_spec(first) and not is_part else configured
