"""What one check says."""

from dataclasses import dataclass
from typing import Literal

from auditbot.errors import AuditError


@dataclass(frozen=True)
class Check:
    # A problem stops a sweep or a filing, or makes it false. After a warning it still works.
    status: Literal["ok", "skipped", "warning", "problem"]
    subject: str
    text: str  # of a warning or a problem, it ends with the remedy
    exit_status: int = AuditError.exit_status  # of a problem


def problem(subject: str, error: AuditError) -> Check:
    return Check("problem", subject, str(error), error.exit_status)
