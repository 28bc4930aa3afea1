"""`auditbot doctor` as a function. One problem does not hide the next."""

import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from auditbot.commands.doctor.machine import Check, check_machine, check_variables, problem
from auditbot.commands.doctor.self_check import check_planted_faults
from auditbot.commands.triage.request import TriageRequest, filing_repository
from auditbot.config import Config, load_config
from auditbot.config.overrides import SweepRequest, with_request
from auditbot.engine.pool.process import Worker
from auditbot.errors import AuditError, InputError
from auditbot.github.access import check_repository, how_to_list, login_of
from auditbot.github.client import Client
from auditbot.github.credentials import NO_TOKEN, find_credentials
from auditbot.render.selftest import rehearsed_templates
from auditbot.terminal import say
from auditbot.triage.board import is_listed


def run_doctor(device: str | None, config_path: Path | None) -> int:
    """Print each check as it ends, and return the exit status."""
    checks = []
    for check in _checks(device, config_path):
        lead = f"{check.status:<8} {check.subject:<11} "
        say(lead + check.text.replace("\n", "\n" + " " * len(lead)))
        checks.append(check)
    problems = [check for check in checks if check.status == "problem"]
    say(f"\nProblems: {len(problems)}. Warnings: {sum(check.status == 'warning' for check in checks)}.")
    # Bad input first, since it may be what broke the rest.
    return min((check.exit_status for check in problems), default=0)


def _checks(device: str | None, config_path: Path | None) -> Iterator[Check]:
    config, verdict = _config(config_path)
    yield verdict
    try:
        config = with_request(config, SweepRequest(device=device))
    except InputError as error:
        yield problem("device", error)
    else:
        with closing(Worker(config)) as worker:
            yield from check_machine(worker)
        yield from check_variables(worker.config)  # By now `auto` is one device.
        if device and worker.ready:
            yield from check_planted_faults(worker.config)
    yield from check_access(config)


def _config(path: Path | None) -> tuple[Config, Check]:
    try:
        config = load_config(path)
        rehearsed_templates(config.filing)
    except InputError as error:
        return load_config(), problem("config", InputError(f"{error}\nThe checks below use the defaults."))
    return config, Check("ok", "config", f"{path}, over the defaults" if path else "the defaults")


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
