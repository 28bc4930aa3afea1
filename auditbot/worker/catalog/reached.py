"""Finds the code that an op's calls run.

From it a review learns what an edit affects, a sweep what it may skip, and the cache when calls are stale.
"""

import dis
import functools
import re
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FrameType, FunctionType

import torch

import auditbot
from auditbot.protocol import aten_facts
from auditbot.protocol.cases import make_case
from auditbot.protocol.library_source import LibrarySource, name_in_source, tracing
from auditbot.records.base import digest
from auditbot.records.cases import Call, Case, Setting
from auditbot.worker import aten
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench
from auditbot.worker.catalog.discovery import resolve
from auditbot.worker.tensors import map_tensors
from auditbot.worker.trace import LiveCall, Reach, Trace

_Code = tuple[CodeType, str]  # with its path, since the same code in two files is equal

# The names and short strings with which code may take another path than the trace on the CPU shows.
_ASKS_FOR_THE_DEVICE = re.compile(r"mps|cuda|cpu|gpu|backend", re.IGNORECASE)
_MAY_MEET_AUTOCAST = re.compile(
    r"autocast|float16|half|tolist|numpy|@|mm\b|mv\b|matmul|dot|einsum|conv|linear|cdist|attention",
    re.IGNORECASE,
)
_LOOKS_AT_THE_LAYOUT = re.compile(r"view|as_strided|\bstride|is_contiguous|data_ptr|storage|numpy|resize_")
_SMALL = 64  # elements
_LONGEST_WORD = 24  # A longer string is a docstring or a message.
_DOES_NO_WORK = ("LOAD", "RESUME", "PUSH_NULL", "KW_NAMES", "PRECALL", "COPY_FREE_VARS", "RETURN_VALUE")


class Reached:
    """Tracing slows the Python code that watches aten calls, so a call runs once more to be traced.

    A recipe may run a whole model. It is traced in the run that checks it.
    """

    def __init__(self, bench: Bench) -> None:
        self._bench, self._source = bench, bench.source
        self._depths: dict[_Code, int] = {}  # of the library's code
        self._globals: dict[_Code, dict[str, object]] = {}  # of that code

    @contextmanager
    def tracing(self) -> Iterator[set[_Code]]:
        """Collect all the code that runs, torch's too."""
        ran: set[_Code] = set()

        def on_call(frame: FrameType, *_: object) -> None:
            code = frame.f_code, frame.f_code.co_filename
            ran.add(code)
            if self._source.file_of(code[1]) and code not in self._depths:
                self._depths[code] = len(self._source.live_frames()) - 1
                self._globals[code] = frame.f_globals

        with tracing(on_call):
            yield ran

    def trace(self, op: str, call: Call, *, in_each_placement: bool) -> set[_Code]:
        """Return the code that a call runs in its first placement, or none for a recipe."""
        first: set[_Code] = set()
        placements = list(enumerate(call.builds))[: None if in_each_placement else 1]
        for place, placement in placements[call.origin == "recipe" :]:
            case = make_case(op, call, placement)
            with suppress(*CASE_ERRORS), self.tracing() as ran:
                self._bench.run(case, CPU)
                first = first if place else set(ran)
        return first

    def idle_settings(self, ran: set[_Code], reach: Reach) -> tuple[Setting, ...]:
        """Return the settings that cannot change what a call does. A real GPU tries the layouts even so."""
        # A package that the library uses counts as the library.
        ours = [code for code, path in ran if not _is_beneath_the_library(path)]
        words, kernels = " ".join(map(_words, ours)), set(map(aten.short_name, reach.ops))
        torchs = " ".join(_words(code) for code, path in ran if path.startswith(torch.__path__[0]))
        if _ASKS_FOR_THE_DEVICE.search(words):
            return ()
        # Other values or sizes may lead the call to other kernels.
        reads = kernels & aten_facts.READS or any(
            torch.Tag.dynamic_output_shape in op.tags for op in reach.ops
        )
        has_other_paths = reads or self._names_a_function_that_did_not_run(ran)
        is_cast = kernels & aten_facts.AUTOCAST or reach.has_half or "autocast" in torchs
        meets_autocast = has_other_paths or is_cast or _MAY_MEET_AUTOCAST.search(words)
        # A write goes to the input or to a copy, as the layout makes `reshape` return one or the other.
        writes = any(map(aten.writes, reach.ops)) or kernels & aten_facts.DRAW_IN_MEMORY_ORDER
        meets_a_layout = writes or _LOOKS_AT_THE_LAYOUT.search(words) or re.search(r"\bview\b", torchs)
        layouts = () if meets_a_layout else (Setting.STRIDED, Setting.CHANNELS_LAST)
        return layouts if meets_autocast else (Setting.AUTOCAST, *layouts)

    def _names_a_function_that_did_not_run(self, ran: set[_Code]) -> bool:
        named = (
            self._globals[each].get(name) for each in ran & self._globals.keys() for name in each[0].co_names
        )
        functions = (each.__code__ for each in named if isinstance(each, FunctionType))
        return any((code, code.co_filename) not in ran for code in functions)

    def work(self, case: Case, ran: set[_Code]) -> str:
        """Return a digest of all that a case computes. A forwarding module has that of its function."""
        steps = []

        def listen(call: LiveCall) -> None:
            arguments = map_tensors((call.args, call.kwargs), _described)
            steps.append(f"{self._source.running_line()} {call.op} {arguments} {torch.is_grad_enabled()}")

        try:
            with Trace(listen):
                self._bench.run(case, CPU)
        except CASE_ERRORS:
            return ""
        ours = [(code, path) for code, path in ran if self._source.file_of(path)]
        working = (each for each in ours if each[0].co_name != "__init__" and not _only_forwards(each[0]))
        functions = sorted(_name(code, path, self._source) for code, path in working)
        has_autocast = any("autocast" in _words(code) for code, _ in ran)  # as from a decorator
        return digest((steps, functions, has_autocast)) if functions else ""

    def functions(self, op: str) -> dict[str, int]:
        """Return each function with its depth: the library's frames above it when it was first called."""
        deepest_first = sorted(self._depths.items(), key=lambda pair: -pair[1])
        found = {_name(code, path, self._source): depth for (code, path), depth in deepest_first}
        # A base class matters even if none of its code runs: it has attributes, and can gain a method.
        bases = getattr(resolve(op), "__mro__", ())[1:]
        own = (base for base in bases if base.__module__.partition(".")[0] == op.partition(".")[0])
        return found | {f"{base.__module__}:{base.__qualname__}": 1 for base in own}


def _described(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.tolist() if tensor.numel() <= _SMALL else tuple(tensor.shape)


@functools.cache
def _is_beneath_the_library(path: str) -> bool:
    """Tell whether code is Python's, torch's, auditbot's or the case's own."""
    is_pythons = path.startswith(sysconfig.get_path("stdlib")) and "-packages" not in path
    return is_pythons or path.startswith(("<", f"{torch.__path__[0]}/", f"{auditbot.__path__[0]}/"))


@functools.cache
def _words(code: CodeType) -> str:
    constants = (each for value in code.co_consts for each in (value if type(value) is tuple else [value]))
    texts = (each for each in constants if isinstance(each, str) and len(each) <= _LONGEST_WORD)
    operators = (each.argrepr for each in dis.get_instructions(code) if each.opname == "BINARY_OP")
    return " ".join((*code.co_names, *texts, *operators))


@functools.cache
def _only_forwards(code: CodeType) -> bool:
    """Tell whether a `forward` makes one call, of a global function, with values that it already has."""
    work = [each.opname for each in dis.get_instructions(code) if not each.opname.startswith(_DOES_NO_WORK)]
    first = next((each for each in dis.get_instructions(code) if each.opname.startswith("LOAD")), None)
    is_global = first is not None and first.opname == "LOAD_GLOBAL" and first.argval not in ("torch", "F")
    return code.co_name == "forward" and is_global and work in (["CALL"], ["CALL_KW"])


@functools.cache
def _name(code: CodeType, path: str, source: LibrarySource) -> str:
    return source.frame(path, name_in_source(code), 0).function
