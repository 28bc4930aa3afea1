"""A library that used to import, and now does not: the sweep's only finding."""

from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.engine.findings import Symptom, as_findings
from auditbot.engine.pool.process import ImportFailed, Worker
from auditbot.engine.running import config_digest, sweep_id
from auditbot.engine.sweep.known_calls import read_known_calls
from auditbot.errors import InputError
from auditbot.protocol.messages import BrokenImport
from auditbot.records.cases import Case, Placement, Shape
from auditbot.records.findings import Evidence, Sighting
from auditbot.records.runs import Environment, Options, OpTotals, Run, Sweep
from auditbot.runs import folder


def sweep_of_broken_import(how: BrokenImport, config: Config, out: Path) -> Sweep | None:
    """Return a finished sweep if the import worked before, and fails again in a fresh process."""
    on, fault, now = how.environment, how.fault, datetime.now(UTC)
    config = replace(config, device=on.device)
    before = _last_import(on.library, out, now)
    if not before or not fault.culprit or not _fails_again(config):
        return None
    case = Case(
        op=on.library,
        placement=Placement.FUNCTION,
        shape=Shape.BASE,
        imports=f"import torch\nimport {on.library}",
        setup="",
        invocation=on.library,
    )
    worked = f"{on.library} {before.library_version} with torch {before.torch_version}"
    symptom = Symptom(
        kind="crash",
        culprit=fault.culprit.function,
        location=fault.culprit.location,
        case=case,
        evidence=Evidence(
            op=case.op, placement=case.placement, shape=case.shape, fault=fault, imported=worked
        ),
        sightings=(Sighting.of(case, "catalog"),),
    )
    options = Options(timeout_s=config.sweep.timeout_s, config_digest=config_digest(config))
    run = Run(
        id=sweep_id(on, options, now),
        started=now,
        finished=now,
        environment=on,
        options=options,
        ops=OpTotals(0, 0, 0),
        broken_modules={on.library: fault.error},
        notes=(f"{on.library} cannot be imported, so no op ran. The import worked in {worked}.",),
    )
    return Sweep(run, (), tuple(as_findings([[symptom]], (), on)))


def _last_import(library: str, out: Path, now: datetime) -> Environment | None:
    """Look at the Action's baseline, then at earlier sweeps into the folder."""
    seen = []
    for place in (out / folder.BASELINE, out, out / folder.PREVIOUS):
        with suppress(InputError):
            seen += [run.environment for run in [folder.read_run(place)] if run.ops.public]
    seen += filter(None, [read_known_calls(out, now).imported_in])
    return next((environment for environment in seen if environment.library == library), None)


def _fails_again(config: Config) -> bool:
    try:
        with closing(Worker(config)) as worker:
            worker.start()
    except ImportFailed:
        return True
    return False
