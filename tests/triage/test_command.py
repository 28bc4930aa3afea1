"""`auditbot triage`: its options, its files and what it prints."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from auditbot.records.explanations import Gain, Patch, VerifiedPatch
from auditbot.runs import folder
from tests.support.github import shapes
from tests.support.github.sweeps import bug, looping, missing_kernel, slow, sweep
from tests.support.github.world import HOME

SHEAR = bug("RandomShear")


@pytest.fixture
def sweeps_asked_for(monkeypatch):
    asked = []

    def run_sweep(request, config, out):
        asked.append(request)
        return sweep(SHEAR)

    monkeypatch.setitem(sys.modules, "auditbot.commands.sweep", SimpleNamespace(run_sweep=run_sweep))
    return asked


def findings_file(story, *findings):
    folder.write_findings(story.folder, findings)
    return story.folder / "findings.json"


def drafts(story):
    return {path.name: path.read_text() for path in (story.out / "drafts").iterdir()}


def test_a_dry_run_writes_the_plan_and_the_drafts_and_ends_with_the_table(story):
    run = story.measure(looping("Rain"), SHEAR, missing_kernel(), looping("Crop", minor=True))
    result = story.cli("--dry-run", "--run", run, "--repo", HOME)
    plan = json.loads((story.out / "plan.json").read_text())
    assert (result.exit_code, story.github.writes, plan["format"]) == (0, [], 1)
    assert [decision["action"] for decision in plan["decisions"]] == ["create", "create", "list", "list"]
    assert all(set(d) == {"finding", "match", "issues", "action", "reason"} for d in plan["decisions"])
    assert all(decision["reason"] in result.output for decision in plan["decisions"])
    assert len(folder.read_findings(story.out / "findings.json")) == 4
    assert sorted(name.split("-")[0] for name in drafts(story)) == [
        "device",
        "launch",
        "torch",
        "torch",
        "tracker.md",
    ]
    *_, first, second, _, _, _, _, last = result.output.splitlines()
    assert ("RandomShear" in first, "Rain" in second) == (True, True)
    assert last == f"The drafts are in {story.out / 'drafts'}"


def test_a_dry_run_is_the_real_plan_with_a_diff_for_each_update(story):
    story.sweep(looping("Rain", 800))
    run = story.measure(looping("Rain", 2400), SHEAR)
    output = story.cli("--dry-run", "--run", run, "--repo", HOME).output
    assert story.github.writes == []
    assert "\n-| batch 8 | 1,600 | 800 |" in output
    assert "\n+| batch 8 | 4,800 | 2,400 |" in output
    planned, drafted = (story.out / "plan.json").read_text(), drafts(story)
    story.triage(run)
    assert (story.out / "plan.json").read_text() == planned
    assert any(
        text.startswith(f"# {story.issues[1].title}\n\n{story.issues[1].body}") for text in drafted.values()
    )


def test_an_issues_file_stands_in_for_github(story):
    story.sweep(SHEAR)
    path = story.folder / "issues.json"
    path.write_text(json.dumps([shapes.issue(story.github.url, i) for i in story.world.repository().issues]))
    story.triage(story.measure(SHEAR, bug("RandomSnow")), dry_run=True, issues=path, repository=None)
    assert sorted(decision.match for decision in story.result.plan.decisions) == ["new", "own"]
    assert story.github.log == []


def test_a_findings_file_is_taken_as_it_is_and_counts_once(story):
    story.configure(max_new=1)
    path = findings_file(story, slow("Dilate", 9), slow("Erode"))
    assert story.triage(findings=path).counts == {"create": 1, "hold": 1}
    assert story.triage(findings=path).writes == 0
    for _ in range(3):
        story.triage(findings=findings_file(story))
    assert story.issue.state == "open"
    assert story.sweeps(3, passing=[slow("Dilate")])[-1] == "close"


def test_stale_drafts_go_and_other_files_stay(story):
    story.triage(story.measure(SHEAR), dry_run=True)
    (text,) = [text for name, text in drafts(story).items() if "RandomShear" in name]
    (story.out / "drafts" / "my copy.md").write_text(text)
    story.triage(story.measure(), dry_run=True)
    assert sorted(drafts(story)) == ["my copy.md", "torch-tracker.md", "tracker.md"]


def test_a_run_folder_cannot_choose_a_path(story):
    run = story.out = story.measure(
        replace(SHEAR, id="../../escape -->", subjects=("../../x/y",), evidence=None)
    )
    outside = {path for path in story.folder.rglob("*") if run not in path.parents}
    assert [story.triage(run).writes for _ in range(2)] == [2, 0]
    assert {path for path in story.folder.rglob("*") if run not in path.parents} == outside


def test_another_run_in_out_is_set_aside_whole(story):
    story.out = story.measure(SHEAR)
    story.triage(story.measure(bug("RandomSnow")), dry_run=True)
    assert folder.read_sweep(story.out / "previous").findings == (SHEAR,)


def test_triage_sweeps_when_it_is_given_nothing(story, sweeps_asked_for, monkeypatch):
    monkeypatch.setenv("GITHUB_REPOSITORY", HOME)
    assert story.cli("--select", "*Shear").exit_code == 0
    assert ([request.select for request in sweeps_asked_for], len(story.issues)) == ([("*Shear",)], 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Give --repo OWNER/NAME"),
        ("--repo kornia", "no repository"),
        ("--repo acme/..", "no repository"),
        ("--repo PyTorch/pytorch", "never writes"),
        (f"--repo {HOME} --issues x.json", "Add --dry-run"),
        ("--dry-run --issues no-such.json", "Cannot read no-such.json"),
        ("--dry-run --run a --findings b", "Give one of them"),
        ("--dry-run --run a --select x", "nothing is swept"),
        ("--dry-run --findings no-such.json", "Cannot read no-such.json"),
    ],
)
def test_bad_options_are_refused_before_a_sweep(story, sweeps_asked_for, arguments, message):
    result = story.cli(*arguments.split())
    assert (result.exit_code, sweeps_asked_for, story.github.log) == (2, [], [])
    assert message in result.output


def test_a_missing_token_and_an_unlisted_login_are_refused_before_a_sweep(
    story, sweeps_asked_for, monkeypatch
):
    story.world.login = "alice"
    assert story.cli("--repo", HOME).exit_code == 2
    monkeypatch.delenv("GH_TOKEN")
    assert "Set GH_TOKEN" in story.cli("--repo", HOME).output
    assert sweeps_asked_for == []


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("tracker.md.j2", "# Title\n\n{% if %}", "tracker.md.j2, line 3"),
        ("slow-path.md.j2", "# Title\n{{ finding.nope }}", "slow-path.md.j2, line 2"),
        ("comment-reopened.md.j2", "Back\n\n\n{{ 1 / 0 }}", "comment-reopened.md.j2, line 4"),
        ("crash.md.j2", "{% include '_gone.md.j2' %}", "crash.md.j2, line 1"),
        ("crash.md.j2", "", "gives no title"),
        ("traker.md.j2", "# Title", "Did you mean tracker.md.j2"),
    ],
)
def test_a_broken_template_is_refused_with_its_line_before_a_sweep(
    story, sweeps_asked_for, name, text, message
):
    (story.folder / name).write_text(text)
    story.configure(templates=".")
    result = story.cli("--repo", HOME)
    assert (result.exit_code, sweeps_asked_for, story.github.log) == (2, [], [])
    assert message in result.output


def test_a_users_template_replaces_the_shipped_one_by_name(story):
    (story.folder / "device-placement.md.j2").write_text("# [Bug]: {{ name }}\n\nSaid: {{ finding.error }}")
    story.configure(templates=".")
    story.sweep(bug("RandomShear", error="ask @me"))
    assert (story.issue.title, "Said: ask `@me`" in story.issue.body) == ("[Bug]: RandomShear", True)


def test_findings_with_one_id_are_refused(story):
    result = story.cli("--dry-run", "--findings", findings_file(story, SHEAR, SHEAR))
    assert (result.exit_code, "Give each its own" in result.output) == (2, True)


def test_triage_files_where_neither_torch_nor_kornia_can_be_imported(story):
    absent = "import sys; sys.modules.update(torch=None, kornia=None, numpy=None)"
    arguments = story.arguments("--run", story.measure(SHEAR), "--repo", HOME)
    subprocess.run(
        [sys.executable, "-c", f"{absent}; from auditbot.cli import main; main()", *arguments], check=True
    )
    assert len(story.issues) == 1


@pytest.mark.parametrize("after", [(), (0.0,)])
def test_a_gain_with_no_valid_samples_is_refused(story, after):
    rewrite = Patch(summary="", function="k:f", file="k.py", edits=(), diff="")
    differences = {"value_difference": 0, "gradient_difference": 0}
    gains = (Gain("cpu", (1.0,), after),)
    fix = VerifiedPatch(rewrite=rewrite, shape="base", gains=gains, checked=(), unchecked=(), **differences)
    finding = replace(SHEAR, evidence=replace(SHEAR.evidence, fixes=(fix,)))
    result = story.cli("--dry-run", "--findings", findings_file(story, finding))
    assert result.exit_code == 2
    assert "no valid samples" in result.output
