"""Gets issues: from a file, by listing a repository, or by searching torch's, which is too large to list."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from auditbot.errors import InputError
from auditbot.github.client import Client, GitHubError, Gone, RateLimited, check_authors
from auditbot.reading import MAX_JSON_BYTES, json_cause, read_text, within_memory
from auditbot.records.findings import Finding
from auditbot.records.issues import Issue, is_app
from auditbot.records.state import Row
from auditbot.runs.order import moment
from auditbot.triage import markers
from auditbot.triage.board import TRACKER_NAMES, Known, is_listed
from auditbot.triage.matcher import search_terms

_REMEDY = (
    "Write the file with `gh issue list --state all --limit 10000 --json "
    "number,title,body,url,state,stateReason,author,labels,closedAt`."
)
_REPOSITORY_URL = re.compile(r"/([\w.-]{1,100}/[\w.-]{1,100})(?:/(?:issues|pulls?)/\d+)?/?$")
_UNSET = "0001-"  # gh writes the year 1 for a time that is not set.
_NOT_SPACE = re.compile(r"\S")


class _Account(msgspec.Struct):
    login: str | None = None


class _Label(msgspec.Struct):
    name: str | None = None


class _RepositoryName(msgspec.Struct):
    full_name: str | None = None
    name_with_owner: str | None = msgspec.field(default=None, name="nameWithOwner")


class _Merge(msgspec.Struct):
    merged_at: str | None = None


class _Entry(msgspec.Struct):
    """The REST API's keys and gh's, with each snake_case key beside gh's spelling of it."""

    number: int
    title: str
    body: str | None = None
    state: str | None = None
    locked: bool | None = None
    labels: list[str | _Label] | None = None
    user: _Account | str | None = None
    author: _Account | str | None = None
    closed_by: _Account | str | None = None
    state_reason: str | None = None
    gh_state_reason: str | None = msgspec.field(default=None, name="stateReason")
    closed_at: datetime | None = None
    gh_closed_at: datetime | None = msgspec.field(default=None, name="closedAt")
    merged_at: str | None = None
    gh_merged_at: str | None = msgspec.field(default=None, name="mergedAt")
    pull_request: _Merge | None = None
    gh_is_pull_request: bool | None = msgspec.field(default=None, name="isPullRequest")
    gh_is_draft: bool | None = msgspec.field(default=None, name="isDraft")  # only `gh pr` has it
    repository: _RepositoryName | str | None = None
    repository_url: str | None = None
    html_url: str | None = None
    url: str | None = None


def issue_from_json(data: Mapping[str, Any], default_repository: str | None = None) -> Issue:
    """Return one issue or pull request. The default is for an entry that names no repository."""
    try:
        entry = msgspec.convert(data, _Entry)
    except msgspec.ValidationError as error:
        raise InputError(f"Not an issue: {error}. {_REMEDY}") from None
    state = (entry.state or "open").lower()
    if state not in ("open", "closed", "merged"):
        raise InputError(f"#{entry.number} has the state {entry.state!r}. Use open, closed or merged.")
    repository = _repository(entry) or default_repository
    if not repository:
        raise InputError(f"#{entry.number} names no repository. Give it a `url`, or pass --repo OWNER/NAME.")
    merged_at = (entry.pull_request or entry).merged_at or entry.gh_merged_at or _UNSET
    names = (label if isinstance(label, str) else label.name for label in entry.labels or ())
    labels = tuple(filter(None, names))
    # PyTorch's bot pushes the commit itself, closes the pull request, and labels it.
    landed = state == "closed" and _is_pull_request(entry) and "merged" in map(str.lower, labels)
    merged = state == "merged" or not merged_at.startswith(_UNSET) or landed
    return Issue(
        repository=repository,
        number=entry.number,
        title=entry.title,
        body=entry.body or "",
        author=_login(entry.user or entry.author),
        labels=labels,
        state="open" if state == "open" else "closed",
        state_reason=(entry.state_reason or entry.gh_state_reason or "").lower().replace(" ", "_") or None,
        closed_by=_login(entry.closed_by) or None,
        closed_at=_time(str(entry.closed_at or entry.gh_closed_at or merged_at)),
        locked=bool(entry.locked),
        is_pull_request=merged or _is_pull_request(entry),
        merged=merged,
    )


def read_issues(path: Path, default_repository: str | None) -> list[Issue]:
    """Return the issues in a file. Of one that is there twice, the later entry counts."""
    text = read_text(path, MAX_JSON_BYTES)
    if not text.strip():
        raise InputError(f"{path} is empty; a file with no issues holds []. {_REMEDY}")
    try:
        with within_memory(path):
            entries = list(_entries(path, list(_documents(text))))
    except ValueError as error:
        cause = json_cause(text, error.pos) if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(f"{path} is not valid JSON: {error}.{cause} {_REMEDY}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a list of issues. {_REMEDY}") from None
    by_reference: dict[str, Issue] = {}
    for position, data in enumerate(entries, start=1):
        try:
            issue = issue_from_json(data, default_repository)
        except InputError as error:
            raise InputError(f"{path}, entry {position}: {error}") from None
        by_reference[issue.reference.lower()] = issue
    return list(by_reference.values())


def _documents(text: str) -> Iterator[Any]:
    """Yield each JSON value of a text: `gh api --paginate` writes one page after another."""
    decoder, end = json.JSONDecoder(), 0
    while start := _NOT_SPACE.search(text, end):
        document, end = decoder.raw_decode(text, start.start())
        yield document


def _entries(path: Path, value: Any) -> Iterator[Any]:
    """Yield the entries of a page, a list of pages or the result of a search."""
    if isinstance(value, list):
        for item in value:
            yield from _entries(path, item)
    elif not isinstance(value, dict) or "number" in value:
        yield value
    elif value.get("incomplete_results"):
        raise InputError(
            f"{path} holds a search that GitHub cut short, so a duplicate could be missed. Search again."
        )
    elif "items" in value:
        yield from _entries(path, value["items"])
    elif "message" in value:
        raise InputError(f"{path} holds an error from GitHub: {str(value['message'])[:200]!r}. {_REMEDY}")
    else:
        yield value


def _repository(entry: _Entry) -> str | None:
    for url in (entry.repository_url, entry.html_url, entry.url):
        if url and (found := _REPOSITORY_URL.search(url)):
            return found[1]
    if isinstance(entry.repository, _RepositoryName):
        return entry.repository.full_name or entry.repository.name_with_owner
    return entry.repository


def _is_pull_request(entry: _Entry) -> bool:
    web_url = entry.html_url or entry.url or ""
    has_pull_url = web_url.rstrip("/").split("/")[-2:-1] in (["pull"], ["pulls"])
    has_pull_key = entry.pull_request is not None or entry.gh_is_draft is not None
    return has_pull_key or has_pull_url or bool(entry.gh_is_pull_request)


def _login(account: _Account | str | None) -> str:
    login = (account.login if isinstance(account, _Account) else account) or ""
    return f"{login.removeprefix('app/')}[bot]" if login.startswith("app/") else login


def _time(text: str) -> datetime | None:
    with suppress(ValueError):  # Any text marks a pull request as merged, also one that is no time.
        return None if text.startswith(_UNSET) else moment(datetime.fromisoformat(text))
    return None


_NUMBERS_TO_PROBE = 4  # past the last issue: a first run creates three, and then the tracker


def fetch_issues(
    client: Client, findings: Sequence[Finding], home: str | None, upstream: str | None
) -> Known:
    known = Known()
    if home:  # A failure here ends the run: a bot that cannot see its own issues would file them again.
        known.add(listing(client, home, direction="asc"))
        check_authors(known.issues.values(), client.config.logins)
        _learn_who_acted(client, findings, known)
        known.vanished = _count_vanished(client, home, list(known.issues.values()))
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


def listing(client: Client, repository: str, **query: str) -> Iterator[Issue]:
    for data in client.items(f"/repos/{repository}/issues", state="all", **query):
        yield to_issue(data, repository)


def own_comments(client: Client, path: str) -> Iterator[str]:
    """Yield the text of the bot's comments on the issue at a path."""
    for comment in client.items(f"{path}/comments"):
        if is_listed((comment.get("user") or {}).get("login"), client.config.logins):
            yield comment.get("body") or ""


def _own_key(client: Client, issue: Issue) -> str | None:
    return markers.key_of(issue.body) if is_listed(issue.author, client.config.logins) else None


def _count_vanished(client: Client, home: str, listed: Sequence[Issue]) -> int:
    """Count the numbers that the listing skips. Only those at its end count if the bot has no issue."""
    keys = set(filter(None, (_own_key(client, issue) for issue in listed)))
    last = max((issue.number for issue in listed), default=0)
    beyond = () if "tracker" in keys else range(_NUMBERS_TO_PROBE, 0, -1)
    at_the_end = next((n for n in beyond if _has_left(client, home, last + n)), 0)
    return at_the_end + (last - len(listed) if keys else 0)


def _has_left(client: Client, home: str, number: int) -> bool:
    try:
        issue = to_issue(client.get(f"/repos/{home}/issues/{number}"), home)
    except Gone as error:
        return error.status != 404
    return issue.repository.lower() != home.lower()


def _learn_who_acted(client: Client, findings: Sequence[Finding], known: Known) -> None:
    """Ask who closed or reopened the bot's issues, where the listing does not say."""
    shown = {markers.finding_key(finding.id) for finding in findings}
    for name, issue in known.issues.items():
        key = _own_key(client, issue)
        path = f"/repos/{issue.repository}/issues/{issue.number}"
        may_close = key and key not in shown and key not in TRACKER_NAMES
        closer_matters = key and (key in shown or issue.state_reason == "not_planned")
        with suppress(Gone):
            if closer_matters and issue.state == "closed" and issue.closed_by is None:
                closer = to_issue(client.get(path), issue.repository).closed_by
                known.issues[name] = replace(issue, closed_by=closer)
            elif may_close and issue.state_reason == "reopened" and _a_person_reopened(client, path):
                known.reopened_by_people.add(issue.reference)


def _a_person_reopened(client: Client, path: str) -> bool:
    events = (event for event in client.items(f"{path}/events") if event.get("event") == "reopened")
    actors = [(event.get("actor") or {}).get("login", "") for event in events]
    if not all(is_listed(actor, client.config.logins) for actor in actors):
        return True
    if all(map(is_app, actors)):
        return False
    # With a personal token the bot shares a person's name, but only the bot leaves its comment.
    comments = own_comments(client, path)
    return len(actors) > sum(markers.has_comment_marker(text, "reopened") for text in comments)


# The newest of a label's issues, which a search may not have indexed yet. Searches find the older.
_MAX_LABELLED = 1500


def search_torch(client: Client, findings: Sequence[Finding], rows: Sequence[Row], known: Known) -> None:
    """Add what is found to `known`. The findings whose rows have waited longest for a search go first."""
    repository = client.config.torch_repository
    for device, label in client.config.torch_labels.items():
        if of_device := [finding for finding in findings if finding.device == device]:
            try:
                known.add(islice(listing(client, repository, labels=label), _MAX_LABELLED))
            except GitHubError as error:
                known.give_up(of_device, f"{repository} could not be listed", error)
    queue = sorted(rows, key=lambda row: (row.searched is not None, moment(row.searched)))
    places = {row.id: place for place, row in enumerate(queue)}
    in_turn = sorted(findings, key=lambda finding: places.get(finding.id, len(places)))
    queries = {finding.id: _queries(finding, repository) for finding in in_turn}
    best_of_new = [query for row in queue if not row.searched for query in queries.get(row.id, [])[:1]]
    complete, failure = _search(client, [q for own in queries.values() for q in own], best_of_new, known)

    for finding in in_turn:
        sent = [complete[query] for query in queries[finding.id] if query in complete]
        is_finished = len(sent) == len(queries[finding.id])
        if sent or is_finished:
            known.searched[finding.id] = is_finished
        if not queries[finding.id]:
            known.give_up([finding], "it has no name to search for")
        elif failure and not (is_finished and all(sent)):
            known.give_up([finding], "the search failed", failure)
        elif not is_finished:
            known.give_up([finding], "github.max_searches was reached")
        elif not all(sent):
            known.give_up([finding], "the search was incomplete")


def _search(
    client: Client, queries: list[str], best_of_new: list[str], known: Known
) -> tuple[dict[str, bool], GitHubError | None]:
    """Return whether each query that was answered gave all its hits, and the last failure."""
    complete: dict[str, bool] = {}
    failure = None
    while len(complete) < client.config.max_searches:
        # Under a rate limit few searches get through, so each new finding gets its best one first.
        order = best_of_new + queries if client.was_limited else queries
        if (query := next((query for query in order if query not in complete), None)) is None:
            break
        try:
            complete[query] = _run_search(client, query, known, client.config.torch_repository)
        except GitHubError as error:
            failure = error
            if error.status != 422:
                break
            complete[query] = False  # This query is at fault, and must not block the others in every run.
    return complete, failure


def _queries(finding: Finding, repository: str) -> list[str]:
    """One quoted term each: a bare OR escapes `repo:`, and `word:word` is read as a qualifier."""
    return [
        f'repo:{repository} is:{what} in:title,body "{term}" {finding.device}'
        for term in search_terms(finding)
        for what in ("issue", "pull-request")
    ]


def _run_search(client: Client, query: str, known: Known, repository: str) -> bool:
    """Add the hits, and return whether they are all that there are."""
    found = client.search(query)
    items = found.get("items")
    if not isinstance(items, list):
        return False
    hits = (to_issue(item, repository) for item in items)
    known.add(hit for hit in hits if hit.repository.lower() == repository.lower())
    return found.get("incomplete_results") is False and found.get("total_count") == len(items)
