"""Finds the code that an op's calls run.

From it a review learns what an edit affects, a sweep what it may skip, and the cache when calls are stale.
"""

import dis
import functools
import re
import sys
import typing
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType

import torch

from auditbot.protocol import aten_facts
from auditbot.protocol.cases import make_case
from auditbot.protocol.library_source import LibrarySource, name_in_source, tracing
from auditbot.records.cases import Call, Op, Setting
from auditbot.worker.aten import short_name
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench
from auditbot.worker.catalog.discovery import resolve
from auditbot.worker.trace import Reach

_Code = tuple[CodeType, str]  # with its path, since the same code in two files is equal

# The names and short strings with which code may take another path than the trace on the CPU shows.
_ASKS_FOR_THE_DEVICE = re.compile(r"mps|cuda|cpu|gpu|backend", re.IGNORECASE)
_MAY_MEET_AUTOCAST = re.compile(r"autocast|float16|half|einsum|vecdot|tolist|numpy", re.IGNORECASE)
_LOOKS_AT_THE_LAYOUT = re.compile(r"view|as_strided|\bstride|is_contiguous|data_ptr|storage|numpy|resize_")
_LONGEST_WORD = 24  # A longer string is a docstring or a message.
_DOES_NO_WORK = ("LOAD", "RESUME", "PUSH_NULL", "KW_NAMES", "PRECALL", "COPY_FREE_VARS", "RETURN_VALUE")


class Reached:
    """Tracing slows the Python code that watches aten calls, so a call runs once more to be traced.

    A recipe may run a whole model. It is traced in the run that checks it.
    """

    def __init__(self, bench: Bench) -> None:
        self._bench, self._source = bench, bench.source
        self._depths: dict[_Code, int] = {}  # of the library's code
        self._failed_in: set[str] = set()  # the files through which a rejected call raised

    @contextmanager
    def tracing(self) -> Iterator[set[_Code]]:
        """Collect all the code that runs, torch's too."""
        ran: set[_Code] = set()

        def on_call(frame: FrameType, *_: object) -> None:
            code = frame.f_code, frame.f_code.co_filename
            ran.add(code)
            if self._source.file_of(code[1]) and code not in self._depths:
                self._depths[code] = len(self._source.live_frames()) - 1

        with tracing(on_call):
            yield ran

    def add_failure(self, error: BaseException) -> None:
        self._failed_in |= {live.f_code.co_filename for live, _ in self._source.raised_through(error)}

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
        ours = " ".join(_words(code) for code, path in ran if self._source.file_of(path))
        torchs = " ".join(_words(code) for code, path in ran if path.startswith(torch.__path__[0]))
        kernels = {short_name(op) for _, op, _ in reach.steps}
        if _ASKS_FOR_THE_DEVICE.search(ours):
            return ()
        # Other values may lead a call that reads from the device to other kernels.
        selects = any(torch.Tag.dynamic_output_shape in op.tags for _, op, _ in reach.steps)
        may_be_cast = selects or kernels & (aten_facts.AUTOCAST | aten_facts.READS) or reach.has_half
        meets_autocast = may_be_cast or _MAY_MEET_AUTOCAST.search(ours) or "autocast" in torchs
        # A write goes to the input or to a copy, as the layout makes `reshape` return one or the other.
        writes = any(name.endswith("_") for name in kernels) or kernels & aten_facts.DRAW_IN_MEMORY_ORDER
        meets_a_layout = writes or _LOOKS_AT_THE_LAYOUT.search(ours) or re.search(r"\bview\b", torchs)
        layouts = () if meets_a_layout else (Setting.STRIDED, Setting.CHANNELS_LAST)
        return layouts if meets_autocast else (Setting.AUTOCAST, *layouts)

    def working_functions(self, ran: set[_Code]) -> list[str]:
        """Return the library's functions that ran, without constructors and those that only forward."""
        ours = ((code, path) for code, path in ran if self._source.file_of(path))
        working = (each for each in ours if each[0].co_name != "__init__" and not _only_forwards(each[0]))
        return sorted(_name(code, path, self._source) for code, path in working)

    def functions(self, op: str) -> dict[str, int]:
        """Return each function with its depth: the library's frames above it when it was first called."""
        deepest_first = sorted(self._depths.items(), key=lambda pair: -pair[1])
        found = {_name(code, path, self._source): depth for (code, path), depth in deepest_first}
        return found | {f"{base.__module__}:{base.__qualname__}": 1 for base in _own_bases(op)}

    def files(self, op: Op) -> tuple[str, ...]:
        """Return the files on which the calls depend: those that ran, and those whose values they name."""
        modules, holders = _modules_and_holders(self._source)
        paths = {path for _, path in self._depths} | self._failed_in
        paths |= {self._source.path_of(op.location.partition(":")[0])}
        paths |= {sys.modules[base.__module__].__file__ or "" for base in _own_bases(op.name)}
        names = {name for code, _ in self._depths for name in code.co_names}
        names |= {name for path in paths & modules.keys() for name in vars(modules[path])}
        paths |= {path for name in names for path in holders.get(name, ())}
        paths |= {str(folder / "__init__.py") for path in paths for folder in Path(path).parents}
        files = filter(None, map(self._source.file_of, paths))
        return tuple(sorted(file.removeprefix(self._source.prefix) for file in files))


def _own_bases(op: str) -> list[type]:
    """A base class matters even if none of its code runs: it has attributes, and can gain a method."""
    bases = getattr(resolve(op), "__mro__", ())[1:]
    return [base for base in bases if base.__module__.partition(".")[0] == op.partition(".")[0]]


@functools.cache
def _modules_and_holders(source: LibrarySource) -> tuple[dict[str, ModuleType], dict[str, set[str]]]:
    """Return the library's modules by path, and by name the paths that hold a constant or define a class."""
    paths = ((getattr(module, "__dict__", {}).get("__file__"), module) for module in [*sys.modules.values()])
    modules = {path: module for path, module in paths if path and source.file_of(path)}
    holders = defaultdict(set)
    for path, module in modules.items():
        for name, value in vars(module).items():
            is_imported = isinstance(value, type) and value.__module__ != module.__name__
            is_pythons = name.startswith("__") or name == "annotations" or name in vars(typing)
            if not (is_imported or is_pythons or isinstance(value, FunctionType | ModuleType)):
                holders[name].add(path)
    return modules, holders


@functools.cache
def _words(code: CodeType) -> str:
    constants = (each for value in code.co_consts for each in (value if type(value) is tuple else [value]))
    texts = (each for each in constants if isinstance(each, str) and len(each) <= _LONGEST_WORD)
    return " ".join((*code.co_names, *texts))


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
