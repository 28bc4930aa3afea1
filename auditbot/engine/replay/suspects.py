"""A call that showed something, on its way to becoming a finding."""

from dataclasses import dataclass
from pathlib import Path

from auditbot.records.base import Kind
from auditbot.records.calls import AS_RECORDED, AtenCall, RecordedCall
from auditbot.records.cases import Case
from auditbot.records.measurements import Fault, Timing
from auditbot.records.replays import Replayed


@dataclass(frozen=True, slots=True)
class Trial:
    """A recorded call, or a variant of one."""

    recorded: RecordedCall
    variant: str
    call: AtenCall

    def job_fields(self, folder: Path, call: AtenCall | None = None) -> tuple[AtenCall, Replayed, str]:
        """A call that is given is a step of shrinking, which must not count as the trial itself."""
        variant = "shrinking" if call else self.variant
        call = call or self.call
        return call, Replayed(self.recorded.signature, variant, call.shapes), str(folder)


@dataclass(frozen=True)
class Suspect:
    trial: Trial
    fault: Fault | None = None
    timing: Timing | None = None

    @property
    def cause(self) -> tuple[Kind, str]:
        return cause_of(self.fault, self.trial.call) if self.fault else ("slow-path", self.trial.call.kernel)


@dataclass(frozen=True)
class Proof:
    """What a fresh process showed, from the lines that the reproducer has."""

    suspect: Suspect
    call: AtenCall
    script: Case
    fault: Fault | None = None
    timing: Timing | None = None
    neighbour: AtenCall | None = None
    order_dependent: bool = False


def cause_of(fault: Fault, call: AtenCall) -> tuple[Kind, str]:
    # Without its overload, as in a sweep, so that both give one finding.
    return fault.kind, (fault.aten_op or call.kernel).partition(".")[0]


def by_cause(suspects: list[Suspect]) -> list[list[Suspect]]:
    """Group suspects by kernel and kind, each group with the best one to show first."""
    groups: dict[tuple[Kind, str], list[Suspect]] = {}
    for suspect in sorted(suspects, key=_fitness_to_show):
        groups.setdefault(suspect.cause, []).append(suspect)
    return [groups[cause] for cause in sorted(groups)]


def _fitness_to_show(suspect: Suspect) -> tuple[bool, bool, float, str, str]:
    trial = suspect.trial
    weight = -suspect.timing.ratio if suspect.timing else trial.call.elements
    return (
        trial.variant != AS_RECORDED,
        not trial.recorded.frames,
        weight,
        trial.recorded.signature,
        trial.variant,
    )
