"""Tells which symptoms only one side of a change shows: those are new, or fixed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from auditbot.commands.review.sides import Side, former_names, measure_both
from auditbot.config import Config
from auditbot.engine.findings import Symptom, by_cause
from auditbot.engine.pool.pool import Ask
from auditbot.protocol.messages import Probe
from auditbot.records.base import Step
from auditbot.records.cases import Case, Setting
from auditbot.records.digests import error_gist
from auditbot.records.measurements import NO_SIBLING, Fault, Measurement
from auditbot.records.reasons import TRANSIENT, Reason
from auditbot.records.reviews import Review
from auditbot.runs.accepting import accepted_reasons
from auditbot.runs.ranking import ranked

_DRAWS = 24


def compared(review: Review, old: Side, new: Side, names: Sequence[str], config: Config) -> Review:
    begun = measure_both(old, new, names)
    formers = former_names(old, new)
    at_the_base = list(
        dict.fromkeys([*begun, *(former for name in begun for former in formers.get(name, ()))])
    )
    before, after = Witness(old, at_the_base, formers), Witness(new, begun, {})
    hidden: dict[tuple[str, str], str] = {}

    def is_new(symptom: Symptom) -> bool:
        return not before.shows(symptom, after) and (
            before.passes(symptom) or before.lacks_call(symptom.case)
        )

    def was_hidden(symptom: Symptom) -> bool:
        if (
            before.shows(symptom, after)
            or is_new(symptom)
            or before.has_cause(symptom)
            or symptom.tracker_only
        ):
            return False
        hidden[symptom.culprit, symptom.kind] = before.why_not_run(symptom)
        return True

    def is_fixed(symptom: Symptom) -> bool:
        return after.passes(symptom) and not after.shows(symptom, before) and not after.has_cause(symptom)

    before.try_more_draws(filter(is_new, after.symptoms))
    after.try_more_draws(filter(is_fixed, before.symptoms))
    new_causes = {_cause(s) for s in after.symptoms if is_new(s) and not before.has_cause(s)}

    def is_of_a_new_finding(symptom: Symptom) -> bool:
        """A new cause also lists the ops that had another error at the base."""
        return is_new(symptom) or (_cause(symptom) in new_causes and not before.shows(symptom, after))

    new.pool.shows_progress = True
    found = ranked(new.stages(begun).findings(is_of_a_new_finding, fixes=True))
    new.pool.shows_progress = False
    ids = {finding.id for finding in found}
    revealed = [f for f in new.stages(begun).findings(was_hidden, fixes=False) if f.id not in ids]
    fixed = ranked(old.stages(begun).findings(is_fixed, fixes=False))
    accepted = accepted_reasons([*found, *revealed], config.accepted, new.environment.torch_version)
    reasons = {f.id: f"at the base, {hidden[f.culprit or '', f.kind]}" for f in revealed}
    reasons |= {id_: f"accepted: {reason}" for id_, reason in accepted.items()}
    here, there = (side.pool.journal.measurements() for side in (new, old))
    cut = {m.op for m in (*here, *there) if m.code in TRANSIENT and m.step in ("catalog", "probe", "count")}
    ran = {m.op for m in here if m.on_device}
    broken = (
        m.case for m in here if m.case and m.case.setting == Setting.PLAIN and m.code == Reason.FAILS_ON_CPU
    )
    on_cpu = {case.op for case in broken if after.lacks_call(case) and not before.lacks_call(case)}
    return replace(
        review,
        environment=new.environment,
        new=tuple(finding for finding in found if finding.id not in reasons),
        fixed=tuple(fixed),
        undecided=tuple((f, reasons[f.id]) for f in (*found, *revealed) if f.id in reasons),
        reviewed=tuple(name for name in begun if name in ran - cut),
        left_out=tuple(name for name in names if name in cut or name not in begun),
        not_called=tuple(name for name in begun if name in new.ops.keys() - ran - cut - on_cpu),
        fail_on_cpu=tuple(sorted(on_cpu)),
    )


class Witness:
    """What one side says about the symptoms of the other."""

    def __init__(self, side: Side, names: Sequence[str], formers: Mapping[str, list[str]]) -> None:
        self._ops, self._pool, self._formers = side.ops, side.pool, formers
        first_runs = (m for m in side.pool.journal.measurements() if not m.confirms)
        self._runs = {(_key(m.case), m.step): m for m in first_runs if m.case}
        self._calls: dict[tuple[str, int], list[Measurement]] = defaultdict(list)
        for m in self._runs.values():
            if m.case and m.case.setting == Setting.PLAIN:
                self._calls[m.op, m.case.call].append(m)
        self.symptoms = side.stages(names).symptoms()
        self._causes = set(map(_cause, self.symptoms))
        self._by_op: dict[str, list[Symptom]] = defaultdict(list)
        for symptom in self.symptoms:
            self._by_op[symptom.case.op].append(symptom)
        self._by_chance: set[tuple[str, ...]] = set()  # causes that only further draws showed here

    def try_more_draws(self, symptoms: Iterable[Symptom]) -> None:
        """An edit that draws one more random number sends each seed down another path."""

        def try_one(cause: list[Symptom], ask: Ask) -> None:
            fault = cause[0].evidence.fault
            if fault and any(_is_like(fault, other) for other in ask(Probe(cause[0].case, _DRAWS)).faults):
                self._by_chance.add(_cause(cause[0]))

        drawn = (s for s in symptoms if s.case.random and s.case.setting == Setting.PLAIN and self.passes(s))
        with self._pool.using_the_reserve():
            self._pool.run("Trying more draws", by_cause(drawn), try_one)

    def has_cause(self, symptom: Symptom) -> bool:
        return _cause(symptom) in self._causes

    def shows(self, symptom: Symptom, source: "Witness") -> bool:
        """Tell whether it has a symptom of `source` too, even if the code that is to blame has moved."""
        fault, twin, op = symptom.evidence.fault, self._twin(symptom), symptom.case.op
        if fault and twin and any(_is_like(fault, other) for other in twin.faults):
            return True
        if fault and self.passes(symptom):
            return symptom.case.random and _cause(symptom) in self._by_chance
        # Removing other work makes a loop's growth look steeper. Only more launches and syncs are news.
        if symptom.kind == "launch-bound" and self._events(symptom) >= source._events(symptom) > 0:
            return True
        # A culprit that both sides have beside this one has not moved here.
        others = {each.culprit for each in source._by_op[op]} - {symptom.culprit}
        return any(
            (each.kind, each.family) == (symptom.kind, symptom.family)
            and each.tracker_only <= symptom.tracker_only
            and each.culprit not in others
            for name in (op, *self._formers.get(op, ()))
            for each in self._by_op[name]
        )

    def passes(self, symptom: Symptom) -> bool:
        """Tell whether the symptom's case ran here as far as it must to show it."""
        fault, twin = symptom.evidence.fault, self._twin(symptom)
        needs_values = fault is not None and fault.difference is not None
        return twin is not None and twin.ran_to_its_end and not (needs_values and twin.outcome == "unknown")

    def lacks_call(self, case: Case) -> bool:
        """Tell whether the op, or that way of calling it, does not exist here."""
        plain = self._calls[case.op, case.call]
        return case.op not in self._ops or (bool(plain) and all(m.code == Reason.FAILS_ON_CPU for m in plain))

    def why_not_run(self, symptom: Symptom) -> str:
        case = symptom.case
        for m in filter(None, (self._twin(symptom), *self._calls[case.op, case.call])):
            if not m.ran_to_its_end:
                return m.reason or "another error ends the call first"
        return "the case was not judged"

    def _events(self, symptom: Symptom) -> int:
        twin = self._twin(symptom)
        return twin.counts.events if twin and twin.counts else 0

    def _twin(self, symptom: Symptom) -> Measurement | None:
        # On the emulator, a large shape is probed only if it cannot be counted.
        steps: tuple[Step, ...] = ("probe", "count") if symptom.evidence.fault else ("count",)
        return next(filter(None, (self._runs.get((_key(symptom.case), step)) for step in steps)), None)


def _key(case: Case) -> tuple[object, ...]:
    return case.op, case.call, case.placement, case.shape, case.setting


def _cause(symptom: Symptom) -> tuple[str, ...]:
    return symptom.kind, symptom.owner, symptom.culprit, symptom.family


def _is_like(fault: Fault, other: Fault) -> bool:
    is_as_bad = bool(fault.minor) or other.minor in (None, NO_SIBLING)
    culprits = {each.culprit and each.culprit.function for each in (fault, other)}
    has_same_cause = len(culprits) == 1 or error_gist(fault.error) == error_gist(other.error)
    return fault.kind == other.kind and is_as_bad and has_same_cause
