"""`python -m auditbot.action STEP`, where STEP is check, sweep, file, review or poll."""

import signal
import sys

from auditbot.action import workflow
from auditbot.errors import AuditError

_CANCELLED = 130


def main(step: str) -> int:
    # A runner cancels with SIGINT, and then with SIGTERM.
    for cancel in (signal.SIGINT, signal.SIGTERM):
        signal.signal(cancel, signal.default_int_handler)
    try:
        if step == "check":
            workflow.check()
            return 0
        from auditbot.action import audit, review

        work = workflow.Workspace(workflow.path_in("AUDITBOT_WORK"))
        if step == "review":  # the only step that a finding can fail
            return review.review(work)
        {"poll": audit.poll, "sweep": audit.sweep, "file": audit.file}[step](work)
        return 0
    except AuditError as error:
        workflow.report_failure(f"The {step} step failed", str(error))
        return error.exit_status
    except KeyboardInterrupt:
        workflow.report_failure(f"The {step} step was cancelled", "The artifact keeps what was done so far.")
        return _CANCELLED


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
