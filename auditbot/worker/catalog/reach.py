"""Which of the library's functions an op's calls run. `review` picks ops by it."""

import functools
import sys
from collections.abc import Sequence
from contextlib import suppress
from types import CodeType, FrameType

from auditbot.protocol.cases import make_case
from auditbot.protocol.library_source import LibrarySource
from auditbot.records.cases import Call
from auditbot.worker.core.bench import CASE_ERRORS, CPU, Bench


def functions_reached(op: str, calls: Sequence[Call], bench: Bench) -> dict[str, int]:
    """Return each function with its depth: the library's frames above it when it was first called."""
    source = bench.source
    depths: dict[CodeType, int] = {}

    def on_call(frame: FrameType, *_: object) -> None:
        if frame.f_code not in depths and source.file_of(frame.f_code.co_filename):
            depths[frame.f_code] = len(source.live_frames()) - 1

    earlier = sys.gettrace()
    for index, call in enumerate(calls):
        for placement in list(call.builds)[: 1 if index else None]:
            case = make_case(op, call, placement)
            sys.settrace(on_call)  # Unlike a profiler, it does not hear of returns or of calls into C.
            with suppress(*CASE_ERRORS):
                bench.run(case, CPU)
            sys.settrace(earlier)
    deepest_first = sorted(depths.items(), key=lambda pair: -pair[1])
    return {_name(code, code.co_filename, source): depth for code, depth in deepest_first}


@functools.cache
def _name(code: CodeType, path: str, source: LibrarySource) -> str:
    """`path` is for the cache, to which the same code in two files is equal."""
    return source.frame_of(code, code.co_firstlineno).function
