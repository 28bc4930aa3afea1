"""The reasons for an unknown outcome that the engine acts on.

A journal's reason is one of these, perhaps with a colon and the details after it. Released
journals hold these words, so they never change.
"""

from enum import StrEnum


class Reason(StrEnum):
    # These three can neither show a finding nor hide one.
    NEVER_ON_DEVICE = "no tensor reached the device"
    FAILS_ON_CPU = "fails on the CPU too"
    CASE_MISPLACED = "the case itself misplaced a tensor"

    UNTRUSTED_GUESS = "a guessed call that may be invalid"
    OUT_OF_MEMORY = "out of memory"
    OVER_BUDGET = "over budget"
    OUT_OF_TIME = "over budget: the sweep's time ran out"  # --resume tries it again
