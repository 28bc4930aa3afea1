"""The stand-in, and the bot's requests, against GitHub's OpenAPI description and known habits."""

import pytest
from github import Auth, Github, GithubException

from tests.support.github.openapi import violations
from tests.support.github.routes import Reply, Request
from tests.support.github.sweeps import bug, missing_kernel
from tests.support.github.world import HOME, TOKEN


@pytest.fixture
def pygithub(story):
    pacing = {"seconds_between_requests": None, "seconds_between_writes": None}
    with Github(base_url=story.github.url, auth=Auth.Token(TOKEN), retry=None, **pacing) as client:
        yield client


def test_every_exchange_of_a_whole_life_fits_the_description(story):
    shear, kernel, exchanges = bug("RandomShear"), missing_kernel(), []
    story.world.add("eig", kernel.error, repository="pytorch/pytorch", pull_request=True, merged=True).close(
        None
    )
    story.world.add("A fix", repository="kornia/kornia", pull_request=True)
    for shown in (True, False, False, False, True, False, False, False):
        story.sweep(kernel, *[shear] * shown, passing=[shear] * (not shown))
        exchanges += story.github.log
    assert {request.path.rpartition("/")[2] for request, _ in exchanges} >= {"comments", "events", "issues"}
    assert [problem for exchange in exchanges for problem in violations(*exchange)] == []


@pytest.mark.parametrize(
    ("verb", "tail", "data"),
    [
        ("POST", "", {"body": "no title"}),
        ("PATCH", "/1", {"state_reason": "fixed"}),
        ("PATCH", "/1", {"bdy": ""}),
    ],
)
def test_the_check_catches_a_wrong_request(verb, tail, data):
    request = Request(verb, f"/repos/{HOME}/issues{tail}", {}, data, "")
    assert len(violations(request, Reply(403, {"message": "Forbidden"}))) == 1


def test_the_check_catches_a_wrong_reply():
    assert violations(Request("GET", f"/repos/{HOME}/issues/1", {}, None, ""), Reply(200, {"number": 1}))


def test_lists_are_paged_by_cursor_with_pull_requests_mixed_in(story, pygithub):
    for number in range(70):
        story.world.add("An issue", pull_request=number == 0)
    assert len(list(pygithub.get_repo(HOME).get_issues())) == 70
    pages = [(request, reply) for request, reply in story.github.log if request.path.endswith("/issues")]
    assert [request.path for request, _ in pages[1:]] == ["/repositories/1/issues"] * 2
    assert "last" not in pages[0][1].headers["link"]
    assert sum("pull_request" in item for _, reply in pages for item in reply.data) == 1


@pytest.mark.parametrize(
    ("verb", "path", "query", "data", "status"),
    [
        ("GET", "/user", None, None, 403),
        ("GET", f"/repos/{HOME}/issues", {"page": 100, "per_page": 100}, None, 422),
        ("GET", "/search/issues", {"q": f"repo:{HOME} eig"}, None, 422),
        ("GET", "/search/issues", {"q": "repo:no/such is:issue eig"}, None, 422),
        ("POST", "/repos/kornia/kornia/issues", None, {"title": "x"}, 403),
        ("POST", f"/repos/{HOME}/issues", None, {"title": "x" * 257}, 422),
        ("POST", f"/repos/{HOME}/issues", None, {"title": "x", "body": "x" * 65_537}, 422),
        ("POST", f"/repos/{HOME}/issues/1/comments", None, {"body": "x"}, 403),
    ],
)
def test_it_refuses_what_github_refuses(story, pygithub, verb, path, query, data, status):
    story.world.add("Heated", locked=True)
    with pytest.raises(GithubException) as refusal:
        pygithub.requester.requestJsonAndCheck(verb, path, query, input=data)
    assert refusal.value.status == status
