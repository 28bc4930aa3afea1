"""The device, the versions and the machine's state, as a sweep's own worker finds them."""

from collections.abc import Iterator
from importlib import metadata

import psutil
from packaging.requirements import Requirement

from auditbot.commands.doctor.checks import Check, problem
from auditbot.engine.pool.process import Worker
from auditbot.engine.pool.survey import ask_for, doubts_about_the_copy, survey_with
from auditbot.engine.sweep.selection import unmatched_names
from auditbot.errors import AuditError
from auditbot.protocol import messages
from auditbot.records.runs import Environment
from auditbot.render.markdown import duration
from auditbot.runs.ordering import version

_STATE = ("power_source", "thermal_pressure")


def check_machine(worker: Worker) -> Iterator[Check]:
    was_chosen = worker.config.device == "auto"
    try:
        survey = survey_with(worker)
        yield check_device(survey.environment, was_chosen=was_chosen)
        yield from check_versions(survey.environment)
        yield from _library(survey, worker)
        yield from _conditions(survey.environment, worker)
    except AuditError as error:
        yield problem("device" if error.exit_status == AuditError.exit_status else "setup", error)


def check_device(seen: Environment, *, was_chosen: bool) -> Check:
    text = f"{seen.device} ({seen.chip}) passed its preflight"
    if seen.virtual:
        remedy = "It is virtual, so nothing is timed on it or filed from it. Sweep on real hardware."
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


def _library(survey: messages.Surveyed, worker: Worker) -> Iterator[Check]:
    root = worker.start().library_root
    if survey.ops:
        yield Check("ok", "library", f"{len(survey.ops)} public ops in {root}")
    else:
        yield Check("problem", "library", f"{root} has no public ops. Check `library` in your config.")
    yield from (Check("warning", "library", doubt) for doubt in doubts_about_the_copy(worker))
    yield from (Check("warning", "config", text) for text in unmatched_names(worker.config, survey.ops))
    for module, error in survey.broken_modules.items():
        remedy = "Install what it needs, or its ops are left out."
        yield Check("warning", "library", f"{module} cannot be imported: {error}. {remedy}")


def _conditions(seen: Environment, worker: Worker) -> Iterator[Check]:
    if not seen.timed:
        yield Check("skipped", "timing", "nothing is timed on this device, so power and heat do not matter")
        return
    found = ask_for(messages.ConditionsFound, worker, messages.Conditions())
    yield from (Check("warning", "power", hazard) for hazard in found.hazards)
    if not found.hazards:
        yield check_power(seen)
    load, cores = psutil.getloadavg()[1], psutil.cpu_count() or 1
    if load > cores:
        yield Check("warning", "load", f"The load is {load:.1f} on {cores} cores. Stop other work first.")
    cost = found.launch_cost
    yield Check(
        "ok",
        "launch",
        f"one tiny kernel on {seen.device} takes {duration(cost.with_sync)} with a sync and "
        f"{duration(cost.in_chain)} in a chain; on the CPU, {duration(cost.cpu)}",
    )


def check_power(seen: Environment) -> Check:
    """No hazard is good news only where the machine answered."""
    if any(seen.machine.get(question, "unknown") == "unknown" for question in _STATE):
        return Check("skipped", "power", "this machine does not report its power and thermal state")
    return Check("ok", "power", "on mains power, with no Low Power Mode and no thermal pressure")
