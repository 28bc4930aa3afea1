"""Issues as the REST API and gh write them."""

import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from auditbot.errors import InputError
from auditbot.github.issues import issue_from_json, read_issues
from auditbot.records.issues import Issue

WITHDRAWN = Issue(
    repository="acme/vision",
    number=7,
    title="Slow",
    body="one\r\ntwo ",
    author="github-actions[bot]",
    labels=("bug",),
    state="closed",
    state_reason="not_planned",
    closed_at=datetime(2026, 1, 2, tzinfo=UTC),
)
COMMON = {"number": 7, "title": "Slow", "body": "one\r\ntwo "}
REST = COMMON | {
    "repository_url": "https://api.example.org/repos/acme/vision",
    "user": {"login": "github-actions[bot]"},
    "labels": ["bug"],
    "state": "closed",
    "state_reason": "not_planned",
    "closed_at": "2026-01-02T00:00:00Z",
    "closed_by": None,
}
GH = COMMON | {
    "url": "https://example.org/acme/vision/issues/7",
    "author": {"is_bot": True, "login": "app/github-actions"},
    "labels": [{"id": "x", "name": "bug"}],
    "state": "CLOSED",
    "stateReason": "NOT_PLANNED",
    "closedAt": "2026-01-02T00:00:00Z",
}


def entry(number, **more):
    return {"number": number, "title": "t", **more}


def read(tmp_path, text):
    path = tmp_path / "issues.json"
    path.write_text(text, encoding="utf-8")
    return read_issues(path, "acme/vision")


@pytest.mark.parametrize("data", [REST, GH], ids=["rest", "gh"])
def test_both_shapes_give_the_same_issue(data):
    assert issue_from_json(data, "other/default") == WITHDRAWN


def test_what_is_null_or_unset_is_empty():
    data = entry(1, body=None, user=None, labels=None, stateReason="", closedAt="0001-01-01T00:00:00Z")
    assert issue_from_json(data, "a/b") == Issue(repository="a/b", number=1, title="t")


@pytest.mark.parametrize(
    ("keys", "merged"),
    [
        ({"pull_request": {"merged_at": None}}, False),
        ({"pull_request": {"merged_at": "2026-01-02T00:00:00Z"}, "state": "closed"}, True),
        ({"state": "MERGED"}, True),
        ({"url": "https://example.org/a/b/pull/1", "mergedAt": None}, False),
        ({"isDraft": False}, False),
    ],
)
def test_pull_requests(keys, merged):
    issue = issue_from_json(entry(1, **keys), "a/b")
    assert (issue.repository, issue.is_pull_request, issue.merged) == ("a/b", True, merged)
    assert issue.state == ("closed" if merged else "open")


def test_an_entry_with_no_repository_needs_a_default():
    with pytest.raises(InputError, match="--repo"):
        issue_from_json(entry(1))


PAGES = [[entry(1), entry(2)], [entry(2), entry(3)]]
SEARCHES = [{"total_count": 3, "incomplete_results": False, "items": page} for page in PAGES]


@pytest.mark.parametrize(
    "text",
    [
        "".join(map(json.dumps, PAGES)),
        json.dumps(PAGES),
        "\n".join(map(json.dumps, SEARCHES)),
        json.dumps(SEARCHES),
        "\ufeff" + "\r\n".join(json.dumps(entry(number)) for number in (1, 2, 3)),
    ],
    ids=["paginate", "slurp", "search", "slurped search", "lines"],
)
def test_pages_are_joined(tmp_path, text):
    assert [issue.number for issue in read(tmp_path, text)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ('[{"number": 1,', "not valid JSON.*line 1"),
        ("[" * 200_000, "nested too deeply"),
        ('[{"number": 1, "title": "t"}, {"number": 2}]', "entry 2.*title"),
        ('[{"number": "1", "title": "t"}]', "entry 1.*number"),
        ("[3]", "entry 1"),
        ('[{"number": 1, "title": "t", "state": "gone"}]', "state 'gone'"),
        ('{"message": "Bad credentials"}', "Bad credentials"),
        ('{"incomplete_results": true, "items": []}', "cut short"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_names_itself_and_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"issues.json.*{cause}"):
        read(tmp_path, text)


KEYS = st.sampled_from([*REST, *GH, "pull_request", "repository", "login", "name"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(st.characters(), max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from([REST, GH]), st.dictionaries(KEYS, VALUES, max_size=2))
def test_a_damaged_entry_is_refused_or_keeps_its_body(data, damage):
    data = data | damage
    try:
        issue = issue_from_json(data, "a/b")
    except InputError:
        return
    assert issue.body == (data["body"] or "")
