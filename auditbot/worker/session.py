"""A worker's state: the library and the device, loaded once. It answers one request at a time."""

import importlib.util
import os
import pkgutil
import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from msgspec.structs import replace

from auditbot.config import Config
from auditbot.devices.base import Device
from auditbot.errors import AuditError, InputError
from auditbot.git import git
from auditbot.protocol import messages
from auditbot.protocol.error_kinds import classify_error, describe
from auditbot.protocol.isolation import memory_limit
from auditbot.protocol.library_source import LibrarySource, root_of
from auditbot.records.measurements import Fault, Measurement
from auditbot.records.runs import Environment
from auditbot.records.verdicts import Reason
from auditbot.worker import aten
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench, Refused
from auditbot.worker.catalog.discovery import discover
from auditbot.worker.catalog.knowledge import Knowledge
from auditbot.worker.catalog.scripts import Scripts
from auditbot.worker.catalog.search import find_calls
from auditbot.worker.catalog.weights import Weights
from auditbot.worker.comparison import compare
from auditbot.worker.kernel_cases import recorded_case, replay_job
from auditbot.worker.measure.counts import count
from auditbot.worker.measure.origins import insists_on_cuda
from auditbot.worker.measure.probe import probe
from auditbot.worker.measure.timing import attribute, cpu_threads, launch_cost, time_case
from auditbot.worker.proposals import propose
from auditbot.worker.regression_tests import run_test, write_test
from auditbot.worker.settings.trial import try_setting


class Session:
    def __init__(self, start: messages.Start, announce: Callable[[messages.Message], None]) -> None:
        name, device, self.passed_over = open_device(start.config)
        config = replace(start.config, device=name)
        self.library = import_library(config.library)
        self.root = Path(root_of(sys.modules[config.library.partition(".")[0]]))
        settings = config.audited
        self.bench = Bench(
            device, LibrarySource(str(self.root), settings.checks, start.prefix), config, announce
        )
        Weights(config.workers.weights).install(config.library.partition(".")[0])
        self.scripts = Scripts(config.library, settings)
        self.knowledge = Knowledge(config.library, settings)
        for pattern in config.explain.patterns:
            _load(pattern, "explain.patterns")

    def ready(self) -> messages.Ready:
        bench = self.bench
        return messages.Ready(
            bench.config.device,
            str(self.root),
            bench.source.prefix,
            self.passed_over,
            bench.device.is_virtual(),
        )

    def answer(self, request: messages.Request, number: int) -> messages.Message:
        bench = self.bench
        if isinstance(request, messages.Survey):
            environment = describe_environment(self.library, self.root, bench)
            ops, broken_modules = discover(self.library, bench.source, self.knowledge.in_manual)
            return messages.Surveyed(environment, ops, broken_modules)
        if isinstance(request, messages.Conditions):
            return messages.ConditionsFound(launch_cost(bench), bench.device.timing_hazards())
        assert not isinstance(request, messages.Start)
        try:
            measurement = self._measure(request)
        except Refused as refusal:
            measurement = messages.answer_to(request).as_unknown(refusal.why)
        except CASE_ERRORS as error:
            kind = classify_error(error)
            code = kind if isinstance(kind, Reason) and not insists_on_cuda(error, bench) else Reason.OTHER
            measurement = messages.unknown(request, code, describe(error))
        is_healthy = bench.device.is_healthy()
        if is_healthy:
            bench.device.release_memory()
        return messages.Measured(measurement, is_healthy, number)

    def _measure(self, job: messages.Job) -> Measurement:  # noqa: C901 - one branch for each job
        bench, taken = self.bench, messages.answer_to(job)
        if isinstance(job, messages.CallJob):
            bench.announce(messages.Running(CPU, None))
        elif isinstance(job, messages.CaseJob):
            # Import first: an import may change torch's defaults for good, and a case undoes its own changes.
            with suppress(ImportError):
                exec(job.case.imports, {})
        match job:
            case messages.FindCalls(op, recorded):
                return find_calls(op, recorded, self.knowledge, self.scripts, bench)
            case messages.Probe(case):
                return probe(case, bench, job.seeds, watch_kernels=job.watch_kernels)
            case messages.TrySetting():
                return try_setting(job, bench)
            case messages.Count(case):
                return replace(taken, counts=count(case, bench, warm=job.warm))
            case messages.Time(case):
                return replace(taken, timing=time_case(case, bench))
            case messages.Attribute(case):
                return replace(taken, attribution=attribute(case, bench))
            case messages.WriteTest():
                return replace(taken, test=write_test(job, bench))
            case messages.RunTest():
                return replace(taken, test=run_test(job.test, bench))
            case messages.Script():
                aten.script(pkgutil.resolve_name(job.function))
                return taken
            case messages.Propose():
                return propose(job, bench)
            case messages.Compare():
                return compare(job, bench)
            case messages.Replay():
                return replay_job(job, bench)
            case messages.TimeCall():
                return replace(taken, timing=time_case(recorded_case(job), bench))
            case messages.WriteCall():
                return replace(taken, case=recorded_case(job))


def can_start_before_forking(config: Config) -> bool:
    return config.device != "auto" and bool(_device_class(config, config.device).survives_fork)


def open_device(config: Config, *, for_a_program: bool = False) -> tuple[str, Device, dict[str, str]]:
    """Return the device that was asked for, or under `auto` the first that works.

    The last part has the problem of each earlier device that should have worked on this machine.
    A user's program keeps the memory and the precision that a real GPU gives it.
    """
    problem, passed_over, device = "the config names none", {}, Device()
    for name in config.devices if config.device == "auto" else [config.device]:
        device = _device_class(config, name)()
        if absence := device.absence():
            problem = absence
            if device.is_expected():
                passed_over[name] = problem
            continue
        os.environ.update(config.devices[name].variables)  # Under `auto` the parent could not know them.
        try:
            if device.predicted or not for_a_program:
                device.limit_memory(memory_limit(replace(config, device=name)))
                device.start()
            device.preflight()
        except Exception as error:
            problem = passed_over[name] = f"it failed a test calculation with {describe(error)}"
        else:
            return name, device, passed_over
    raise AuditError(f"The device {config.device} cannot be used: {problem}. {device.what_works()}")


def _device_class(config: Config, name: str) -> Any:
    return _load(config.devices[name].backend, f"devices.{name}.backend")


def _load(import_path: str, key: str) -> Any:
    try:
        return pkgutil.resolve_name(import_path)
    except (ImportError, AttributeError) as error:
        raise InputError(f"Cannot load {import_path}: {error}. Correct {key} in the config.") from None


def import_library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except CASE_ERRORS as error:
        remedy = "Mend that, or install what it needs."
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            remedy = "Check the name, then install it or put its checkout on PYTHONPATH."
        raise InputError(f"Cannot import the library {name}: {describe(error)}. {remedy}") from error


def broken_import(config: Config, error: BaseException | None) -> messages.BrokenImport | None:
    """Describe a failed import that the library's own code caused. A missing package does not count."""
    package = config.library.partition(".")[0]
    is_absent = isinstance(error, ModuleNotFoundError) and not (error.name or "").startswith("torch.")
    if not isinstance(error, Exception) or is_absent or classify_error(error) == Reason.MACHINE:
        return None
    if not (spec := importlib.util.find_spec(package)):
        return None
    root = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
    source = LibrarySource(str(root), ())
    if not (frames := tuple(frame for _, frame in source.raised_through(error))):
        return None
    with suppress(AuditError):
        name, device, _ = open_device(config)
        bench = Bench(device, source, replace(config, device=name), lambda _: None)
        fault = Fault(kind="crash", error=describe(error), frames=frames, culprit=frames[-1])
        return messages.BrokenImport(describe_environment(ModuleType(package), root, bench), fault)
    return None


def describe_environment(library: ModuleType, root: Path, bench: Bench) -> Environment:
    device = bench.device
    commit, commit_date = _commit(root)
    prefixes = ("PYTORCH_JIT", f"PYTORCH_{device.type.upper()}_", f"PYTORCH_ENABLE_{device.type.upper()}_")
    variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    return Environment(
        library=bench.config.library,
        library_version=_version(sys.modules.get(library.__name__.partition(".")[0], library)),
        commit=commit,
        commit_date=commit_date,
        torch_version=str(torch.__version__),
        torch_git_version=getattr(torch.version, "git_version", None) or None,
        python_version=platform.python_version(),
        platform=platform.platform(),
        device=bench.config.device,
        device_type=device.type,
        chip=device.chip(),
        predicted=device.predicted,
        virtual=device.is_virtual(),
        timed=device.timed and not device.is_virtual(),
        cpu_threads=cpu_threads(bench.config.timing),
        flags=device.flags() | variables,
        machine=device.machine_state(),
    )


def _version(library: ModuleType) -> str:
    with suppress(AttributeError):
        return str(library.__version__)
    with suppress(KeyError, metadata.PackageNotFoundError):
        return metadata.version(metadata.packages_distributions()[library.__name__][0])
    return "unknown"


def _commit(root: Path) -> tuple[str | None, datetime | None]:
    # An installed copy can lie inside another project's checkout, which does not track it.
    is_tracked = git(root.parent, "ls-files", "--", root.name)
    if not is_tracked or not (
        last := git(root.parent, "log", "-1", "--no-show-signature", "--format=%H %cI")
    ):
        return None, None
    commit, date = last.split()
    return commit, datetime.fromisoformat(date)
