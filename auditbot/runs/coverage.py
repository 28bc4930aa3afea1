"""Finds the measurements in which a sweep ran a finding's cases again. `verdict_on` judges them."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from auditbot.records.cases import FAMILIES, CallId, Placement, Setting, Shape
from auditbot.records.causes import Cause, name_now, verdict_on, why_not_removed
from auditbot.records.findings import Sighting
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import Measurement, calls_of
from auditbot.records.replays import KERNEL_SUBJECT
from auditbot.records.runs import Sweep
from auditbot.records.state import LaneHistory
from auditbot.records.verdicts import FAIL, PASS, Reason, Verdict, worst


class Coverage:
    def __init__(self, sweep: Sweep) -> None:
        self._public = dict.fromkeys(sweep.run.public_ops, ())
        self._library = sweep.run.environment.library
        self._broken_modules = sweep.run.broken_modules
        self._found: dict[str, list[Cause]] = defaultdict(list)
        for finding in sweep.findings:
            for op in finding.subjects:
                self._found[op].append(Cause.of_finding(finding))
        self._by_op: dict[str, list[Measurement]] = defaultdict(list)
        self._replayed: dict[tuple[str, str], list[Measurement]] = defaultdict(list)
        by_key = {measurement.key: measurement for measurement in sweep.measurements}
        for measurement in sweep.measurements:
            if measurement.same_as and (twin := by_key.get(measurement.same_as)):
                measurement = replace(twin, op=measurement.op, case=measurement.case)
            if call := measurement.replayed:
                self._replayed[call.variant, call.shapes].append(measurement)
            elif measurement.code != Reason.NEVER_ON_DEVICE:
                self._by_op[measurement.op].append(measurement)

    def is_removed(self, op: str) -> bool:
        if not self._public or op == self._library or op.startswith(KERNEL_SUBJECT):
            return False
        return op not in self._public and not why_not_removed(op, self._public, self._broken_modules)

    def left_out(self, op: str) -> bool:
        return op != self._library and not self.is_removed(op) and not self._by_op[self._name_now(op)]

    def passes(self, cause: Cause, lane: LaneHistory) -> bool:
        return not all(map(self.is_removed, lane.subjects)) and not self.in_doubt(cause, lane)

    def in_doubt(self, cause: Cause, lane: LaneHistory) -> list[str]:
        """Return the subjects that keep a finding from passing."""
        present = (op for op in lane.subjects if not self.is_removed(op))
        return [op for op in present if self.verdict_for(cause, op, lane.sightings) != PASS]

    def verdict_for(self, cause: Cause, op: str, sightings: Iterable[Sighting]) -> Verdict:
        """Judge one subject of a finding, in all the cases in which it showed it."""
        if op == self._library:  # It could not be imported.
            return PASS if self._public else FAIL
        name = self._name_now(op)
        if own := [sighting for sighting in sightings if sighting.op == op]:
            return worst(self.verdict_at(cause, sighting, self._found[name]) for sighting in own)
        # A file of findings names no cases, so all those of the finding's family must pass.
        settings = [each for each in FAMILIES if FAMILIES[each] == cause.family] or [Setting.PLAIN]
        runs = [[m for m in self._of_setting(name, s) if m.step == KINDS[cause.kind].step] for s in settings]
        repeats = [m for each in runs for m in each if m.code != Reason.NOT_APPLICABLE] if all(runs) else []
        return self._verdict(_anywhere(cause, cause.family), repeats, self._found[name])

    def verdict_at(self, cause: Cause, sighting: Sighting, shown: Iterable[Cause] = ()) -> Verdict:
        """Judge one case."""
        cause = _anywhere(cause, sighting.family)
        if sighting.step != "replay":
            return self._verdict(cause, self._repeats_of(sighting), shown, sighting.inputs)
        # A replay ran the kernel alone, so what else is wrong with the op that called it does not count.
        replayed = self._replayed[sighting.placement, sighting.shape]
        if not KINDS[cause.kind].is_speed:
            return verdict_on(cause, [m for m in replayed if m.code != Reason.FAILS_ON_CPU])
        is_slower = any(m.timing and m.timing.verdict == "slower" for m in replayed)
        return FAIL if is_slower else verdict_on(cause, [m for m in replayed if m.timing])

    def _verdict(
        self, cause: Cause, repeats: list[Measurement], shown: Iterable[Cause], inputs: str = ""
    ) -> Verdict:
        # A finding of torch's is still there if the library's twin of it is, and the other way round.
        shown = [dataclasses.replace(other, owner="library") for other in shown]
        if KINDS[cause.kind].is_speed and repeats:  # It is judged over all of the op's shapes.
            step, measured = repeats[0].step, self._by_op[repeats[0].op]
            losing = {m.case for m in repeats if m.timing and m.timing.verdict == "slower"}
            repeats = [*repeats, *(m for m in measured if m.timing or (m.confirms and m.step == step))]
            # A loss becomes a finding only once its time is attributed to kernels.
            repeats += [m for m in measured if m.step == "attribute" and m.case in losing]
        return verdict_on(cause, repeats, inputs=inputs, shown=shown)

    def _repeats_of(self, sighting: Sighting) -> list[Measurement]:
        """Return the measurements that ran a sighting's case again, or else its nearest equivalent."""
        op = self._name_now(sighting.op)
        offered = list(enumerate(calls_of(self._by_op[op])))
        of_calls = _of_the_same_call(sighting.call, self._of_setting(op, sighting.setting))
        if not sighting.call.source:  # The first release made no such calls, so they cannot speak for it.
            newer = [n for n, call in offered if call.origin in ("option", "method")]
            of_calls = [m for m in of_calls if m.case and m.case.call not in newer]
        numbers = {m.case.call for m in of_calls if m.case}
        calls = [call for number, call in offered if number in numbers]
        # What the catalog no longer offers for these calls is replaced by all that it does offer.
        any_shape = bool(calls) and not any(sighting.shape in (Shape.BASE, *call.shapes) for call in calls)
        is_dropped = bool(calls) and not any(sighting.placement in call.builds for call in calls)
        # Larger shapes and settings run in one placement only: the first that works, which a fix can change.
        has_one_placement = (sighting.shape, sighting.setting) != (Shape.BASE, Setting.PLAIN)
        any_placement = has_one_placement or (is_dropped and bool(sighting.call.source))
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

    def _name_now(self, op: str) -> str:
        return name_now(op, self._public) or op


def _anywhere(cause: Cause, family: str) -> Cause:
    """Drop a cause's place. Its culprit may have moved, so any bug of its kind and family may be it."""
    return Cause(cause.kind, "library", "", family, error=cause.error)


def _of_the_same_call(wanted: CallId, measurements: list[Measurement]) -> list[Measurement]:
    """Return the measurements of that call, or if it is not offered, of the calls with its outline."""
    if not wanted.source:  # The first release did not store the call, so all of them must be clean.
        return measurements
    same = [m for m in measurements if m.case and m.case.call_id.source == wanted.source]
    if same and all(m.code == Reason.FAILS_ON_CPU for m in same):
        # The library no longer accepts that call on any device, so the op's other calls decide.
        return [m for m in measurements if m.code != Reason.FAILS_ON_CPU]
    return same or [m for m in measurements if m.case and m.case.call_id.outline == wanted.outline != ""]
