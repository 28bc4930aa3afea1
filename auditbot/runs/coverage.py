"""Whether a sweep proves that a finding is gone. What did not run proves nothing."""

from collections import defaultdict

from msgspec.structs import replace

from auditbot.records.cases import CallId, Placement, Setting, Shape
from auditbot.records.findings import Sighting
from auditbot.records.kinds import KINDS, Kind
from auditbot.records.measurements import Measurement, calls_of
from auditbot.records.reasons import Reason
from auditbot.records.replays import KERNEL_SUBJECT
from auditbot.records.runs import Sweep
from auditbot.records.state import LaneHistory


class Coverage:
    def __init__(self, sweep: Sweep) -> None:
        self._public, self._library = sweep.run.public_ops, sweep.run.environment.library
        # Ops of such a subpackage may be missing from the public ones, and still be in the library.
        self._unseen = tuple(".".join(module.split(".")[:2]) for module in sweep.run.broken_modules)
        self._found = {(f.kind, f.family, op) for f in sweep.findings for op in f.subjects}
        self._by_op: dict[str, list[Measurement]] = defaultdict(list)
        self._replayed: dict[tuple[str, str], list[Measurement]] = defaultdict(list)
        for measurement in sweep.measurements:
            if call := measurement.replayed:
                self._replayed[call.variant, call.shapes].append(measurement)
            elif measurement.code != Reason.NEVER_ON_DEVICE:
                self._by_op[measurement.op].append(measurement)
        self._by_last_name: dict[str, list[str]] = defaultdict(list)
        for op in self._public:
            self._by_last_name[op.rpartition(".")[2]].append(op)

    def is_removed(self, op: str) -> bool:
        can_tell = (
            bool(self._public) and op != self._library and not op.startswith((KERNEL_SUBJECT, *self._unseen))
        )
        return can_tell and self._name_now(op) not in self._public

    def passes(self, kind: Kind, lane: LaneHistory) -> bool:
        return not all(map(self.is_removed, lane.subjects)) and not self.in_doubt(kind, lane)

    def in_doubt(self, kind: Kind, lane: LaneHistory) -> list[str]:
        """Return the subjects that keep a finding from passing."""
        return [op for op in lane.subjects if not self.is_removed(op) and not self._clears(kind, op, lane)]

    def left_out(self, op: str) -> bool:
        return op != self._library and not self.is_removed(op) and not self._by_op[self._name_now(op)]

    def _clears(self, kind: Kind, op: str, lane: LaneHistory) -> bool:
        """Return whether one subject ran as it did when it showed the finding, and did not show it."""
        if op == self._library:  # It could not be imported.
            return bool(self._public)
        name = self._name_now(op)
        sightings = [sighting for sighting in lane.sightings if sighting.op == op]
        # A replay ran the kernel alone, so what else is wrong with the op that called it does not count.
        family = next((sighting.family for sighting in lane.sightings), "")
        if (kind, family, name) in self._found and {sighting.step for sighting in sightings} != {"replay"}:
            return False
        if sightings:
            return all(self.ran_clean(kind, sighting) for sighting in sightings)
        step = KINDS[kind].step
        return self._are_clean(kind, [m for m in self._of_setting(name, Setting.PLAIN) if m.step == step])

    def ran_clean(self, kind: Kind, sighting: Sighting) -> bool:
        if sighting.step == "replay":
            replayed = self._replayed[sighting.placement, sighting.shape]
            if KINDS[kind].is_speed:
                timings = [m.timing for m in replayed if m.timing]
                return bool(timings) and all(timing.verdict == "not slower" for timing in timings)
            return self._are_clean(kind, [m for m in replayed if m.code != Reason.FAILS_ON_CPU])
        repeats = self.repeats_of(sighting)
        if not sighting.family.endswith("minor"):  # What is left of it may be only a line in the tracker.
            repeats = [replace(m, faults=tuple(f for f in m.faults if not f.minor)) for m in repeats]
        return self._are_clean(kind, repeats)

    def repeats_of(self, sighting: Sighting) -> list[Measurement]:
        """Return the measurements that ran a sighting's case again, or else its nearest equivalent."""
        measured = self._by_op[self._name_now(sighting.op)]
        of_calls = _of_the_same_call(
            sighting.call, self._of_setting(self._name_now(sighting.op), sighting.setting)
        )
        if not sighting.call.source:  # The first release made no such calls, so they cannot speak for it.
            newer = [n for n, call in enumerate(calls_of(measured)) if call.origin in ("option", "method")]
            of_calls = [m for m in of_calls if m.case and m.case.call not in newer]
        numbers = {m.case.call for m in of_calls if m.case}
        calls = [call for number, call in enumerate(calls_of(measured)) if number in numbers]
        # What the catalog no longer offers for these calls is replaced by all that it does offer.
        any_shape = bool(calls) and not any(sighting.shape in (Shape.BASE, *call.shapes) for call in calls)
        is_withdrawn = bool(calls) and not any(sighting.placement in call.builds for call in calls)
        # Larger shapes and settings run in one placement only: the first that works, which a fix can change.
        has_one_placement = (sighting.shape, sighting.setting) != (Shape.BASE, Setting.PLAIN)
        any_placement = has_one_placement or (is_withdrawn and bool(sighting.call.source))
        here = [
            m
            for m in of_calls
            if m.case and m.case.placement != Placement.KERNEL
            if any_placement or m.case.placement == sighting.placement
            if any_shape or m.case.shape == sighting.shape
        ]
        # On the emulator, a large shape is probed only if it cannot be counted.
        is_large_probe = sighting.step == "probe" and sighting.shape != Shape.BASE
        steps = (sighting.step, "count") if is_large_probe else (sighting.step,)
        return next(filter(None, ([m for m in here if m.step == step] for step in steps)), [])

    def _of_setting(self, op: str, setting: Setting) -> list[Measurement]:
        return [m for m in self._by_op[op] if m.case and m.case.setting == setting]

    def _are_clean(self, kind: Kind, measurements: list[Measurement]) -> bool:
        if not measurements or not all(m.ran_to_its_end for m in measurements):
            return False
        if any(fault.kind == kind for m in measurements for fault in m.faults):
            return False
        if kind == "wrong-result":
            return all(m.values_checked for m in measurements)
        return not KINDS[kind].is_speed or not self._speed_is_in_doubt(measurements[0])

    def _speed_is_in_doubt(self, sample: Measurement) -> bool:
        return any(
            (m.confirms and m.step == sample.step and m.outcome == "unknown")
            or (m.timing is not None and m.timing.verdict == "unclear")
            for m in self._by_op[sample.op]
        )

    def _name_now(self, op: str) -> str:
        """Follow an op that moved to another module, so that it is not taken for removed."""
        namesakes = self._by_last_name[op.rpartition(".")[2]]
        return namesakes[0] if len(namesakes) == 1 else op


def _of_the_same_call(wanted: CallId, measurements: list[Measurement]) -> list[Measurement]:
    """Return the measurements of that call, or if it is not offered, of the calls with its outline."""
    if not wanted.source:  # The first release did not store the call, so all of them must be clean.
        return measurements
    same = [m for m in measurements if m.case and m.case.call_id.source == wanted.source]
    if same and all(m.code == Reason.FAILS_ON_CPU for m in same):
        # The library no longer accepts that call on any device, so the op's other calls decide.
        return [m for m in measurements if m.code != Reason.FAILS_ON_CPU]
    return same or [m for m in measurements if m.case and m.case.call_id.outline == wanted.outline != ""]
