"""Sweeps ops with planted faults, and says whether this machine's errors are classified rightly."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from auditbot.commands.doctor.machine import Check, problem
from auditbot.config import Config
from auditbot.engine.pool.journal import Journal
from auditbot.engine.pool.pool import Pool
from auditbot.engine.pool.process import Worker
from auditbot.engine.running import survey_with
from auditbot.engine.sweep.stages import SweepStages
from auditbot.errors import AuditError
from auditbot.records.cases import Setting

_SUBJECT = "planted"
_SETTINGS = (Setting.PLAIN, Setting.FLOAT16, Setting.STRIDED)
_EXPECTED = {
    "healthy": None,
    "adds_a_cpu_tensor": "device-placement",
    "multiplies_by_a_cpu_matrix": "device-placement",
    "returns_elsewhere": "device-placement",
    "widens_to_float64": "unsupported-dtype",
    "has_a_wrong_branch": "wrong-result",
    "reads_each_row": "launch-bound",
    "overflows_in_half": "wrong-result",
    "needs_one_layout": "crash",
}


def check_planted_faults(config: Config) -> Iterator[Check]:
    config = replace(config, library="planted_faults", workers=replace(config.workers, count=1))
    try:
        with closing(Worker(config, Path(__file__).with_name("planted"))) as worker:
            survey = survey_with(worker)
            untimed = replace(survey.environment, timed=False)  # Times say nothing about these faults.
            with closing(Pool(worker, Journal(None))) as pool:
                findings = SweepStages(survey.ops, untimed, pool, worker.config, _SETTINGS).run()
    except AuditError as error:
        yield problem(_SUBJECT, error)
        return
    for name, kind in _EXPECTED.items():
        if kind == "unsupported-dtype" and survey.environment.device_type != "mps":
            continue
        op = f"planted_faults.{name}"
        own = [
            f
            for f in findings
            if op in f.subjects and (f.merits_issue or f.kind == kind or f.owner == "torch")
        ]
        if [(f.kind, f.owner) for f in own] == ([(kind, "library")] if kind else []):
            yield Check("ok", _SUBJECT, f"{name}: {kind or 'no finding'}")
            continue
        found = "; ".join(f"{f.kind} for {f.owner} ({f.error})" for f in own)
        doubts = (m.reason for m in pool.journal.measurements() if m.op == op and m.reason)
        text = f"{name} should give {kind or 'no finding'}, and gave {found or next(doubts, 'none')}"
        yield Check("problem", _SUBJECT, f"{text}. Paste this whole output into a bug report for auditbot.")
