"""Gets the issues of the filing repository and of the library, and says for which findings that failed."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import islice
from typing import Any

from msgspec.structs import replace

from auditbot.errors import InputError
from auditbot.github.access import check_authors
from auditbot.github.client import GONE, Client, GitHubError, RateLimited
from auditbot.github.issue_files import issue_from_json
from auditbot.records.findings import Finding
from auditbot.records.issues import Issue, is_app
from auditbot.triage import markers
from auditbot.triage.board import TRACKER_NAMES, Known, is_listed

_NUMBERS_TO_PROBE = 4  # A first run creates three issues, and then the tracker.


def fetch_issues(
    client: Client,
    findings: Sequence[Finding],
    *,
    home: str | None,
    upstream: str | None,
    logins: Sequence[str],
) -> Known:
    known = Known()
    if home:  # A failure here ends the run: a bot that cannot see its own issues would file them again.
        known.add(listing(client, home, direction="asc"))
        check_authors(known.issues.values(), logins)
        _learn_who_acted(client, findings, known, logins)
        known.vanished = _count_vanished(client, home, list(known.issues.values()), logins)
    if upstream and findings and upstream.lower() != (home or "").lower():
        try:
            known.add(listing(client, upstream, direction="asc"))
        except GitHubError as error:
            if isinstance(error, RateLimited) or error.status == 401:
                raise
            known.give_up(findings, f"{upstream} could not be listed", error)
    if not home and not upstream:
        known.give_up([f for f in findings if f.owner == "library"], "no repository is known; give --repo")
    return known


def release_date(client: Client, repository: str, version: str, known: Known) -> datetime | None:
    """Return the date of the commit that a release's tag names."""
    is_release = re.fullmatch(r"\d+(\.\d+)*(rc\d+|\.post\d+)?", version, re.ASCII)
    for tag in (f"v{version}", version) if is_release else ():
        try:
            commit = client.get(f"/repos/{repository}/commits/{tag}")
            return datetime.fromisoformat(commit["commit"]["committer"]["date"])
        except GitHubError as error:
            if error.status in (404, 422):  # There is no such tag.
                continue
            cause = str(error)
        except (LookupError, TypeError, ValueError):
            cause = "The reply gives none."
        known.warnings.append(f"The date of {repository} {tag} is unknown. {cause}")
        break
    return None


def to_issue(data: Mapping[str, Any], repository: str | None = None) -> Issue:
    try:
        return issue_from_json(data, repository)
    except InputError:
        raise GitHubError(
            "A reply holds something that is no issue. Check GITHUB_API_URL and any proxy."
        ) from None


def is_by(account: Mapping[str, Any] | None, logins: Sequence[str]) -> bool:
    return is_listed((account or {}).get("login"), logins)


def listing(client: Client, repository: str, max_pages: int | None = None, **query: str) -> Iterator[Issue]:
    for page in islice(client.pages(f"/repos/{repository}/issues", state="all", **query), max_pages):
        yield from (to_issue(data, repository) for data in page)


def _own_key(issue: Issue, logins: Sequence[str]) -> str | None:
    return markers.key_of(issue.body) if is_listed(issue.author, logins) else None


def _count_vanished(client: Client, home: str, listed: Sequence[Issue], logins: Sequence[str]) -> int:
    """Count the numbers that the listing skips. Only those at its end count if the bot has no issue."""
    keys = set(filter(None, (_own_key(issue, logins) for issue in listed)))
    last = max((issue.number for issue in listed), default=0)
    beyond = () if "tracker" in keys else range(_NUMBERS_TO_PROBE, 0, -1)
    at_the_end = next((n for n in beyond if _has_left(client, home, last + n)), 0)
    return at_the_end + (last - len(listed) if keys else 0)


def _has_left(client: Client, home: str, number: int) -> bool:
    try:
        issue = to_issue(client.get(f"/repos/{home}/issues/{number}"), home)
    except GitHubError as error:
        if error.status not in GONE:
            raise
        return error.status != 404
    return issue.repository.lower() != home.lower()


def _learn_who_acted(
    client: Client, findings: Sequence[Finding], known: Known, logins: Sequence[str]
) -> None:
    """Ask who closed or reopened the bot's issues, where the listing does not say."""
    shown = {markers.finding_key(finding.id) for finding in findings}
    for name, issue in known.issues.items():
        key = _own_key(issue, logins)
        path = f"/repos/{issue.repository}/issues/{issue.number}"
        may_close = key and key not in shown and key not in TRACKER_NAMES
        closer_matters = key and (key in shown or issue.state_reason == "not_planned")
        try:
            if closer_matters and issue.state == "closed" and issue.closed_by is None:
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
