"""Executes the source of a case, on the CPU or on the device."""

import functools
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch

from auditbot.config import Config
from auditbot.devices.base import Device, intercepting_fallbacks
from auditbot.protocol.library_source import LibrarySource
from auditbot.protocol.messages import Message, Running
from auditbot.records.base import Frame
from auditbot.records.cases import Case
from auditbot.records.verdicts import Reason, Unknown

CPU = "cpu"
_compiled = functools.lru_cache(maxsize=64)(compile)


class Refused(BaseException):
    """auditbot stops a case. It is no Exception, so that the library cannot swallow it or retry."""

    def __init__(self, detail: str = "", code: Reason = Reason.OTHER) -> None:
        self.why = Unknown(code, detail)
        super().__init__(str(self.why))


# What a case can raise without the worker being at fault.
CASE_ERRORS = (Exception, SystemExit, Refused)


class Prepared:
    """A case whose setup has run."""

    def __init__(self, case: Case, device_type: str, seed: int, **given: Any) -> None:
        self.variables: dict[str, Any] = {"__name__": "__main__", **given}
        self._invocation = _compiled(case.invocation, "<case>", "eval")
        self._context = case.context
        _seed_beside_torch(seed)
        exec(_compiled(case.prelude(device_type, seed), "<case>", "exec"), self.variables)

    def invoke(self) -> Any:
        with eval(self._context, self.variables) if self._context else nullcontext():
            return eval(self._invocation, self.variables)

    def rewind(self) -> None:
        """Make each invocation draw the same numbers, and so do the same work, at any shape."""
        torch.manual_seed(0)
        _seed_beside_torch(0)


def _seed_beside_torch(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


@dataclass(frozen=True, eq=False)
class Bench:
    device: Device
    source: LibrarySource
    config: Config
    # Tells the parent what is running, in case this process dies.
    announce: Callable[[Message], None]
    sides_used: set[str] = field(default_factory=set)  # by any case, in this process
    on_the_device: Callable[[], AbstractContextManager[object]] = nullcontext  # surrounds each case there

    @contextmanager
    def on(self, device_type: str) -> Iterator[None]:
        """Give a case the CPU or the device, and undo what it changes in torch's global state."""
        self.announce(Running(device_type, None))
        self.sides_used.add(device_type)
        pid, restore = os.getpid(), _saved_defaults()
        with nullcontext() if device_type == CPU else self.device.active():
            try:
                with nullcontext() if device_type == CPU else self.on_the_device():
                    yield
                if device_type != CPU:
                    self.device.synchronize()
            except Exception:
                if device_type != CPU and os.getpid() == pid:
                    with suppress(RuntimeError):  # Or an error that was deferred would land on the next case.
                        self.device.synchronize()
                raise
            finally:
                if os.getpid() != pid:
                    _end_forked_helper(sys.exception())
                restore()

    def run(self, case: Case, device_type: str, seed: int = 0) -> None:
        with self.on(device_type):
            Prepared(case, device_type, seed).invoke()

    @contextmanager
    def catching_fallbacks(self) -> Iterator[dict[tuple[Frame, ...], str]]:
        """Collect torch's warnings that a kernel ran on the CPU instead, by library stack."""
        fallbacks: dict[tuple[Frame, ...], str] = {}
        with intercepting_fallbacks(lambda text: fallbacks.setdefault(self.source.stack(), text)):
            yield fallbacks


def _saved_defaults() -> Callable[[], None]:
    """Return what puts torch's defaults back. Importing the library may have changed them for good."""
    device, dtype, has_grad = torch.get_default_device(), torch.get_default_dtype(), torch.is_grad_enabled()

    def restore() -> None:
        torch.set_default_device(None if device.type == CPU else device)
        torch.set_default_dtype(dtype)
        torch.set_grad_enabled(has_grad)

    return restore


def _end_forked_helper(error: BaseException | None) -> NoReturn:
    """End a process that the op forked, as the end of a script would. It must not go on as a worker."""
    status = error.code if isinstance(error, SystemExit) else error
    os._exit(status if isinstance(status, int) else status is not None)
