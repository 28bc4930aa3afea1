"""`auditbot doctor` as a function. One problem does not hide the next."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from auditbot.commands.doctor.access import check_access
from auditbot.commands.doctor.checks import Check, problem
from auditbot.commands.doctor.machine import check_machine
from auditbot.commands.doctor.variables import check_variables
from auditbot.config import Config, load_config
from auditbot.config.overrides import SweepRequest, with_request
from auditbot.engine.pool.process import Worker
from auditbot.errors import InputError
from auditbot.render.selftest import rehearsed_templates
from auditbot.terminal import say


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
    yield from check_access(config)


def _config(path: Path | None) -> tuple[Config, Check]:
    try:
        config = load_config(path)
        rehearsed_templates(config.filing)
    except InputError as error:
        return load_config(), problem("config", InputError(f"{error}\nThe checks below use the defaults."))
    return config, Check("ok", "config", f"{path}, over the defaults" if path else "the defaults")
