"""A whole emulated sweep with this checkout, against the same with an earlier commit.

Both use the installed torch and kornia; put another kornia on PYTHONPATH to sweep that.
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


def swept(checkout, out):
    """Return the seconds of a sweep, its largest worker's bytes, and its findings by id."""
    path = os.pathsep.join(filter(None, (str(checkout), os.environ.get("PYTHONPATH"))))
    command = [sys.executable, "-P", "-m", "auditbot", "sweep", "--device=emulated-mps", f"--out={out}"]
    started = time.perf_counter()
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - started
    run, found = (json.loads((out / name).read_text()) for name in ("run.json", "findings.json"))
    return seconds, run["peak_worker_bytes"], {finding["id"]: finding for finding in found["findings"]}


@click.command(help=__doc__)
@click.option("--against", default="bc6eb1c", help="The earlier commit.")
@click.option("--target", default=0.5, help="The greatest ratio of the times that passes.")
@click.option("--out", type=click.Path(path_type=Path), help="Keep both run folders here.")
def main(against, target, out):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", against], check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        old_s, _, old = swept(folder, (out or Path(folder)) / "old")
        new_s, peak, new = swept(Path.cwd(), (out or Path(folder)) / "new")
    for name, ours, theirs in ((against, old, new), ("this checkout", new, old)):
        only = [ours[key] for key in ours.keys() - theirs.keys() if not ours[key].get("settings")]
        for finding in sorted(only, key=lambda finding: finding["culprit"]):
            click.echo(f"only with {name}: {finding['kind']} in {finding['culprit']}")
    click.echo(
        f"{new_s:.0f} s against {old_s:.0f} s: ratio {new_s / old_s:.2f}; the target is at most {target}"
    )
    click.echo(f"largest worker: {peak / 1e9:.2f} GB; the target is under {MAX_WORKER_BYTES / 1e9:g}")
    raise SystemExit(new_s / old_s > target or peak >= MAX_WORKER_BYTES)


if __name__ == "__main__":
    main()
