"""Runs the ops that a change may affect on both sides, and says whose results changed or are broken."""

import functools
import itertools
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from auditbot.commands.review.edits import Edits
from auditbot.engine.reach import Reaches
from auditbot.engine.sides import Side
from auditbot.engine.sweep import SweepStages
from auditbot.engine.verification import compare
from auditbot.protocol.cases import make_case
from auditbot.protocol.messages import Compare
from auditbot.records.base import SourceLines
from auditbot.records.cases import Call
from auditbot.records.causes import name_now
from auditbot.records.changes import OpChange
from auditbot.records.measurements import Measurement
from auditbot.records.verdicts import TRANSIENT, Unknown
from auditbot.terminal import Progress

_OPS_A_WORKER = 4  # in one batch
_COSTLY_S = 1  # If finding an op's calls takes longer, comparing it takes many seconds.
_DOCUMENTED = ("example", "recipe")


class BothSides:
    def __init__(self, old: Side, new: Side, edits: Edits) -> None:
        self.old, self.new, self.edits = old, new, edits
        self.formers = _former_names(old, new)
        added, removed = sorted(new.ops.keys() - old.ops.keys()), sorted(old.ops.keys() - new.ops.keys())
        self._candidates = list(dict.fromkeys([*added, *edits.candidates, *removed]))
        self._waiting = list(self._candidates)
        self._found: dict[Side, dict[str, Measurement]] = {old: {}, new: {}}  # the calls of each op
        self.results: dict[str, list[OpChange]] = {}  # every comparison of each op that was begun
        self.broken: dict[str, OpChange] = {}

    def run(self) -> None:
        """Take the ops in order while the budget lasts.

        An op counts only once both sides have run it, so they take the same few ops at a time.
        Those that may reach an edit that has not run yet come first, and among them the cheap ones.
        """
        with Progress("Comparing ops", len(self._waiting)) as progress:
            while self._waiting and time.monotonic() < self.new.pool.deadline:
                batch = self._next_batch()
                self._waiting = [name for name in self._waiting if name not in batch]
                self._run_batch({each for name in batch for each in (name, *self.formers.get(name, ()))})
                for _ in batch:
                    progress.advance()

    def _next_batch(self) -> list[str]:
        """A costly op runs alone, and so does the first, so that a short budget finishes one."""
        parts = self.edits.not_compared(self.lines_compared(self.results)[0], self.results)
        size = _OPS_A_WORKER * self.new.pool.at_once if self.results else 1
        while True:
            needed = {op for part in parts for op in self.edits.may_run(part, self.known)}
            first = sorted(self._waiting, key=lambda name: (name not in needed, self._is_costly(name)))[:size]
            if not (unknown := (set(first) & self.old.ops.keys()) - self._found[self.old].keys()):
                return list(itertools.takewhile(lambda name: not self._is_costly(name), first)) or first[:1]
            self._find_calls(self.old, unknown)

    def _is_costly(self, name: str) -> bool:
        return name in self._found[self.old] and self._found[self.old][name].seconds > _COSTLY_S

    def stages(self, side: Side, names: Collection[str]) -> SweepStages:
        return SweepStages(side, [op for op in side.ops.values() if op.name in names])

    @property
    def measured(self) -> list[str]:
        """Return the ops that went on to the device."""
        return [name for name in self.results if name not in self.broken]

    @property
    def left_out(self) -> list[str]:
        journals = (m for side in (self.old, self.new) for m in side.pool.journal.measurements())
        cut = {m.op for m in journals if m.code in TRANSIENT and m.step in ("catalog", "probe", "count")}
        cut |= {name for name in self.results if any(why.code in TRANSIENT for why in self._doubts(name))}
        unfinished = (cut - self.broken.keys()) | {*self._waiting}
        return [name for name in self._candidates if name in unfinished]

    @property
    def reviewed(self) -> list[str]:
        finished = self.results.keys() - self.left_out
        return [name for name in self._candidates if name in finished and any(self._judged(name))]

    @property
    def unchecked(self) -> dict[str, str]:
        """Return the ops that were finished, and of which a result or all were not compared, with why."""
        reasons = {}
        for name in sorted(self.results.keys() & self.new.ops.keys() - {*self.left_out, *self.broken}):
            if why := next(self._doubts(name), None):
                reasons[name] = str(why)
            elif not self.results[name]:
                reasons[name] = self._found[self.new][name].reason or "it gives nothing to compare"
        return reasons

    @property
    def changed(self) -> Iterator[OpChange]:
        """Yield for each op the largest change of its values, and that of its gradients."""
        for name in self.measured:
            failed = [each for each in self.results[name] if each.compared.verdict.outcome == "fail"]
            # An error on the device alone is a finding.
            failed = [
                each for each in failed if each.compared.device_type == "cpu" or not each.compared.error
            ]
            failed.sort(key=_weight, reverse=True)
            for what in ("values", "gradients"):
                yield from [each for each in failed if each.compared.what == what][:1]

    @property
    def uncompared(self) -> Iterator[str]:
        """Name the edited parts for which no op was compared, though one reaches them or may."""
        reviewed, left_out = self.reviewed, set(self.left_out)
        reached = {name for m in self._found[self.new].values() for name in m.reaches}
        for part in self.edits.not_compared(self.lines_compared(reviewed)[0], reviewed):
            if part.function in reached or self.edits.may_run(part, self.known) & left_out:
                yield self.edits.name_of(part)

    @property
    def known(self) -> Reaches:
        """Return the functions that each op's calls run at the base, as far as they were found."""
        return {name: m.reaches for name, m in self._found[self.old].items() if m.code not in TRANSIENT}

    def lines_compared(self, names: Iterable[str]) -> tuple[SourceLines, SourceLines]:
        """Return the lines that ran in these ops' comparisons: in the checkout, and at the base."""
        judged = [each.compared for name in names for each in self._judged(name)]
        lines = frozenset(line for each in judged for line in each.lines)
        return lines, frozenset(line for each in judged for line in each.lines_before)

    def _doubts(self, name: str) -> Iterator[Unknown]:
        return filter(None, (each.compared.verdict.unknown for each in self.results[name]))

    def _judged(self, name: str) -> Iterator[OpChange]:
        return (each for each in self.results[name] if not each.compared.verdict.unknown)

    def _run_batch(self, names: set[str]) -> None:
        """The base's calls come first. An op that they find broken could hang in each further step."""
        old, new = self.old, self.new
        self._find_calls(old, names - self.results.keys())
        names = {name for name in names - self.results.keys() if self._is_worth_running(name)}
        self.results |= {name: [] for name in sorted(names)}
        for calls in (slice(1), slice(1, None)):
            pairs = [(name, call) for name in sorted(names) for call in self._calls(old, name)[calls]]
            self._compare_all(old, pairs)
        self._find_calls(new, names - self.broken.keys())
        for name in sorted(names - self.broken.keys()):
            self._judge_refusals(name)
        names -= self.broken.keys()
        for name in sorted(names):
            self._compare_further(name)
            self._share_calls(name)
        self._together([self.stages(side, names).measure for side in (old, new)])

    def _is_worth_running(self, name: str) -> bool:
        found = self._found[self.old].get(name)
        if not found or name not in self.new.ops:
            return name in self.new.ops or bool(found and found.calls)
        return found.code not in TRANSIENT and self.edits.may_affect(self.new.ops[name], found.reaches)

    def _find_calls(self, side: Side, names: Collection[str]) -> None:
        ops = [op for op in side.ops.values() if op.name in names]
        found = side.pool.run("Finding calls", ops, lambda op, ask: ask(side.finding_calls(op)))
        self._found[side] |= {each.op: each for each in found}

    def _calls(self, side: Side, name: str) -> tuple[Call, ...]:
        return self._found[side][name].calls if name in self._found[side] else ()

    def _only_on(self, side: Side, name: str) -> list[Call]:
        others = self._calls(self.new if side is self.old else self.old, name)
        known = {call.identity(name).source for call in others}
        return [call for call in self._calls(side, name) if call.identity(name).source not in known]

    def _compare_all(
        self, before: Side, calls: Iterable[tuple[str, Call]], device: str = "", dtype: str = "float32"
    ) -> None:
        device_types = ["cpu", device] if device else ["cpu"]

        def compare_one(name: str, call: Call) -> None:
            if name in self.broken:
                return
            job = Compare(make_case(name, call, next(iter(call.builds))), dtype=dtype, allows="fixes")
            for compared in compare(before.pool.ask, self.new.pool.ask, job, device_types):
                change = OpChange(name, call, job.case, dtype, compared)
                self.results[name].append(change)
                if _raises(change) and call.trusted and not _is_refusal(change):
                    self.broken.setdefault(name, change)

        self._together([functools.partial(compare_one, *pair) for pair in calls])

    def _judge_refusals(self, name: str) -> None:
        """A branch may mean to refuse a call. It must leave the op some call, and its documented ones."""
        has_new_example = any(call.origin in _DOCUMENTED for call in self._only_on(self.new, name))
        found = self._found[self.new].get(name)
        for change in filter(_raises, self.results[name]) if found and found.code not in TRANSIENT else ():
            was_promised = change.call.origin in _DOCUMENTED and change.compared.frames
            if (was_promised and not has_new_example) or not self._calls(self.new, name):
                self.broken.setdefault(name, change)

    def _compare_further(self, name: str) -> None:
        """Run the calls that are new, and then, while edited lines have not run, other devices and dtypes."""
        device, added = self.new.environment.device_type, self._only_on(self.new, name)
        for call in added:
            self._compare_all(self.old, [(name, call)])
            if all(change.call != call for change in self.results[name]):
                # The base lacks it, so it is judged against the CPU later. This shows the lines that it runs.
                self._compare_all(self.new, [(name, call)], device)
        calls = [(name, call) for call in self._calls(self.old, name) if not call.heavy]
        further = [(calls, device, "float32"), (calls[:1], device, "float16"), (calls[:1], "", "float64")]
        for scenario in further:
            if self.edits.may_run_more(self.lines_compared(self.results)[0], self.lines_compared([name])[0]):
                self._compare_all(self.old, *scenario)

    def _share_calls(self, name: str) -> None:
        """Give both sides the calls of either, in one order. An edited docstring then changes no result."""
        calls = (*self._calls(self.new, name), *self._only_on(self.old, name))
        for side in (self.old, self.new) if all(name in found for found in self._found.values()) else ():
            side.pool.journal.add(replace(self._found[side][name], calls=calls))

    def _together(self, tasks: Sequence[Callable[[], None]]) -> None:
        """Keep both sides at work, unless the device allows only one worker."""
        with ThreadPoolExecutor(len(self.new.pool.workers)) as threads:
            try:
                list(threads.map(lambda task: task(), tasks))
            except BaseException:
                self.old.pool.abort()
                self.new.pool.abort()
                raise


def _weight(change: OpChange) -> tuple[bool, bool, float]:
    return change.dtype == "float32", bool(change.compared.error), change.compared.largest or 0


def _raises(change: OpChange) -> bool:
    """Tell whether the call as it is raises, dies or hangs on the CPU."""
    compared = change.compared
    is_plain_call = compared.what == "values" and change.dtype == "float32"
    return is_plain_call and compared.device_type == "cpu" and bool(compared.error)


def _is_refusal(change: OpChange) -> bool:
    """Tell whether the library raises on purpose, or no longer has that name or those parameters."""
    frames, error = change.compared.frames, change.compared.error
    is_passed_on = all(re.search(r"\(.*\*(args|\*kw)", frame.source) for frame in frames)  # by wrappers
    if is_passed_on and re.match(r"TypeError: .*\(\) (got|takes|missing)", error):
        return True
    if frames:
        last = frames[-1].source
        is_raised = re.match(r"raise\b", last) and not error.startswith(("NameError", "UnboundLocalError"))
        return bool(is_raised) or (last.startswith("assert") and error.startswith("AssertionError"))
    return error.startswith(("AttributeError", "ImportError", "ModuleNotFoundError"))


def _former_names(old: Side, new: Side) -> dict[str, list[str]]:
    """Return, for each added op, the removed ops whose bugs it may have taken over.

    That is the op that moved there, or else any that was in its file, since it may have been renamed.
    """
    added = {name: op.aliases for name, op in new.ops.items() if name not in old.ops}
    formers = defaultdict(list)
    for name in sorted(old.ops.keys() - new.ops.keys()):
        moved_to, file = name_now(name, added), old.ops[name].location.partition(":")[0]
        in_its_file = (other for other in added if new.ops[other].location.startswith(f"{file}:"))
        for successor in [moved_to] if moved_to else in_its_file:
            formers[successor].append(name)
    return formers
