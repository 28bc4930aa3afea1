"""What a worker saw. A Measurement is one line of the journal."""

from statistics import median
from typing import Literal

from auditbot.records.base import Frame, Kind, Outcome, Record
from auditbot.records.cases import Call, Case
from auditbot.records.explanations import Attribution, Fix, Rewrite, Waste
from auditbot.records.reasons import Reason
from auditbot.records.replays import Replayed

# catalog: find calls that pass on the CPU. probe: errors and values. count: launches and syncs.
# attribute: where the time goes. propose and verify: rewrites. replay: a recorded aten call.
Step = Literal["catalog", "probe", "count", "time", "attribute", "propose", "verify", "replay"]


class Difference(Record):
    """How far an output lies from the float64 reference, as largest absolute errors."""

    output: str  # "result[0]"
    device_error: float | None  # None if the shape, the dtype or the places of NaN differ
    cpu_error: float  # also with noise on the inputs
    scale: float  # the reference's largest magnitude
    wrong_share: float  # of the output's elements


class Fault(Record, kw_only=True, omit_defaults=True):
    """Something that went wrong on the device, in a case that passed on the CPU."""

    kind: Kind
    error: str  # "RuntimeError: ...", a warning, how the process died, or how values differ
    aten_op: str | None = None  # "aten::linalg_eig"
    in_kernel: bool = False  # that aten call alone shows it, so torch owns it
    alone: Case | None = None  # that call on random values, if they show it too
    fallback: bool = False  # the call went on, through the CPU
    fatal: bool = False  # the process died or hung
    frames: tuple[Frame, ...] = ()  # the library's, outermost first
    culprit: Frame | None = None  # one of the frames
    tensors: dict[str, str] = {}  # in the culprit, name: device type, as {"self.angle": "cpu"}
    difference: Difference | None = None
    log: str | None = None  # the end of stderr
    seed: int = 0  # one that shows it
    failures: int = 1  # of `runs` on the device; the CPU passed them all
    runs: int = 1


class LineCount(Record):
    frame: Frame
    launches: int
    syncs: int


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
    tiny: int  # syncs, and calls on the device or the host whose tensors are all tiny
    written_bytes: int  # and the like amount for the arithmetic of convolutions and products
    peak_bytes: int = 0  # an estimate of the memory in use at one time
    sites: int = 0  # distinct places that issue launches or syncs; a loop adds none
    kernels: dict[str, int]  # the most launched, most first
    lines: tuple[LineCount, ...]  # the busiest, most first
    functions: tuple[FunctionCount, ...] = ()
    waste: Waste | None = None

    @property
    def events(self) -> int:
        return self.launches + self.syncs


class Timing(Record):
    """Seconds for one call, with a sync inside each device sample."""

    cpu: tuple[float, ...]
    device: tuple[float, ...]
    cold_device: float  # the first call, which may compile kernels
    verdict: Literal["slower", "not slower", "unclear"]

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
    # `fail` means that it has faults. A count or a timing that was taken is a `pass`:
    # launch-bound and slow-path are judged over several shapes.
    outcome: Outcome
    reason: str | None = None  # why it is unknown
    key: str = ""  # names the job, so that --resume can skip it
    confirms: bool = False  # it repeats an earlier one, in a fresh process
    seconds: float = 0  # that the job took
    case: Case | None = None
    replayed: Replayed | None = None  # from the replay step, whose `op` is a kernel
    calls: tuple[Call, ...] = ()  # from the catalog step
    unused_recipes: dict[str, str] = {}  # the config's, each with why
    on_device: bool = False  # it passed on the CPU, then ran with a device tensor
    faults: tuple[Fault, ...] = ()
    values_checked: bool = False
    counts: Counts | None = None
    timing: Timing | None = None
    attribution: Attribution | None = None
    rewrites: tuple[Rewrite, ...] = ()
    fix: Fix | None = None  # A rewrite that was rejected is unknown, with the reason.

    def is_unknown_for(self, *reasons: Reason) -> bool:
        return (self.reason or "").startswith(reasons)
