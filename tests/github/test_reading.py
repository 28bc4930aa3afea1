"""Getting the issues: what it costs, and that a poor search never makes a finding new."""

import json
import re
from datetime import timedelta
from itertools import dropwhile

import pytest

from tests.support.github.routes import Reply, error
from tests.support.github.sweeps import FIRST_DAY, bug, missing_kernel
from tests.support.github.world import HOME

EIG = missing_kernel()


def upstream_report(story, **more):
    title = "torch.linalg.eig is not implemented on MPS"
    return story.world.add(title, EIG.error, repository="pytorch/pytorch", **more)


@pytest.mark.parametrize("torch_findings", [0, 10, 50])
def test_fifty_findings_against_five_thousand_issues_take_at_most_200_requests(story, torch_findings):
    for number in range(5000):
        story.world.add(f"Question {number}", repository="kornia/kornia", pull_request=number % 2 == 0)
    for number in range(1600 if torch_findings else 0):
        story.world.add(f"Report {number}", repository="pytorch/pytorch", labels=["module: mps"])
    story.world.searches_a_minute = 1000
    story.configure(max_new=50, max_open=50)
    findings = [bug(f"Op{n}") for n in range(50 - torch_findings)]
    findings += [missing_kernel(f"kernel{n}") for n in range(torch_findings)]
    for version in ("0.8.3", "0.9.0"):  # The second run edits every issue, which costs the most.
        story.sweep(*findings, version=version)
        assert 50 < len(story.github.log) <= 200
        assert story.result.writes == min(50, 50 - torch_findings + 1 + bool(torch_findings))


def test_the_bots_issue_is_found_on_a_late_page_although_search_lags(story):
    for number in range(250):
        story.world.add(f"Question {number}")
    assert story.sweeps(2, bug("RandomShear")) == ["create", "none"]


@pytest.mark.parametrize("tokeniser", ["words", "identifiers"])
@pytest.mark.parametrize("pull_request", [False, True])
def test_a_torch_report_is_found_however_search_splits_words(story, tokeniser, pull_request):
    story.world.tokeniser = tokeniser
    upstream_report(story, pull_request=pull_request)
    assert story.sweep(EIG) == ["link"]


def test_a_torch_report_that_search_has_not_indexed_is_found_by_its_label(story):
    upstream_report(story, indexed=False, labels=["module: mps"])
    assert story.sweep(EIG) == ["link"]


def test_a_search_hit_is_only_a_candidate(story):
    story.world.add("Docs: typo", "On CUDA and MPS pages, see linalg_eig too.", repository="pytorch/pytorch")
    story.sweep(EIG)
    assert any(reply.data["items"] for request, reply in story.github.log if "search" in request.path)
    assert story.decision.match == "new"


def flood(story):
    for _ in range(101):
        story.world.add("Release notes", "mps linalg_eig", repository="pytorch/pytorch")


POOR_SEARCHES = {
    "incomplete": lambda story: setattr(story.world, "incomplete_search", True),
    "rate limit": lambda story: setattr(story.world, "searches_a_minute", 1),
    "refused": lambda story: story.github.fail("/search", error(422, "Validation Failed")),
    "over max_searches": lambda story: story.configure("github", max_searches=1),
    "too many hits": flood,
    "no label listing": lambda story: story.github.fail("GET pytorch/issues", error(404, "Not Found")),
}


@pytest.mark.parametrize("how", POOR_SEARCHES)
def test_a_poor_search_is_never_read_as_new(story, how):
    POOR_SEARCHES[how](story)
    story.sweep(EIG)
    assert story.decision.match == "unchecked"
    assert "Duplicates were not checked" in story.result.warnings[0]


def test_a_pull_request_that_pytorchs_bot_landed_is_a_fix(story):
    landed = upstream_report(story, pull_request=True, labels=["Merged"])
    landed.close(None, at=FIRST_DAY + timedelta(days=10))
    assert story.sweep(EIG, torch="2.15.0.dev20260105") == ["link"]
    assert "fixed after the audited version" in story.decision.reason


def searches(story):
    return [(request.query["q"], reply.status) for request, reply in story.github.log if "q" in request.query]


def unsearched(story):
    return story.torch_tracker.body.count("duplicates were not checked")


def test_with_every_third_search_refused_the_library_comes_first_and_the_run_ends_in_time(story, waits):
    story.configure("github", write_pause_s=0.001, max_wait_s=120)  # PyGithub really sleeps between writes.
    story.world.searches_a_minute = 1000
    refusal = error(403, "You have exceeded a secondary rate limit")
    story.github.fail(lambda r: "q" in r.query and len(searches(story)) % 3 == 2, refusal, times=999)
    answered = set()
    for run in range(3):
        waits.clear()
        story.sweep(bug(f"Op{run}"), *(missing_kernel(f"kernel{n}") for n in range(30)))
        late = dropwhile(lambda request: "q" not in request.query, (r for r, _ in story.github.log))
        assert ["v1 torch-tracker" in request.data["body"] for request in late if request.data] == [True]
        assert story.result.counts["create"] == 1
        assert (waits.count(60), waits.count(0.0025), len(waits)) == (5, 12, 17)
        assert "the search failed" in story.result.warnings[0]
        answered |= {query for query, status in searches(story) if status == 200}
    assert len(set(re.findall(r"kernel\d+", " ".join(answered)))) == 30


def test_the_findings_that_one_run_leaves_unsearched_go_first_in_the_next(story):
    story.world.searches_a_minute = 1000
    kernels = [missing_kernel(f"kernel{n}") for n in range(6)]
    story.triage(story.measure(*kernels), dry_run=True)
    every = set(searches(story))
    story.configure("github", max_searches=len(every) // 3)
    runs = []
    for _ in range(4):
        story.sweep(*kernels)
        runs.append((set(searches(story)), unsearched(story)))
    assert [left for _, left in runs] == [4, 2, 0, 0]
    assert runs[0][0] | runs[1][0] | runs[2][0] == every
    assert runs[3][0] == runs[0][0]


def audited(story):
    (finding,) = json.loads((story.out / "findings.json").read_text())["findings"]
    return finding["audited"]


@pytest.mark.parametrize(
    ("tag", "how", "date"),
    [
        ("v0.8.3", {}, "2026-01-01T00:00:00Z"),
        ("0.8.3", {}, "2026-01-01T00:00:00Z"),
        ("v0.8.3", {"commit_date": FIRST_DAY + timedelta(days=1)}, "2026-01-02T00:00:00Z"),
        ("v0.8.2", {}, None),
        ("v0.8.3", {"version": "0.8.3+local"}, None),
    ],
)
def test_a_finding_is_dated_by_its_commit_or_by_the_tag_of_its_release(story, tag, how, date):
    story.world.repository("kornia/kornia").tags[tag] = FIRST_DAY
    story.out = story.measure(bug("RandomShear"), **how)
    assert (story.triage(story.out).warnings, audited(story)) == ((), date)


@pytest.mark.parametrize("reply", [error(502, "Bad Gateway"), Reply(200, {"commit": None})])
def test_a_tag_that_cannot_be_read_is_a_warning(story, reply):
    story.github.fail("/commits/", reply, times=3)
    result = story.cli("--run", story.measure(bug("RandomShear")), "--repo", HOME)
    assert (result.exit_code, audited(story), len(story.issues)) == (0, None, 1)
    assert "The date of kornia/kornia v0.8.3 is unknown" in result.output
