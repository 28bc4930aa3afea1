"""What the parent and a worker say to each other, as lines of JSON on a socket."""

import msgspec

from auditbot.config import Config
from auditbot.records.base import Record
from auditbot.records.cases import Case, Op
from auditbot.records.measurements import Measurement, Step
from auditbot.records.runs import Environment, LaunchCost

# Starts the line that a worker prints of a device that is present but does not work.
PASSED_OVER = "Passed over "


class Message(Record, tag=True):
    pass


class Start(Message):
    config: Config


class Survey(Message):
    """Describe the environment, and list the public ops."""


class Conditions(Message):
    """Measure the launch cost, and look for what would spoil a timing."""


class FindCalls(Message):
    op: Op


class Probe(Message):
    case: Case
    seeds: int
    watch_kernels: bool = False


class Count(Message):
    case: Case


class Time(Message):
    case: Case


class Ready(Message):
    device: str  # the one that `auto` chose
    device_type: str
    library_root: str


class Unusable(Message):
    reason: str
    is_input_error: bool


class Running(Message):
    """Sent before the work that it names, since a dying process sends nothing."""

    device_type: str
    kernel: str | None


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


Job = FindCalls | Probe | Count | Time
Request = Start | Survey | Conditions | Job
Reply = Ready | Unusable | Running | Surveyed | ConditionsFound | Measured


def as_line(message: Message) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def unknown(job: Job, reason: str) -> Measurement:
    if isinstance(job, FindCalls):
        return Measurement(op=job.op.name, step="catalog", outcome="unknown", reason=reason)
    step: Step = "probe" if isinstance(job, Probe) else "count" if isinstance(job, Count) else "time"
    return Measurement(op=job.case.op, step=step, outcome="unknown", reason=reason, case=job.case)
