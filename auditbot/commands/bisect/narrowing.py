"""Takes a fixed case from the two ends to the answer."""

from auditbot.commands.bisect.choosing import checked_ends
from auditbot.commands.bisect.fixed_case import FixedCase
from auditbot.commands.bisect.search import OutOfTime, Side, narrowed
from auditbot.commands.bisect.stepping import Stepper
from auditbot.commands.bisect.text import finding_line, step_words
from auditbot.records.bisections import Bisection, BisectStep
from auditbot.terminal import note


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
