"""Runs a case, and asks the patterns about each aten call that the culprit makes."""

import ast
import inspect
import pkgutil
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from auditbot.records.cases import Case
from auditbot.records.explanations import Edit, Rewrite
from auditbot.rewrites.sites import Pattern, Site, edit_of, running_call
from auditbot.worker import aten
from auditbot.worker.bench import CASE_ERRORS, Bench, Prepared
from auditbot.worker.catalog.discovery import resolve
from auditbot.worker.catalog.signatures import description
from auditbot.worker.fixes.patching import function_named, make_rewrite, source_of_file
from auditbot.worker.fixes.verifying import through_cpu

_MAX_CHOICES = 5


def propose(case: Case, culprit: str, bench: Bench) -> list[Rewrite]:
    """Return one rewrite for each pattern that fits, with all the places where it does."""
    with bench.on(bench.device.type):
        prepared = Prepared(case, bench.device.type, 0)
        with suppress(*CASE_ERRORS), _Matcher(culprit, bench) as matcher:
            prepared.invoke()
    file = bench.source.file_of(function_named(culprit).__code__.co_filename) or ""
    rewrites = [make_rewrite(summary, culprit, file, edits) for summary, edits in matcher.edits.items()]
    return [*rewrites, *_alternatives(case, bench)]


def _definition(function: Any) -> ast.FunctionDef:
    line, nodes = function.__code__.co_firstlineno, ast.walk(ast.parse(source_of_file(function)))
    return next(node for node in nodes if isinstance(node, ast.FunctionDef) and _first_line(node) == line)


def _first_line(node: ast.FunctionDef) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])


class _Matcher(aten.Watcher):
    def __init__(self, culprit: str, bench: Bench) -> None:
        super().__init__()
        self._bench, self._culprit = bench, culprit
        self._definition = _definition(function_named(culprit))
        self._patterns: list[Pattern] = [pkgutil.resolve_name(name) for name in bench.config.explain.patterns]
        self._seen: set[tuple[Any, int, Any]] = set()
        self.edits: dict[str, set[Edit]] = defaultdict(set)

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            result = op(*args, **kwargs)
        except Exception as error:
            self._match(op, args, kwargs, error)
            return through_cpu(op, args, kwargs)  # Going on shows the other places that lack the kernel.
        self._match(op, args, kwargs, None)
        return result

    def _match(self, op: Any, args: Any, kwargs: dict[str, Any], error: Exception | None) -> None:
        source = self._bench.source
        frames = [
            live for live in source.live_frames() if source.frame_of(live.f_code, 0).function == self._culprit
        ]
        if not frames or (place := (frames[-1].f_code, frames[-1].f_lasti, op)) in self._seen:
            return
        self._seen.add(place)
        if not (node := running_call(frames[-1], self._definition)):
            return
        for pattern in self._patterns:
            site = Site(aten.short_name(op), args, kwargs, error, node, self._definition, frames[-1])
            with suppress(Exception):  # The source is not of the form that the pattern expects.
                for summary, replacement in pattern(site):
                    self.edits[summary].update(site.edits(replacement))


def _alternatives(case: Case, bench: Bench) -> Iterator[Rewrite]:
    """Yield the op's own documented choices, such as another `engine`, as new defaults."""
    target = resolve(case.op)
    function = inspect.unwrap(target.__init__ if inspect.isclass(target) else target)
    if not inspect.isfunction(function) or not bench.source.file_of(function.__code__.co_filename):
        return
    signature = _definition(function).args
    positional = zip(reversed(signature.args), reversed(signature.defaults), strict=False)
    frame = bench.source.frame_of(function.__code__, 0)
    for parameter, default in (*positional, *zip(signature.kwonlyargs, signature.kw_defaults, strict=True)):
        name = parameter.arg
        if name in bench.config.explain.alternative_arguments and isinstance(default, ast.Constant):
            annotation = ast.unparse(parameter.annotation) if parameter.annotation else ""
            documentation = f"{description(target, None, name)} {annotation}"
            choices = _choices(name, documentation, source_of_file(function))
            for choice in (choice for choice in choices if choice != default.value):
                edits = [edit_of(default, f'"{choice}"')]
                summary = f'Use `{name}="{choice}"`, as an argument or as the default'
                yield make_rewrite(summary, frame.function, frame.file, edits, (name, choice))


def _choices(name: str, documentation: str, source: str) -> list[str]:
    """Return the documented words that are quoted, or that the file compares the argument with."""
    comparisons = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Compare))
    tests = " ".join(ast.unparse(node) for node in comparisons if name in ast.unparse(node.left))
    quoted = re.findall(r"""[`'"](\w{1,30})[`'"]""", f"{documentation} {tests}")
    return [word for word in dict.fromkeys(quoted) if word in documentation][:_MAX_CHOICES]
