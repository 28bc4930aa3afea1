"""A replayed call that failed or was slow, from its first sighting to the symptom that it proves."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from auditbot.engine.findings import Symptom
from auditbot.records.base import Record
from auditbot.records.calls import AtenCall, RecordedCall
from auditbot.records.cases import Case, Op, Placement
from auditbot.records.findings import Evidence, ShapeFigures, Sighting
from auditbot.records.kinds import Kind
from auditbot.records.measurements import Fault, Timing
from auditbot.records.replays import KERNEL_SUBJECT, Replayed, ReplayEvidence, Variant

_MAX_SUBJECTS = 20


@dataclass(frozen=True, slots=True)
class Trial:
    """A recorded call, or a variant of one."""

    recorded: RecordedCall
    variant: Variant
    call: AtenCall

    def job_fields(self, folder: Path, call: AtenCall | None = None) -> tuple[AtenCall, Replayed, str]:
        """Return the fields of a job for this trial, or for `call`, a shrunk form that is labelled so."""
        variant = Variant.SHRINKING if call else self.variant
        call = call or self.call
        return call, Replayed(self.recorded.signature, variant, call.shapes), str(folder)


@dataclass(frozen=True)
class Suspect:
    """A trial that failed or was slow once, and is not yet confirmed."""

    trial: Trial
    fault: Fault | None = None
    timing: Timing | None = None

    @property
    def cause(self) -> tuple[Kind, str]:
        return cause_of(self.fault, self.trial.call) if self.fault else ("slow-path", self.trial.call.kernel)


class Proof(Record):
    """A suspect that failed again, or was slow again, when a fresh process ran its reproducer."""

    suspect: Suspect
    call: AtenCall
    script: Case
    fault: Fault | None = None
    timing: Timing | None = None
    neighbour: AtenCall | None = None
    order_dependent: bool = False


def cause_of(fault: Fault, call: AtenCall) -> tuple[Kind, str]:
    # The kernel is named without its overload, as in a sweep, so that both give the same finding id.
    return fault.kind, (fault.aten_op or call.kernel).partition(".")[0]


def by_kernel(suspects: list[Suspect]) -> list[list[Suspect]]:
    """Group suspects by kernel and kind, each group with the best one to show first."""
    groups: dict[tuple[Kind, str], list[Suspect]] = {}
    for suspect in sorted(suspects, key=_fitness_to_show):
        groups.setdefault(suspect.cause, []).append(suspect)
    return [groups[cause] for cause in sorted(groups)]


def _fitness_to_show(suspect: Suspect) -> tuple[bool, bool, float, str, str]:
    trial = suspect.trial
    weight = -suspect.timing.ratio if suspect.timing else trial.call.elements
    is_made_up = trial.variant != Variant.AS_RECORDED
    return is_made_up, not trial.recorded.frames, weight, trial.recorded.signature, trial.variant


def as_symptoms(proof: Proof, suspects: Sequence[Suspect], ops: Sequence[Op]) -> list[Symptom]:
    """Return a confirmed cause as each op shows it, with the proof first."""
    (kind, kernel), trial = proof.suspect.cause, proof.suspect.trial
    names = {op.definition: op.name for op in ops}
    frame = trial.recorded.frames[-1] if trial.recorded.frames else None
    figures = ShapeFigures(proof.call.shapes, timing=proof.timing, first_timing=proof.suspect.timing)
    evidence = Evidence(
        op=_subject(trial, names),
        placement=Placement.KERNEL,
        shape=proof.call.shapes,
        fault=replace(proof.fault, aten_op=kernel, in_kernel=True) if proof.fault else None,
        figures=(figures,) if proof.timing else (),
        replay=ReplayEvidence(
            variant=trial.variant,
            test=trial.recorded.test,
            frame=frame,
            backward=trial.recorded.backward,
            recorded=trial.recorded.call.describe(),
            smallest=proof.call.describe(),
            neighbour=proof.neighbour.describe() if proof.neighbour else None,
            order_dependent=proof.order_dependent,
            signatures=len({suspect.trial.recorded.signature for suspect in suspects}),
        ),
    )
    # One sighting for each op is enough to tell later that it passes. More would bloat the marker.
    shown_by: dict[str, Trial] = {}
    for suspect in (proof.suspect, *suspects):
        shown_by.setdefault(_subject(suspect.trial, names), suspect.trial)
    return [
        Symptom(
            kind=kind,
            owner="torch",
            culprit=kernel,
            location=frame.location if frame else None,
            aten_op=kernel,
            case=proof.script,
            evidence=replace(evidence, op=op),
            sightings=(Sighting(op, "replay", seen.variant, seen.call.shapes),),
            rests_on_timing=proof.timing is not None,
        )
        for op, seen in list(shown_by.items())[:_MAX_SUBJECTS]
    ]


def _subject(trial: Trial, names: dict[str, str]) -> str:
    """Return the public op that made a call. Failing that, the kernel is the public name."""
    for frame in trial.recorded.frames:
        module, _, qualified = frame.function.partition(":")
        if name := names.get(f"{module}:{qualified.partition('.')[0]}"):
            return name
    return KERNEL_SUBJECT + trial.call.name
