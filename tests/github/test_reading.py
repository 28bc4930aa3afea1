"""Getting the issues: what it costs, and that a poor search never makes a finding new."""

import pytest

from tests.support.github.routes import error
from tests.support.github.sweeps import bug, missing_kernel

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
    "no label listing": lambda story: story.github.fail("GET pytorch", error(404, "Not Found")),
}


@pytest.mark.parametrize("how", POOR_SEARCHES)
def test_a_poor_search_is_never_read_as_new(story, how):
    POOR_SEARCHES[how](story)
    story.sweep(EIG)
    assert story.decision.match == "unchecked"
    assert "Duplicates were not checked" in story.result.warnings[0]
