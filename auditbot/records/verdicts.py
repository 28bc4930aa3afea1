"""Pass, fail or unknown: the one answer to "is this value right?" and to "is this bug gone?"."""

import re
from collections.abc import Iterable

from auditbot.records.base import Code, Outcome, Record


class Reason(Code):
    """Why an outcome is unknown. Programs act on the code, and people read the text."""

    NEVER_ON_DEVICE = "never-on-device"
    FAILS_ON_CPU = "fails-on-cpu"
    CASE_MISPLACED = "case-misplaced"
    NEEDS_CPU_TENSOR = "needs-cpu-tensor"
    UNTRUSTED_GUESS = "untrusted-guess"
    NOT_JUDGED = "not-judged"
    ROUNDING = "rounding"
    OPEN_CHOICE = "open-choice"
    RANDOM_VALUES = "random-values"
    UNSTEADY = "unsteady"
    UNREADABLE = "unreadable"
    HIDDEN = "hidden"
    OUT_OF_MEMORY = "out-of-memory"
    OUT_OF_TIME = "out-of-time"
    OVER_BUDGET = "over-budget"
    TIMED_OUT = "timed-out"  # on the device; a probe tells whether it hangs
    DIED = "died"  # on the device, in a job that did not run the case on the CPU first
    MACHINE = "machine"
    KILLED = "killed"
    NOT_EMULATED = "not-emulated"
    NOT_APPLICABLE = "not-applicable"
    SKIPPED = "skipped"
    OTHER = "other"


# These say nothing about the case, so --resume tries it again.
TRANSIENT = (Reason.OUT_OF_TIME, Reason.MACHINE, Reason.KILLED)
# With these the device finished the call. Only its values are in doubt.
ABOUT_VALUES = (
    *(Reason.NOT_JUDGED, Reason.ROUNDING, Reason.OPEN_CHOICE),
    *(Reason.RANDOM_VALUES, Reason.UNSTEADY, Reason.UNREADABLE),
)
# In a setting, these still prove that no value is NaN or inf.
KNOWN_FINITE = (Reason.ROUNDING, Reason.OPEN_CHOICE, Reason.RANDOM_VALUES, Reason.UNSTEADY)

_WORDS = {
    Reason.NEVER_ON_DEVICE: "no tensor reached the device",
    Reason.FAILS_ON_CPU: "fails on the CPU too",
    Reason.CASE_MISPLACED: "the case itself misplaced a tensor",
    Reason.NEEDS_CPU_TENSOR: "needs a tensor on the CPU",
    Reason.UNTRUSTED_GUESS: "a guessed call that may be invalid",
    Reason.NOT_JUDGED: "the values differ, but cannot be judged",
    Reason.ROUNDING: "the values differ, and rounding may explain it",
    Reason.OPEN_CHOICE: "the values depend on a choice that torch leaves open, such as a sign or a tie",
    Reason.RANDOM_VALUES: "the device draws other random numbers, so its values cannot be compared",
    Reason.UNSTEADY: "the result differs between two runs on the CPU",
    Reason.UNREADABLE: "a part of the result cannot be compared",
    Reason.HIDDEN: "it fails in another way",
    Reason.OUT_OF_MEMORY: "out of memory",
    Reason.OUT_OF_TIME: "over budget: the sweep's time ran out",
    Reason.OVER_BUDGET: "over budget",
    Reason.MACHINE: "a fault of this machine",
    Reason.KILLED: "something else on this machine killed the worker",
    Reason.NOT_EMULATED: "the emulator cannot do this",
    Reason.NOT_APPLICABLE: "the setting changes nothing in this call",
    Reason.SKIPPED: "skipped, since it cannot differ",
}


class Unknown(Record):
    code: Reason
    detail: str = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, (_WORDS.get(self.code), self.detail)))


class Difference(Record):
    """How a part of a result differs from the reference. Errors are the largest absolute ones."""

    output: str  # an expression for the part, such as "result[0]"
    device_error: float | None  # None if the form of the part, or the places of NaN, differ
    cpu_error: float  # also with noise on the inputs
    scale: float  # the reference's largest magnitude
    wrong_share: float  # of the part's elements
    # Where that is no difference of numbers: what the part is, and what it should be.
    found: str = ""
    expected: str = ""
    is_tensor: bool = True
    is_text: bool = False  # or a length, a type or keys: it has no tolerance

    @property
    def in_the_reference(self) -> str | None:
        """Return `output` for a result called `expected`, or None if it is an input or a module's state."""
        renamed, times = re.subn(r"(?<![\w.'])result\b", "expected", self.output, count=1)
        return renamed if times else None

    def assertion(self, found: str, expected: str, *options: str) -> str:
        """Return a line that fails while these two expressions differ in this way."""
        if self.is_text:
            return f"assert {found} == {expected}"
        # Half the error that was seen. An error that has no size shows at any tolerance.
        tolerance = self.device_error / 2 if self.device_error else max(self.scale, 1)
        arguments = (found, expected, "rtol=0", f"atol={tolerance:.3g}", "equal_nan=True", *options)
        return f"torch.testing.assert_close({', '.join(arguments)})"


class Verdict(Record):
    outcome: Outcome
    wrong: Difference | None = None  # how values fail
    unknown: Unknown | None = None  # why it is unknown


PASS, FAIL = Verdict("pass"), Verdict("fail")


def differs(difference: Difference) -> Verdict:
    return Verdict("fail", wrong=difference)


def undecided(code: Reason, detail: str = "") -> Verdict:
    return Verdict("unknown", unknown=Unknown(code, detail))


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the first that fails, else the first that is unknown, else a pass."""
    found = PASS
    for verdict in verdicts:
        if verdict.outcome == "fail":
            return verdict
        found = verdict if found == PASS else found
    return found


def code_of_released(text: str) -> Reason:
    """Return the code for a journal line of the first release, which stored only the words."""
    return next((code for code, words in _WORDS.items() if text.startswith(words)), Reason.OTHER)
