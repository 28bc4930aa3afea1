"""The pull-request workflow that users copy, run as a runner would, with real git and real workers."""

import json
import subprocess

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from auditbot.action.review import moved_line, publish_review, this_change
from auditbot.action.workflow import (
    annotate,
)
from auditbot.commands.checkouts import Repository
from auditbot.commands.compare import compare_sweeps
from auditbot.records.changes import Place, ReviewFile
from auditbot.runs import folder
from tests.action.runner_stand_in import ROOT, Job
from tests.action.upstream import BROKEN, HEALTHY, Upstream
from tests.support.github import sweeps

CHECKOUT, REVIEW = yaml.safe_load((ROOT / "docs/workflows/review.yml").read_text())["jobs"]["review"]["steps"]
INPUTS = REVIEW["with"] | {"config": "lib.yaml", "device": "emulated-mps"}
DEPTH = CHECKOUT["with"]["fetch-depth"]


@pytest.fixture
def upstream(workflow):
    return Upstream(workflow)


def send_event(workflow, name, **payload):
    path = workflow.folder / "event.json"
    path.write_text(json.dumps(payload))
    workflow.variables |= {"GITHUB_EVENT_NAME": name, "GITHUB_EVENT_PATH": str(path)}


def open_pull_request(workflow, upstream, files, meanwhile_on_main=None):
    """Leave GitHub's merge on the branch `merge`. The event's base is older than its first parent."""
    base = upstream.git("rev-parse", "main")
    upstream.git("switch", "--force-create", "topic", "main")
    head = upstream.commit("A change", files)
    upstream.git("switch", "main")
    upstream.commit("Another's change", meanwhile_on_main)
    upstream.git("switch", "--force-create", "merge")
    upstream.git("merge", "--no-ff", "--no-edit", "topic")
    upstream.git("switch", "main")
    send_event(workflow, "pull_request", pull_request={"base": {"sha": base}, "head": {"sha": head}})


def test_a_push_passes_and_a_pull_request_fails_on_its_own_line(workflow, upstream, github):
    workflow.variables["GH_TOKEN"] = "of the job"
    others = HEALTHY.replace(
        "torch\n\n\n", 'torch\n\n\ndef spoil(image):\n    """>>> spoil(torch.rand(2))"""\n    return {}\n\n\n'
    )
    before = upstream.git("rev-parse", "main")
    upstream.commit("Add an op", {"fading.py": others.format("image + 1")})
    upstream.check_out("main", DEPTH)
    send_event(workflow, "push", before=before)
    pushed = workflow.job(INPUTS)
    assert (pushed.status, pushed.outputs["new"], pushed.commands) == (0, "0", []), pushed.log
    assert not any(call["tokens"] for call in workflow.uv_calls[2:])
    assert "--torch-backend=cpu" in workflow.uv_calls[-1]["arguments"]

    mine = others.format("image + 1").replace(", device=image.device", "")
    theirs = "# Two more\n# lines.\n" + others.format("image.double()")
    open_pull_request(workflow, upstream, {"fading.py": mine}, {"fading.py": theirs})
    upstream.check_out("merge", DEPTH)
    job = workflow.job(INPUTS)
    assert (job.failed_step, job.status, job.outputs["new"]) == ("Review", 1, "1"), job.log
    [(level, where, text)] = job.commands
    assert (level, where["file"]) == ("error", "fading.py")
    assert mine.splitlines()[int(where["line"]) - 1] == "    weight = torch.ones(4, dtype=image.dtype)"
    assert where["title"] == "New device-placement on MPS (predicted)"
    assert text.startswith("fade: ")
    assert "```python" in job.summary
    assert "spoil" not in job.summary
    assert (workflow.artifacts / "auditbot-review/review.json").exists()
    assert github.log == []


def test_a_change_to_no_code_passes_even_without_the_cpu_index(workflow, upstream):
    open_pull_request(workflow, upstream, {"README.md": "Words"})
    upstream.check_out("merge", DEPTH)
    workflow.variables["CPU_INDEX_IS_DOWN"] = "1"
    job = workflow.job(INPUTS)
    assert (job.status, job.outputs["findings"]) == (0, "0"), job.log
    assert "--torch-backend=cpu" not in workflow.uv_calls[-1]["arguments"]
    assert "\n::error::from uv" in job.log
    assert job.commands == []


@pytest.mark.parametrize(
    ("variables", "inputs", "words"),
    [
        ({"RUNNER_ENVIRONMENT": "self-hosted"}, {}, "could stay on a self-hosted runner"),
        ({"RUNNER_ENVIRONMENT": ""}, {}, "could stay on a self-hosted runner"),
        ({"GITHUB_EVENT_NAME": "pull_request_target"}, {}, "Start the review on pull_request"),
        ({}, {"kornia": "0.9.2"}, "A review needs a checkout"),
        ({}, {"select": "*"}, "Leave it out of a review"),
    ],
)
def test_it_is_refused_before_anything_is_installed(workflow, upstream, variables, inputs, words):
    upstream.check_out("main")
    workflow.variables |= variables
    job = workflow.job(INPUTS | inputs)
    assert (job.failed_step, job.status, workflow.uv_calls) == ("Check the inputs", 2, [])
    assert words in job.summary


@pytest.mark.parametrize(("ref", "remedy"), [("merge", "fetch-depth: 2"), ("topic", "fetch-depth: 0")])
def test_a_shallow_clone_says_what_to_fetch_before_torch_is_installed(workflow, upstream, ref, remedy):
    open_pull_request(workflow, upstream, {"fading.py": BROKEN})
    upstream.check_out(ref, depth=1)
    job = workflow.job(INPUTS)
    assert (job.failed_step, job.status, len(workflow.uv_calls)) == ("Review", 2, 2)
    assert remedy in job.summary


@pytest.fixture
def change_in(workflow, monkeypatch):
    def change_in(upstream, ref, depth=0):
        upstream.check_out(ref, depth)
        monkeypatch.chdir(workflow.workspace)
        monkeypatch.setenv("GITHUB_EVENT_PATH", workflow.variables["GITHUB_EVENT_PATH"])
        return this_change(Repository.here("fading"))

    return change_in


def test_a_branch_is_compared_with_where_it_left_and_a_push_with_what_came_before(
    workflow, upstream, change_in
):
    first = upstream.git("rev-parse", "main")
    open_pull_request(workflow, upstream, {"fading.py": BROKEN})
    assert change_in(upstream, "topic").base == first
    second = upstream.git("rev-parse", "main")
    upstream.commit("One more")
    send_event(workflow, "push", before=first)
    assert change_in(upstream, "main").base == first
    assert change_in(upstream, "main", DEPTH).base == second  # `before` was not fetched.
    send_event(workflow, "push", before="0" * 40)  # a new branch
    assert change_in(upstream, "main").base == second


ERROR, LOOP, IN_TORCH = sweeps.bug("Shear"), sweeps.looping("Line"), sweeps.missing_kernel()
WEAK = sweeps.bug("Blur", minor=True)


@pytest.fixture
def published(workflow, upstream, change_in, monkeypatch, capsys):
    """Return the status and the commands of a review that found these."""

    def published(findings, fail_on="error", file="fading.py", **summary):
        out = workflow.folder
        places = {finding.id: Place(file, 6) for finding in findings}
        folder.write_json(out / "review.json", ReviewFile(base="", places=places, **summary))
        folder.write_json(out / "compare.json", compare_sweeps(sweeps.sweep(), sweeps.sweep()).as_file())
        folder.write_findings(out, findings)
        (out / "review.md").write_text("The report")
        for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY"):
            monkeypatch.setenv(name, str(out / name))
        return publish_review(out, change, fail_on), Job(log=capsys.readouterr().out).commands

    open_pull_request(workflow, upstream, {"fading.py": BROKEN})
    change = change_in(upstream, "merge", DEPTH)
    return published


def test_by_default_only_an_error_that_merits_an_issue_fails(published):
    def levels(*given):
        status, commands = published(*given)
        return status, [level for level, _, _ in commands]

    assert levels([LOOP, IN_TORCH, WEAK]) == (0, ["warning"] * 3)
    assert levels([LOOP, ERROR]) == (1, ["error", "warning"])
    assert levels([LOOP], "any") == (1, ["error"])
    assert levels([ERROR], "never") == (0, ["warning"])
    assert levels([sweeps.bug(f"Op{number}") for number in range(12)]) == (1, ["error"] * 10)


@pytest.mark.parametrize(
    ("summary", "status", "words"),
    [
        ({"broken": {"lib.op": "NameError: x"}}, 1, "lib.op: NameError: x"),
        ({"uncompared": ("a.py:f",)}, 3, "a.py:f"),
    ],
)
def test_a_broken_op_and_an_edit_that_was_not_compared_fail(published, summary, status, words):
    for fail_on, expected in {"error": (status, "error"), "never": (0, "warning")}.items():
        found, [(level, _, text)] = published([], fail_on, **summary)
        assert (found, level, words in text) == (*expected, True)


def test_a_spent_budget_is_a_warning(published):
    status, [(level, _, text)] = published([], left_out=("a", "b"))
    assert (status, level) == (0, "warning")
    assert "2 of the ops" in text


def test_file_names_and_errors_stay_text(published):
    file, error = "a,line=1::b%0A\n::error::c.py", "Error: 100%0A\r::add-mask::x"
    _, [(_, where, text)] = published([replace(ERROR, error=error)], file=file)
    assert (where["file"], where["line"]) == (file, "6")
    assert text.startswith("Shear: Error: 100%0A ::add-mask::x\n")


def test_any_text_makes_one_command_that_reads_back(capsys):
    texts = st.text("a ,:=%0A25\né", max_size=20)

    @settings(derandomize=True, database=None, deadline=None)
    @given(texts, texts)
    def check(file, text):
        annotate("error", text, file=file)
        assert Job(log=capsys.readouterr().out).commands == [("error", {"file": file}, text)]

    check()


def test_a_line_is_followed_through_any_diff(tmp_path):
    @settings(derandomize=True, database=None, deadline=None, max_examples=50)
    @given(st.lists(st.sampled_from(["both", "old", "new"]), min_size=1, max_size=12))
    def check(sides):
        old, new = ([n for n, side in enumerate(sides) if side != other] for other in ("new", "old"))
        for name, lines in (("old", old), ("new", new)):
            (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
        command = ["git", "diff", "--no-index", "--unified=0", "old", "new"]
        diff = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
        for number, line in enumerate(old, 1):
            moved = moved_line(number, diff)
            assert moved == new.index(line) + 1 if line in new else 1 <= moved <= max(len(new), 1)

    check()
