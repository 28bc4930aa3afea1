"""What `sweep` and `replay` do around their measuring."""

from collections.abc import Callable
from pathlib import Path

from auditbot.config import Config
from auditbot.records.runs import Sweep
from auditbot.render.report.page import write_report
from auditbot.render.selftest import rehearsed_templates
from auditbot.render.summary import print_findings
from auditbot.runs.audit import Audit
from auditbot.terminal import note, say


def measure_and_report(measure: Callable[[], Sweep], config: Config, out: Path) -> None:
    templates = rehearsed_templates(config.filing)  # A broken template must not cost a sweep.
    audit = Audit.from_sweep(measure()).accepting(config.accepted)
    for text in audit.notes:
        note(f"Note: {text}")
    print_findings(audit.findings)
    say(f"The report is {write_report(audit, templates, out)}")
    say(f"The run is in {out}. For issue drafts: auditbot triage --dry-run --run {out}")
