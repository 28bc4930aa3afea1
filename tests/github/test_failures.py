"""Each failure says what to do, and none leaks the token."""

import pytest

from tests.support.github.routes import Reply, error, spent_limit
from tests.support.github.sweeps import bug, looping
from tests.support.github.world import HOME, TOKEN

SHEAR = bug("RandomShear")


def file(story, *findings):
    return story.cli("--run", story.measure(*findings or [SHEAR]), "--repo", HOME)


def fail_listing(reply):
    return lambda story: story.github.fail(f"GET {HOME}/issues", reply, times=9)


def fail_create(reply):
    return lambda story: story.github.fail("POST", reply, times=9)


FAILURES = {
    "Put a valid one in GH_TOKEN": lambda s: s.github.fail("", error(401, f"Bad credentials {TOKEN}")),
    "`issues: write`": lambda s: setattr(s.world, "may_write", False),
    "Issues are disabled in": lambda s: setattr(s.world.repository(), "has_issues", False),
    "Issues are disabled there": fail_create(error(410, "Issues are disabled for this repo")),
    "is archived": lambda s: setattr(s.world.repository(), "archived", True),
    "has moved to acme/renamed": lambda s: setattr(s.world.repository(), "moved_to", "acme/renamed"),
    "Give its new name to --repo": fail_create(error(307, "Moved", {"location": "/repositories/9/issues"})),
    "Check the repository's name": lambda s: s.github.fail(f"GET {HOME}", error(404, "Not Found")),
    "The rate limit is spent": lambda s: fail_listing(spent_limit())(s),
    "Run again in 5 min": fail_create(error(429, "Slow down", {"retry-after": "300"})),
    "Run again in 1 min": lambda s: s.github.fail(
        "/user", error(403, "You have exceeded a secondary rate limit")
    ),
    "with 502": fail_listing(error(502, "Bad Gateway")),
    "is not GitHub's": fail_listing(Reply(200, b"<html>Blocked</html>")),
    "is no issue": fail_listing(Reply(200, [{"message": "?"}])),
}


@pytest.mark.parametrize("advice", FAILURES)
def test_a_failure_is_exit_3_with_advice_and_files_nothing(story, advice):
    FAILURES[advice](story)
    result = file(story)
    assert (result.exit_code, story.world.repository().issues) == (3, [])
    assert advice in result.output
    assert TOKEN not in result.output


def test_a_listing_that_breaks_on_a_later_page_writes_nothing(story):
    for number in range(150):
        story.world.add(f"Question {number}")
    story.github.fail("GET /repositories/1/", error(500, "Oops"), times=9)
    assert (file(story).exit_code, story.github.writes) == (3, [])


@pytest.mark.parametrize(
    ("reply", "wait"),
    [
        (error(403, "Secondary rate limit", {"retry-after": "7"}), 7),
        (error(429, "Too many", {"retry-after": "7"}), 7),
        (error(403, "You have exceeded a secondary rate limit"), 60),
        (error(429, "Too many"), 60),
        (spent_limit(seconds=-5), 1),
    ],
)
def test_a_short_rate_limit_is_waited_out(story, waits, reply, wait):
    story.configure("github", max_wait_s=120)
    story.github.fail("POST", reply)
    assert (file(story).exit_code, len(story.issues), waits) == (0, 1, [wait])


def test_a_limit_that_names_no_time_is_waited_out_twice_as_long_the_second_time(story, waits):
    story.configure("github", max_wait_s=120)
    story.github.fail("POST", error(429, "Too many"), times=2)
    assert (file(story).exit_code, waits) == (0, [60, 120])


def test_a_refusal_that_is_not_about_permissions_does_not_ask_for_one(story):
    story.github.fail("POST", error(403, "The organization forbids tokens that live over 366 days."))
    output = file(story).output
    assert ("366 days" in output, "issues: write" in output) == (True, False)


def test_an_issue_that_github_refuses_says_why_and_keeps_nothing_else_back(story):
    errors = [{"resource": "Issue", "field": "title", "code": "invalid"}, {"message": "body is spam"}]
    refusal = Reply(422, {"message": "Validation Failed", "errors": errors})
    story.github.fail(lambda request: "Shear" in (request.data or {}).get("title", ""), refusal)
    result = file(story, SHEAR, looping("Rain"))
    assert (result.exit_code, "title is invalid; body is spam" in result.output) == (3, True)
    assert "Rain" in story.issue.title
    assert "could not be created" in story.line("RandomShear")


def test_an_unlisted_login_is_refused_with_the_line_to_add(story):
    story.world.login = "Alice"
    result = file(story)
    assert (result.exit_code, story.github.writes) == (2, [])
    story.config_path.write_text(result.output.splitlines()[-1].replace("]}", "], write_pause_s: 0}"))
    assert (file(story).exit_code, story.issue.author) == (0, "Alice")


def test_a_create_under_an_unlisted_app_stops_the_run(story):
    story.world.login = "other-app[bot]"
    result = file(story, SHEAR, bug("RandomSnow"))
    assert (result.exit_code, len(story.github.writes)) == (2, 1)
    assert '"other-app[bot]"' in result.output


def test_dropped_labels_are_reported(story):
    story.world.may_label = False
    assert file(story).output.count("dropped the labels") == 1


def test_the_token_reaches_no_file_and_no_issue(story):
    output = file(story).output
    texts = [path.read_text() for path in story.out.rglob("*.*")] + [story.issue.body, story.tracker.body]
    assert TOKEN not in "".join([output, *texts])


def test_with_no_token_there_is_no_request(story, monkeypatch):
    monkeypatch.delenv("GH_TOKEN")
    result = story.cli("--dry-run", "--run", story.measure(SHEAR), "--repo", HOME)
    assert (result.exit_code, story.github.log) == (0, [])
    assert "Duplicates were not checked" in result.output
    assert '"unchecked"' in (story.out / "plan.json").read_text()


@pytest.mark.parametrize("source", ["GITHUB_TOKEN", "gh"])
def test_the_token_may_come_from_elsewhere(story, monkeypatch, source):
    monkeypatch.setenv("GH_TOKEN", "")
    if source == "gh":
        gh = story.folder / "bin" / "gh"
        gh.parent.mkdir()
        gh.write_text(f'#!/bin/sh\n[ "$*" = "auth token" ] && echo {TOKEN}\n')
        gh.chmod(0o755)
    else:
        monkeypatch.setenv(source, f"{TOKEN}\n")
    assert file(story).exit_code == 0


@pytest.mark.parametrize(("name", "value"), [("GH_TOKEN", f"{TOKEN}\nmore"), ("GITHUB_API_URL", "127.0.0.1")])
def test_a_malformed_variable_is_named_but_not_shown(story, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    result = file(story)
    assert (result.exit_code, name in result.output, TOKEN in result.output) == (2, True, False)


@pytest.mark.parametrize(("has_filed_before", "strays"), [(False, 1), (True, 2)])
def test_an_unlisted_app_does_not_file_again_at_every_run(story, has_filed_before, strays):
    if has_filed_before:
        story.sweep(SHEAR)
    story.world.login = "other-app[bot]"
    for finding in (
        bug("RandomSnow"),
        looping("RandomRain"),
        bug("Fog", kind="wrong-result", error="Differs"),
    ):
        result = file(story, finding)
        assert (result.exit_code, '"other-app[bot]"' in result.output) == (2, True)
    assert [issue.author for issue in story.world.repository().issues].count("other-app[bot]") == strays


def test_a_token_at_the_end_of_a_long_message_is_not_shown_in_part(story):
    story.github.fail("", error(401, "x" * 180 + TOKEN))
    assert TOKEN[:10] not in file(story).output


def test_gh_is_asked_for_the_token_of_the_host_that_gets_it(story, monkeypatch):
    monkeypatch.delenv("GH_TOKEN")
    gh = story.folder / "bin" / "gh"
    gh.parent.mkdir()
    gh.write_text(f'#!/bin/sh\n[ "${{GH_HOST:-github.com}}" = github.com ] && echo {TOKEN}\n')
    gh.chmod(0o755)
    assert (file(story).exit_code, story.github.log) == (2, [])


def test_a_proxys_malformed_header_is_no_traceback(story):
    story.github.fail("", Reply(200, {}, {"x-ratelimit-remaining": "n/a", "x-ratelimit-limit": "n/a"}))
    result = file(story)
    assert (result.exit_code, "is not GitHub's" in result.output) == (3, True)


def test_a_refused_read_does_not_blame_the_templates(story):
    fail_listing(error(422, "Validation Failed"))(story)
    output = file(story).output
    assert ("with 422" in output, "templates" in output) == (True, False)
