"""What a replay adds to a run, to its journal and to a finding."""

from auditbot.records.base import Code, Frame, Record

# Starts the subject of a kernel that no public op of the library was seen to call.
KERNEL_SUBJECT = "torch.ops.aten."


class Variant(Code):
    """How a replayed call differs from the recorded one."""

    AS_RECORDED = "as recorded"
    IN_FLOAT32 = "in float32"
    TRANSPOSED = "transposed"
    WITH_GAPS = "with gaps"
    WITH_OFFSET = "with an offset"
    CHANNELS_LAST_OFFSET = "channels_last with an offset"
    CHANNELS_LAST_SLICE = "channels_last with a slice of channels"
    SLICED_FROM_LARGE = "sliced from a large tensor"
    CPU_SCALAR = "with a scalar on the CPU"
    MANY_ELEMENTS = "past 2^13 elements"
    LONG_DIM = "past 2^15 in one dim"
    LARGE_PLANE = "past 2^16 in the last two dims"
    ENLARGED_TO_TIME = "past 2^18 elements"
    SHRINKING = "shrinking"  # a step on the way to a small reproducer


class Tally(Record, kw_only=True):
    """What one pytest process has recorded so far."""

    collected: int = 0
    tests: int = 0
    failed: int = 0
    calls: int = 0
    left_out: dict[str, int] = {}  # signatures, by reason
    uncounted_calls: int = 0  # calls with a new signature after replay.max_signatures was reached
    library_root: str | None = None


class ReplayTotals(Record, kw_only=True):
    partial: bool  # the suite did not run to its end
    tally: Tally
    signatures: int  # distinct calls that were recorded
    overloads: int
    float64: int  # signatures that use float64, and are replayed in float32
    outcomes: dict[str, int] = {}  # how many signatures had each outcome
    variants: int = 0  # how many variants ran on the device


class Replayed(Record, array_like=True):
    """Which recorded call, in which variant, a journal line is about."""

    signature: str
    variant: Variant
    shapes: str  # "mm.default([24, 4], [4, 3])"


class ReplayEvidence(Record, kw_only=True):
    variant: Variant  # AS_RECORDED if the suite really makes the failing call
    test: str
    frame: Frame | None  # the library line that made it
    backward: bool
    recorded: str  # the call that the suite made
    smallest: str  # the call in the reproducer
    neighbour: str | None = None  # a similar call that passes
    order_dependent: bool = False  # it fails only after the earlier calls in the reproducer
    signatures: int = 1  # how many recorded calls showed the finding
