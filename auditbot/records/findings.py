"""One cause, with the ops that it affects and the evidence for it."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from msgspec import field
from msgspec.structs import replace

from auditbot.records.base import FORMAT, DeviceType, Owner, Record, Step
from auditbot.records.cases import FAMILIES, NO_CALL, CallId, Case, Setting
from auditbot.records.explanations import (
    Attribution,
    KernelTime,
    RegressionTest,
    Stray,
    Suspect,
    Traced,
    Upload,
    VerifiedPatch,
    Waste,
)
from auditbot.records.kinds import Kind
from auditbot.records.measurements import Counts, Fault, Repeats, Timing
from auditbot.records.replays import ReplayEvidence


class Sighting(Record, order=True, omit_defaults=True):
    """A measurement that showed a finding. The finding passes only when these run clean.

    Issues store it. In a replay, `placement` holds the variant and `shape` the call's shapes.
    """

    op: str
    step: Step
    placement: str
    shape: str
    setting: Setting = Setting.PLAIN
    call: CallId = NO_CALL  # empty in a replay, and in what the first release stored
    family: str = ""  # that of the finding; see `Cause`
    inputs: str = ""  # in a setting, the input that showed it; empty in what earlier releases stored

    @classmethod
    def of(cls, case: Case, step: Step, family: str = "", inputs: str = "") -> "Sighting":
        return cls(case.op, step, case.placement, case.shape, case.setting, case.call_id, family, inputs)

    @property
    def any_call(self) -> "Sighting":
        return replace(self, call=NO_CALL, inputs="")


class ShapeFigures(Record):
    shape: str
    counts: Counts | None = None
    timing: Timing | None = None  # from the fresh process that confirmed it
    first_timing: Timing | None = None  # from the sweep's long-lived worker
    attribution: Attribution | None = None
    inputs: str | None = None  # for a kernel alone, the lines that make its arguments


class Growth(Record):
    what: str  # "launches" or "syncs"
    small_shape: str
    small: int
    large_shape: str
    large: int


class Evidence(Record, kw_only=True):
    """What was seen of the op that the reproducer calls."""

    op: str
    placement: str
    shape: str
    fault: Fault | None = None  # for the kinds that are errors or wrong values
    figures: tuple[ShapeFigures, ...] = ()  # for the kinds about speed, smallest shape first
    growth: Growth | None = None
    kernel: KernelTime | None = None  # the one that holds most of a slow path's time
    waste: Waste | None = None
    upload: Upload | None = None
    suspect: Suspect | None = None
    repeats: Repeats | None = None
    imported: str | None = None  # for a library that cannot be imported, the versions in which it could
    fixes: tuple[VerifiedPatch, ...] = ()  # best first
    stray: Stray | None = None
    test: RegressionTest | None = None
    replay: ReplayEvidence | None = None
    traced: Traced | None = None


class Bisected(Record, kw_only=True, omit_defaults=True):
    """The change with which a finding appeared, by a bisection. Issues store it."""

    op: str  # whose call ran at each step
    over: Literal["commits", "torch"]
    last_good: str  # a whole commit hash, or a torch version; first_bad likewise
    first_bad: str
    exact: bool  # False if steps between the two were not judged
    predicted: bool = False
    subject: str = ""  # of the commit `first_bad`
    torch_commits: tuple[str, str] | None = None  # those of the two versions


class Finding(Record, kw_only=True):
    id: str
    kind: Kind
    owner: Owner
    device: DeviceType
    subjects: tuple[str, ...]
    aten_op: str | None = None
    location: str | None = None
    error: str | None = None
    predicted: bool = False
    repro: str | None = None
    # A file given to --findings may lack all that follows.
    culprit: str | None = None  # "module:Class.method", or the kernel for torch
    aliases: tuple[str, ...] = ()  # other public names of the subjects
    settings: tuple[Setting, ...] = ()  # those that showed it; empty for the plain call
    audited: datetime | None = None  # the date of the audited code
    minor: bool = field(default=False, name="tracker_only")  # it merits a line in the tracker, and no issue
    rests_on_timing: bool = False  # without the times it would be no finding, or minor
    sightings: tuple[Sighting, ...] = ()
    evidence: Evidence | None = None
    cause: Bisected | None = None  # only the Action's sweep bisects

    @property
    def family(self) -> str:
        """Return what its id holds beside the kind and the culprit. A file of findings has only settings."""
        of_settings = (FAMILIES.get(setting, "") for setting in self.settings)
        return next((sighting.family for sighting in self.sightings), next(of_settings, ""))

    @property
    def fault(self) -> Fault | None:
        return self.evidence.fault if self.evidence else None

    @property
    def merits_issue(self) -> bool:
        return self.owner == "library" and not self.minor


def joined(parts: Sequence[Finding]) -> Finding:
    """Return the first finding, with the ops and the sightings of them all."""
    return replace(
        parts[0],
        subjects=tuple(sorted({op for part in parts for op in part.subjects})),
        aliases=tuple(sorted({alias for part in parts for alias in part.aliases})),
        sightings=tuple(sorted({sighting for part in parts for sighting in part.sightings})),
        settings=tuple(dict.fromkeys(setting for part in parts for setting in part.settings)),
        cause=next((part.cause for part in parts if part.cause), None),
    )


class Group(Finding, kw_only=True):
    """Findings that one change mends, with the evidence of the first. Only triage makes one."""

    members: tuple[Finding, ...]


def member_ids(finding: Finding) -> tuple[str, ...]:
    return tuple(sorted(member.id for member in finding.members)) if isinstance(finding, Group) else ()


class FindingsFile(Record, kw_only=True):
    format: int = FORMAT
    findings: tuple[Finding, ...]
