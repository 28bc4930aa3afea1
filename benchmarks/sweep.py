"""Two whole emulated sweeps with this checkout, against one with the last release, and against the floor.

The first has an empty cache and folder, and the second finds both as the first left them.
All use the installed torch and kornia; put another kornia on PYTHONPATH to sweep that.
Run it in the repository's root, on an idle machine.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import click
import torch

from auditbot.protocol.isolation import refuse_network
from auditbot.runs.folder import read_journal
from auditbot.worker.bench import CASE_ERRORS, Prepared, Refused
from auditbot.worker.catalog.weights import Weights
from auditbot.worker.session import import_library

MAX_WORKER_BYTES = 2e9
MAX_RATIOS = {"first": 0.75, "second": 0.6}  # to the release's time
MAX_SHARE_BEFORE_A_FINDING = 0.25


def swept(checkout, out, cache):
    """Return the seconds of a sweep, and those until it showed a confirmed finding."""
    path = os.pathsep.join(filter(None, (str(checkout), os.environ.get("PYTHONPATH"))))
    command = [sys.executable, "-P", "-m", "auditbot", "sweep", "--device=emulated-mps", f"--out={out}"]
    variables = os.environ | {"PYTHONPATH": path, "XDG_CACHE_HOME": str(cache)}
    started = time.perf_counter()
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as sweep:
        shown = [time.perf_counter() - started for line in sweep.stderr if line.startswith(b"Confirmed:")]
    if sweep.returncode:
        raise click.ClickException(f"The sweep with {checkout} ended with status {sweep.returncode}.")
    seconds = time.perf_counter() - started
    return seconds, min(shown, default=seconds)


def floor_seconds(run):
    """Return how long a sweep's cases take as plain float32 calls on the CPU, spread over all cores.

    A case counts once for each input on which it ran. Nothing is compared, emulated or differentiated.
    """
    refuse_network(Refused)
    import_library("kornia")
    Weights(None).install("kornia")
    torch.set_num_threads(1)
    cases, runs = {}, Counter()
    for m in read_journal(run):
        if m.case and not m.confirms and (m.counts or (m.step == "probe" and m.on_device)):
            cases[m.case.setup, m.case.invocation] = m.case
            runs[m.case.setup, m.case.invocation] += max(len(m.by_input), 1)
    total = 0
    for text, case in cases.items():
        started = time.perf_counter()
        with suppress(*CASE_ERRORS):
            Prepared(case, "cpu", 0).invoke()
        total += (time.perf_counter() - started) * runs[text]
        torch.set_default_device(None)
    return total / os.cpu_count()


def findings_in(run):
    return {
        each["id"]: each["subjects"] for each in json.loads((run / "findings.json").read_text())["findings"]
    }


@click.command(help=__doc__)
@click.option("--against", default="d0642df", help="The earlier commit.")
@click.option("--out", type=click.Path(path_type=Path), help="Keep the run folders here.")
def main(against, out):
    missed, times = False, {}
    with tempfile.TemporaryDirectory() as folder:
        out, cache = out or Path(folder), Path(folder, "cache")
        archive = subprocess.run(["git", "archive", against], check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        old_s, _ = swept(folder, out / "old", cache)
        for name, target in MAX_RATIOS.items():
            times[name], until_a_finding = swept(Path.cwd(), out / "new", cache)
            ratio, share = times[name] / old_s, until_a_finding / times[name]
            peak = json.loads((out / "new/run.json").read_text())["peak_worker_bytes"]
            click.echo(f"{name}: {times[name]:.0f} s against {old_s:.0f} s")
            click.echo(f"  ratio {ratio:.2f}; the target is at most {target}")
            click.echo(f"  first finding at {share:.2f} of it; the target is {MAX_SHARE_BEFORE_A_FINDING}")
            click.echo(f"  largest worker {peak / 1e9:.2f} GB; the limit is {MAX_WORKER_BYTES / 1e9:g}")
            missed |= ratio > target or share > MAX_SHARE_BEFORE_A_FINDING or peak >= MAX_WORKER_BYTES
        are_the_same = findings_in(out / "new") == findings_in(out / "new/previous")
        click.echo(f"the two sweeps have {'the same' if are_the_same else 'different'} findings")
        floor = floor_seconds(out / "new")
    click.echo(f"floor: {floor:.0f} s; the first sweep takes {times['first'] / floor:.1f} times as long")
    raise SystemExit(missed or not are_the_same)


if __name__ == "__main__":
    main()
