"""Why an op is slow or fails, the test that shows it, and the patches that were tried on it."""

from collections.abc import Iterable
from statistics import median
from typing import Literal

from auditbot.records.base import Frame, Record, SourceLines
from auditbot.records.cases import Case
from auditbot.records.verdicts import Verdict


class KernelTime(Record, kw_only=True):
    """The calls of one kernel from one library line, in seconds net of their waits."""

    kernel: str  # "aten::mean"
    frame: Frame | None
    order: int  # of its first call, among the call's kernels
    calls: int
    device_s: float
    cpu_s: float | None  # None if the CPU takes another path
    copy_s: float = 0  # that the device needs to copy as many bytes
    alone: Case | None = None  # its costliest call, with the exact shapes and strides


class Attribution(Record):
    kernels: tuple[KernelTime, ...]  # the costliest on the device, most first
    other_s: float  # in all other kernels


class Waste(Record):
    """A tensor that is far larger than the op's inputs and outputs, and is then reduced."""

    frame: Frame
    kernel: str  # the reduction
    shape: tuple[int, ...]
    size_bytes: int
    needed_bytes: int  # of the inputs and the outputs together


class Upload(Record):
    """A tensor of about the input's size that goes from the CPU to the device in every call."""

    frame: Frame  # where it was computed, or else where it is uploaded
    shape: tuple[int, ...]
    size_bytes: int
    is_kept: bool  # it was on the CPU before the call, although the module was moved
    case: Case | None = None  # lines that show it, made readable


class Estimate(Record):
    """What a call might cost on an Apple GPU, from its counts. It is never a measurement."""

    overhead_s: float  # in launches and waits, which the CPU does not pay
    data_s: float  # in reading and writing


class Suspect(Record):
    """A kernel that is known to be slow on MPS, with an estimate of its time in one call of the op."""

    frame: Frame
    kernel: str
    elements: int
    seconds: float
    source: str


class Stray(Record):
    """Where the tensor with the wrong device or dtype comes from."""

    frame: Frame
    how: Literal["made", "kept", "given"]  # by a call, in an attribute of a module, or as an argument
    name: str | None = None  # of the attribute or the parameter


class Traced(Record, kw_only=True, omit_defaults=True):
    """A line of a program under `auditbot trace`: one that fails, or that costs time."""

    frame: Frame
    own_line: Frame | None = None  # if that is a package's, the user's line that led there
    times: int = 0  # that it failed, or that a slow loop ran
    follows: Frame | None = None  # an earlier error, whose mend or whose tensor may be the cause
    newer_torch: str | None = None  # a release that has the missing kernel
    launches: int = 0
    syncs: int = 0
    uploads: int = 0  # among the syncs
    seconds: float = 0  # in those; on the emulator, an estimate
    busiest: Frame | None = None  # the costliest line inside a loop


Loss = Literal["overflows", "vanishes", "swallows", "rounds"]


class Trouble(Record):
    """A kernel call whose float32 values do not survive in half precision."""

    how: Loss
    frame: Frame
    kernel: str
    value: float  # in float32: the largest one, or the one that vanishes or is swallowed


class RegressionTest(Record):
    source: str  # a whole pytest file
    case: Case  # the lines that it runs, which may be shorter than those of the sweep
    failure: str = ""  # what it raised in a fresh process


class Edit(Record, order=True):
    """New text for a span of a file. Lines count from 1, and columns in bytes from 0, as in `ast`."""

    line: int
    column: int
    end_line: int
    end_column: int
    text: str


def edited(source: str, edits: Iterable[Edit]) -> str:
    """Apply edits to a file's text. They take its line ends, or `git apply` would refuse the diff."""
    lines, ending = source.encode().splitlines(keepends=True), "\r\n" if "\r\n" in source else "\n"
    for edit in sorted(edits, reverse=True):
        before, after = lines[edit.line - 1][: edit.column], lines[edit.end_line - 1][edit.end_column :]
        lines[edit.line - 1 : edit.end_line] = [before + edit.text.replace("\n", ending).encode() + after]
    return b"".join(lines).decode()


class Patch(Record, kw_only=True):
    """As it is proposed, edits of one function. As it is offered, the diff of one or more of those."""

    summary: str
    function: str  # "kornia.losses.total_variation:total_variation"
    file: str
    edits: tuple[Edit, ...]
    diff: str = ""
    side_effect: str = ""  # what an edit of this sort also changes
    other_functions: tuple[str, ...] = ()  # that it edits too
    must_run: tuple[Frame, ...] = ()  # lines on which it may do harm, so that verification has to run them
    default: tuple[str, str] | None = None  # a parameter, and the default that the edit gives it
    left: tuple[Frame, ...] = ()  # lines that are like one which it changes, and stay


class Compared(Record):
    """How a case's results on one device compare with those from before an edit."""

    what: str  # "values" or "gradients"
    device_type: str
    verdict: Verdict
    largest: float | None = None  # absolute difference; None without numbers, or if their form differs
    is_cast: bool = False  # a tensor has another dtype now
    error: str = ""  # why the edited code gave no result
    frames: tuple[Frame, ...] = ()  # the library's that the error passed, outermost first
    lost_in: Case | None = None  # lines that gave a gradient before the edit, where now there is none at all
    lines: SourceLines = frozenset()  # of the library, that ran in the edited code
    lines_before: SourceLines = frozenset()


class Gain(Record):
    """Seconds for one call of the whole op."""

    device_type: str
    before: tuple[float, ...]
    after: tuple[float, ...]

    @property
    def factor(self) -> float:
        return median(self.before) / median(self.after)

    @property
    def sure_factor(self) -> float:
        """Return the gain over the fastest sample before, which stalls on a busy machine cannot inflate."""
        return min(self.before) / median(self.after)


class VerifiedPatch(Record, kw_only=True):
    """A patch that gave the same values, and the same gradients, wherever it was checked."""

    rewrite: Patch
    shape: str  # of the gains
    gains: tuple[Gain, ...]
    # The largest absolute differences in float32. None if no gradient could be compared.
    value_difference: float
    gradient_difference: float | None
    checked: tuple[str, ...]
    unchecked: tuple[str, ...]
    on_a_copy: bool = False  # Earlier releases checked some only inside the running process.
    left: tuple[Frame, ...] = ()  # lines like those that it changes, which no call showed to be wrong
