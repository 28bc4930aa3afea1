"""Why an outcome is unknown. Programs act on the code, and people read the text."""

from auditbot.records.base import Code, Record


class Reason(Code):
    NEVER_ON_DEVICE = "never-on-device"
    FAILS_ON_CPU = "fails-on-cpu"
    CASE_MISPLACED = "case-misplaced"
    NEEDS_CPU_TENSOR = "needs-cpu-tensor"
    UNTRUSTED_GUESS = "untrusted-guess"
    NOT_JUDGED = "not-judged"
    RANDOM_VALUES = "random-values"
    OUT_OF_MEMORY = "out-of-memory"
    OUT_OF_TIME = "out-of-time"
    OVER_BUDGET = "over-budget"
    TIMED_OUT = "timed-out"  # on the device; a probe tells whether it hangs
    MACHINE = "machine"
    KILLED = "killed"
    NOT_EMULATED = "not-emulated"
    NOT_APPLICABLE = "not-applicable"
    OTHER = "other"


# These say nothing about the case, so --resume tries it again.
TRANSIENT = (Reason.OUT_OF_TIME, Reason.MACHINE, Reason.KILLED)

_WORDS = {
    Reason.NEVER_ON_DEVICE: "no tensor reached the device",
    Reason.FAILS_ON_CPU: "fails on the CPU too",
    Reason.CASE_MISPLACED: "the case itself misplaced a tensor",
    Reason.NEEDS_CPU_TENSOR: "needs a tensor on the CPU",
    Reason.UNTRUSTED_GUESS: "a guessed call that may be invalid",
    Reason.NOT_JUDGED: "the values differ, but cannot be judged",
    Reason.RANDOM_VALUES: "the device draws other random numbers, so its values cannot be compared",
    Reason.OUT_OF_MEMORY: "out of memory",
    Reason.OUT_OF_TIME: "over budget: the sweep's time ran out",
    Reason.OVER_BUDGET: "over budget",
    Reason.MACHINE: "a fault of this machine",
    Reason.KILLED: "something else on this machine killed the worker",
    Reason.NOT_EMULATED: "the emulator cannot do this",
    Reason.NOT_APPLICABLE: "the setting changes nothing in this call",
}


class Unknown(Record):
    code: Reason
    detail: str = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, (_WORDS.get(self.code), self.detail)))


def code_of_released(text: str) -> Reason:
    """Return the code for a journal line of the first release, which stored only the words."""
    return next((code for code, words in _WORDS.items() if text.startswith(words)), Reason.OTHER)
