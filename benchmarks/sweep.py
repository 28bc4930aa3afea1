"""Emulated sweeps of all ops with this checkout, against one with a commit that had no settings.

This checkout sweeps twice: the plain calls alone, and every setting.
All three use the installed torch and kornia; put another kornia on PYTHONPATH to sweep that.
Run it in the repository's root, on an idle machine.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

MAX_WORKER_BYTES = 2e9
# Each sweep's options, and the greatest ratio to the earlier commit's time that passes.
SWEEPS = {"plain": (["--setting=plain"], 0.5), "whole": ([], 1.5)}


def swept(checkout, out, *options):
    """Return the seconds of a sweep, its largest worker's bytes, and its findings by id."""
    path = os.pathsep.join(filter(None, (str(checkout), os.environ.get("PYTHONPATH"))))
    command = [sys.executable, "-P", "-m", "auditbot", "sweep", "--device=emulated-mps", f"--out={out}"]
    started = time.perf_counter()
    subprocess.run(
        [*command, *options], env=os.environ | {"PYTHONPATH": path}, check=True, stdout=subprocess.DEVNULL
    )
    seconds = time.perf_counter() - started
    run, found = (json.loads((out / name).read_text()) for name in ("run.json", "findings.json"))
    return seconds, run["peak_worker_bytes"], {finding["id"]: finding for finding in found["findings"]}


def list_differences(against, old, new):
    for name, ours, theirs in ((against, old, new), ("this checkout", new, old)):
        only = [ours[key] for key in ours.keys() - theirs.keys() if not ours[key].get("settings")]
        for finding in sorted(only, key=lambda finding: finding["culprit"]):
            click.echo(f"only with {name}: {finding['kind']} in {finding['culprit']}")


@click.command(help=__doc__)
@click.option("--against", default="bc6eb1c", help="The earlier commit.")
@click.option("--out", type=click.Path(path_type=Path), help="Keep the run folders here.")
def main(against, out):
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        out = out or Path(folder)
        archive = subprocess.run(["git", "archive", against], check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        old_s, _, old = swept(folder, out / "old")
        for name, (options, target) in SWEEPS.items():
            new_s, peak, new = swept(Path.cwd(), out / name, *options)
            ratio = new_s / old_s
            click.echo(f"{name}: {new_s:.0f} s against {old_s:.0f} s")
            click.echo(f"  ratio {ratio:.2f}; the target is at most {target}")
            click.echo(
                f"  largest worker {peak / 1e9:.2f} GB; the target is under {MAX_WORKER_BYTES / 1e9:g}"
            )
            missed |= ratio > target or peak >= MAX_WORKER_BYTES
    list_differences(against, old, new)
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
