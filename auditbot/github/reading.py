"""Gets the issues that a plan needs, and says for which findings that failed."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from msgspec.structs import replace

from auditbot.config.schema import GitHubConfig
from auditbot.errors import InputError
from auditbot.github.access import check_authors, is_app
from auditbot.github.client import GONE, PAGE_SIZE, Client, GitHubError, RateLimited
from auditbot.github.issue_files import issue_from_json
from auditbot.records.findings import Finding
from auditbot.records.issues import Issue
from auditbot.triage import markers
from auditbot.triage.board import TRACKER_NAMES, Known, is_listed
from auditbot.triage.matching import search_terms

# The newest of a label's issues, which a search may not have indexed yet. Searches find the older.
_LABEL_PAGES = 15


def fetch_issues(
    client: Client,
    findings: Sequence[Finding],
    *,
    home: str | None,
    upstream: str | None,
    config: GitHubConfig,
) -> Known:
    known = Known()
    if home:  # A failure here ends the run: a bot that cannot see its own issues would file them again.
        known.add(_listing(client, home, direction="asc"))
        check_authors(known.issues.values(), config.logins)
        _learn_who_acted(client, findings, known, config.logins)
    if upstream and findings and upstream.lower() != (home or "").lower():
        try:
            known.add(_listing(client, upstream, direction="asc"))
        except GitHubError as error:
            if isinstance(error, RateLimited) or error.status == 401:
                raise
            known.give_up(findings, f"{upstream} could not be listed", error)
    if not home and not upstream:
        known.give_up([f for f in findings if f.owner == "library"], "no repository is known; give --repo")
    for_torch = [finding for finding in findings if finding.owner == "torch"]
    _list_labels(client, for_torch, known, config)
    _search(client, for_torch, known, config)
    return known


def to_issue(data: Mapping[str, Any], repository: str | None = None) -> Issue:
    try:
        return issue_from_json(data, repository)
    except InputError:
        raise GitHubError(
            "A reply holds something that is no issue. Check GITHUB_API_URL and any proxy."
        ) from None


def is_by(account: Mapping[str, Any] | None, logins: Sequence[str]) -> bool:
    return is_listed((account or {}).get("login"), logins)


def _listing(client: Client, repository: str, max_pages: int | None = None, **query: str) -> Iterator[Issue]:
    for page in islice(client.pages(f"/repos/{repository}/issues", state="all", **query), max_pages):
        yield from (to_issue(data, repository) for data in page)


def _learn_who_acted(
    client: Client, findings: Sequence[Finding], known: Known, logins: Sequence[str]
) -> None:
    """A person can close and reopen an issue between two runs, and a listing need not show it."""
    shown = {markers.finding_key(finding.id) for finding in findings}
    for name, issue in known.issues.items():
        key = markers.key_of(issue.body) if is_listed(issue.author, logins) else None
        path = f"/repos/{issue.repository}/issues/{issue.number}"
        may_close = key and key not in shown and key not in TRACKER_NAMES
        try:
            if key in shown and issue.state_reason == "completed" and issue.closed_by is None:
                known.issues[name] = replace(
                    issue, closed_by=to_issue(client.get(path), issue.repository).closed_by
                )
            elif may_close and issue.state_reason == "reopened" and _a_person_reopened(client, path, logins):
                known.reopened_by_people.add(issue.reference)
        except GitHubError as error:
            if error.status not in GONE:
                raise


def _a_person_reopened(client: Client, path: str, logins: Sequence[str]) -> bool:
    events = (event for page in client.pages(f"{path}/events") for event in page)
    actors = [event.get("actor") or {} for event in events if event.get("event") == "reopened"]
    if not all(is_by(actor, logins) for actor in actors):
        return True
    if all(is_app(actor["login"]) for actor in actors):
        return False
    # With a personal token the bot shares a person's name, but only the bot leaves its comment.
    comments = (comment for page in client.pages(f"{path}/comments") for comment in page)
    ours = (comment.get("body") or "" for comment in comments if is_by(comment.get("user"), logins))
    return len(actors) > sum(markers.has_comment_marker(text, "reopened") for text in ours)


def _list_labels(client: Client, findings: Sequence[Finding], known: Known, config: GitHubConfig) -> None:
    for device, label in config.torch_labels.items():
        if of_device := [finding for finding in findings if finding.device == device]:
            try:
                known.add(_listing(client, config.torch_repository, _LABEL_PAGES, labels=label))
            except GitHubError as error:
                known.give_up(of_device, f"{config.torch_repository} could not be listed", error)


def _search(client: Client, findings: Sequence[Finding], known: Known, config: GitHubConfig) -> None:
    complete_by_query: dict[str, bool] = {}
    for place, finding in enumerate(findings):
        queries = _queries(finding, config.torch_repository)
        fresh = [query for query in queries if query not in complete_by_query]
        if len(complete_by_query) + len(fresh) > config.max_searches:
            known.give_up([finding], "github.max_searches was reached")
            continue
        try:
            for query in fresh:
                complete_by_query[query] = _run_search(client, query, known, config.torch_repository)
        except GitHubError as error:
            known.give_up(findings[place:], "the search failed", error)
            return
        if not queries:
            known.give_up([finding], "it has no name to search for")
        elif not all(complete_by_query[query] for query in queries):
            known.give_up([finding], "the search was incomplete")


def _queries(finding: Finding, repository: str) -> list[str]:
    """One quoted term each: a bare OR escapes `repo:`, and `word:word` is read as a qualifier."""
    return [
        f'repo:{repository} is:{what} in:title,body "{term}" {finding.device}'
        for term in search_terms(finding)
        for what in ("issue", "pull-request")
    ]


def _run_search(client: Client, query: str, known: Known, repository: str) -> bool:
    """Add the hits, and return whether they are all that there are."""
    found = client.get("/search/issues", q=query, per_page=PAGE_SIZE)
    items = found.get("items")
    if not isinstance(items, list):
        return False
    hits = (to_issue(item, repository) for item in items)
    known.add(hit for hit in hits if hit.repository.lower() == repository.lower())
    return found.get("incomplete_results") is False and found.get("total_count") == len(items)
