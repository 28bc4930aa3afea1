"""Issues as GitHub's REST API and the `gh` command write them."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from auditbot.errors import InputError
from auditbot.reading import MAX_JSON_BYTES, json_cause, read_text, within_memory
from auditbot.records.issues import Issue

_REMEDY = (
    "Write the file with `gh issue list --state all --limit 10000 --json "
    "number,title,body,url,state,stateReason,author,labels,closedAt`."
)
_REPOSITORY_URL = re.compile(r"/([\w.-]{1,100}/[\w.-]{1,100})(?:/(?:issues|pulls?)/\d+)?/?$")
_SPACE = re.compile(r"\s*")


class _Account(msgspec.Struct):
    login: str | None = None


class _Label(msgspec.Struct):
    name: str | None = None


class _Repository(msgspec.Struct):
    full_name: str | None = None
    name_with_owner: str | None = msgspec.field(default=None, name="nameWithOwner")


class _PullRequest(msgspec.Struct):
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
    pull_request: _PullRequest | None = None
    gh_is_pull_request: bool | None = msgspec.field(default=None, name="isPullRequest")
    gh_is_draft: bool | None = msgspec.field(default=None, name="isDraft")  # only `gh pr` has it
    repository: _Repository | str | None = None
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
    merged_at = entry.pull_request.merged_at if entry.pull_request else entry.merged_at or entry.gh_merged_at
    names = (label if isinstance(label, str) else label.name for label in entry.labels or ())
    labels = tuple(filter(None, names))
    # PyTorch's bot pushes the commit itself, closes the pull request, and labels it.
    landed = state == "closed" and _is_pull_request(entry) and "merged" in map(str.lower, labels)
    merged = state == "merged" or _is_set(merged_at) or landed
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
        closed_at=_moment(entry.closed_at or entry.gh_closed_at or _parsed(merged_at)),
        locked=bool(entry.locked),
        is_pull_request=merged or _is_pull_request(entry),
        merged=merged,
    )


def read_issues(path: Path, default_repository: str | None) -> list[Issue]:
    """Return the issues in a file. Of one that is there twice, the later entry counts."""
    by_reference: dict[str, Issue] = {}
    for position, data in enumerate(_read_entries(path), start=1):
        try:
            issue = issue_from_json(data, default_repository)
        except InputError as error:
            raise InputError(f"{path}, entry {position}: {error}") from None
        by_reference[issue.reference.lower()] = issue
    return list(by_reference.values())


def _read_entries(path: Path) -> list[Any]:
    text = read_text(path, MAX_JSON_BYTES)
    if not text.strip():
        raise InputError(f"{path} is empty; a file with no issues holds []. {_REMEDY}")
    try:
        with within_memory(path):
            return [entry for document in _documents(text) for entry in _entries(path, document)]
    except ValueError as error:
        cause = json_cause(text, error.pos) if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(f"{path} is not valid JSON: {error}.{cause} {_REMEDY}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a list of issues. {_REMEDY}") from None


def _documents(text: str) -> Iterator[Any]:
    """Yield each JSON value of a text: `gh api --paginate` writes one page after another."""
    decoder = json.JSONDecoder()
    position = len(text) - len(text.lstrip())
    while position < len(text):
        document, end = decoder.raw_decode(text, position)
        yield document
        space = _SPACE.match(text, end)
        position = space.end() if space else end


def _entries(path: Path, value: Any) -> Iterator[Any]:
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
    if isinstance(entry.repository, _Repository):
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


def _is_set(moment: str | None) -> bool:
    return bool(moment and not moment.startswith("0001-"))


def _parsed(moment: str | None) -> datetime | None:
    """Any text marks a pull request as merged, also one that is no time."""
    with suppress(ValueError):
        return datetime.fromisoformat(moment or "")
    return None


def _moment(moment: datetime | None) -> datetime | None:
    # gh writes the year 1 for a time that is not set.
    if moment is None or moment.year == 1:
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
