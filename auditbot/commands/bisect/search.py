"""Narrows a line of steps down to the first that is like the new end."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Literal

from auditbot.commands.bisect.steps import FixedCase, OutOfTime, Stepper
from auditbot.errors import InputError
from auditbot.records.changes import Bisection, BisectStep
from auditbot.records.findings import Finding
from auditbot.render.wording import headline
from auditbot.terminal import note

Side = Literal["old", "new"]

# With this many skipped steps in the range, those between them are not tried. Only its edges are found.
MANY_SKIPPED = 8


def narrowed(steps: Sequence[str], side_of: Callable[[str, int], Side | None]) -> list[str]:
    """Return the steps from the last old one to the first new one. Those between are unknown.

    `side_of` gets a step, and how many are left to try. It returns None to skip it.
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
            side = side_of(step, sum(map(len, stretches)))
        except OutOfTime:
            return left
        if side is None:
            skipped.add(step)
        else:
            left = left[left.index(step) :] if side == "old" else left[: left.index(step) + 1]


_MAX_LISTED = 12


def finding_line(finding: Finding) -> str:
    whose = " in torch" if finding.owner == "torch" else ""
    return f"{finding.id}  {finding.kind}{whose}: {headline(finding):.160}"


def step_words(step: BisectStep) -> str:
    words = {"no-op": "absent (there is no such op)", "skipped": f"skipped. {step.detail}"}
    return words.get(step.state, step.state)


def describe(bisection: Bisection, label: Callable[[str], str]) -> str:
    verb = "appears" if bisection.change == "appears" else "disappears"
    found = f"Finding {bisection.finding}: {bisection.kind} in {bisection.op}\nIt {verb}"
    old, new = label(bisection.last_old), label(bisection.first_new)
    if bisection.exact:
        has = "without" if bisection.change == "appears" else "with"
        lines = [f"{found} with {new}.", f"The last one {has} it is {old}."]
    else:
        lines = [f"{found} after {old}, and no later than {new}."]
        if len(candidates := bisection.candidates) > 1:
            more = len(candidates) - _MAX_LISTED
            lines += [
                "The first is one of these:",
                *(f"  {label(name)}" for name in candidates[:_MAX_LISTED]),
            ]
            lines += [f"  and {more} more"] if more > 0 else []
    if commits := bisection.torch_commits:
        lines.append(f"torch's commits{' on main' if commits.on_main else ''}: {commits.url}")
    if bisection.predicted:
        lines.append("The device is emulated, so this is predicted.")
    return "\n".join([*lines, *(f"Note: {text}" for text in bisection.notes)])


class Narrowing:
    def __init__(self, fixed: FixedCase, stepper: Stepper) -> None:
        self._fixed, self._stepper, self._line = fixed, stepper, stepper.line
        note(f"Bisecting {finding_line(fixed.finding)}")
        self._old, self._new = checked_ends(fixed, stepper)
        stepper.close()
        self._tried = {end.name: end for end in (self._old, self._new)}
        self._order = list(self._line.steps)
        self._notes: list[str] = []
        self._is_late = False
        for name, end in (("Old", self._old), ("New", self._new)):
            note(f"{name} end, {self._line.label(end.name)}: {step_words(end)}")

    def run(self) -> Bisection:
        left = narrowed(self._line.steps, self._side_of)
        while len(left) == 2 and (branch := self._branch_that_brings_it(*left)):
            left = narrowed(branch, self._side_of)
        if any(step not in self._tried for step in left):
            why = "The time ran out" if self._is_late else "Too many steps were skipped"
            self._notes.append(f"{why}, so not every step of the range was tried.")
        if first_skipped := next((self._tried[step] for step in left[1:-1] if step in self._tried), None):
            self._notes.append(f"{self._line.label(first_skipped.name)} was {step_words(first_skipped)}")
        for step in (left[0], left[-1]):
            if self._tried[step].state == "no-op":
                self._notes.append(f"{self._line.label(step)} has no such op, unless under another name.")
        skipped = {step.name for step in self._tried.values() if step.state == "skipped"}
        finding = self._fixed.finding
        bisection = Bisection(
            op=self._fixed.op,
            finding=finding.id,
            kind=finding.kind,
            change="appears" if self._new.state == "present" else "goes",
            over=self._line.over,
            device=self._stepper.config.device,
            predicted=finding.predicted,
            first_new=left[-1],
            last_old=left[0],
            skipped=tuple(step for step in dict.fromkeys(self._order) if step in skipped),
            exact=len(left) == 2,
            candidates=tuple(left[1:]),
            notes=tuple(self._notes),
            steps=tuple(self._tried.values()),
        )
        return self._line.described(bisection)

    def _branch_that_brings_it(self, last_old: str, first_new: str) -> list[str]:
        """Return a merged branch if its own ends differ too. If not, the merge itself is the answer."""
        if not (branch := self._line.inside(last_old, first_new)):
            return []
        place = self._order.index(first_new)
        self._order[place:place] = branch
        try:
            sides = [self._side_of(step, len(branch)) for step in (branch[0], branch[-1])]
        except OutOfTime:
            sides = [None]
        if None in sides:
            self._notes.append("That commit is a merge, and its branch could not be searched.")
        return branch if sides == ["old", "new"] else []

    def _side_of(self, step: str, untried: int) -> Side | None:
        if step not in self._tried:
            was_known = self._stepper.remembers(self._fixed, step)
            try:
                outcome = self._tried[step] = self._checked(self._stepper.outcome(self._fixed, step))
            except OutOfTime:
                self._is_late = True
                raise
            finally:
                self._stepper.close()
            count = f"Step {len(self._tried) - 2} of about {len(self._tried) - 3 + untried.bit_length()}"
            note(f"{count}, {self._line.label(step)}: {step_words(outcome)}{' (as before)' * was_known}")
        state = self._tried[step].state
        if state == "skipped":
            return None
        return "new" if (state == "present") == (self._new.state == "present") else "old"

    def _checked(self, outcome: BisectStep) -> BisectStep:
        """An op that both ends have was not added or removed. It is only out of sight."""
        if outcome.state == "no-op" and "no-op" not in (self._old.state, self._new.state):
            return BisectStep(outcome.name, "skipped", "The library has no such op there.")
        return outcome


def checked_ends(fixed: FixedCase, stepper: Stepper) -> tuple[BisectStep, BisectStep]:
    """Return the outcomes at the old and the new end, if exactly one shows the finding."""
    line, outcomes = stepper.line, []
    for end in (line.steps[0], line.steps[-1]):
        if not stepper.remembers(fixed, end):
            stepper.visit_end(end)
        outcomes.append(outcome := stepper.outcome(fixed, end))
        if outcome.state == "skipped":
            raise InputError(
                f"It is unknown whether the end {line.label(end)} has the finding {fixed.finding.id}. "
                f"{outcome.detail.rstrip('.')}. Choose another end."
            )
    old, new = outcomes
    if (old.state == "present") == (new.state == "present"):
        raise InputError(
            f"The ends do not differ: the finding {fixed.finding.id} is {step_words(new)} at both. "
            "Choose ends that are further apart."
        )
    return old, new
