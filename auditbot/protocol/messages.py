"""What the parent and a worker say to each other, as lines of JSON on a socket."""

from typing import ClassVar

from auditbot.config import Config
from auditbot.records.base import Record, Step, to_json
from auditbot.records.cases import Case, Op
from auditbot.records.explanations import RegressionTest, Rewrite
from auditbot.records.kinds import Kind
from auditbot.records.measurements import Counts, Fault, Measurement
from auditbot.records.replays import AtenCall, Replayed
from auditbot.records.runs import Environment, LaunchCost
from auditbot.records.verdicts import Reason, Unknown


class Message(Record, tag=True):
    """A line on the socket. Its class name says what it is."""


class Start(Message):
    config: Config
    for_timing: bool
    preloads: bool  # Load what torch loads late, once for all the workers that are forked from now on.


class Survey(Message):
    """Describe the environment, and list the public ops."""


class Conditions(Message):
    """Measure the launch cost, and look for what would spoil a timing."""


class FindCalls(Message):
    op: Op


class CaseJob(Message):
    case: Case
    step: ClassVar[Step]


class Probe(CaseJob):
    seeds: int
    watch_kernels: bool = False
    step = "probe"


class TrySetting(CaseJob):
    """The case has the plain call's lines, and names the setting to which the worker rewrites them."""

    special_inputs: bool = False
    wide: Case | None = None  # the same call on a very wide image
    watch_kernels: bool = False  # as in Probe
    step = "probe"


class Count(CaseJob):
    warm: bool = True
    step = "count"


class Time(CaseJob):
    step = "time"


class Attribute(CaseJob):
    step = "attribute"


class Propose(CaseJob):
    culprit: str
    step = "propose"


class Verify(CaseJob):
    rewrite: Rewrite
    small_cases: list[Case]
    timed_case: Case | None
    step = "verify"


class WriteTest(CaseJob):
    fault: Fault
    setting: TrySetting | None  # the job that showed it
    step = "propose"


class RunTest(CaseJob):
    test: RegressionTest
    step = "verify"


class ProposeRepairs(CaseJob):
    fault: Fault
    step = "propose"


class Recheck(Record):
    job: Probe | TrySetting
    had: list[str]  # the causes of its faults in the sweep


class VerifyPatch(CaseJob, kw_only=True):
    """A cause is a fault's kind and its culprit, with a space between."""

    rewrite: Rewrite
    kind: Kind
    cause: str  # the one to mend
    test: str | None
    small_cases: list[Case]  # to compare in many ways; empty if `Verify` has done that
    affected: list[Case]  # one for each op
    rechecks: list[Recheck]
    known: list[str]  # all causes in the sweep
    step = "verify"


class CallJob(Message):
    call: AtenCall
    replayed: Replayed
    folder: str  # with the recorded values


class Replay(CallJob):
    script: Case | None = None  # a reproducer to run, in place of the lines written from `call`


class TimeCall(CallJob):
    pass


class WriteCall(CallJob):
    """Write the call as a case that needs only torch."""

    before: tuple[AtenCall, ...] = ()


class Snapshot(Message):
    """Count and time a case. With a file, save its values and gradients there, or compare them."""

    case: Case
    save_to: str | None = None
    compare_with: str | None = None


class Forked(Message):
    """A worker's first message, if it is not the process that the parent started."""

    pid: int


class Ready(Message):
    device: str  # the one that `auto` chose
    library_root: str
    passed_over: dict[str, str]  # the devices that `auto` found unfit, each with its problem


class BrokenImport(Record):
    environment: Environment
    fault: Fault


class Unusable(Message):
    reason: str
    is_input_error: bool
    broken_import: BrokenImport | None = None


class Running(Message):
    """Sent before the work that it names, since a dying process sends nothing."""

    device_type: str
    kernel: str | None


class Trying(Message):
    """The lines of a setting that are about to run, for the reproducer if the process dies."""

    case: Case
    minor: str | None = None  # why a death would be only a line in the tracker


class Surveyed(Message):
    environment: Environment
    ops: list[Op]
    broken_modules: dict[str, str]


class ConditionsFound(Message):
    launch_cost: LaunchCost
    hazards: list[str]


class Compared(Record):
    is_same: bool
    largest: float | None  # absolute difference; None if the parts, shapes or places of NaN differ


class SnapshotTaken(Message):
    error: str | None = None
    is_unknown: bool = False  # the error says nothing about the code, as with a lack of memory
    seconds: dict[str, float] = {}  # the median of one call, by device type
    counts: Counts | None = None
    values: Compared | None = None  # with those in the other file
    gradients: Compared | None = None


class Measured(Message):
    measurement: Measurement
    device_is_healthy: bool
    request: int  # which of this worker's requests it answers, counting from 1


FixJob = Propose | Verify | WriteTest | RunTest | ProposeRepairs | VerifyPatch
Job = FindCalls | Probe | TrySetting | Count | Time | Attribute | FixJob | Replay | TimeCall | WriteCall
Request = Start | Survey | Conditions | Snapshot | Job
Reply = Forked | Ready | Unusable | Running | Trying | Surveyed | ConditionsFound | SnapshotTaken | Measured


def as_line(message: Message) -> bytes:
    return to_json(message) + b"\n"


def answer_to(job: Job) -> Measurement:
    """Return a passing measurement that names the job, and holds nothing yet."""
    if isinstance(job, FindCalls):
        return Measurement(op=job.op.name, step="catalog", outcome="pass")
    if isinstance(job, CallJob):
        return Measurement(op=job.call.kernel, step="replay", outcome="pass", replayed=job.replayed)
    return Measurement(op=job.case.op, step=job.step, outcome="pass", case=job.case)


def unknown(job: Job, code: Reason, detail: str = "") -> Measurement:
    return answer_to(job).as_unknown(Unknown(code, detail))
