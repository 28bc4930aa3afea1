"""What must be true of the token and the repository before anything is measured or written."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence

from auditbot.errors import InputError
from auditbot.github.client import Client, GitHubError, RateLimited
from auditbot.records.issues import Issue, is_app
from auditbot.triage import markers
from auditbot.triage.board import is_listed


def login_of(client: Client) -> str | None:
    """Return None for an App's or an Action's token, which may not ask. Its first create shows its name."""
    try:
        return str(client.get("/user").get("login"))
    except GitHubError as error:
        if error.status == 403 and not isinstance(error, RateLimited):
            return None
        raise


def check_login(client: Client, logins: Sequence[str]) -> None:
    """The bot finds its issues by their author, so under another name it would file them all again."""
    if (login := login_of(client)) and not is_listed(login, logins):
        raise InputError(
            f"The token belongs to {login}, so nothing was written. {how_to_list(login, logins)}"
        )


def check_authors(issues: Iterable[Issue], logins: Sequence[str]) -> None:
    """An unlisted App learns its name from a create, and would otherwise make another at every run."""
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
