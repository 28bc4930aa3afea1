"""The token, requests to GitHub, and the checks that the bot may write under that token.

PyGithub's retries are off, since by default it sends a create again after a 502. Its objects are not
used either, since reading a key that a listing lacks costs a request each.
"""

import json
import math
import os
import re
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode, urlsplit

import requests
from github import Auth, Github

from auditbot.config.schema import GitHubConfig
from auditbot.errors import AuditError, InputError
from auditbot.records.issues import Issue, is_app
from auditbot.triage import markers
from auditbot.triage.board import is_listed

NO_TOKEN = "there is no token. Set GH_TOKEN or GITHUB_TOKEN, or run `gh auth login`"
_PUBLIC_API = "https://api.github.com"
_GH_TIMEOUT_S = 10
_PAGE_SIZE = 100
_ATTEMPTS = 3
_MAX_MESSAGE_CHARACTERS = 300
_UNSTATED_WAIT_S = 60  # GitHub's advice for a limit that names no time
_SEARCH_PAUSES = 2.5  # times the pause between writes; GitHub allows 30 searches a minute
_AGAIN = "What was written stays valid, and the next run finishes the job."


def find_token() -> str:
    """Return the token, or nothing."""
    for source in ("GH_TOKEN", "GITHUB_TOKEN", "gh auth token"):
        if token := (_ask_gh() if source.startswith("gh") else os.environ.get(source, "")).strip():
            break
    if not re.fullmatch(r"[!-~]*", token):
        raise InputError(f"{source} holds spaces or other characters that no token has. Set it again.")
    return token


def api_url() -> str:
    url = os.environ.get("GITHUB_API_URL", "").strip().rstrip("/") or _PUBLIC_API
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username:
            return url
    except ValueError:
        pass
    raise InputError(f"GITHUB_API_URL is no address of an API. Write it like {_PUBLIC_API}, or unset it.")


def _ask_gh() -> str:
    if (gh := shutil.which("gh")) is None:
        return ""
    # Left to itself, gh gives its default host's token, whichever host is about to get it.
    host = urlsplit(api_url()).netloc.removeprefix("api.")
    try:
        done = subprocess.run(
            [gh, "auth", "token"],
            capture_output=True,
            stdin=subprocess.DEVNULL,
            timeout=_GH_TIMEOUT_S,
            env=os.environ | {"GH_HOST": host},
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace") if done.returncode == 0 else ""


class GitHubError(AuditError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class RateLimited(GitHubError):
    """A rate limit lasts longer than the bot may wait."""


class Gone(GitHubError):
    """What was asked for was moved or deleted, or never existed."""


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


class Client:
    def __init__(self, token: str, config: GitHubConfig) -> None:
        self.config, self._token, self._api_url = config, token, api_url()
        self._wait_left_s = max(config.wait_budget_s, config.max_wait_s)
        self._has_searched = False
        self.was_limited = False
        self._github = Github(
            base_url=self._api_url,
            auth=Auth.Token(token),
            user_agent="auditbot",
            timeout=math.ceil(config.timeout_s),  # PyGithub takes whole seconds.
            retry=None,
            seconds_between_requests=None,
            seconds_between_writes=config.write_pause_s,
        )

    def get(self, path: str) -> dict[str, Any]:
        return self.send("GET", path)

    def send(self, verb: str, path: str, body: object = None, spare_s: float = 0) -> dict[str, Any]:
        data = self._request(verb, path, body, spare_s).data
        if not isinstance(data, dict):
            raise _not_github(path)
        return data

    def search(self, query: str) -> dict[str, Any]:
        if self._has_searched:
            time.sleep(_SEARCH_PAUSES * self.config.write_pause_s)
        self._has_searched = True
        # It leaves enough of the budget for the write that saves what was found.
        path = f"/search/issues?{urlencode({'q': query, 'per_page': _PAGE_SIZE})}"
        return self.send("GET", path, spare_s=_UNSTATED_WAIT_S)

    def items(self, path: str, **query: str | int) -> Iterator[dict[str, Any]]:
        """Follow the Link header: GitHub refuses page numbers deep in a list."""
        url: str | None = f"{path}?{urlencode(query | {'per_page': _PAGE_SIZE})}"
        visited = set()
        while url:
            reply = self._request("GET", url)
            is_page = isinstance(reply.data, list) and all(isinstance(item, dict) for item in reply.data)
            if url in visited or not is_page:
                raise _not_github(path)
            yield from reply.data
            visited.add(url)
            links = requests.utils.parse_header_links(reply.headers.get("link", ""))
            url = next((link["url"] for link in links if link.get("rel") == "next"), None)

    def _request(self, verb: str, url: str, body: object = None, spare_s: float = 0) -> Answer:
        """Wait and try again where that is safe. `spare_s` of the budget for waiting stays unspent."""
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                reply = self._once(verb, url, body)
                if reply.status < 300:
                    return reply
                failure = self._failure(verb, url, reply)
                wait_s = _limit_wait_s(reply, attempt)
                self.was_limited |= wait_s is not None
            except (requests.RequestException, OSError) as error:
                problem = f"{self._api_url} did not answer {verb} {_path(url)}"
                failure = GitHubError(f"{problem} ({type(error).__name__}). Check the network. {_AGAIN}")
                wait_s = None
            # A write that was refused for a limit did not happen. After any other failure it may have.
            if wait_s is None and verb == "GET" and (failure.status or 500) >= 500:
                wait_s = self.config.write_pause_s * attempt
            longest_s = min(self.config.max_wait_s, max(self._wait_left_s - spare_s, 0))
            if wait_s is None or wait_s > longest_s or attempt == _ATTEMPTS:
                break
            self._wait_left_s -= wait_s
            time.sleep(wait_s)
        raise failure

    def _once(self, verb: str, url: str, body: object) -> Answer:
        try:
            status, headers, text = self._github.requester.requestJson(verb, url, input=body)
        except (RuntimeError, AssertionError):  # PyGithub follows no redirect to another host.
            remedy = "Check GITHUB_API_URL and --repo."
            raise Gone(f"{verb} {_path(url)} was sent on to another address. {remedy}", 301) from None
        except ValueError:  # It parses the limit headers and the next page's address.
            raise _not_github(url) from None
        try:
            return Answer(status, headers, json.loads(text))
        except (ValueError, RecursionError):
            return Answer(status, headers, None)

    def _failure(self, verb: str, url: str, reply: Answer) -> GitHubError:
        # Hidden before it is cut, or the token's first part would be left.
        message = reply.message.replace(self._token, "***")[:_MAX_MESSAGE_CHARACTERS]
        message = " ".join(message.split())  # A new line in a job's log could be a workflow command.
        said = f" ({message})" if message else ""
        what = f"GitHub answered {verb} {_path(url)} with {reply.status}{said}."
        if (wait_s := _limit_wait_s(reply)) is not None:
            remedy = f"Run again in {max(1, round(wait_s / 60))} min. {_AGAIN}"
            return RateLimited(f"{what} The rate limit is spent. {remedy}", reply.status)
        error_type = Gone if reply.status in (301, 404, 410) else GitHubError
        return error_type(f"{what} {_remedy(verb, reply.status, message)}", reply.status)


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


def _not_github(url: str) -> GitHubError:
    remedy = f"Check GITHUB_API_URL and any proxy. {_AGAIN}"
    return GitHubError(f"The reply for {_path(url)} is not GitHub's. {remedy}")


def login_of(client: Client) -> str | None:
    """Return whose token it is, or None for an App's or an Action's, which GitHub does not tell."""
    try:
        return str(client.get("/user").get("login"))
    except GitHubError as error:
        if error.status == 403 and not isinstance(error, RateLimited):
            return None
        raise


def check_login(client: Client) -> None:
    """The bot finds its issues by their author, so under another name it would file them all again."""
    if (login := login_of(client)) and not is_listed(login, client.config.logins):
        remedy = how_to_list(login, client.config.logins)
        raise InputError(f"The token belongs to {login}, so nothing was written. {remedy}")


def check_authors(issues: Iterable[Issue], logins: Sequence[str]) -> None:
    """Stop if an App outside `logins` has filed for the bot, or each run would file one more issue."""
    marked = [issue for issue in issues if not issue.is_pull_request and markers.key_of(issue.body)]
    strays = Counter(
        issue.author
        for issue in marked
        if issue.state == "open" and is_app(issue.author) and not is_listed(issue.author, logins)
    )
    # Beside the bot's own issues, a single one may be another App's copy of one of them.
    allowed = 1 if any(is_listed(issue.author, logins) for issue in marked) else 0
    for login, count in strays.items():
        if count > allowed:
            raise InputError(
                f"{login} has filed auditbot's issues here, so nothing was written. "
                f"If that is not this bot, close them. {how_to_list(login, logins)}"
            )


def how_to_list(login: str, logins: Sequence[str]) -> str:
    return (
        "The bot trusts only the issues of github.logins. To write under this name, add to your config:\n"
        f"github: {{logins: {json.dumps([*logins, login])}}}"
    )


def check_repository(client: Client, repository: str) -> str:
    """Return the address of the repository's web page."""
    found = client.get(f"/repos/{repository}")
    name = str(found.get("full_name", repository))
    if name.lower() != repository.lower():
        raise GitHubError(f"{repository} has moved to {name}. Give that name to --repo.")
    if found.get("has_issues") is False:
        raise GitHubError(
            f"Issues are disabled in {repository}. Enable them in its settings, or change --repo."
        )
    if found.get("archived"):
        raise GitHubError(f"{repository} is archived. Unarchive it, or change --repo.")
    return str(found.get("html_url", ""))
