"""A worker's program: it loads torch and the library once, then answers the parent's requests."""

import faulthandler
import gc
import importlib
import os
import pkgutil
import resource
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from auditbot.config import Config
from auditbot.devices.base import Device
from auditbot.errors import AuditError, InputError
from auditbot.protocol import messages
from auditbot.protocol.error_kinds import describe
from auditbot.protocol.isolation import refuse_network
from auditbot.protocol.library_source import LibrarySource, root_of
from auditbot.records.measurements import Measurement
from auditbot.worker.catalog.discovery import discover
from auditbot.worker.catalog.knowledge import Knowledge
from auditbot.worker.catalog.scripts import Scripts
from auditbot.worker.catalog.search import find_calls
from auditbot.worker.core.bench import CASE_ERRORS, Bench, Refused
from auditbot.worker.fixes.proposing import propose
from auditbot.worker.fixes.snapshots import snapshot
from auditbot.worker.fixes.verifying import verify
from auditbot.worker.measure import replay
from auditbot.worker.measure.attribution import attribute
from auditbot.worker.measure.counts import count
from auditbot.worker.measure.environment import describe_environment
from auditbot.worker.measure.probe import probe
from auditbot.worker.measure.timing import launch_cost, time_case


def main(channel_fd: int, parent_pid: int) -> None:
    channel = socket.socket(fileno=channel_fd)
    _prepare_process(parent_pid)

    def send(message: messages.Message) -> None:
        channel.sendall(messages.as_line(message))

    requests = map(msgspec.json.Decoder(messages.Request).decode, channel.makefile("rb"))
    start = next(requests)
    assert isinstance(start, messages.Start)
    if not start.for_timing:
        torch.set_num_threads(1)  # There is a worker for each core.
    try:
        session = _Session(start.config, lambda *what: send(messages.Running(*what)))
    except AuditError as error:
        send(messages.Unusable(str(error), isinstance(error, InputError)))
        return
    gc.freeze()
    gc.enable()
    send(messages.Ready(session.bench.config.device, session.bench.device.type, str(session.root)))
    for request in requests:
        send(session.answer(request))


def _prepare_process(parent_pid: int) -> None:
    def die_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(1)
        os._exit(1)

    # After a `kill -9` of the parent, nobody else would stop a hanging case.
    threading.Thread(target=die_with_parent, daemon=True).start()
    faulthandler.enable(all_threads=False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    refuse_network(Refused)
    warnings.simplefilter("ignore")
    torch.set_warn_always(True)  # Or only the process's first CPU fallback would warn.


class _Session:
    def __init__(self, config: Config, announce: Callable[[str, str | None], None]) -> None:
        name, device = open_device(config)
        config = replace(config, device=name)
        self.library = _import_library(config.library)
        self.root = Path(root_of(sys.modules[config.library.partition(".")[0]]))
        settings = config.for_library(config.library)
        self.bench = Bench(device, LibrarySource(str(self.root), settings.checks), config, announce)
        self.scripts = Scripts(config.library, settings)
        self.knowledge = Knowledge(config.library, settings)
        for pattern in config.explain.patterns:
            _load(pattern, "explain.patterns")

    def answer(self, request: messages.Request) -> messages.Message:
        bench = self.bench
        if isinstance(request, messages.Survey):
            environment = describe_environment(self.library, self.root, bench)
            return messages.Surveyed(environment, *discover(self.library, bench.source))
        if isinstance(request, messages.Conditions):
            return messages.ConditionsFound(launch_cost(bench), bench.device.timing_hazards())
        if isinstance(request, messages.Snapshot):
            return snapshot(request, bench)
        assert not isinstance(request, messages.Start)
        try:
            measurement = self._measure(request)
        except CASE_ERRORS as error:
            measurement = messages.unknown(
                request, str(error) if isinstance(error, Refused) else describe(error)
            )
        is_healthy = bench.device.is_healthy()
        if is_healthy:
            bench.device.release_memory()
        return messages.Measured(measurement, is_healthy)

    def _measure(self, job: messages.Job) -> Measurement:
        bench = self.bench
        if isinstance(job, messages.FindCalls):
            return find_calls(job.op, self.knowledge, self.scripts, bench)
        if isinstance(job, messages.CallJob):
            return replay.answer(job, bench)
        case = job.case
        if isinstance(job, messages.Probe):
            return probe(case, bench, job.seeds, watch_kernels=job.watch_kernels)
        taken = Measurement(op=case.op, step=job.step, outcome="pass", case=case)
        match job:
            case messages.Count():
                return replace(taken, counts=count(case, bench, warm=job.warm))
            case messages.Time():
                return replace(taken, timing=time_case(case, bench))
            case messages.Attribute():
                return replace(taken, attribution=attribute(case, bench))
            case messages.Propose():
                return replace(taken, rewrites=tuple(propose(case, job.culprit, bench)))
            case messages.Verify():
                return replace(taken, fix=verify(job.rewrite, job.small_cases, job.timed_case, bench))


def open_device(config: Config) -> tuple[str, Device]:
    """Return the device that was asked for, or under `auto` the first that works."""
    problem = "the config names none"
    for name in config.devices if config.device == "auto" else [config.device]:
        device: Device = _load(config.devices[name].backend, f"devices.{name}.backend")()
        if absence := device.absence():
            problem = absence
            continue
        os.environ.update(config.devices[name].variables)  # Under `auto` the parent could not know them.
        try:
            device.start()
            device.preflight()
        except Exception as error:
            problem = f"it failed a test calculation with {describe(error)}"
            print(f"{messages.PASSED_OVER}{name}: {problem}", file=sys.stderr, flush=True)
        else:
            return name, device
    raise AuditError(
        f"The device {config.device} cannot be used: {problem}. Without a GPU, use --device emulated-mps."
    )


def _load(import_path: str, key: str) -> Any:
    try:
        return pkgutil.resolve_name(import_path)
    except (ImportError, AttributeError) as error:
        raise InputError(f"Cannot load {import_path}: {error}. Correct {key} in the config.") from None


def _import_library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except CASE_ERRORS as error:
        raise InputError(
            f"Cannot import the library {name}: {describe(error)}. "
            "Check the name, then install it or put its checkout on PYTHONPATH."
        ) from None
