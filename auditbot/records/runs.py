"""A sweep as a whole: `run.json`."""

from datetime import datetime

from auditbot.records.base import FORMAT, DeviceType, Record
from auditbot.records.findings import Finding
from auditbot.records.measurements import Measurement
from auditbot.records.replays import ReplayTotals

# Why a shard skips an op. When shards are merged, any other reason wins over this one.
IN_ANOTHER_SHARD = "in another shard"
# Why a module was not imported, after the number of a line.
LIKE_A_SCRIPT = "looks like a script's. If it is no script, give it `__all__`"

# By subpackage and setting: how many ops fail, and how many were tried.
SettingsTable = dict[str, dict[str, tuple[int, int]]]


class LaunchCost(Record):
    """Seconds for one tiny kernel."""

    with_sync: float
    in_chain: float  # each, in a chain of 100 with one sync
    cpu: float


class Environment(Record, kw_only=True):
    library: str
    library_version: str
    commit: str | None = None  # if the library is a git checkout
    commit_date: datetime | None = None
    torch_version: str
    torch_git_version: str | None = None  # the commit that was built; a nightly's is not on main
    python_version: str
    platform: str
    device: str  # as given to --device: "mps", "cuda", "emulated-mps"
    device_type: DeviceType
    chip: str
    predicted: bool  # the device is emulated
    virtual: bool = False  # a virtual GPU, whose times and crashes mean little
    timed: bool  # the device's times are worth measuring
    cpu_threads: int  # of the CPU's side of a timing
    flags: dict[str, str] = {}  # precision settings, and the variables that workers had
    machine: dict[str, str] = {}  # raw answers about the model, power and heat


class Options(Record, kw_only=True):
    """What decides the content of a sweep. --resume needs the same."""

    select: tuple[str, ...] = ()  # in a replay, pytest's arguments
    shard: tuple[int, int] | None = None  # I of N, from 1
    settings: tuple[str, ...] = ()  # empty for all of them
    timeout_s: float
    config_digest: str


class OpTotals(Record):
    public: int
    exercised: int
    scaled: int
    # Of the ops that the sweep took on, those that its budget left unchecked in some setting, or untimed.
    unchecked: int = 0
    untimed: int = 0


class Run(Record, kw_only=True):
    format: int = FORMAT
    # A digest of auditbot's own source. Empty in the runs of the first two releases.
    written_by: str = ""
    id: str  # shared by the shards of one sweep
    started: datetime
    finished: datetime | None = None  # None while it runs, and after an interruption
    environment: Environment
    options: Options
    launch_cost: LaunchCost | None = None
    ops: OpTotals
    exercised: tuple[str, ...] = ()
    skipped: dict[str, str] = {}  # every other public op, with the reason
    broken_modules: dict[str, str] = {}  # with the error of importing each; their ops are not listed
    stage_seconds: dict[str, float] = {}
    peak_worker_bytes: int = 0
    notes: tuple[str, ...] = ()  # what limits this run, such as a spent budget
    replay: ReplayTotals | None = None  # only in a replay, which lists no ops

    @property
    def public_ops(self) -> set[str]:
        return {*self.exercised, *self.skipped}


class Sweep(Record):
    """A finished run, as read from its folder."""

    run: Run
    measurements: tuple[Measurement, ...]
    findings: tuple[Finding, ...]
