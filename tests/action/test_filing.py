"""The filing job, on artifacts that are whole, partial or wrong."""

import json

import pytest
from msgspec.structs import replace

from auditbot.action.audit import JobResults, render_summary
from auditbot.commands.compare import compare_sweeps
from auditbot.records.runs import OpTotals
from auditbot.render.templates import Templates
from tests.support.github.routes import error
from tests.support.github.sweeps import bug, save, sweep
from tests.support.github.world import HOME

FILE = {"mode": "file", "config": "quick.yaml"}
SHEAR, BLUR = bug("RandomShear"), bug("RandomBlur")


def upload(workflow, made):
    index, count = made.run.options.shard or (1, 1)
    return save(made, workflow.artifacts / f"auditbot-run-{index}-of-{count}")


def with_run(made, **changes):
    return replace(made, run=replace(made.run, **changes))


def test_a_shard_that_was_cut_short_is_reported_and_the_rest_is_filed(workflow, github):
    upload(workflow, sweep(SHEAR, shard=(1, 3)))
    upload(workflow, with_run(sweep(BLUR, shard=(2, 3)), finished=None))
    job = workflow.job(FILE)
    assert (job.outputs["findings"], job.outputs["created"]) == ("1", "1"), job.log
    assert "auditbot-run-2-of-3 was cut short" in job.summary
    assert "Missing shard 2/3, 3/3" in job.summary
    assert "::warning title=The audit was degraded::Missing shard 2/3, 3/3" in job.log
    tracker = github.world.repository().issues[-1].body
    assert "Missing shard" in tracker
    assert f"(https://github.test/{HOME}/actions/runs/4242)" in tracker


def test_a_run_that_could_not_look_for_duplicates_is_marked(workflow, github):
    upload(workflow, sweep(SHEAR))
    github.fail("GET kornia/kornia/issues", error(403, "Refused 100%\n::error::forged"))
    job = workflow.job(FILE)
    (warning,) = [line for line in job.log.splitlines() if line.startswith("::")]
    assert (job.status, job.outputs["created"]) == (0, "0")
    assert warning.startswith("::warning title=The audit was degraded::Duplicates were not checked")
    assert "Refused 100%25 ::error::forged" in warning


def test_a_broken_import_is_filed_although_no_op_ran(workflow, github):
    made = sweep(bug("import", kind="crash", error="AttributeError: module 'torch' has no attribute 'gone'"))
    upload(workflow, with_run(made, ops=OpTotals(0, 0, 0), exercised=()))
    job = workflow.job(FILE)
    assert (job.status, job.outputs["created"]) == (0, "1"), job.log


def test_a_baseline_is_compared_but_never_filed(workflow, github):
    nightly = upload(workflow, sweep(SHEAR, passing=[BLUR], torch="2.15.0.dev20260913"))
    save(sweep(BLUR, passing=[SHEAR]), nightly / "baseline")
    job = workflow.job(FILE)
    assert [job.outputs[name] for name in ("new", "fixed", "created")] == ["1", "1", "0"], job.log
    assert "only a nightly of torch shows it" in job.log
    assert job.summary.startswith("## Comparison: 1 new, 1 fixed")
    assert "::warning" not in job.log
    assert not any("RandomBlur" in issue.body for issue in github.world.repository().issues)


def test_an_artifact_chooses_no_path_and_no_repository_and_is_not_executed(workflow, github):
    trap = f"open({str(workflow.folder / 'executed')!r}, 'w')"
    finding = replace(bug("Shear", error="Error\n::error::forged @everyone"), id="../../escape", repro=trap)
    run = upload(workflow, sweep(finding))
    for name in ("sitecustomize.py", "yaml.py"):
        for place in (run, workflow.workspace):
            (place / name).write_text(trap)
    (run / "config.yaml").write_text("filing: {max_new: 0}")
    recorded = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(recorded | {"repository": "kornia/kornia", "out": "../escape"}))
    job = workflow.job(FILE)
    assert job.outputs["created"] == "1", job.log
    assert all(write.path.startswith(f"/repos/{HOME}/") for write in github.writes)
    assert not (workflow.folder / "executed").exists()
    assert not [
        path for path in job.run_folder.parent.parent.glob("**/*escape*") if path.parent.name != "drafts"
    ]
    assert "\n::error::" not in job.log


def no_artifact(workflow):
    pass


def damaged(workflow):
    upload(workflow, sweep(SHEAR, shard=(1, 2)))
    (upload(workflow, sweep(BLUR, shard=(2, 2))) / "run.json").write_text("{")


def newer(workflow):
    upload(workflow, with_run(sweep(SHEAR), format=2))


def of_two_sweeps(workflow):
    upload(workflow, sweep(SHEAR, shard=(1, 2)))
    upload(workflow, sweep(BLUR, shard=(2, 2), day=7))


def linked(workflow):
    (upload(workflow, sweep(SHEAR)) / "baseline").symlink_to(workflow.workspace)


def of_another_library(workflow):
    made = sweep(SHEAR)
    upload(workflow, with_run(made, environment=replace(made.run.environment, library="other")))


def unfinished(workflow):
    upload(workflow, with_run(sweep(SHEAR), finished=None))


@pytest.mark.parametrize(
    ("prepare", "status", "words"),
    [
        (no_artifact, 2, "no artifact auditbot-run-*"),
        (damaged, 2, "auditbot-run-2-of-2/run.json is damaged"),
        (newer, 2, "run.json has format 2"),
        (of_two_sweeps, 2, "auditbot-run-2-of-2 are of different sweeps"),
        (linked, 2, "baseline is a link"),
        (of_another_library, 2, "The run audits 'other'"),
        (unfinished, 3, "No sweep finished"),
    ],
)
def test_bad_artifacts_are_refused_by_name_before_any_request(workflow, github, prepare, status, words):
    prepare(workflow)
    job = workflow.job(FILE)
    assert (job.failed_step, job.status) == ("File", status), job.log
    assert words in job.log
    assert words in job.summary
    assert github.log == []


def test_when_github_refuses_the_summary_still_shows_the_findings(workflow, github):
    upload(workflow, sweep(SHEAR))
    github.world.may_write = False
    job = workflow.job(FILE)
    assert (job.status, job.outputs["findings"], job.outputs["created"]) == (3, "1", "")
    assert "`RandomShear`" in job.summary
    assert "issues: write" in job.summary
    assert (workflow.artifacts / "auditbot-plan/plan.json").exists()


def test_the_summary_stays_under_githubs_limit():
    findings = [bug(f"Op{number}", error="é" * 500) for number in range(300)]
    new = with_run(sweep(*findings), notes=tuple(f"{number} " + "語 " * 900 for number in range(1000)))
    comparison = compare_sweeps(sweep(passing=findings[:200]), new)
    summary = render_summary(JobResults(sweep=new, comparison=comparison), Templates())
    assert len(summary.encode()) < 2**20
    assert "more are in `findings.json`" in summary
