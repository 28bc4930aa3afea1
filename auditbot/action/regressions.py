"""Bisects a sweep's new errors, and writes each answer into its finding. No failure here fails the sweep."""

import sys
import time
from collections.abc import Mapping
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from auditbot.action import remembering, runner
from auditbot.action.programs import environment_of_programs
from auditbot.action.runner import Workspace
from auditbot.commands.bisect import bisect_finding
from auditbot.commands.bisect.histories import CommitEnds, Ends, TorchEnds
from auditbot.commands.compare import compare_sweeps
from auditbot.config import Config
from auditbot.errors import AuditError
from auditbot.records.changes import Bisection
from auditbot.records.findings import Bisected, Finding
from auditbot.records.kinds import KINDS
from auditbot.records.runs import Sweep
from auditbot.render.wording import short_name
from auditbot.runs import folder
from auditbot.runs.order import version


def add_causes(work: Workspace, python: Path, config: Config) -> None:
    inputs = work.inputs
    if not inputs.bisect_seconds or not (inputs.has_checkout or inputs.baseline_torch):
        return
    try:
        _add_causes(work, python, config)
    except Exception as error:  # Whatever went wrong, the sweep is whole and must go on to filing.
        runner.warn(f"New errors were not bisected. {_told(error)}")


def _add_causes(work: Workspace, python: Path, config: Config) -> None:
    inputs, deadline = work.inputs, time.monotonic() + work.inputs.bisect_seconds
    sweep = folder.read_sweep(work.run)
    last = remembering.last_sweep(inputs, config.library)
    baseline = folder.read_sweep(work.run / folder.BASELINE) if inputs.baseline_torch else None
    checkout = Path(inputs.kornia) if inputs.has_checkout else work.root
    regressions = _Regressions(sweep, last, baseline, config, checkout, python)
    # A finding is new only once, and that sweep may have been a dry run.
    causes = {finding.id: finding.cause for finding in last.findings if finding.cause} if last else {}
    failures = []
    for finding in regressions.to_bisect(causes):
        try:
            if time.monotonic() >= deadline:
                raise AuditError("The time ran out. Raise the input bisect-budget.")
            with runner.commands_stopped(), redirect_stderr(sys.stdout), environment_of_programs():
                ends = regressions.ends(finding, causes.get(finding.id))
                causes[finding.id] = _cause(bisect_finding(finding, sweep, ends, config, deadline))
        except Exception as error:  # The next finding may fare better.
            if finding.id not in causes:  # A range that cannot be narrowed is still an answer.
                failures.append(f"{short_name(finding)}, finding {finding.id}: {_told(error)}")
    folder.write_findings(work.run, (replace(f, cause=causes.get(f.id)) for f in sweep.findings))
    if sweep.run.ops.exercised:
        remembering.keep_sweep(inputs, config.library, work.run)
    for failure in failures[: runner.MAX_ANNOTATIONS]:
        runner.annotate("notice", failure, title="A new error was not bisected")


@dataclass(frozen=True)
class _Regressions:
    sweep: Sweep
    last: Sweep | None  # this runner's last sweep with the same inputs
    baseline: Sweep | None
    config: Config
    checkout: Path
    python: Path

    def to_bisect(self, causes: Mapping[str, Bisected]) -> list[Finding]:
        """Return the new errors, and after them those that an earlier sweep narrowed only to a range."""
        commits = {sweep.run.environment.commit for sweep in (self.last, self.sweep) if sweep}
        new = self._since_baseline | (self._since_last if len(commits - {None}) == 2 else set())
        due = (f for f in self.sweep.findings if (not causes[f.id].exact if f.id in causes else f.id in new))
        return sorted(due, key=lambda finding: (finding.id in causes, not finding.merits_issue))

    def ends(self, finding: Finding, so_far: Bisected | None) -> Ends:
        now = self.sweep.run.environment
        if so_far:
            kind = CommitEnds if so_far.over == "commits" else TorchEnds
            return kind(so_far.last_good, so_far.first_bad, self.checkout, self.python)
        if finding.id in self._since_baseline:
            return TorchEnds(self._good_torch(finding), _torch_of(self.sweep), self.checkout, self.python)
        assert self.last
        return CommitEnds(str(self.last.run.environment.commit), str(now.commit), self.checkout, self.python)

    def _good_torch(self, finding: Finding) -> str:
        """Return the newest earlier torch with which a sweep passed."""
        passed = [self.baseline, self.last if finding.id in self._since_last else None]
        versions = (version(_torch_of(sweep)) for sweep in passed if sweep)
        if not (older := [each for each in versions if each < version(_torch_of(self.sweep))]):
            raise AuditError("The baseline's torch is not the older one, so this is no regression.")
        return str(max(older))

    @cached_property
    def _since_baseline(self) -> set[str]:
        return self._errors_since(self.baseline)

    @cached_property
    def _since_last(self) -> set[str]:
        return self._errors_since(self.last)

    def _errors_since(self, earlier: Sweep | None) -> set[str]:
        new = compare_sweeps(earlier, self.sweep, self.config.accepted).new if earlier else ()
        return {finding.id for finding in new if not KINDS[finding.kind].is_speed}


def _torch_of(sweep: Sweep) -> str:
    return str(version(sweep.run.environment.torch_version))


def _cause(bisection: Bisection) -> Bisected:
    if bisection.change != "appears":
        raise AuditError("It showed at the old end and not at the new one, so it may be flaky.")
    in_torch = bisection.torch_commits
    return Bisected(
        op=bisection.op,
        over=bisection.over,
        last_good=bisection.last_old,
        first_bad=bisection.first_new,
        exact=bisection.exact,
        predicted=bisection.predicted,
        subject=bisection.subject or "",
        torch_commits=(in_torch.old, in_torch.new) if in_torch else None,
    )


def _told(error: Exception) -> str:
    return str(error) if isinstance(error, AuditError) else f"{type(error).__name__}: {error}"
