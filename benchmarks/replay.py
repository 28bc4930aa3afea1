"""What recording and replaying a suite cost. Run it in the library's checkout, with pytest's arguments.

Times are processor time from the first test to the last, so that starting pytest does not flatter the ratio.
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import click

from auditbot.commands.replay import run_replay
from auditbot.config import load_config
from auditbot.config.loading import SweepRequest
from auditbot.engine.recording import read_calls, recording_command
from auditbot.protocol.recorded import SETTINGS_VARIABLE
from auditbot.runs.folder import read_run

MAX_TIME_RATIO, MAX_MEMORY_RATIO = 2, 1.1
MB = 2**20


@dataclass
class Result:
    seconds: float
    peak_mb: float
    outcomes: dict
    signatures: int


def run_suite(arguments, mode, repeats=1):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        report, seconds = folder / "report.xml", folder / "seconds"
        shared = [
            "-p",
            "replay_plugin",
            f"--repeats={repeats}",
            f"--junitxml={report}",
            f"--seconds-to={seconds}",
            *arguments,
        ]
        command, variables = recording_command(shared, load_config(), folder)
        if mode != "recording":
            del variables[SETTINGS_VARIABLE]
        if mode == "counting":
            command.append("--count-calls")
        search_path = [str(Path(__file__).absolute().parent), variables.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
        process = subprocess.Popen(
            command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        peak = os.wait4(process.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        tests = ElementTree.parse(report).findall(".//testcase")
        outcomes = {(test.get("classname"), test.get("name")): [part.tag for part in test] for test in tests}
        return Result(float(seconds.read_text()), peak / MB, outcomes, len(read_calls(folder)))


@click.command(help=__doc__)
@click.option("--device", default="emulated-mps")
@click.argument("arguments", nargs=-1, required=True)
def main(device, arguments):
    plain, counting, recording = (run_suite(arguments, mode) for mode in ("plain", "counting", "recording"))
    changed = [test for test, outcome in plain.outcomes.items() if recording.outcomes.get(test) != outcome]
    time_ratio = recording.seconds / counting.seconds
    click.echo(
        f"{len(plain.outcomes)} tests: {plain.seconds:.1f} s plain, {counting.seconds:.1f} s counting, "
        f"{recording.seconds:.1f} s recording; ratio {time_ratio:.2f}, at most {MAX_TIME_RATIO} wanted"
    )
    click.echo(f"Tests whose outcome recording changed: {changed or 'none'}")
    longer = run_suite(arguments, "recording", repeats=10)
    memory_ratio = longer.peak_mb / recording.peak_mb
    click.echo(
        f"Peak memory: {counting.peak_mb:.0f} MB counting, {recording.peak_mb:.0f} MB recording "
        f"{recording.signatures} signatures, {longer.peak_mb:.0f} MB for ten times the tests and "
        f"{longer.signatures} signatures; ratio {memory_ratio:.2f}, at most {MAX_MEMORY_RATIO} wanted"
    )
    with tempfile.TemporaryDirectory() as out:
        run_replay(SweepRequest(device=device), arguments, load_config(), Path(out))
        run = read_run(Path(out))
    rate = run.replay.signatures / run.stage_seconds["Replaying overloads"]
    click.echo(
        f"Replay on {device}: {rate:.0f} signatures a second; worker peak {run.peak_worker_bytes // MB} MB"
    )
    raise SystemExit(bool(changed) or time_ratio > MAX_TIME_RATIO or memory_ratio > MAX_MEMORY_RATIO)


if __name__ == "__main__":
    main()
