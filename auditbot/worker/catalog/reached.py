"""Finds the functions of the library that an op's calls run, so that a review knows what an edit affects."""

import functools
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import CodeType, FrameType

from auditbot.protocol.cases import make_case
from auditbot.protocol.library_source import LibrarySource, name_in_source
from auditbot.records.cases import Call
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench
from auditbot.worker.catalog.discovery import resolve


class Reached:
    """Tracing slows the Python code that watches aten calls, so a call runs once more to be traced.

    A recipe may run a whole model. It is traced in the run that checks it.
    """

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._depths: dict[tuple[CodeType, str], int] = {}  # The same code in two files is equal.

    @contextmanager
    def tracing(self) -> Iterator[None]:
        source, earlier = self._bench.source, sys.gettrace()

        def on_call(frame: FrameType, *_: object) -> None:
            path = frame.f_code.co_filename
            if source.file_of(path) and (frame.f_code, path) not in self._depths:
                self._depths[frame.f_code, path] = len(source.live_frames()) - 1

        sys.settrace(on_call)  # Unlike a profiler, it does not hear of returns or of calls into C.
        try:
            yield
        finally:
            sys.settrace(earlier)

    def functions(self, op: str, calls: Sequence[Call]) -> dict[str, int]:
        """Return each function with its depth: the library's frames above it when it was first called."""
        for index, call in enumerate(calls):
            placements = list(call.builds)[: 1 if index else None]
            for placement in placements[call.origin == "recipe" :]:
                case = make_case(op, call, placement)
                with suppress(*CASE_ERRORS), self.tracing():
                    self._bench.run(case, CPU)
        deepest_first = sorted(self._depths.items(), key=lambda pair: -pair[1])
        found = {_name(code, path, self._bench.source): depth for (code, path), depth in deepest_first}
        # A base class matters even if none of its code runs: it has attributes, and can gain a method.
        bases = getattr(resolve(op), "__mro__", ())[1:]
        own = (base for base in bases if base.__module__.partition(".")[0] == op.partition(".")[0])
        return found | {f"{base.__module__}:{base.__qualname__}": 1 for base in own}


@functools.cache
def _name(code: CodeType, path: str, source: LibrarySource) -> str:
    return source.frame(path, name_in_source(code), 0).function
