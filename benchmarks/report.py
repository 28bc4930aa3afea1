"""How triage and the report grow with a run's size: python benchmarks/report.py RUN_FOLDER

The large run holds the given one ten times, each copy with its own ops and findings. Triage is a
whole dry run against the sample of issues: it reads the folder, plans, and writes drafts and the report.
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from auditbot.commands.triage import TriageRequest, run_triage
from auditbot.config import load_config
from auditbot.records.runs import Sweep
from auditbot.render.report import render_report
from auditbot.render.templates import Templates
from auditbot.runs import folder
from auditbot.runs.audit import Audit, read_merged

ISSUES = Path(__file__).parents[1] / "tests/data/dedupe/issues.json"
COPIES = 10
REPEATS = 3
SLACK = 1.5  # times linear growth; quadratic growth would be 10


def renamed(sweep: Sweep, copy: int) -> Sweep:
    library = sweep.run.environment.library
    text = msgspec.json.encode(sweep).decode().replace(f'"{library}.', f'"{library}.copy{copy}.')
    data = json.loads(text)
    for finding in data["findings"]:
        finding["id"] += str(copy)
    for measurement in data["measurements"]:
        measurement["key"] = f"{copy} {measurement['key']}"
    return msgspec.convert(data, Sweep)


def save_copies(sweep: Sweep, count: int, path: Path) -> None:
    copies = [renamed(sweep, copy) for copy in range(count)]
    exercised = tuple(op for copy in copies for op in copy.run.exercised)
    skipped = {op: reason for copy in copies for op, reason in copy.run.skipped.items()}
    folder.write_json(path / folder.RUN, replace(sweep.run, exercised=exercised, skipped=skipped))
    folder.write_findings(path, (finding for copy in copies for finding in copy.findings))
    measurements = [measurement for copy in copies for measurement in copy.measurements]
    (path / folder.JOURNAL).write_bytes(msgspec.json.Encoder().encode_lines(measurements))


def cpu_seconds(work: Callable[[], object], *, collect: bool) -> float:
    setup = "gc.enable()" if collect else "pass"
    with contextlib.redirect_stdout(io.StringIO()):
        return min(timeit.repeat(work, setup, time.process_time, REPEATS, number=1))


def measure(path: Path) -> tuple[float, float]:
    request, config = TriageRequest(dry_run=True, runs=(path,), issues=ISSUES), load_config()
    triage_s = cpu_seconds(lambda: run_triage(request, config, path), collect=True)
    audit, templates = Audit.from_sweep(read_merged([path])), Templates()
    # One pass of the garbage collector over the loaded run would fall into the large case alone.
    report_s = cpu_seconds(lambda: render_report(audit, templates), collect=False)
    ops, size_mb = len(audit.run.public_ops), (path / "report.html").stat().st_size / 2**20
    print(f"{ops:7,} {len(audit.findings):8,} {triage_s:8.2f} {report_s:8.2f} {size_mb:9.2f}")
    return triage_s, report_s


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    sweep = folder.read_sweep(parser.parse_args().run)
    print(f"{'ops':>7} {'findings':>8} {'triage s':>8} {'report s':>8} {'report MB':>9}")
    seconds = []
    for count in (1, COPIES):
        with tempfile.TemporaryDirectory() as path:
            save_copies(sweep, count, Path(path))
            seconds.append(measure(Path(path)))
    triage, report = (large / small for small, large in zip(*seconds, strict=True))
    print(f"{COPIES} times the run: triage took {triage:.1f} times as long, and the report {report:.1f}.")
    return int(max(triage, report) > COPIES * SLACK)


if __name__ == "__main__":
    sys.exit(main())
