"""Bisects a finding: one that a sweep has, or one that an op shows at either end."""

import math

from auditbot.commands.bisect.ends import Ends
from auditbot.config import Config
from auditbot.errors import AuditError
from auditbot.records.bisections import Bisection
from auditbot.records.findings import Finding
from auditbot.records.runs import Sweep


def bisect_finding(
    finding: Finding, sweep: Sweep, ends: Ends, config: Config, deadline: float = math.inf
) -> Bisection:
    """Bisect a finding of a sweep, on that sweep's device and with the case that showed it there.

    `ends` is a CommitEnds or a TorchEnds. At `deadline`, on the monotonic clock, it returns the range
    that is left, with `exact` false. It prints its progress, and writes no file but its cache of torch.
    It raises AuditError (or InputError) where there is no answer: an end is unknown or cannot be
    judged in time, the ends do not differ, or the finding has no case, as that of a replay.
    """
    raise AuditError("Bisecting is not available yet.")
