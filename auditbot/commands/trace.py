"""`auditbot trace`: runs a user's program on a device, and reports what it meets there by source line."""

import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from auditbot.errors import AuditError, InputError
from auditbot.protocol.messages import TraceRequest, TraceResult
from auditbot.records.base import digest, to_json
from auditbot.records.findings import Finding
from auditbot.records.state import Stamp
from auditbot.render import wording
from auditbot.render.report import render_report
from auditbot.render.templates import Templates
from auditbot.runs import folder
from auditbot.runs.audit import Audit
from auditbot.terminal import say

_GRACE_S = 1  # for the program to end by the terminal's own Ctrl-C
_MAX_FINDINGS, _MAX_LINES = 15, 5  # on the terminal
_ENDINGS = {
    "failed": "The program failed for a reason of its own, so these are the findings up to there.",
    "not-emulated": "The emulator, or this machine, cannot do what the program asked. A Mac may.",
    "died": "The program's process died, so these are the findings up to its last new error.",
    "stopped": "The last error could not be mended, so the program ended there.",
    "interrupted": "The program was interrupted, so these are the findings up to there.",
}


def run_trace(request: TraceRequest, out: Path | None) -> int:
    """Return the exit status."""
    if not request.is_module and not Path(request.target).is_file():
        raise InputError(f"There is no script {request.target}. For a module, write -m {request.target}.")
    if out:
        folder.prepare(out, (folder.FINDINGS, folder.REPORT))
        folder.moves_to_previous(out)
    result = _traced(request)
    if result.ending == "refused":
        raise (InputError if result.exit_status == InputError.exit_status else AuditError)(result.refusal)
    findings = sorted(result.findings, key=_place_in_the_list)
    notes = _notes(result)
    say("\n".join(["", *_table(findings, result), *notes]))
    if out:
        audit = Audit(
            request.target,
            tuple(findings),
            Stamp(digest(findings)),
            None,
            notes=tuple(notes),
            is_emulated=result.predicted,
        )
        with folder.locked(out):
            folder.set_aside(out)
            folder.write_findings(out, findings)
            folder.write_text(out / folder.REPORT, render_report(audit, Templates(), lines=result.lines))
        say(f"The report is {out / folder.REPORT}")
    if result.ending in ("failed", "not-emulated", "died", "interrupted"):
        return 128 + signal.SIGINT if result.ending == "interrupted" else AuditError.exit_status
    return int(any(finding.fault and not finding.fault.fallback for finding in findings))


def _traced(request: TraceRequest) -> TraceResult:
    with TemporaryDirectory(prefix="auditbot-") as scratch:
        path = Path(scratch, "trace.json")
        path.write_bytes(to_json(request))
        process = subprocess.Popen([sys.executable, "-P", "-m", "auditbot.worker.program", path])
        try:
            process.wait()
        except KeyboardInterrupt:
            _interrupt(process)
        try:
            return msgspec.json.decode(path.read_bytes(), type=TraceResult)
        except msgspec.DecodeError:
            raise AuditError(
                f"The trace ended before the program began. Check that `{sys.executable}` can import torch."
            ) from None


def _interrupt(process: subprocess.Popen[bytes]) -> None:
    """Pass on a signal that only this process got. A second Ctrl-C kills the program."""
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_S)
        process.send_signal(signal.SIGINT)
        process.wait()
    except KeyboardInterrupt:
        process.kill()
        process.wait()


def _place_in_the_list(finding: Finding) -> tuple[bool, bool]:
    """Errors come first, and of those the user's own. The rest of the order is the program's."""
    traced = finding.evidence.traced if finding.evidence else None
    return not finding.fault, bool(finding.fault and traced and traced.own_line)


def _table(findings: list[Finding], result: TraceResult) -> list[str]:
    rows = []
    for number, finding in enumerate(findings[:_MAX_FINDINGS], 1):
        assert finding.evidence
        assert finding.evidence.traced
        frame = finding.evidence.traced.frame
        rows.append(f"{number:<3}{finding.kind:<19}{frame.place}: {frame.source:.80}")
        rows += (f"{'':<22}{wording.one_line(text)}" for text in wording.about_traced(finding))
    if len(findings) > _MAX_FINDINGS:
        rows.append(f"There are {len(findings) - _MAX_FINDINGS} more. `--out DIR` writes them all.")
    if result.lines and all(finding.fault for finding in findings):
        rows.append("No loop is bound by launches. The costliest lines:")
        for line in result.lines[:_MAX_LINES]:
            via = f", from {line.own_line.place}" if line.own_line else ""
            rows.append(f"   {line.frame.place}{via}: {wording.cost(line, predicted=result.predicted)}")
    return rows


def _notes(result: TraceResult) -> list[str]:
    device, errors = (
        result.device.upper(),
        sum(bool(f.fault and not f.fault.fallback) for f in result.findings),
    )
    notes = [_ENDINGS[result.ending]] if result.ending in _ENDINGS else []
    if result.ending == "failed" and errors:
        notes.append("Its failure may follow from a mend.")
    if result.total:
        notes.append(f"In all: {wording.cost(result.total, predicted=result.predicted)}.")
    elif not errors and result.ending == "finished":
        notes.append(
            f"The program never used {device}, so nothing was checked. It may need an option such as "
            f"`--device {result.device}`, look only for another GPU, or work in another thread or process."
        )
    if result.total or errors:
        how = "predicted by the emulator" if result.predicted else "measured"
        notes.append(f"Errors on {device}: {errors} ({how}). Values were not compared with the CPU's.")
    return notes
