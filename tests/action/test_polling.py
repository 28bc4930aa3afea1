"""The daily workflow, with an index of nightlies on the loopback."""

import subprocess

import yaml

from tests.action.runner_stand_in import ROOT, expand
from tests.support.github.sweeps import bug, save, sweep

POLL, START = yaml.safe_load((ROOT / "docs/workflows/nightly.yml").read_text())["jobs"]["poll"]["steps"]
INPUTS = POLL["with"] | {"config": "quick.yaml"}
MONDAY, TUESDAY = "2.15.0.dev20260914", "2.15.0.dev20260915"


def test_only_a_nightly_for_the_mac_that_was_not_swept_is_due(workflow, github, list_nightly):
    def due():
        github.log.clear()
        job = workflow.job(INPUTS)
        assert (job.status, github.writes) == (0, []), job.log
        return job.outputs["nightly"]

    list_nightly(MONDAY)
    assert due() == MONDAY
    save(sweep(bug("Shear"), torch=MONDAY), workflow.artifacts / "auditbot-run-1-of-1")
    assert workflow.job({"mode": "file", "config": "quick.yaml"}).status == 0
    list_nightly(TUESDAY, "manylinux_2_28_x86_64")
    assert due() == ""
    list_nightly(TUESDAY)
    assert due() == TUESDAY
    github.world.repository().issues[-1].state = "closed"  # the tracker, which pauses the bot
    assert due() == ""


def test_an_index_that_fails_starts_nothing(workflow, list_nightly):
    job = workflow.job(INPUTS)
    assert (job.status, job.outputs["nightly"]) == (3, "")
    assert "lists no wheel of torch" in job.summary


def test_the_audit_is_started_for_real_with_inputs_that_it_has():
    context = {"steps": {"poll": {"outputs": {"nightly": MONDAY}}}}
    variables = {name: expand(value, context) for name, value in START["env"].items()}
    script = f'gh() {{ printf "%s\\n" "$@"; }}\n{START["run"]}'
    words = subprocess.run(
        ["/bin/sh", "-c", script], env=variables, capture_output=True, text=True
    ).stdout.split()
    fields = dict(word.split("=") for word in words if "=" in word)
    audit = yaml.safe_load((ROOT / "docs/workflows" / words[2]).read_text())
    assert fields == {"torch": MONDAY, "dry-run": "false"}
    assert fields.keys() == audit[True]["workflow_dispatch"]["inputs"].keys()
