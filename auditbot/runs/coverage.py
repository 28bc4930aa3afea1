"""Whether a sweep proves that a finding is gone. What did not run proves nothing."""

from collections import defaultdict

from auditbot.records.base import Kind
from auditbot.records.findings import Sighting
from auditbot.records.measurements import Measurement, Step
from auditbot.records.reasons import Reason
from auditbot.records.replays import KERNEL_SUBJECT
from auditbot.records.runs import Sweep
from auditbot.records.state import LaneHistory
from auditbot.runs.ranking import SPEED_KINDS

# Where a kind shows, for a subject that came with no sighting.
_STEP_BY_KIND: dict[Kind, Step] = {"launch-bound": "count", "slow-path": "time", "inefficient": "time"}


class Coverage:
    def __init__(self, sweep: Sweep) -> None:
        self._public = sweep.run.public_ops
        # Ops of such a subpackage may be missing from the public ones, and still be in the library.
        self._unseen = tuple(".".join(module.split(".")[:2]) for module in sweep.run.broken_modules)
        self._found = {(finding.kind, op) for finding in sweep.findings for op in finding.subjects}
        self._by_op: dict[str, list[Measurement]] = defaultdict(list)
        self._replayed: dict[tuple[str, str], list[Measurement]] = defaultdict(list)
        for measurement in sweep.measurements:
            if call := measurement.replayed:
                self._replayed[call.variant, call.shapes].append(measurement)
            elif not measurement.is_unknown_for(Reason.NEVER_ON_DEVICE):
                self._by_op[measurement.op].append(measurement)
        self._by_last_name: dict[str, list[str]] = defaultdict(list)
        for op in self._public:
            self._by_last_name[op.rpartition(".")[2]].append(op)

    def is_removed(self, op: str) -> bool:
        can_tell = bool(self._public) and not op.startswith((KERNEL_SUBJECT, *self._unseen))
        return can_tell and self._name_now(op) not in self._public

    def passes(self, kind: Kind, lane: LaneHistory) -> bool:
        return not all(map(self.is_removed, lane.subjects)) and not self.in_doubt(kind, lane)

    def in_doubt(self, kind: Kind, lane: LaneHistory) -> list[str]:
        """Return the subjects that keep a finding from passing."""
        return [op for op in lane.subjects if not self.is_removed(op) and not self._clears(kind, op, lane)]

    def left_out(self, op: str) -> bool:
        return not self.is_removed(op) and not self._by_op[self._name_now(op)]

    def _clears(self, kind: Kind, op: str, lane: LaneHistory) -> bool:
        """Return whether one subject ran as it did when it showed the finding, and did not show it."""
        name = self._name_now(op)
        sightings = [sighting for sighting in lane.sightings if sighting.op == op]
        # A replay ran the kernel alone, so what else is wrong with the op that called it does not count.
        if (kind, name) in self._found and {sighting.step for sighting in sightings} != {"replay"}:
            return False
        if sightings:
            return all(self.ran_clean(kind, sighting) for sighting in sightings)
        step = _STEP_BY_KIND.get(kind, "probe")
        return self._are_clean(kind, [m for m in self._by_op[name] if m.step == step])

    def ran_clean(self, kind: Kind, sighting: Sighting) -> bool:
        if sighting.step == "replay":
            replayed = self._replayed[sighting.placement, sighting.shape]
            if kind in SPEED_KINDS:
                timings = [m.timing for m in replayed if m.timing]
                return bool(timings) and all(timing.verdict == "not slower" for timing in timings)
            return self._are_clean(kind, [m for m in replayed if not m.is_unknown_for(Reason.FAILS_ON_CPU)])
        wanted = (sighting.step, sighting.placement, sighting.shape)
        of_op = self._by_op[self._name_now(sighting.op)]
        return self._are_clean(
            kind, [m for m in of_op if m.case and (m.step, m.case.placement, m.case.shape) == wanted]
        )

    def _are_clean(self, kind: Kind, measurements: list[Measurement]) -> bool:
        if not measurements or any(m.outcome == "unknown" for m in measurements):
            return False
        # A fault of another kind masks this one, unless the call went on through the CPU.
        if any(fault.kind == kind or not fault.fallback for m in measurements for fault in m.faults):
            return False
        if kind == "wrong-result":
            return any(m.values_checked for m in measurements)
        return kind not in SPEED_KINDS or not self._speed_is_in_doubt(measurements[0])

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
