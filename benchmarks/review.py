"""`auditbot review` against a whole sweep, on a clone of kornia's git history.

It plants ten faults in helpers at UNTIL, and sweeps all ops once with all of them. Each fault is then
reviewed alone, and must give every finding that the sweep has in that helper. Last it reviews the
commits before UNTIL that touch the package, oldest first, and compares their times with the sweep's.
The very first review, with an empty cache, is repeated to compare the two times.
The reports stay in OUT, to be read. Run it on an idle machine.
"""

import ast
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import click

TARGET, FIRST_REVIEW_TARGET = 0.1, 3
STRAY = "{0} + torch.zeros({0}.shape[-1], dtype={0}.dtype)"
FLOAT64 = "{0}.double().to({0}.dtype)"
NUMPY = "torch.from_numpy({0}.detach().numpy())"
FLOAT32 = "{0} @ torch.eye({0}.shape[-1], device={0}.device)"
VIEW = "{0}.view(-1).view({0}.shape)"
LOOP = "torch.stack([row * 1 for row in {0}.unbind(-2)], -2)"
# What each function does to its first argument.
FAULTS = {
    "color/gray.py:rgb_to_grayscale": VIEW,
    "color/utils.py:_apply_linear_transformation": STRAY,
    "enhance/equalization.py:_map_luts": FLOAT64,
    "enhance/jpeg.py:_dct_8x8": FLOAT32,
    "filters/kernels.py:_modified_bessel_0": FLOAT64,
    "geometry/camera/distortion_kannala_brandt.py:_distort_points_kannala_brandt_impl": STRAY,
    "geometry/epipolar/numeric.py:cross_product_matrix": STRAY,
    "geometry/subpix/dsnt.py:spatial_softmax2d": LOOP,
    "metrics/ssim.py:_crop": FLOAT64,
    "morphology/morphology.py:_neight2channels_like_kernel": NUMPY,
}


def git(*arguments):
    return subprocess.run(["git", *arguments], check=True, capture_output=True, text=True).stdout


def auditbot(command, out, *arguments, **variables):
    """Return the seconds that it took, and its findings."""
    line = [sys.executable, "-P", "-m", "auditbot", command, "--device=emulated-mps", f"--out={out}"]
    started = time.perf_counter()
    done = subprocess.run([*line, *arguments], env=os.environ | variables, capture_output=True, text=True)
    if done.returncode not in (0, 1, 3):
        raise click.ClickException(done.stderr)
    return time.perf_counter() - started, json.loads((out / "findings.json").read_text())["findings"]


def plant(place, fault):
    file, name = place.split(":")
    path = Path("kornia", file)
    lines = path.read_text().splitlines(keepends=True)
    [function] = [node for node in ast.parse("".join(lines)).body if getattr(node, "name", "") == name]
    first, argument = function.body[bool(ast.get_docstring(function))], function.args.args[0].arg
    lines.insert(first.lineno - 1, f"    {argument} = {fault.format(argument)}\n")
    path.write_text("".join(lines))


def pairs(findings):
    return {(finding["id"], op) for finding in findings for op in finding["subjects"]}


def review_planted(out):
    """Return the seconds of the whole sweep, and whether `review` found all that it found."""
    for place in FAULTS:
        plant(place, FAULTS[place])
    search_path = os.pathsep.join(filter(None, (".", os.environ.get("PYTHONPATH"))))
    sweep_s, swept = auditbot("sweep", out / "sweep", PYTHONPATH=search_path)
    click.echo(f"The whole sweep took {sweep_s:.0f} s")
    found_all = True
    for place in FAULTS:
        git("restore", ".")
        plant(place, FAULTS[place])
        seconds, reviewed = auditbot("review", out / place.partition(":")[2], "HEAD")
        expected = pairs(finding for finding in swept if finding["location"] == f"kornia/{place}")
        missed = expected - pairs(reviewed)
        found_all &= bool(expected) and not missed
        click.echo(
            f"{place}: {len(expected) - len(missed)} of {len(expected)} failing ops, in {seconds:.0f} s"
        )
    git("restore", ".")
    return sweep_s, found_all


def first_against_next(out):
    """Return how many times as long the first review of a leaf function takes as the next."""
    plant("color/sepia.py:sepia_from_rgb", VIEW)
    first_s, next_s = (auditbot("review", out / name, "HEAD")[0] for name in ("first", "next"))
    git("restore", ".")
    click.echo(f"The first review took {first_s:.0f} s and the next {next_s:.0f} s")
    return first_s / next_s


def review_commits(out, count, budget):
    times = []
    for commit in git("log", f"-{count}", "--first-parent", "--reverse", "--format=%h", "kornia").split():
        git("checkout", commit)
        seconds, new = auditbot("review", out / commit, "HEAD~1", f"--budget={budget}")
        summary = json.loads((out / commit / "review.json").read_text())
        ops = f"{len(summary['reviewed'])} ops, {len(summary['left_out'])} left out"
        failures = (
            f"{len(new)} new, {len(summary['broken'])} broken, {len(summary['uncompared'])} not compared"
        )
        click.echo(f"{commit}: {failures}; {ops}, in {seconds:.0f} s")
        times.append(seconds)
    return times


@click.command(help=__doc__)
@click.argument("kornia_git", type=click.Path(exists=True, resolve_path=True))
@click.argument("out", type=click.Path(path_type=Path, resolve_path=True))
@click.option("--until", default="b4f5a78a1", help="The newest commit.")
@click.option("--commits", default=30)
@click.option("--budget", default="5m", help="Of each commit's review.")
def main(kornia_git, out, until, commits, budget):
    git("clone", "--shared", "--no-checkout", kornia_git, out / "clone")
    os.chdir(out / "clone")
    os.environ["XDG_CACHE_HOME"] = str(out / "cache")
    git("checkout", until)
    first_ratio = first_against_next(out)
    sweep_s, found_all = review_planted(out)
    times = review_commits(out, commits, budget)
    ratio = median(times) / sweep_s
    click.echo(f"{len(times)} commits: the median is {median(times):.0f} s, and the worst {max(times):.0f} s")
    click.echo(f"ratio {ratio:.3f}; the target is at most {TARGET}")
    raise SystemExit(ratio > TARGET or first_ratio > FIRST_REVIEW_TARGET or not found_all)


if __name__ == "__main__":
    main()
