"""The token, the login and the repositories. It only reads."""

import os
from collections.abc import Iterator
from contextlib import closing

from auditbot.commands.doctor.checks import Check, problem
from auditbot.commands.triage.request import TriageRequest, filing_repository
from auditbot.config import Config
from auditbot.errors import AuditError, InputError
from auditbot.github.access import check_repository, how_to_list, login_of
from auditbot.github.client import Client
from auditbot.github.credentials import NO_TOKEN, find_credentials
from auditbot.triage.board import is_listed


def check_access(config: Config) -> Iterator[Check]:
    try:
        credentials = find_credentials()
        if credentials is None:
            yield Check("skipped", "GitHub", f"{NO_TOKEN}. Sweeps and dry runs need none")
            return
        with closing(Client(credentials, config.github)) as client:
            login = login_of(client)
            yield _listing(login, config)
            yield _home(client, login, config)
            if upstream := config.for_library(config.library).repository:
                client.get(f"/repos/{upstream}")
                yield Check("ok", "duplicates", f"the token can read {upstream}")
    except AuditError as error:
        yield problem("GitHub", error)


def _listing(login: str | None, config: Config) -> Check:
    logins = config.github.logins
    if login is None:
        return Check("ok", "login", f"an App's or an Action's token; it must write as {' or '.join(logins)}")
    if is_listed(login, logins):
        return Check("ok", "login", login)
    text = f"The token belongs to {login}, so it serves dry runs only. {how_to_list(login, logins)}"
    means_to_file = bool(os.environ.get("GITHUB_REPOSITORY"))
    return Check("problem" if means_to_file else "warning", "login", text, InputError.exit_status)


def _home(client: Client, login: str | None, config: Config) -> Check:
    try:
        name = filing_repository(TriageRequest(dry_run=True), config)
        if name is None:
            return Check("skipped", "repository", "to check one, set GITHUB_REPOSITORY to OWNER/NAME")
        check_repository(client, name)
        next(client.pages(f"/repos/{name}/issues"))
        permissions = client.get(f"/repos/{name}").get("permissions")
    except AuditError as error:
        return problem("repository", error)
    # GitHub gives a person's role here, and nothing useful for an App.
    if login and isinstance(permissions, dict) and not permissions.get("push"):
        text = f"{login} cannot push to {name}, so GitHub drops the labels of new issues."
        return Check("warning", "repository", f"{text} Give that account write access.")
    return Check("ok", "repository", f"the token can read the issues of {name}; writing was not tried")
