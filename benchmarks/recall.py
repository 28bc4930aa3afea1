"""How many of kornia's real device bugs the emulated sweep finds.

Each release that had a bug, or fixed one, is installed into FOLDER and swept for the ops of those
bugs. A bug is found when a finding names one of its ops, has its symptom, and points into the file
that held it; and when the release that fixed it has no such finding. auditbot was built with these
bugs in view, so this is a regression test and no accuracy on unseen bugs.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import click

DATA = Path(__file__).parent / "data"
TARGETS, SETTINGS_TARGET = {"known-bugs": 22, "fresh-bugs": 14}, 0.85
PLACEMENT = ({"device-placement"}, set())
# For each group of bugs, the kinds and the settings that can be its symptom.
SYMPTOMS = {
    "autocast": ({"wrong-result", "unsupported-dtype"}, {"autocast"}),
    "backward": ({"wrong-result", "crash"}, {"backward"}),
    "half": ({"wrong-result", "unsupported-dtype", "crash"}, {"float16", "bfloat16"}),
    "mixed-dtype": ({"wrong-result"}, {"float16", "bfloat16"}),
    # A reentrant checkpoint, which loses gradients, also makes `torch.autograd.grad` raise.
    "lost-gradient": ({"wrong-result", "crash"}, {"backward"}),
    "default-device": ({"device-placement", "unsupported-dtype"}, set()),
    "layout": ({"crash"}, {"strided", "channels_last"}),
    "float64": ({"unsupported-dtype"}, set()),
    "loop": ({"launch-bound"}, set()),
    "sync": ({"launch-bound"}, set()),
    "metal": ({"wrong-result"}, set()),
    "wrong-result": ({"wrong-result"}, set()),
    "placement": PLACEMENT,
    "silent-cpu": PLACEMENT,
    "unmoved-state": PLACEMENT,
}
# In neither set: with no `device`, its grid is made on the CPU.
GRID = {
    "id": "unproject-meshgrid-cpu",
    "version": "0.8.3",
    "fixed_in": None,
    "ops": ["kornia.geometry.unproject_meshgrid"],
    "file": "kornia/geometry/depth.py",
    "group": "placement",
}


def swept(version, ops, folder, device):
    """Return the findings of these ops in a release. A finished sweep in the folder is not repeated."""
    release, out = folder / version, folder / f"{version}-{device}"
    if not release.exists():
        install = ["pip", "install", "--quiet", "--no-deps", "--target", release, f"kornia=={version}"]
        subprocess.run([sys.executable, "-m", *install], check=True)
    if not (out / "findings.json").exists():
        selection = [f"--select=*.{name}" for name in sorted({op.rpartition(".")[2] for op in ops})]
        config = folder / "config.yaml"
        config.write_text("explain: {patch_tries: 0}")  # Patches would take half of the time.
        command = [
            sys.executable,
            "-m",
            "auditbot",
            "sweep",
            f"--device={device}",
            f"--out={out}",
            f"--config={config}",
            *selection,
        ]
        subprocess.run(
            command, env=os.environ | {"PYTHONPATH": str(release)}, check=True, stdout=subprocess.DEVNULL
        )
    return json.loads((out / "findings.json").read_text())["findings"]


def is_same_op(one, other):
    """An op keeps its subpackage and its last name from one release to the next."""
    return (one.split(".")[1], one.split(".")[-1]) == (other.split(".")[1], other.split(".")[-1])


def shows(finding, bug):
    kinds, settings = SYMPTOMS.get(bug["group"], (set(), set()))  # No setting tries the other groups.
    frames = (finding["evidence"]["fault"] or {}).get("frames", [])
    files = {finding["location"].partition(":")[0], *(frame["file"] for frame in frames)}
    has_setting = bool(settings & set(finding["settings"])) if settings else not finding["settings"]
    has_op = any(is_same_op(subject, op) for subject in finding["subjects"] for op in bug["ops"])
    return finding["kind"] in kinds and has_setting and has_op and bug["file"] in files


def outcome(bug, findings):
    found = [finding for finding in findings[bug["version"]] if shows(finding, bug)]
    later = {finding["id"] for finding in findings.get(bug["fixed_in"], ())}
    gone = sorted((f for f in found if f["id"] not in later), key=lambda f: f["tracker_only"])
    if not gone:
        return None, f"still shown in {bug['fixed_in']}" if found else "missed"
    finding = gone[0]
    symptom = (finding["error"] or finding["kind"]).splitlines()[0]
    where = f"{finding['location'].partition(':')[2]}: {symptom:.60}"
    as_what = "a tracker line" if finding["tracker_only"] else "an issue"
    return as_what, f"{as_what} in {where}"


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path, resolve_path=True))
@click.option("--device", default="emulated-mps")
def main(folder, device):
    sets = {name: json.loads((DATA / f"{name}.json").read_text())["bugs"] for name in TARGETS}
    bugs = [*(bug for of_set in sets.values() for bug in of_set), GRID]
    failures = json.loads((DATA / "setting-failures-0.8.3.json").read_text())["failures"]
    ops = {"0.8.3": [failure["op"] for failure in failures]}
    for bug in bugs:
        for version in filter(None, (bug["version"], bug["fixed_in"])):
            ops.setdefault(version, []).extend([*bug["ops"], *bug.get("siblings", ())])
    findings = {version: swept(version, ops[version], folder, device) for version in sorted(ops)}

    outcomes = {bug["id"]: outcome(bug, findings) for bug in bugs}
    for name, (_, text) in outcomes.items():
        click.echo(f"{name:<30} {text}")
    missed = [
        f"{failure['op']} in {failure['setting']}"
        for failure in failures
        if not any(
            is_same_op(seen["op"], failure["op"])
            for finding in findings["0.8.3"]
            for seen in finding["sightings"]
            if seen.get("setting") == failure["setting"]
        )
    ]
    share, is_met = 1 - len(missed) / len(failures), bool(outcomes[GRID["id"]][0])
    for name, of_set in sets.items():
        found = [as_what for bug in of_set if (as_what := outcomes[bug["id"]][0])]
        apart = f"{found.count('an issue')} as issues, {found.count('a tracker line')} as tracker lines"
        click.echo(f"{name}: {len(found)} of {len(of_set)} ({apart}); the target is {TARGETS[name]}")
        is_met = is_met and len(found) >= TARGETS[name]
    click.echo(f"Failures in settings: {share:.0%} of {len(failures)}; the target is {SETTINGS_TARGET:.0%}")
    click.echo("".join(f"  missed: {line}\n" for line in missed), nl=False)
    raise SystemExit(not is_met or share < SETTINGS_TARGET)


if __name__ == "__main__":
    main()
