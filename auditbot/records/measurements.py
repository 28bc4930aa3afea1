"""What a worker saw. A Measurement is one line of the journal."""

from collections.abc import Iterable, Sequence
from statistics import median
from typing import Literal

from msgspec import field
from msgspec.structs import force_setattr, replace

from auditbot.records.base import Frame, Outcome, Record, SourceLines, Step
from auditbot.records.cases import MINOR_FAMILIES, OWN_INPUT, Call, Case
from auditbot.records.explanations import (
    Attribution,
    Compared,
    Estimate,
    Patch,
    RegressionTest,
    Stray,
    Suspect,
    Trouble,
    Upload,
    VerifiedPatch,
    Waste,
)
from auditbot.records.kinds import Kind
from auditbot.records.replays import Replayed
from auditbot.records.verdicts import ABOUT_VALUES, Difference, Reason, Unknown, code_of_released

# Why a fault is minor. The parent lifts this one when another op does take that argument.
NO_SIBLING = "neither its documentation nor a sibling accepts such an argument"
NO_TENSOR = "no tensor of the call is on the device"
UNSUPPORTED = "`supports` does not list "  # and then the setting
WIDER_DTYPE = "the result only comes back in a wider dtype"
# How the error of a fault with NaN or inf ends. Filed issues store it, so it must stay as it is.
NOT_FINITE = "is not finite"
NO_GRADIENT = "and gives it no gradient"


def is_ordinary(kind: Kind, family: str, why_minor: str | None) -> bool:
    """Tell whether a fault is only what torch does with tensors on two devices, or of two dtypes.

    That is no finding at all.
    """
    # An argument that is taken on the CPU, but not in float64, is moved before it is cast.
    is_float64 = kind == "unsupported-dtype" and family != MINOR_FAMILIES["precision"]
    return why_minor in (NO_SIBLING, NO_TENSOR) and kind != "wrong-result" and not is_float64


def is_about_nan(error: str | None) -> bool:
    """Such a bug is gone once all is finite, while wrong values must be compared."""
    return (error or "").endswith(NOT_FINITE)


class Fault(Record, kw_only=True, omit_defaults=True):
    """Something that went wrong on the device, in a case whose plain call passed on the CPU."""

    kind: Kind
    error: str  # "RuntimeError: ...", a warning, how the process died, or how values differ
    aten_op: str | None = None  # "aten::linalg_eig"
    in_kernel: bool = False  # that aten call alone shows it, so torch owns it
    alone: Case | None = None  # that call as a script, if the script shows it too
    alone_difference: Difference | None = None  # how the script's values are wrong
    fallback: bool = False  # the call went on, through the CPU
    fatal: bool = False  # the process died or hung
    hung: bool = False  # False in what earlier releases stored
    frames: tuple[Frame, ...] = ()  # the library's, outermost first
    culprit: Frame | None = None  # one of the frames
    tensors: dict[str, str] = {}  # in the culprit, name: device type, as {"self.angle": "cpu"}
    difference: Difference | None = None
    log: str | None = None  # the end of stderr
    seed: int = 0  # one that shows it
    failures: int = 1  # of `runs` on the device; the CPU passed them all
    runs: int = 1
    assertion: str | None = None  # for a fault that raises nothing, the line that fails after the call
    minor: str | None = None  # why it is only a line in the tracker
    # In a setting: the lines that showed it, the input that they use, and the plain call beside them.
    case: Case | None = None
    inputs: str | None = None  # "a flat image"; None for the call's own
    inputs_in_words: str = ""
    reference: Case | None = None
    trouble: Trouble | None = None  # in half precision, where it begins
    on_cpu_too: bool = False
    behind: str | None = None  # the call's first error, which had to be mended before this one showed
    sibling: str | None = None  # an op whose method of the same name takes the side argument

    @property
    def kernel(self) -> str:
        """Return `aten_op` without its overload, which differs between callers and between releases."""
        return (self.aten_op or "").partition(".")[0]

    @property
    def exception(self) -> str:
        """Return the class of the error, with which Python begins its text."""
        return self.error.partition(":")[0]

    @property
    def is_only_wider(self) -> bool:
        return self.minor == WIDER_DTYPE

    @property
    def loses_gradient(self) -> bool:
        return self.error.endswith(NO_GRADIENT)

    @property
    def input_name(self) -> str:
        """Return the input that showed it, as `Measurement.by_input` names it. A death names none."""
        return "" if self.fatal else self.inputs or OWN_INPUT

    @property
    def ended_the_call(self) -> bool:
        """Tell whether it is an error that could hide other faults."""
        return not (self.fallback or self.difference or self.assertion or self.minor or self.inputs)


class LineCount(Record):
    frame: Frame
    launches: int
    syncs: int
    uploads: int = 0  # among those syncs


class Repeats(Record):
    """Syncs that could be fewer: a function selects with one mask, or reads one small tensor, again."""

    how: Literal["mask", "read"]
    lines: tuple[LineCount, ...]  # with all their syncs of that sort
    spare: int  # that it could do without
    seconds: float = 0  # an estimate of what those cost; only for MPS where nothing is timed


class FunctionCount(Record, array_like=True):
    """What one library function issued, with all that it called."""

    function: str
    file: str
    depth: int  # library frames above it
    entries: int  # times that it was called
    events: int  # launches and syncs
    tiny: int
    written_bytes: int
    inherited: bool = False  # a method that ran for a subclass


class Counts(Record, kw_only=True):
    aten_calls: int  # views and calls on the host too
    launches: int  # aten calls on the device that are not views
    syncs: int
    upload_syncs: int = 0  # those of the syncs that copy something from the CPU
    tiny: int  # syncs, and calls on the device or the host whose tensors are all tiny
    written_bytes: int  # the arithmetic of convolutions and products counts as bytes too
    peak_bytes: int = 0  # an estimate of the memory in use at one time
    sites: int = 0  # distinct places in the code that issue launches or syncs
    kernels: dict[str, int]  # the most launched, most first
    lines: tuple[LineCount, ...]  # the busiest, most first
    functions: tuple[FunctionCount, ...] = ()
    waste: Waste | None = None
    upload: Upload | None = None
    repeats: Repeats | None = None
    # Only for MPS where nothing is timed.
    estimate: Estimate | None = None
    suspect: Suspect | None = None

    @property
    def events(self) -> int:
        return self.launches + self.syncs


class Timing(Record):
    """Seconds for one call, with a sync inside each device sample."""

    cpu: tuple[float, ...]
    device: tuple[float, ...]
    cold_device: float  # the first call, which may compile kernels
    verdict: Literal["slower", "not slower", "unclear"]
    floor: float = 0  # one tiny kernel and a sync: the least that any call can take on the device

    @property
    def lost(self) -> float:
        """Return the seconds that the device loses to the CPU, net of the floor."""
        return median(self.device) - median(self.cpu) - self.floor

    @property
    def ratio(self) -> float:
        """Return how many times the CPU's time the device takes."""
        return median(self.device) / median(self.cpu)

    @property
    def has_samples(self) -> bool:
        return min(self.cpu, default=0) > 0 and min(self.device, default=0) > 0


class Measurement(Record, kw_only=True, omit_defaults=True):
    op: str
    step: Step
    # `fail` means that it has faults. A probe is a `pass` only if the whole result was compared.
    # A count or a timing that was taken is one too: speed is judged over several shapes.
    outcome: Outcome
    # Why it is unknown, for people and for programs. A failure has them if a part was not judged.
    reason: str | None = None
    code: Reason | None = None
    key: str = ""  # names the job, so that --resume can skip it
    confirms: bool = False  # it repeats an earlier one, in a fresh process
    seconds: float = 0  # that the job took
    case: Case | None = None
    replayed: Replayed | None = None  # from the replay step, whose `op` is a kernel
    calls: tuple[Call, ...] = ()  # from the catalog step
    unused_recipes: dict[str, str] = {}  # recipes from the user's config that gave no call, with why
    # The library's functions that those calls run, each with how many of its functions stand above it.
    reaches: dict[str, int] = {}
    may_lack_calls: bool = False  # since a fault of this machine stopped one
    same_as: str = ""  # for a case that was skipped, the key of the one in this run that stands for it
    on_device: bool = False  # it passed on the CPU, then ran with a device tensor
    faults: tuple[Fault, ...] = ()
    # In a setting, each input that was tried, with why it was not judged, or None if it was.
    by_input: dict[str, Reason | None] = {}
    counts: Counts | None = None
    timing: Timing | None = None
    attribution: Attribution | None = None
    patches: tuple[Patch, ...] = field(default=(), name="rewrites")  # to try; releases stored that key
    compared: tuple[Compared, ...] = ()
    lines: SourceLines = frozenset()  # of the library, that a comparison ran
    fix: VerifiedPatch | None = None  # from the verify step; a rejected patch is unknown, with the reason
    stray: Stray | None = None
    test: RegressionTest | None = None

    def __post_init__(self) -> None:
        if self.outcome == "unknown" and not self.code:
            force_setattr(self, "code", code_of_released(self.reason or ""))

    @property
    def detail(self) -> str:
        """Return what `reason` says beyond its code."""
        return (self.reason or "").removeprefix(str(Unknown(self.code or Reason.OTHER))).removeprefix(": ")

    @property
    def ran_to_its_end(self) -> bool:
        """Tell whether the device finished the call, so that other shapes and settings are worth a try."""
        if self.outcome == "unknown":
            return self.code in ABOUT_VALUES
        return not any(fault.ended_the_call for fault in self.faults)

    def as_unknown(self, why: Unknown) -> "Measurement":
        return replace(self, outcome="unknown", reason=str(why), code=why.code)

    def with_faults(self, faults: Sequence[Fault], doubt: Unknown | None = None) -> "Measurement":
        """A fault makes it fail. Without one, a doubt makes it unknown."""
        doubted = self.as_unknown(doubt) if doubt else self
        return replace(doubted, outcome="fail", faults=tuple(faults)) if faults else doubted


def calls_of(measurements: Iterable[Measurement]) -> tuple[Call, ...]:
    """Return one op's calls. Where earlier calls were added, a second line has the longer list."""
    return max((m.calls for m in measurements), key=len, default=())
