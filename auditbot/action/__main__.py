"""`python -m auditbot.action STEP`, where STEP is check, sweep, file, review or poll."""

from __future__ import annotations

import os
import signal
import sys

from auditbot.action import runner
from auditbot.action.inputs import read_inputs
from auditbot.action.runner import Workspace
from auditbot.errors import AuditError

_CANCELLED = 130


def main(step: str) -> int:
    # A runner cancels with SIGINT, and then with SIGTERM.
    for cancel in (signal.SIGINT, signal.SIGTERM):
        signal.signal(cancel, signal.default_int_handler)
    try:
        if step == "review":  # the only step that a finding can fail
            return _review()
        {"check": _check, "sweep": _sweep, "file": _file, "poll": _poll}[step]()
    except AuditError as error:
        runner.report_failure(f"The {step} step failed", str(error))
        return error.exit_status
    except KeyboardInterrupt:
        runner.report_failure(f"The {step} step was cancelled", "The artifact keeps what was done so far.")
        return _CANCELLED
    return 0


def _check() -> None:
    inputs = read_inputs(os.environ)
    work = Workspace.create(inputs)
    runner.set_outputs(
        {
            "work": work.root,
            "run-folder": "" if inputs.mode == "poll" else work.run,
            "downloads": work.downloads,
            "download-pattern": inputs.download_pattern,
            "upload-name": inputs.upload_name,
            "mode": inputs.mode,
            "index": work.index,
            "index-key": inputs.index_key,
        }
    )


def _sweep() -> None:
    from auditbot.action.sweeping import sweep

    sweep(Workspace.of_this_run())


def _file() -> None:
    from auditbot.action.filing import file

    file(Workspace.of_this_run())


def _poll() -> None:
    from auditbot.action.polling import poll

    poll(Workspace.of_this_run())


def _review() -> int:
    from auditbot.action.reviewing import review

    return review(Workspace.of_this_run())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
