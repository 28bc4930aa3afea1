"""`auditbot bisect`: chooses a finding, and searches for the first step at which it appears or goes."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from auditbot.commands.bisect.histories import CommitHistory, Ends, History, TorchEnds, TorchHistory
from auditbot.commands.bisect.steps import OutOfTime, Steps, Target, target_of
from auditbot.commands.sweep import import_finding
from auditbot.config import Config
from auditbot.config.loading import SweepRequest, with_request
from auditbot.engine.call_cache import source_digest
from auditbot.engine.selection import find_op
from auditbot.engine.sides import Side
from auditbot.engine.sweep import SweepStages
from auditbot.errors import AuditError, InputError
from auditbot.protocol.messages import BrokenImport
from auditbot.records.base import unordered_digest
from auditbot.records.cases import Op
from auditbot.records.changes import Bisection, BisectStep
from auditbot.records.findings import Finding
from auditbot.records.runs import Sweep
from auditbot.records.verdicts import TRANSIENT
from auditbot.render.wording import headline
from auditbot.runs import folder
from auditbot.terminal import note, say

# Once the range holds this many skipped steps, the steps that lie between skipped ones are not tried.
MANY_SKIPPED = 8
_MAX_LISTED = 12


def bisect_op(op: str, finding_id: str | None, ends: Ends, config: Config, out: Path) -> None:
    installed = {str(each.name): each.version for each in reversed([*metadata.distributions()])}
    history = _history(ends, config, installed.get("torch"), math.inf)
    folder.prepare(out, folder.OF_BISECT, hide_from_git=True)
    # An interrupted bisection goes on only if all of this is as it was.
    key = unordered_digest((config, installed, _library_digest(history, config), os.getenv("PYTHONPATH")))
    with closing(Steps(history, config, math.inf, out, key)) as steps:
        bisection = Search(choose(op, finding_id, steps), steps).run()
    folder.write_json(out / folder.BISECTION, bisection)
    say(_summary(bisection, history.label))
    note(f"Wrote {out / folder.BISECTION}.")


def bisect_finding(
    finding: Finding, sweep: Sweep, ends: Ends, config: Config, deadline: float = math.inf
) -> Bisection:
    """Bisect a finding of a sweep that `ends.python` ran, on the same device and with the same case.

    At `deadline`, on the monotonic clock, it returns the range that is left, with `exact` false.
    It writes no file but its cache of torch. It raises AuditError where there is no answer: an end
    cannot be judged in time, the ends do not differ, or the finding has no case, as that of a replay.
    """
    on = sweep.run.environment
    config = with_request(config, SweepRequest(device=on.device, library=on.library))
    target = target_of(finding, sweep.measurements, config)
    try:
        with closing(Steps(_history(ends, config, on.torch_version, deadline), config, deadline)) as steps:
            return Search(target, steps).run()
    except OutOfTime:
        raise AuditError("The time ran out before both ends were checked.") from None


def _history(ends: Ends, config: Config, own_torch: str | None, deadline: float) -> History:
    if isinstance(ends, TorchEnds):
        return TorchHistory(ends, config, own_torch, deadline)
    return CommitHistory(ends, config.library)


def _library_digest(history: History, config: Config) -> str:
    """Name the source that runs with every torch, since no version number shows an edit to it."""
    if not isinstance(history, TorchHistory):
        return ""
    package, checkout = config.library.partition(".")[0], history.library_folder
    if not (spec := PathFinder.find_spec(package, [str(checkout)]) if checkout else find_spec(package)):
        return ""  # The first step will say that it is missing.
    root = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
    note(f"Using {config.library} in {root}")
    return source_digest(root)


def choose(wanted: str, finding_id: str | None, steps: Steps) -> Target:
    """Sweep an op at both ends. Return the finding with that id, or else the one that differs."""
    found: list[dict[str, Target]] = []
    for end in reversed(steps.ends):
        if (key := f"{wanted} {end}") not in steps.known.cases:
            steps.known.cases[key] = tuple(_targets_at(end, wanted, steps))
            steps.save()
        found.append({target.finding.id: target for target in steps.known.cases[key]})
        if finding_id and (target := found[-1].get(finding_id.strip().lower())):
            return target
    at_new, at_old = found
    every = at_old | at_new
    if finding_id is not None:
        others = f"Choose one of:\n{_listed(every.values())}" if every else "It has none. Try other ends."
        raise InputError(f"{wanted} has no finding {finding_id!r:.80} at either end. {others}")
    if not (at_one_end := [every[id_] for id_ in every if (id_ in at_old) != (id_ in at_new)]):
        both = f"the same findings at both:\n{_listed(every.values())}\n" if every else "no finding. "
        raise InputError(f"The ends do not differ: {wanted} has {both}Choose ends that are further apart.")
    return _the_one_that_differs(at_one_end, steps)


def _the_one_that_differs(targets: Sequence[Target], steps: Steps) -> Target:
    """Run each at both ends. Its id may be missing at one only because of a rename, or another fault."""
    # A missing or slow kernel is a finding of the library and one of torch. Both have the same answer.
    distinct: dict[tuple[str, ...], Target] = {}
    for target in sorted(targets, key=lambda each: (each.finding.minor, each.finding.owner)):
        finding = target.finding
        kernel = finding.aten_op if finding.kind in ("missing-op", "slow-path") else None
        distinct.setdefault((finding.kind, finding.family, kernel or finding.id), target)
    differing, problems = [], []
    for target in distinct.values():
        try:
            _outcomes_at_the_ends(target, steps)
            differing.append(target)
        except InputError as error:
            problems.append(str(error))
    if not differing:
        raise InputError("\n".join(problems))
    chosen, *others = differing  # Minor ones come last.
    if others and others[0].finding.minor == chosen.finding.minor:
        raise InputError(f"Several findings differ. Choose one with --finding:\n{_listed(differing)}")
    if others:
        note(f"Note: minor findings differ too. --finding chooses one:\n{_listed(others)}")
    return chosen


def _targets_at(end: str, wanted: str, steps: Steps) -> list[Target]:
    if wanted == steps.config.library:
        side = steps.side_at_end(end)
        return [target_of(import_finding(side), (), steps.config)] if isinstance(side, BrokenImport) else []
    side = _imported(end, steps)
    if not (op := side.op_now(_op_at_either_end(wanted, end, steps).name)):
        return []
    note(f"Sweeping {op.name} at {steps.history.label(end)}")
    side.pool.shows_progress = False
    stages = SweepStages(side, [op])
    if side.environment.timed:
        findings = stages.run()
    else:  # The same findings, without the time that patches take.
        stages.measure()
        findings = stages.findings(lambda _: True, fixes=False)
    measurements = side.pool.journal.measurements()
    if trouble := next((m for m in measurements if m.code in TRANSIENT), None):
        raise AuditError(f"The sweep of {op.name} was disturbed: {trouble.reason}. Run the command again.")
    if not findings and not any(m.on_device for m in measurements):
        reason = next((m.reason for m in measurements if m.reason), "no call of it is known")
        note(f"Note: it did not run there: {reason}. A recipe in the config can say how to call it.")
    return [target_of(finding, measurements, side.config) for finding in findings]


def _op_at_either_end(wanted: str, end: str, steps: Steps) -> Op:
    problems = []
    for step in dict.fromkeys([end, *steps.ends]):
        ops = _imported(step, steps).survey.ops
        try:
            return find_op(wanted, ops, steps.config.library)
        except InputError as error:
            problems.append(error)
    raise problems[0]


def _imported(end: str, steps: Steps) -> Side:
    side, library = steps.side_at_end(end), steps.config.library
    if isinstance(side, BrokenImport):
        raise InputError(
            f"{library} does not import at {steps.history.label(end)}: {side.fault.error.splitlines()[0]}. "
            f"Choose another end, or find where the import broke with `auditbot bisect {library}`."
        )
    return side


def _outcomes_at_the_ends(target: Target, steps: Steps) -> list[BisectStep]:
    """Return the outcomes at the old and the new end. Raise InputError unless exactly one has the finding."""
    outcomes = old, new = [steps.outcome(target, end) for end in steps.ends]
    if skipped := next((outcome for outcome in outcomes if outcome.state == "skipped"), None):
        raise InputError(
            f"It is unknown whether the end {steps.history.label(skipped.name)} has the finding "
            f"{target.finding.id}. {skipped.detail.rstrip('.')}. Choose another end."
        )
    if (old.state == "present") == (new.state == "present"):
        raise InputError(
            f"The ends do not differ: the finding {target.finding.id} is {_in_words(new)} at both. "
            "Choose ends that are further apart."
        )
    return outcomes


def narrowed(steps: Sequence[str], is_new: Callable[[str, int], bool | None]) -> list[str]:
    """Return the steps from the last old one to the first new one. Those between are unknown.

    `is_new` gets a step, and how many are left to try. It returns None to skip the step.
    """
    left, skipped = list(steps), set[str]()
    while True:
        # Broken steps come in runs, so the middle of the longest untried stretch is the best try.
        stretches = [list(run) for skip, run in groupby(left[1:-1], skipped.__contains__) if not skip]
        if len(skipped.intersection(left)) >= MANY_SKIPPED:
            stretches = [run for run in stretches if run[0] == left[1] or run[-1] == left[-2]]
        if not stretches:
            return left
        longest = max(stretches, key=len)
        step = longest[len(longest) // 2]
        try:
            answer = is_new(step, sum(map(len, stretches)))
        except OutOfTime:
            return left
        if answer is None:
            skipped.add(step)
        else:
            left = left[: left.index(step) + 1] if answer else left[left.index(step) :]


class Search:
    """Narrows a history down for one finding, and notes what limits the answer."""

    def __init__(self, target: Target, steps: Steps) -> None:
        self._target, self._steps, self._history = target, steps, steps.history
        note(f"Bisecting {_listed([target]).strip()}")
        self._old, self._new = _outcomes_at_the_ends(target, steps)
        steps.close()  # Free the workers and files of the ends.
        self._tried = {end.name: end for end in (self._old, self._new)}
        self._order = list(self._history.steps)  # The commits of a merged branch are added.
        self._notes: list[str] = []
        for name, end in (("Old", self._old), ("New", self._new)):
            note(f"{name} end, {self._history.label(end.name)}: {_in_words(end)}")

    def run(self) -> Bisection:
        label, tried, finding = self._history.label, self._tried, self._target.finding
        left = narrowed(self._history.steps, self._is_new)
        while len(left) == 2 and (branch := self._branch_that_brings_it(*left)):
            left = narrowed(branch, self._is_new)
        if any(step not in tried for step in left):
            why = "The time ran out" if self._steps.is_late() else "Too many steps were skipped"
            self._notes.append(f"{why}, so not every step of the range was tried.")
        if first_skipped := next((step for step in left[1:-1] if step in tried), None):
            self._notes.append(f"{label(first_skipped)} was {_in_words(tried[first_skipped])}")
        for step in (left[0], left[-1]):
            if tried[step].state == "no-op":
                self._notes.append(f"{label(step)} has no such op, unless under another name.")
        skipped = {step.name for step in tried.values() if step.state == "skipped"}
        bisection = Bisection(
            op=self._target.op,
            finding=finding.id,
            kind=finding.kind,
            change="appears" if self._new.state == "present" else "goes",
            over="torch" if isinstance(self._history, TorchHistory) else "commits",
            device=self._steps.config.device,
            predicted=finding.predicted,
            first_new=left[-1],
            last_old=left[0],
            skipped=tuple(step for step in dict.fromkeys(self._order) if step in skipped),
            exact=len(left) == 2,
            candidates=tuple(left[1:]),
            notes=tuple(self._notes),
            steps=tuple(tried.values()),
        )
        return self._history.with_details(bisection)

    def _branch_that_brings_it(self, last_old: str, first_new: str) -> list[str]:
        """Return a merged branch if its own ends differ too. If not, the merge itself is the answer."""
        history = self._history
        if isinstance(history, TorchHistory) or not (branch := history.merged_branch(last_old, first_new)):
            return []
        place = self._order.index(first_new)
        self._order[place:place] = branch
        try:
            answers = [self._is_new(step, len(branch)) for step in (branch[0], branch[-1])]
        except OutOfTime:
            answers = [None]
        if None in answers:
            self._notes.append("That commit is a merge, and its branch could not be searched.")
        return branch if answers == [False, True] else []

    def _is_new(self, step: str, untried: int) -> bool | None:
        if step not in self._tried:
            with closing(self._steps):
                outcome = self._steps.outcome(self._target, step)
            # An op that both ends have was not added or removed here. It only has another name.
            if outcome.state == "no-op" and "no-op" not in (self._old.state, self._new.state):
                outcome = BisectStep(step, "skipped", "The library has no such op there.")
            self._tried[step] = outcome
            count = f"Step {len(self._tried) - 2} of about {len(self._tried) - 3 + untried.bit_length()}"
            note(f"{count}, {self._history.label(step)}: {_in_words(outcome)}")
        state = self._tried[step].state
        return None if state == "skipped" else (state == "present") == (self._new.state == "present")


def _summary(bisection: Bisection, label: Callable[[str], str]) -> str:
    verb, has = ("appears", "without") if bisection.change == "appears" else ("disappears", "with")
    lines = [f"Finding {bisection.finding}: {bisection.kind} in {bisection.op}"]
    old, new, candidates = label(bisection.last_old), label(bisection.first_new), bisection.candidates
    if bisection.exact:
        lines += [f"It {verb} with {new}.", f"The last one {has} it is {old}."]
    else:
        lines.append(f"It {verb} after {old}, and no later than {new}.")
    if len(candidates) > 1:
        lines += ["The first is one of these:", *(f"  {label(name)}" for name in candidates[:_MAX_LISTED])]
    if len(candidates) > _MAX_LISTED:
        lines.append(f"  and {len(candidates) - _MAX_LISTED} more")
    if commits := bisection.torch_commits:
        lines.append(f"torch's commits{' on main' if commits.on_main else ''}: {commits.url}")
    if bisection.predicted:
        lines.append("The device is emulated, so this is predicted.")
    return "\n".join([*lines, *(f"Note: {text}" for text in bisection.notes)])


def _listed(targets: Iterable[Target]) -> str:
    return "\n".join(
        f"  {finding.id}  {finding.kind}{' in torch' * (finding.owner == 'torch')}: {headline(finding):.160}"
        for finding in (target.finding for target in targets)
    )


def _in_words(step: BisectStep) -> str:
    words = {"no-op": "absent (there is no such op)", "skipped": f"skipped. {step.detail}"}
    return words.get(step.state, step.state)
