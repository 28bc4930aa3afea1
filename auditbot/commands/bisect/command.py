"""Bisects a finding: one that a sweep has, or one that an op shows at either end."""

import math
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from auditbot.commands.bisect.choosing import choose
from auditbot.commands.bisect.ends import Ends, TorchEnds
from auditbot.commands.bisect.fixed_case import fixed_case_of
from auditbot.commands.bisect.history import CommitLine
from auditbot.commands.bisect.line import Line
from auditbot.commands.bisect.memory import Memory, installed_in, source_digest
from auditbot.commands.bisect.narrowing import Narrowing
from auditbot.commands.bisect.search import OutOfTime
from auditbot.commands.bisect.stepping import Stepper
from auditbot.commands.bisect.text import describe
from auditbot.commands.bisect.torches import TorchLine
from auditbot.commands.checkouts import for_workers
from auditbot.config import Config
from auditbot.config.overrides import SweepRequest, with_request
from auditbot.errors import AuditError
from auditbot.records.bisections import Bisection
from auditbot.records.digests import unordered_digest
from auditbot.records.findings import Finding
from auditbot.records.runs import Sweep
from auditbot.runs import folder
from auditbot.terminal import note, say

BISECTION = "bisect.json"


def bisect_op(op: str, finding_id: str | None, ends: Ends, config: Config, out: Path) -> Bisection:
    with _stepper(ends, config, out, math.inf) as stepper:
        bisection = Narrowing(choose(op, finding_id, stepper), stepper).run()
    folder.write_json(out / BISECTION, bisection)
    say(describe(bisection, stepper.line.label))
    note(f"Wrote {out / BISECTION}.")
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
        folder.prepare_in_a_checkout(out)
    with for_workers(line.library_folder):
        sources = []
        if line.over == "torch":  # No version shows an edit to the library.
            for root in installed_in(ends.python, config.library).library:
                note(f"Using {config.library} in {root}")
                sources.append(source_digest(Path(root)))
        key = unordered_digest((line.over, config, installed.versions, sources, os.environ["PYTHONPATH"]))
        with closing(Stepper(line, config, ends.python, Memory(out, key), deadline)) as stepper:
            yield stepper
