"""Sorts what the two sides of a review show on the device into new, fixed and undecided findings."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from operator import attrgetter

from msgspec.structs import replace

from auditbot.commands.review.runs import BothSides
from auditbot.engine.findings import Symptom, as_findings, by_cause
from auditbot.engine.sides import Side
from auditbot.engine.sweep import SweepStages
from auditbot.protocol.messages import Probe
from auditbot.records.cases import FAMILIES, Case, Setting
from auditbot.records.causes import Cause, verdict_on
from auditbot.records.changes import Review
from auditbot.records.findings import Evidence, Sighting
from auditbot.records.measurements import Fault, Measurement
from auditbot.records.verdicts import FAIL, PASS, Reason, Verdict
from auditbot.runs.audit import accepted_reasons
from auditbot.runs.order import ranked

_DRAWS = 24  # seeds with which a random op must pass
_HAS_A_GRADIENT = "assert any(gradient is not None and gradient.any() for gradient in result)"


def with_findings(review: Review, sides: BothSides) -> Review:
    old, new, measured, library = sides.old, sides.new, sides.measured, sides.new.environment.library
    before, after = SideResults(old, sides.formers), SideResults(new)
    other_gradients = {change.op for change in review.changed if change.compared.what == "gradients"}
    reasons: dict[str, str] = {}  # by finding, why it is not counted as new or as fixed
    new_causes = {s.cause for s in after.symptoms if before.verdict_on(s, after) == PASS} - before.causes
    # One case that did not pass keeps the whole finding from being fixed.
    still_there = (symptom for symptom in before.symptoms if symptom.case.op in new.ops)
    not_gone = after.causes | {s.cause for s in still_there if after.verdict_on(s, before) != PASS}

    def is_new(symptom: Symptom) -> bool:
        """A cause that the base lacks also lists the ops in which another error hid it there."""
        at_base = before.verdict_on(symptom, after)
        return at_base == PASS or (at_base != FAIL and symptom.cause in new_causes)

    def is_undecided(symptom: Symptom) -> bool:
        why = before.verdict_on(symptom, after).unknown
        if not why or symptom.minor or symptom.cause in before.causes or symptom.cause.id(library) in new_ids:
            return False
        reasons[symptom.cause.id(library)] = f"at the base, {why}"
        return True

    def is_fixed(symptom: Symptom) -> bool:
        return symptom.cause not in not_gone and after.verdict_on(symptom, before) == PASS

    # A gradient that is cut off has no NaN either.
    in_backward = (symptom for symptom in before.symptoms if symptom.case.setting == Setting.BACKWARD)
    doubted = {symptom.cause.id(library) for symptom in in_backward if symptom.case.op in other_gradients}

    new.pool.shows_progress = True
    found = sides.stages(new, measured).findings(is_new, fixes=True)
    new.pool.shows_progress = False
    explained = {op for f in found if f.fault and f.fault.loses_gradient for op in f.subjects}
    lost = (symptom for symptom in _lost_gradients(sides) if symptom.case.op not in explained)
    found = ranked([*found, *as_findings(by_cause(lost), new.ops.values(), new.environment)])
    new_ids = {finding.id for finding in found}
    found += sides.stages(new, measured).findings(is_undecided, fixes=False)
    accepted = accepted_reasons(found, new.config.accepted, new.environment.torch_version)
    reasons |= {id_: f"accepted: {reason}" for id_, reason in accepted.items()}
    gone = ranked(sides.stages(old, measured).findings(is_fixed, fixes=False))
    undecided = [(finding, reasons[finding.id]) for finding in found if finding.id in reasons]
    undecided += [(f, "it is gone, but the op's gradients changed too") for f in gone if f.id in doubted]

    faults = ((s.case.op, s.evidence.fault) for s in after.symptoms if s.case.setting == Setting.PLAIN)
    return dataclasses.replace(
        review,
        new=tuple(finding for finding in found if finding.id not in reasons),
        fixed=tuple(finding for finding in gone if finding.id not in doubted),
        undecided=tuple(undecided),
        cut_short=tuple(sorted({op for op, fault in faults if fault and fault.ended_the_call})),
    )


def _lost_gradients(sides: BothSides) -> Iterator[Symptom]:
    """Yield a symptom for each call that had a gradient at the base, and has none at all now."""
    for change in (change for name in sides.measured for change in sides.results[name]):
        if not change.compared.lost_in or change.dtype != "float32" or change.compared.device_type != "cpu":
            continue
        case, op = replace(change.compared.lost_in, setting=Setting.BACKWARD), sides.new.ops.get(change.op)
        part = sides.edits.nearest(change.op, ())
        error = "the result has no gradient, though it has one at the base"
        fault = Fault(kind="wrong-result", error=error, assertion=_HAS_A_GRADIENT, case=case, on_cpu_too=True)
        yield Symptom(
            kind=fault.kind,
            culprit=part.function if part else op.definition if op else change.op,
            location=sides.edits.name_of(part) if part else None,
            case=case,
            evidence=Evidence(op=change.op, placement=case.placement, shape=case.shape, fault=fault),
            sightings=(Sighting.of(case, "probe", FAMILIES[Setting.BACKWARD]),),
        )


class SideResults:
    """What one side has measured. It finds the runs that bear on a symptom, for `verdict_on` to judge."""

    def __init__(self, side: Side, formers: Mapping[str, list[str]] | None = None) -> None:
        """Only the base has `formers`: for each op that was added, the names that it may have here."""
        self._side, self._formers, self._is_base = side, formers or {}, formers is not None
        self._runs: dict[tuple[str, int], list[Measurement]] = defaultdict(list)  # by op and call
        for m in side.pool.journal.measurements():
            if m.case and not m.confirms:
                self._runs[m.op, m.case.call].append(m)
        self.symptoms = SweepStages(side, list(side.ops.values())).symptoms()
        self.causes = {symptom.cause for symptom in self.symptoms}
        self._by_op: dict[str, list[Symptom]] = defaultdict(list)
        for symptom in self.symptoms:
            self._by_op[symptom.case.op].append(symptom)
        self._more_draws: dict[Cause, Measurement] = {}

    def verdict_on(self, symptom: Symptom, other: "SideResults") -> Verdict:
        """Say whether this side has a symptom that the other side shows."""
        case, fault, twin = symptom.case, symptom.evidence.fault, self._twin(symptom)
        cause, inputs = _in_any_op(symptom), fault.input_name if fault else ""
        beside = [_in_any_op(each) for each in other._by_op[case.op] if each.cause != cause]
        judge = functools.partial(verdict_on, cause, inputs=inputs, beside=beside)
        if self._is_base and fault and fault.ended_the_call and twin and twin.ran_to_its_end:
            # An error is new also where the same function gave a wrong result.
            twin = replace(twin, faults=())
        if fault and twin and not (verdict := judge([twin])).unknown:
            is_drawn = case.random and case.setting == Setting.PLAIN
            return judge([self._with_more_draws(symptom)]) if verdict == PASS and is_drawn else verdict
        # Removing other work makes a loop's growth look steeper. Only more launches and syncs are new.
        if symptom.kind == "launch-bound" and self._events(symptom) >= other._events(symptom) > 0:
            return FAIL
        # Speed is judged over a whole op. A case that decides nothing also leaves it to the op's others.
        of_the_op = (each for op in (case.op, *self._formers.get(case.op, ())) for each in self._by_op[op])
        shown = [_in_any_op(each) for each in of_the_op if each.minor <= symptom.minor]
        if self._is_base and self.lacks_call(case):  # A call that did not exist had no bug.
            return judge([Measurement(op=case.op, step="catalog", outcome="pass")], shown=shown)
        hindering = [m for m in self._plain_runs(case) if not m.ran_to_its_end]
        return judge([twin] if twin else hindering, shown=shown)

    def lacks_call(self, case: Case) -> bool:
        """Tell whether the op, or that way of calling it, does not exist here."""
        codes = {m.code for m in self._plain_runs(case)}
        return case.op not in self._side.ops or codes == {Reason.FAILS_ON_CPU}

    def _plain_runs(self, case: Case) -> list[Measurement]:
        return [m for m in self._runs[case.op, case.call] if m.case and m.case.setting == Setting.PLAIN]

    def _twin(self, symptom: Symptom) -> Measurement | None:
        """Return this side's run of the symptom's case."""
        case, variant = symptom.case, attrgetter("placement", "shape", "setting")
        by_step = {m.step: m for m in self._runs[case.op, case.call] if variant(m.case) == variant(case)}
        # On the emulator, a large shape is probed only if it cannot be counted.
        return (by_step.get("probe") if symptom.evidence.fault else None) or by_step.get("count")

    def _events(self, symptom: Symptom) -> int:
        twin = self._twin(symptom)
        return twin.counts.events if twin and twin.counts else 0

    def _with_more_draws(self, symptom: Symptom) -> Measurement:
        """An edit that draws one more random number sends each seed down another path, so try many."""
        if symptom.cause not in self._more_draws:
            with self._side.pool.using_the_reserve():
                job, deadline = Probe(symptom.case, _DRAWS), self._side.pool.deadline
                self._more_draws[symptom.cause] = self._side.run(job, deadline)
        return self._more_draws[symptom.cause]


def _in_any_op(symptom: Symptom) -> Cause:
    """Return its cause without the op's name, which may differ between the sides."""
    return dataclasses.replace(symptom.cause, ops=frozenset())
