"""The edits under review: which ops they select, which of them ran, and which is to blame for a failure."""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from auditbot.engine.changes import OUTSIDE, Diff, Package, SourcePart, span
from auditbot.engine.reach import Callers, Reaches
from auditbot.records.base import Frame, SourceLines
from auditbot.records.cases import Op
from auditbot.records.changes import Place
from auditbot.records.findings import Finding


class Edits:
    def __init__(self, diff: Diff, ops: Sequence[Op], seen: Reaches, prefix: str) -> None:
        """`prefix` leads from the top of the checkout to the folder that holds the package."""
        self._diff, self._prefix = diff, prefix
        self._functions = [part for part in diff.parts if diff.after.has_function(part)]
        at_the_base, here = (Callers(package, ops, seen) for package in (diff.before, diff.after))
        self._ops: dict[SourcePart, dict[str, int]] = {}  # that may depend on each part, with their depth
        self._ways: dict[SourcePart, set[str]] = defaultdict(set)  # see `Callers.ways_to`
        for part in diff.parts:
            is_old, is_kept = bool(diff.before.nodes(part)), bool(diff.after.nodes(part))
            for callers in [here] if is_kept or not is_old else [here, at_the_base]:
                self._ops[part] = self._ops.get(part, {}) | callers.of(part)
                self._ways[part] |= callers.ways_to(part, is_added_or_removed=is_old != is_kept)
        self._readers_of = here.readers_of

    @property
    def candidates(self) -> list[str]:
        """Return the ops that may be affected, nearest first. At each depth the edits take turns."""
        ranks = []
        for ops in self._ops.values():
            nearest = sorted((depth, op) for op, depth in ops.items())
            ranks += [(depth, turn, op) for turn, (depth, op) in enumerate(nearest)]
        return list(dict.fromkeys(op for *_, op in sorted(ranks)))

    def not_compared(self, lines: SourceLines, ops: Collection[str]) -> list[SourcePart]:
        """Return the parts that have code to run, which the comparisons of these ops did not run."""
        parts = filter(self._can_run, self._diff.parts)
        return [part for part in parts if not self._was_compared(part, lines, ops)]

    def may_run(self, part: SourcePart, known: Reaches) -> set[str]:
        """Return a part's ops, less those whose calls at the base are `known` not to get there."""
        is_an_old_function = part in self._functions and self._diff.before.has_function(part)
        ways = {part.function} if is_an_old_function else self._ways[part]
        ops = self._ops[part]
        return {op for op in ops if op not in known or not ops[op] or not ways.isdisjoint(known[op])}

    def may_affect(self, op: Op, reaches: Collection[str]) -> bool:
        """Tell whether a candidate is worth running, from the functions that it reaches at the base."""
        is_its_name = any(f"{part.module}.{part.name}" in (op.name, *op.aliases) for part in self._ops)
        is_edited = any(f"{part.function}.".startswith(f"{op.definition}.") for part in self._ops)
        return (
            is_its_name
            or (is_edited and not reaches)
            or any(ways & {op.definition, *reaches} for ways in self._ways.values())
        )

    def may_run_more(self, by_all_ops: SourceLines, by_this_op: SourceLines) -> bool:
        """Tell whether an op may get to edited lines that have not run, on the device or in another dtype."""
        for part in self._functions:
            code, nodes = self._code(part, self._diff.after), self._diff.after.walk(part)
            raising = {line for node in nodes if isinstance(node, ast.Raise) for line in span(node)}
            missing = {line for _, line in code - by_all_ops} & self._edited_lines(part) - raising
            if not code & by_all_ops or (missing and code & by_this_op):
                return True
        return False

    def not_run(
        self, lines: SourceLines, lines_before: SourceLines, reviewed: Collection[str]
    ) -> Iterator[str]:
        """Name each edited function, line, constant or file that no comparison was seen to depend on."""
        for part in self._diff.parts:
            if part.is_data or (part.name == OUTSIDE and set(reviewed).isdisjoint(self._ops[part])):
                yield self._prefix + part.file
            elif part.name == OUTSIDE or not self._can_run(part):
                continue
            elif not self._was_compared(part, lines, reviewed):
                yield self.name_of(part)
            elif missed := sorted(self._lines_not_run(part, lines, lines_before)):
                yield f"{self.name_of(part)}, line{'s' * (len(missed) > 1)} {', '.join(map(str, missed))}"

    def name_of(self, part: SourcePart) -> str:
        return f"{self._prefix}{part.file}:{part.name}"

    def _can_run(self, part: SourcePart) -> bool:
        """Tell whether a part has code of its own to run. A deleted one, an import and `__all__` do not."""
        code = [n for n in self._diff.after.nodes(part) if not isinstance(n, ast.Import | ast.ImportFrom)]
        return bool(code) and not part.name.startswith("__")

    def _was_compared(self, part: SourcePart, lines: SourceLines, reviewed: Collection[str]) -> bool:
        after = self._diff.after
        if part in self._functions:
            return bool(self._code(part, after) & lines) or not after.lines_of_code(part)
        readers = self._readers_of(part)
        is_an_op = any(depth == 0 and op in reviewed for op, depth in self._ops[part].items())
        return is_an_op or any(self._code(reader, after) & lines for reader in readers)

    def _lines_not_run(self, part: SourcePart, lines: SourceLines, lines_before: SourceLines) -> set[int]:
        """Return the edited lines of a function that did not run. For deleted ones it is the line before."""
        before, after = self._diff.before, self._diff.after
        missed = {line for _, line in self._code(part, after) - lines} & self._edited_lines(part)
        missed_before = {line for _, line in self._code(part, before) - lines_before}
        edits = self._diff.edits(part.file)
        missed |= {new.start - 1 for old, new in edits if not new and not missed_before.isdisjoint(old)}
        # That a line ran does not tell whether `b` in `a or b` did.
        known = {ast.dump(side) for side in _sides_of_choices(before.walk(part))}
        sides = _sides_of_choices(after.walk(part) if part in self._functions else [])
        return missed | {side.lineno for side in sides if ast.dump(side) not in known}

    def _code(self, part: SourcePart, package: Package) -> SourceLines:
        return frozenset((self._prefix + part.file, line) for line in package.lines_of_code(part))

    def _edited_lines(self, part: SourcePart) -> set[int]:
        return {line for _, new in self._diff.edits(part.file) for line in new}

    def nearest(self, op: str, frames: Sequence[Frame]) -> SourcePart | None:
        """Return the edit to blame: in a function that was running, or else the nearest below the op."""
        running = [frame.function for frame in frames]

        def distance(part: SourcePart) -> tuple[int, bool, float]:
            position = running.index(part.function) if part.function in running else len(running)
            depth = self._ops[part].get(op)
            return position, depth is None or part not in self._functions, 1e9 if depth is None else depth

        return min(filter(self._diff.lines_of, self._diff.parts), key=distance, default=None)

    def place_of(self, op: str, frames: Sequence[Frame]) -> Place | None:
        """`frames` are the lines that took part, the most to blame first."""
        if not (part := self.nearest(op, frames)):
            return None
        wanted = next((frame.line for frame in frames if frame.function == part.function), 0)
        return Place(self._prefix + part.file, min(self._diff.lines_of(part), key=lambda n: abs(n - wanted)))

    def place_of_finding(self, finding: Finding) -> Place | None:
        evidence = finding.evidence
        assert evidence
        fault, causes = evidence.fault, (evidence.stray, evidence.waste, evidence.upload, evidence.suspect)
        frames = [cause.frame for cause in causes if cause]
        if fault:
            frames += filter(None, (fault.culprit, *reversed(fault.frames)))
        frames += [line.frame for at in evidence.figures[::-1] if at.counts for line in at.counts.lines[:1]]
        return self.place_of(evidence.op, [*frames, Frame(finding.culprit or "", "", 0, "")])


def _sides_of_choices(nodes: Iterable[ast.AST]) -> Iterator[ast.expr]:
    """Yield what `if`, `and` and `or` may skip, where it stands on the line of their test."""
    for node in nodes:
        if isinstance(node, ast.IfExp):
            yield from (side for side in (node.body, node.orelse) if side.lineno == node.test.lineno)
        elif isinstance(node, ast.BoolOp):
            yield from (side for side in node.values[1:] if side.lineno == node.lineno)
