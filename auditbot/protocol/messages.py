"""What the parent and a worker say to each other, as lines of JSON on a socket."""

from typing import ClassVar, Literal

from auditbot.config import Config
from auditbot.records.base import Record, Step, to_json
from auditbot.records.cases import Case, Op
from auditbot.records.explanations import RegressionTest, Traced
from auditbot.records.findings import Finding
from auditbot.records.measurements import Fault, Measurement
from auditbot.records.replays import AtenCall, Replayed
from auditbot.records.runs import Environment, LaunchCost
from auditbot.records.verdicts import Reason, Unknown


class Message(Record, tag=True):
    """A line on the socket. Its class name says what it is."""


class Start(Message):
    config: Config
    for_timing: bool
    preloads: bool  # Import torch._dynamo before forking, so that no later worker has to.
    prefix: str | None = None  # as in `Source`
    edited: dict[str, str] = {}  # as in `Source`. With any, each worker imports the library itself.


class Survey(Message):
    """Describe the environment, and list the public ops."""


class Conditions(Message):
    """Measure the launch cost, and look for what would spoil a timing."""


class FindCalls(Message):
    op: Op
    recorded: tuple[str, ...] = ()  # drafts from `--calls-from`, as JSON


class CaseJob(Message):
    case: Case
    step: ClassVar[Step]


class Probe(CaseJob):
    seeds: int
    watch_kernels: bool = False  # Announce each kernel, so that the parent knows in which one it died.
    step = "probe"


class TrySetting(CaseJob):
    """The case has the plain call's lines, and names the setting to which the worker rewrites them."""

    special_inputs: bool = False
    wide: Case | None = None  # the same call on a very wide image
    large: Case | None = None  # and on a thin strip, or on thousands of items
    every_input: bool = False  # Skip none as harmless: one of them once showed a finding.
    watch_kernels: bool = False  # as in Probe
    fatal: Case | None = None  # lines that have killed a process on the device. Only the CPU runs them.
    step = "probe"


class Count(CaseJob):
    warm: bool = True
    step = "count"


class Time(CaseJob):
    step = "time"


class Attribute(CaseJob):
    step = "attribute"


class WriteTest(CaseJob):
    fault: Fault
    setting: TrySetting | None  # the job that showed it
    step = "propose"


class RunTest(CaseJob):
    test: RegressionTest
    step = "verify"


class Script(CaseJob):
    """Compile a function of the library with TorchScript, which is otherwise off in a worker."""

    function: str
    step = "verify"


class Propose(CaseJob):
    culprit: str
    fault: Fault | None  # None for a finding about speed
    step = "propose"


class Compare(CaseJob):
    """Save a case's values and gradients in a folder. On the edited side, compare with those there."""

    seed: int = 0
    change: str = ""  # an expression of `{0}`, which replaces each input that is shaped like the image
    dtype: str = "float32"
    # What an edit may change. With "casts", a result may follow `dtype`. With "fixes", a NaN may become a
    # number, and what was wrong on the device is not compared there.
    allows: Literal["nothing", "casts", "fixes"] = "nothing"
    device_type: str = "cpu"
    folder: str = ""
    is_edited: bool = False
    runs_twice: bool = False  # before the edit, to learn which parts differ by themselves
    step = "verify"


class CallJob(Message):
    call: AtenCall
    replayed: Replayed
    folder: str  # with the recorded values


class Replay(CallJob):
    script: Case | None = None  # a reproducer to run, in place of the lines written from `call`


class TimeCall(CallJob):
    """Time the call on the CPU and on the device."""


class WriteCall(CallJob):
    """Write the call as a case that needs only torch."""

    before: tuple[AtenCall, ...] = ()


class Forked(Message):
    """A worker's first message, if it is not the process that the parent started."""

    pid: int


class Ready(Message):
    device: str  # the one that `auto` chose
    library_root: str
    prefix: str
    passed_over: dict[str, str]  # the devices that `auto` found unfit, each with its problem
    is_virtual: bool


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
    minor: str | None = None  # why a death would be a minor finding


class Surveyed(Message):
    environment: Environment
    ops: list[Op]
    broken_modules: dict[str, str]


class ConditionsFound(Message):
    launch_cost: LaunchCost
    hazards: list[str]


class Measured(Message):
    measurement: Measurement
    device_is_healthy: bool
    request: int  # which of this worker's requests it answers, counting from 1


class TraceRequest(Record):
    config: Config
    target: str  # a script or a module
    is_module: bool
    arguments: tuple[str, ...]


# "stopped" is at an error of the device's that could not be mended, and "failed" at the program's own.
Ending = Literal["finished", "stopped", "failed", "not-emulated", "died", "interrupted", "refused"]


class TraceResult(Record, kw_only=True):
    ending: Ending
    device: str = ""
    predicted: bool = False
    findings: tuple[Finding, ...] = ()
    lines: tuple[Traced, ...] = ()  # the costliest
    total: Traced | None = None  # None if nothing ran on the device
    refusal: str = ""  # why the program did not start
    exit_status: int = 0  # of that refusal


_PatchJob = WriteTest | RunTest | Script | Propose | Compare
Job = FindCalls | Probe | TrySetting | Count | Time | Attribute | _PatchJob | Replay | TimeCall | WriteCall
Request = Start | Survey | Conditions | Job
Reply = Forked | Ready | Unusable | Running | Trying | Surveyed | ConditionsFound | Measured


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
