"""Records the calls of public ops in a test suite or a script. Run as a module, it runs that script."""

import os
import runpy
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import msgspec
from torch import Tensor

from auditbot.protocol import recorded
from auditbot.protocol.isolation import refuse_other_hosts
from auditbot.protocol.library_source import tracing
from auditbot.records.base import to_json
from auditbot.worker.catalog.drafts import CallDraft, entry_point
from auditbot.worker.catalog.recorder import CallRecorder, Seen
from auditbot.worker.literals import Unwritable

_MAX_DRAFT_BYTES = 20_000


class SuiteRecorder(CallRecorder):
    def __init__(self) -> None:
        super().__init__()
        folder = Path(os.environ[recorded.FOLDER_VARIABLE])
        self.brief = msgspec.json.decode((folder / recorded.BRIEF).read_bytes(), type=recorded.Brief)
        self._events = (folder / recorded.EVENTS).open("ab", buffering=0)  # A crash loses nothing.
        self._package = next(iter(self.brief.ops), "").partition(".")[0].partition(":")[0]
        self._kept: dict[str, set[Hashable]] = defaultdict(set)  # the outlines of each op's calls
        self._waiting: dict[int, list[CallDraft]] = {}  # for their call to return
        self._skipped: set[str] = set()
        self.news = 0  # counts the calls that were unlike the earlier ones

    def tell(self, event: recorded.Event) -> None:
        self._events.write(to_json(event) + b"\n")

    @contextmanager
    def watching(self) -> Iterator[None]:
        def on_call(frame: FrameType, event: str, _: Any) -> Any:
            # An argument may be a layer of torch's, so its constructor is watched too.
            is_watched = frame.f_globals.get("__name__", "").startswith((self._package, "torch.nn.modules"))
            return self.on_event(frame, event) if is_watched else None

        try:
            with tracing(on_call):
                yield
        finally:
            self.running.clear()
            self._waiting.clear()

    def _name_of(self, target: Any) -> str | None:
        return self.brief.ops.get(f"{target.__module__}:{target.__qualname__}")

    def op_in(self, frame: FrameType) -> tuple[Any, str | None] | None:
        code = frame.f_code
        if code.co_argcount and code.co_varnames[0] == "self":
            cls, name = type(frame.f_locals["self"]), code.co_name
            is_public = name == entry_point(cls) or (name[0] != "_" and callable(getattr(cls, name, None)))
            if not is_public or not frame.f_globals["__name__"].startswith(self._package):
                return None
            return (cls, None if name == entry_point(cls) else name) if self._name_of(cls) else None
        is_op = f"{frame.f_globals['__name__']}:{code.co_qualname}" in self.brief.ops
        return (frame.f_globals[code.co_name], None) if is_op and code.co_name in frame.f_globals else None

    def on_start(self, seen: Seen) -> None:
        op = self._name_of(seen.target) or ""
        if len(self._kept[op]) >= self.brief.calls_an_op or _outline(seen) in self._kept[op]:
            return
        try:
            self._waiting[id(seen)] = self.drafts_of(seen, "recorded")
        except Unwritable as why:
            if op not in self._skipped:
                self._skipped.add(op)
                self.tell(recorded.Skipped(op, str(why)))

    def on_success(self, seen: Seen) -> None:
        op = self._name_of(seen.target) or ""
        if drafts := self._waiting.pop(id(seen), None):
            self._kept[op].add(_outline(seen))
            self.news += 1
            for text in (text for text in map(to_json, drafts) if len(text) < _MAX_DRAFT_BYTES):
                self.tell(recorded.Drafted(op, text.decode()))


def _outline(seen: Seen) -> Hashable:
    """Return what may lead a call through other code: its options, and the rank and sort of its tensors."""

    def sketch(value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return value.dim(), value.is_floating_point()
        if isinstance(value, list | tuple):
            return tuple(map(sketch, value[:2]))
        return value if isinstance(value, str | bool | None) else type(value).__name__

    given = (seen.history.built_with if seen.history else {}, seen.values)
    sketched = (tuple((name, sketch(value)) for name, value in values.items()) for values in given)
    return seen.method, tuple(method for method, _ in seen.earlier), *sketched


if __name__ == "__main__":
    refuse_other_hosts()
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    with SuiteRecorder().watching():
        runpy.run_path(sys.argv[0], run_name="__main__")
