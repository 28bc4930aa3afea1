"""Executes the source of a case, on the CPU or on the device."""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from auditbot.config import Config
from auditbot.devices.base import Device
from auditbot.protocol.error_kinds import is_fallback
from auditbot.protocol.library_source import LibrarySource
from auditbot.records.base import Frame
from auditbot.records.cases import Case

CPU = "cpu"


class Refused(BaseException):
    """The harness stops a case. It is no Exception, so that the library cannot swallow it or retry."""


# What a case can raise without the worker being at fault.
CASE_ERRORS = (Exception, SystemExit, Refused)


class Prepared:
    """A case whose setup has run."""

    def __init__(self, case: Case, device_type: str, seed: int) -> None:
        self.variables: dict[str, Any] = {"__name__": "__main__"}
        self._invocation = compile(case.invocation, "<case>", "eval")
        random.seed(seed)
        exec(compile(case.prelude(device_type, seed), "<case>", "exec"), self.variables)

    def invoke(self) -> Any:
        return eval(self._invocation, self.variables)

    def rewind(self) -> None:
        """Make each invocation draw the same numbers, and so do the same work, at any shape."""
        torch.manual_seed(0)
        random.seed(0)


@dataclass(frozen=True)
class Bench:
    device: Device
    source: LibrarySource
    config: Config
    # Tells the parent what is running, in case this process dies: a device type, and perhaps a kernel.
    announce: Callable[[str, str | None], None]
    sides_used: set[str] = field(default_factory=set)  # by any case, in this process

    @contextmanager
    def on(self, device_type: str) -> Iterator[None]:
        """Give a case the CPU or the device, and undo what it changes in torch's global state."""
        self.announce(device_type, None)
        self.sides_used.add(device_type)
        with nullcontext() if device_type == CPU else self.device.active():
            try:
                yield
                if device_type != CPU:
                    self.device.synchronize()
            finally:
                torch.set_default_device(None)
                torch.set_default_dtype(torch.float32)
                torch.set_grad_enabled(True)

    def run(self, case: Case, device_type: str, seed: int = 0) -> None:
        with self.on(device_type):
            Prepared(case, device_type, seed).invoke()

    @contextmanager
    def catching_fallbacks(self) -> Iterator[dict[tuple[Frame, ...], str]]:
        """Collect torch's warnings that a kernel ran on the CPU instead, by library stack."""
        fallbacks: dict[tuple[Frame, ...], str] = {}

        def show(message: Warning | str, category: type[Warning], *_: Any) -> None:
            if is_fallback(text := str(message).partition(" (Triggered internally")[0]):
                fallbacks.setdefault(self.source.stack(), f"{category.__name__}: {text}")

        with warnings.catch_warnings(action="always"):
            warnings.showwarning = show  # type: ignore[assignment]
            yield fallbacks
