"""Requests through PyGithub, with its retries off: by default it sends a create again after a 502.

Its objects are not used either, since reading a key that a listing lacks costs a request each.
"""

import json
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import requests
from github import Auth, Github

from auditbot.config.schema import GitHubConfig
from auditbot.errors import AuditError
from auditbot.github.credentials import Credentials

PAGE_SIZE = 100
GONE = (301, 404, 410)  # An issue was transferred or deleted.
_ATTEMPTS = 3
_MAX_MESSAGE_CHARACTERS = 300
_UNSTATED_WAIT_S = 60  # GitHub's advice for a limit that names no time
_SEARCH_PAUSES = 2.5  # times the pause between writes; GitHub allows 30 searches a minute
_AGAIN = "What was written stays valid, and the next run finishes the job."


class GitHubError(AuditError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class RateLimited(GitHubError):
    """The limit would lift too late."""


@dataclass(frozen=True)
class Answer:
    status: int
    headers: Mapping[str, str]
    data: Any  # None if it was no JSON

    @property
    def message(self) -> str:
        """Return GitHub's words. A 422 has its cause in `errors`."""
        if not isinstance(self.data, dict):
            return ""
        errors = self.data.get("errors")
        causes = [_cause(error) for error in errors] if isinstance(errors, list) else []
        return "; ".join([str(self.data.get("message", "")), *causes])

    @property
    def next_page(self) -> str | None:
        links = requests.utils.parse_header_links(self.headers.get("link", ""))
        return next((link["url"] for link in links if link.get("rel") == "next"), None)


class Client:
    def __init__(self, credentials: Credentials, config: GitHubConfig) -> None:
        self._credentials = credentials
        self._config = config
        self._wait_left_s = max(config.wait_budget_s, config.max_wait_s)
        self._has_searched = False
        self.was_limited = False
        self._github = Github(
            base_url=credentials.api_url,
            auth=Auth.Token(credentials.token),
            user_agent="auditbot",
            timeout=math.ceil(config.timeout_s),  # PyGithub takes whole seconds.
            retry=None,
            seconds_between_requests=None,
            seconds_between_writes=config.write_pause_s,
        )

    def close(self) -> None:
        self._github.close()

    def get(self, path: str, **query: str | int) -> dict[str, Any]:
        return self._object(self._request("GET", path, query, None), path)

    def send(self, verb: str, path: str, body: Mapping[str, object]) -> dict[str, Any]:
        return self._object(self._request(verb, path, {}, body), path)

    def search(self, query: str) -> dict[str, Any]:
        if self._has_searched:
            time.sleep(_SEARCH_PAUSES * self._config.write_pause_s)
        self._has_searched = True
        # It leaves enough of the budget for the write that saves what was found.
        path, parameters = "/search/issues", {"q": query, "per_page": PAGE_SIZE}
        return self._object(self._request("GET", path, parameters, None, spare_s=_UNSTATED_WAIT_S), path)

    def pages(self, path: str, **query: str | int) -> Iterator[list[dict[str, Any]]]:
        """Follow the Link header: GitHub refuses page numbers deep in a list."""
        url: str | None = path
        query["per_page"] = PAGE_SIZE
        visited = set()
        while url:
            reply = self._request("GET", url, query, None)
            if (
                url in visited
                or not isinstance(reply.data, list)
                or not all(isinstance(i, dict) for i in reply.data)
            ):
                raise _not_github(path)
            yield reply.data
            visited.add(url)
            url, query = reply.next_page, {}

    def _request(
        self, verb: str, url: str, query: Mapping[str, object], body: object, spare_s: float = 0
    ) -> Answer:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                reply = self._once(verb, url, query, body)
                if reply.status < 300:
                    return reply
                failure = self._failure(verb, url, reply)
                wait_s = _limit_wait_s(reply, attempt)
                self.was_limited |= wait_s is not None
            except (requests.RequestException, OSError) as error:
                problem = f"{self._credentials.api_url} did not answer {verb} {_path(url)}"
                failure = GitHubError(f"{problem} ({type(error).__name__}). Check the network. {_AGAIN}")
                wait_s = None
            # A write that was refused for a limit did not happen. After any other failure it may have.
            if wait_s is None and verb == "GET" and (failure.status or 500) >= 500:
                wait_s = self._config.write_pause_s * attempt
            longest_s = min(self._config.max_wait_s, max(self._wait_left_s - spare_s, 0))
            if wait_s is None or wait_s > longest_s or attempt == _ATTEMPTS:
                break
            self._wait_left_s -= wait_s
            time.sleep(wait_s)
        raise failure

    def _once(self, verb: str, url: str, query: Mapping[str, object], body: object) -> Answer:
        try:
            status, headers, text = self._github.requester.requestJson(
                verb, url, dict(query) or None, input=body
            )
        except (RuntimeError, AssertionError):  # PyGithub follows no redirect to another host.
            raise GitHubError(
                f"{verb} {_path(url)} was sent on to another address. Check GITHUB_API_URL and --repo.", 301
            ) from None
        except ValueError:  # It parses the limit headers and the next page's address.
            raise _not_github(_path(url)) from None
        try:
            return Answer(status, headers, json.loads(text))
        except (ValueError, RecursionError):
            return Answer(status, headers, None)

    def _object(self, reply: Answer, path: str) -> dict[str, Any]:
        if not isinstance(reply.data, dict):
            raise _not_github(path)
        return reply.data

    def _failure(self, verb: str, url: str, reply: Answer) -> GitHubError:
        # Hidden before it is cut, or the token's first part would be left.
        message = reply.message.replace(self._credentials.token, "***")[:_MAX_MESSAGE_CHARACTERS]
        message = " ".join(message.split())  # A new line in a job's log could be a workflow command.
        said = f" ({message})" if message else ""
        what = f"GitHub answered {verb} {_path(url)} with {reply.status}{said}."
        if (wait_s := _limit_wait_s(reply)) is not None:
            minutes = max(1, round(wait_s / 60))
            return RateLimited(
                f"{what} The rate limit is spent. Run again in {minutes} min. {_AGAIN}", reply.status
            )
        return GitHubError(f"{what} {_remedy(verb, reply.status, message)}", reply.status)


def _cause(error: object) -> str:
    if not isinstance(error, dict):
        return str(error)
    return str(error.get("message") or f"{error.get('field')} is {error.get('code')}")


def _remedy(verb: str, status: int, message: str) -> str:
    if status == 401:
        return "The token is wrong or has expired. Put a valid one in GH_TOKEN."
    if status == 403 and "not accessible" not in message:
        return "The token was refused. An organisation can limit a token's type and lifetime."
    if status == 403 or (status == 404 and verb != "GET"):
        access = "read" if verb == "GET" else "write"
        return (
            f"The token lacks a permission: give it `issues: {access}` for this repository. "
            "A fine-grained token must also be a member's, and approved by the organisation."
        )
    if status == 404:
        return "Check the repository's name, and that the token may read it."
    if status == 410:
        return "Issues are disabled there, or this one was deleted. Enable them in the repository's settings."
    if status < 400:
        return "The repository has moved. Give its new name to --repo."
    return _AGAIN if status >= 500 or verb == "GET" else f"Check filing.labels and the templates. {_AGAIN}"


def _limit_wait_s(reply: Answer, attempt: int = 1) -> float | None:
    """Return how long a rate limit lasts, or None if the reply is about something else."""
    if reply.status not in (403, 429):
        return None
    retry_after, reset = reply.headers.get("retry-after", ""), reply.headers.get("x-ratelimit-reset", "")
    if retry_after.isdecimal():
        return float(retry_after)
    if reply.headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return max(float(reset) - time.time(), 0) + 1
    is_limit = reply.status == 429 or "rate limit" in reply.message.lower()
    return _UNSTATED_WAIT_S * 2.0 ** (attempt - 1) if is_limit else None


def _path(url: str) -> str:
    return url.partition("?")[0]


def _not_github(path: str) -> GitHubError:
    return GitHubError(f"The reply for {path} is not GitHub's. Check GITHUB_API_URL and any proxy. {_AGAIN}")
