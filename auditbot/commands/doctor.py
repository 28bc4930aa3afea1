"""`auditbot doctor`: checks the config, the machine and the token. One problem does not hide the next."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

import psutil
from msgspec.structs import replace
from packaging.requirements import Requirement

from auditbot.commands.triage import TriageRequest, filing_repository
from auditbot.config import Config, load_config
from auditbot.config.loading import SweepRequest, with_request
from auditbot.engine.process import Source
from auditbot.engine.selection import unmatched_names
from auditbot.engine.sides import Side
from auditbot.engine.sweep import SweepStages
from auditbot.errors import AuditError, InputError
from auditbot.github.client import NO_TOKEN, Client, check_repository, find_token, how_to_list, login_of
from auditbot.protocol import messages
from auditbot.protocol.isolation import worker_environment
from auditbot.records.cases import Setting
from auditbot.records.runs import Environment
from auditbot.render.selftest import rehearsed_templates
from auditbot.runs.order import version
from auditbot.terminal import say
from auditbot.triage.board import is_listed


@dataclass(frozen=True)
class Check:
    # A problem stops a sweep or a filing, or makes it false. After a warning it still works.
    status: Literal["ok", "skipped", "warning", "problem"]
    subject: str
    text: str  # for a warning or a problem, it ends with the remedy
    exit_status: int = AuditError.exit_status  # used only for a problem


def problem(subject: str, error: AuditError) -> Check:
    return Check("problem", subject, str(error), error.exit_status)


def check_device(seen: Environment, *, was_chosen: bool) -> Check:
    text = f"{seen.device} ({seen.chip}) passed its test calculation"
    if seen.virtual:
        remedy = "It is virtual, so nothing is timed, and its crashes and values are only listed."
    elif seen.predicted and was_chosen:
        remedy = "No GPU works here, so findings are only predicted. To see why, add --device mps or cuda."
    else:
        return Check("ok", "device", text + (". Its findings are predicted" if seen.predicted else ""))
    return Check("warning", "device", f"{text}. {remedy}")


def check_versions(seen: Environment) -> Iterator[Check]:
    installed = {"torch": seen.torch_version, seen.library: seen.library_version}
    listed = ", ".join(f"{name} {number}" for name, number in installed.items())
    yield Check("ok", "versions", f"{listed}, Python {seen.python_version}, {seen.platform}")
    for needed in map(Requirement, _requirements()):
        number = installed.get(needed.name)
        if number and not needed.specifier.contains(version(number), prereleases=True):
            text = f"{needed.name} {number} is not supported. Run: pip install '{needed}'"
            yield Check("problem", "versions", text)


def _requirements() -> list[str]:
    try:
        return metadata.requires("auditbot") or []
    except metadata.PackageNotFoundError:  # It runs from a checkout.
        return []


def _library(side: Side) -> Iterator[Check]:
    survey, root = side.survey, side.library_root
    if survey.ops:
        yield Check("ok", "library", f"{len(survey.ops)} public ops in {root}")
    else:
        yield Check("problem", "library", f"{root} has no public ops. Check `library` in your config.")
    yield from (Check("warning", "library", doubt) for doubt in side.warnings())
    yield from (Check("warning", "config", text) for text in unmatched_names(side.config, survey.ops))
    for module, error in survey.broken_modules.items():
        remedy = "Mend that, or its ops are left out."
        yield Check("warning", "library", f"{module} cannot be imported: {error}. {remedy}")


def _conditions(side: Side) -> Iterator[Check]:
    seen = side.environment
    if not seen.timed:
        yield Check("skipped", "timing", "nothing is timed on this device, so power and heat do not matter")
        return
    found = side.ask_for(messages.ConditionsFound, messages.Conditions())
    yield from (Check("warning", "power", hazard) for hazard in found.hazards)
    if not found.hazards:
        yield check_power(seen)
    load, cores = psutil.getloadavg()[1], psutil.cpu_count() or 1
    if load > cores:
        yield Check("warning", "load", f"The load is {load:.1f} on {cores} cores. Stop other work first.")


_POWER = ("power_source", "thermal_pressure")


def check_power(seen: Environment) -> Check:
    """Report a machine with no hazards as fine, unless it does not report its state at all."""
    if any(seen.machine.get(question, "unknown") == "unknown" for question in _POWER):
        return Check("skipped", "power", "this machine does not report its power and thermal state")
    return Check("ok", "power", "on mains power, with no Low Power Mode and no thermal pressure")


_EFFECTS = {
    "PYTORCH_ENABLE_MPS_FALLBACK": "runs missing kernels on the CPU",
    "PYTORCH_MPS_FAST_MATH": "changes what kernels compute",
    "PYTORCH_MPS_PREFER_METAL": "swaps the matrix kernel, even when it is 0",
    "PYTORCH_MPS_LOG_PROFILE_INFO": "slows every launch with logging",
    "PYTORCH_MPS_TRACE_SIGNPOSTS": "changes when work is sent to the GPU",
    "PYTORCH_DEBUG_MPS_ALLOCATOR": "slows every allocation with logging",
    "CUDA_LAUNCH_BLOCKING": "waits after every launch",
}
_ON_EVEN_AT_ZERO = {"PYTORCH_MPS_PREFER_METAL"}
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def check_variables(config: Config) -> list[Check]:
    checks = list(_harmful_variables(config))
    return checks or [Check("ok", "variables", "none would spoil a sweep")]


def _is_on(name: str, variables: Mapping[str, str]) -> bool:
    return name in variables and (variables[name] != "0" or name in _ON_EVEN_AT_ZERO)


def _harmful_variables(config: Config) -> Iterator[Check]:
    in_workers = worker_environment(config, Path())
    for name, effect in _EFFECTS.items():
        if _is_on(name, in_workers):
            remedy = "Take it out of workers.pass_variables and the device's variables in your config."
            yield problem("variables", InputError(f"{name} reaches the workers, and {effect}. {remedy}"))
        elif _is_on(name, os.environ):
            text = f"{name} {effect}. Workers do not get it, but a reproducer run from this shell would."
            yield Check("warning", "variables", f"{text} Run: unset {name}")
    for name in _THREAD_LIMITS:
        if name in in_workers and not config.timing.cpu_threads:
            text = f"{name}={in_workers[name]} sets the threads of the CPU's side of each timing"
            yield Check("warning", "variables", f"{text}, which can hide a slow path. Run: unset {name}")


_SETTINGS = (Setting.PLAIN, Setting.FLOAT16, Setting.STRIDED)
_EXPECTED = {
    "healthy": None,
    "adds_a_cpu_tensor": "device-placement",
    "multiplies_by_a_cpu_matrix": "device-placement",
    "returns_elsewhere": "device-placement",
    "widens_to_float64": "unsupported-dtype",
    "has_a_wrong_branch": "wrong-result",
    "reads_each_row": "launch-bound",
    "overflows_in_half": "wrong-result",
    "needs_one_layout": "crash",
}


def check_planted_faults(config: Config) -> Iterator[Check]:
    config = replace(config, library="planted_faults", workers=replace(config.workers, count=1))
    try:
        with Side(config, Source(Path(__file__).with_name("planted"))) as side:
            side.environment = replace(side.environment, timed=False)  # Times say nothing about these faults.
            findings = SweepStages(side, side.survey.ops, _SETTINGS).run()
    except AuditError as error:
        yield problem("planted", error)
        return
    for name, kind in _EXPECTED.items():
        if kind == "unsupported-dtype" and side.environment.device_type != "mps":
            continue
        op = f"planted_faults.{name}"
        own = [
            f
            for f in findings
            if op in f.subjects and (f.merits_issue or f.kind == kind or f.owner == "torch")
        ]
        if [(f.kind, f.owner) for f in own] == ([(kind, "library")] if kind else []):
            yield Check("ok", "planted", f"{name}: {kind or 'no finding'}")
            continue
        found = "; ".join(f"{f.kind} for {f.owner} ({f.error})" for f in own)
        doubts = (m.reason for m in side.pool.journal.measurements() if m.op == op and m.reason)
        text = f"{name} should give {kind or 'no finding'}, and gave {found or next(doubts, 'none')}"
        yield Check("problem", "planted", f"{text}. Paste this whole output into a bug report for auditbot.")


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
    config, check = _config(config_path)
    yield check
    try:
        config = with_request(config, SweepRequest(device=device))
    except InputError as error:
        yield problem("device", error)
    else:
        yield from _side_checks(config, has_planted_faults=bool(device))
    yield from check_access(config)


def _side_checks(config: Config, *, has_planted_faults: bool) -> Iterator[Check]:
    try:
        with Side(config) as side:
            yield check_device(side.environment, was_chosen=config.device == "auto")
            yield from check_versions(side.environment)
            yield from _library(side)
            yield from _conditions(side)
    except AuditError as error:
        yield problem("device" if error.exit_status == AuditError.exit_status else "setup", error)
        yield from check_variables(config)
    else:
        yield from check_variables(side.config)  # By now `auto` is one device.
        yield from check_planted_faults(side.config) if has_planted_faults else ()


def _config(path: Path | None) -> tuple[Config, Check]:
    try:
        config = load_config(path)
        rehearsed_templates(config.filing)
    except InputError as error:
        return load_config(), problem("config", InputError(f"{error}\nThe checks below use the defaults."))
    return config, Check("ok", "config", f"{path}, over the defaults" if path else "the defaults")


def check_access(config: Config) -> Iterator[Check]:
    try:
        if not (token := find_token()):
            yield Check("skipped", "GitHub", f"{NO_TOKEN}. Sweeps and dry runs need none")
            return
        client = Client(token, config.github)
        yield _login(client)
        yield _repository(client, config)
        if upstream := config.audited.repository:
            client.get(f"/repos/{upstream}")
            yield Check("ok", "duplicates", f"the token can read {upstream}")
    except AuditError as error:
        yield problem("GitHub", error)


def _login(client: Client) -> Check:
    login, logins = login_of(client), client.config.logins
    if login is None:
        return Check("ok", "login", f"an App's or an Action's token; it must write as {' or '.join(logins)}")
    if is_listed(login, logins):
        return Check("ok", "login", login)
    text = f"The token belongs to {login}, so it serves dry runs only. {how_to_list(login, logins)}"
    means_to_file = bool(os.environ.get("GITHUB_REPOSITORY"))
    return Check("problem" if means_to_file else "warning", "login", text, InputError.exit_status)


def _repository(client: Client, config: Config) -> Check:
    try:
        name = filing_repository(TriageRequest(dry_run=True), config)
        if name is None:
            return Check("skipped", "repository", "to check one, set GITHUB_REPOSITORY to OWNER/NAME")
        check_repository(client, name)
        next(client.items(f"/repos/{name}/issues"), None)
    except AuditError as error:
        return problem("repository", error)
    return Check("ok", "repository", f"the token can read the issues of {name}; writing was not tried")
