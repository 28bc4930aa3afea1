"""Sweeps a few ops, and compares them with another checkout."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from auditbot.commands.check.against import other_checkout
from auditbot.commands.check.comparing import Outcome, ShapeRow, calls_there, outcomes, shape_rows
from auditbot.commands.check.naming import find_op
from auditbot.commands.checkouts import has_uncommitted_edits
from auditbot.config import Config
from auditbot.config.overrides import SweepRequest
from auditbot.engine.pool.process import Worker
from auditbot.engine.running import opened, survey_with
from auditbot.engine.sweep.selection import failed_recipes, unmatched_names
from auditbot.engine.sweep.stages import SweepStages
from auditbot.errors import AuditError
from auditbot.records.cases import FAMILIES, Op, Shape
from auditbot.records.findings import Finding
from auditbot.records.measurements import Measurement, calls_of
from auditbot.records.reasons import Reason
from auditbot.records.runs import Environment
from auditbot.runs.accepting import accepted_reasons
from auditbot.terminal import note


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
        config, worker, on = runner.config, runner.worker, runner.environment
        ops = list(dict.fromkeys(find_op(name, runner.survey.ops, library) for name in wanted))
        note(f"Checking {', '.join(op.name for op in ops)} in {runner.library_root}")
        other, other_version, other_ops = None, None, []
        if checkout:
            other = stack.enter_context(closing(Worker(config, checkout.folder)))
            other.use_for_timing()
            survey = survey_with(other)
            other_version = _version(survey.environment, other.start().library_root, checkout.commit)
            other_ops = survey.ops
        pool = stack.enter_context(runner.pool(None))
        findings = SweepStages(ops, on, pool, config, request.settings).run()
        measurements = pool.journal.measurements()
        for text in (*unmatched_names(config, runner.survey.ops), *failed_recipes(measurements)):
            note(f"Note: {text}")
        version = _version(on, runner.library_root)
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
