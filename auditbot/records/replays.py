"""What a replay adds to a run, to its journal and to a finding."""

from auditbot.records.base import Frame, Record

# Starts the subject of a kernel that no public op of the library was seen to call.
KERNEL_SUBJECT = "torch.ops.aten."


class Tally(Record, kw_only=True):
    """What one pytest process has recorded so far."""

    collected: int = 0
    tests: int = 0
    failed: int = 0
    calls: int = 0
    left_out: dict[str, int] = {}  # signatures, by reason
    uncounted_calls: int = 0  # that came after the limit on signatures, and matched none of them
    library_root: str | None = None


class ReplayTotals(Record, kw_only=True):
    partial: bool  # the suite did not run to its end
    tally: Tally
    signatures: int  # that were kept
    overloads: int
    float64: int  # of the signatures; they are replayed in float32
    outcomes: dict[str, int] = {}  # of the signatures
    variants: int = 0  # that ran on the device


class Replayed(Record, array_like=True):
    """Names the call of a journal line."""

    signature: str
    variant: str
    shapes: str  # "mm.default([24, 4], [4, 3])"


class ReplayEvidence(Record, kw_only=True):
    variant: str  # "as recorded" if the suite really makes the failing call
    test: str
    frame: Frame | None  # the library line that made it
    backward: bool
    recorded: str  # the call that the suite made
    smallest: str  # the call in the reproducer
    neighbour: str | None = None  # one that passes
    order_dependent: bool = False  # it fails only after the earlier calls in the reproducer
    signatures: int = 1  # that showed it
