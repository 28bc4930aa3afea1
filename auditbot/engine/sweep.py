"""The stages of a sweep, most useful first: errors, settings and counts, then times, then patches."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median

from msgspec.structs import replace

from auditbot.engine.faults import Accepted, accepted_arguments, fault_symptoms
from auditbot.engine.findings import Symptom, as_findings, by_cause
from auditbot.engine.known_calls import KnownCall, missing_from
from auditbot.engine.patches import PatchStages
from auditbot.engine.pool import Ask
from auditbot.engine.sides import Side
from auditbot.engine.skips import Skips
from auditbot.engine.speed import kernel_alone, speed_symptoms, worth_attributing
from auditbot.engine.turns import Turn, in_turn, rounds
from auditbot.protocol.cases import job_for, make_case, setting_job, volume
from auditbot.protocol.isolation import memory_limit
from auditbot.protocol.messages import Attribute, Count, Job, Probe, Time
from auditbot.records.base import GB, digest
from auditbot.records.cases import FAMILIES, SETTINGS, Call, Case, Op, Placement, Setting, Shape
from auditbot.records.causes import Cause
from auditbot.records.findings import Finding
from auditbot.records.kinds import KINDS, Kind
from auditbot.records.measurements import Measurement, calls_of
from auditbot.records.verdicts import TRANSIENT, Reason

# Of a worker's memory. The rest is for torch itself, and for what kernels allocate inside.
_USABLE_MEMORY = 0.4
_MINOR_TOGETHER = 20  # Minor faults are many and never filed, so this many share one fresh process.

_Working = tuple[int, Call, Placement]  # a call with its index, and a placement under which it works


class SweepStages:
    def __init__(
        self,
        side: Side,
        ops: Sequence[Op],
        settings: Sequence[Setting] = (),
        known_calls: Sequence[KnownCall] = (),
        *,
        may_skip: bool = False,
    ) -> None:
        self._ops = {op.name: op for op in ops}
        self._side, self._environment, self._known_calls = side, side.environment, known_calls
        self._settings = settings or SETTINGS
        self._pool, self._config = side.pool, side.config
        self._measured: dict[str, list[Measurement]] = {}  # by op, as of the last finished stage
        self.queue: list[Turn] = []  # the order in which `run` took the ops
        self._is_of_interest: Callable[[Symptom], bool] = lambda _: True
        self._skips = Skips(self._pool, self._config) if may_skip else None
        self._announced: set[Cause] = set()

    def run(
        self,
        queue: Sequence[Turn] = (),
        seconds: Mapping[str, float] | None = None,
        on_confirmed: Callable[[Finding], None] | None = None,
    ) -> list[Finding]:
        """Return the confirmed findings. `on_confirmed` hears of errors as soon as they are.

        From the last sweep come `queue`, which it left if it was cut short, and the `seconds` of each op.
        """
        is_timed = self._environment.timed and Setting.PLAIN in self._settings
        # In a mixed order, the ops that are done are a fair sample from which to estimate the time left.
        mixed = sorted(self._ops, key=digest) if self._pool.deadline == math.inf else list(self._ops)
        self.queue = in_turn(mixed, queue, is_timed=is_timed)
        findings: list[Finding] = []
        while True:
            for ops, are_timed in rounds(self.queue, in_parts=bool(queue)):
                self._check(ops, seconds, on_confirmed)
                if are_timed:
                    self._confirm_faults()
                    self._time(ops)
            # A later pass may have no time to verify a patch again. With the same cases, it still holds.
            patched = {(f.id, f.sightings): f for f in findings if f.evidence and f.evidence.fixes}
            findings = [
                patched.get((f.id, f.sightings), f) for f in self.findings(lambda _: True, fixes=True)
            ]
            if not self._pool.share_what_is_left():
                return findings

    def measure(self) -> None:
        """Run each case once, with no timing. `findings` goes on from there."""
        self._check(list(self._ops))

    def findings(self, is_of_interest: Callable[[Symptom], bool], *, fixes: bool) -> list[Finding]:
        """Confirm only some of the symptoms that `measure` showed, and return them as findings."""
        self._is_of_interest = is_of_interest
        self._confirm_faults()
        causes = self._causes(confirmed=True)
        if fixes:
            with self._pool.using_the_reserve():
                PatchStages(self._measured, self._side).run(causes)
        return as_findings(causes, self._ops.values(), self._environment)

    def symptoms(self, *, confirmed: bool = False) -> list[Symptom]:
        self._reread()
        symptoms: list[Symptom] = []
        accepted = accepted_arguments(self._pool.journal.measurements())
        for name, measured in self._measured.items():
            symptoms += self._faults(name, measured, accepted, confirmed=confirmed)
            symptoms += speed_symptoms(self._ops[name], measured, self._config, confirmed=confirmed)
        return symptoms

    def _faults(
        self, op: str, measured: Sequence[Measurement], accepted: Accepted, *, confirmed: bool
    ) -> Iterator[Symptom]:
        supports = self._config.audited.supports
        return fault_symptoms(
            self._ops[op], measured, accepted, self._environment, confirmed=confirmed, supports=supports
        )

    def _check(
        self,
        names: Sequence[str],
        seconds: Mapping[str, float] | None = None,
        on_confirmed: Callable[[Finding], None] | None = None,
    ) -> None:
        """Each op is finished before the next begins, so that a short budget leaves whole ops."""

        def check(name: str, ask: Ask) -> None:
            op, plain = self._ops[name], list[Measurement]()
            self._probe(op, ask, plain)  # Every setting is judged against these calls.
            in_settings = list(self._try_settings(op, plain, ask))
            if on_confirmed:
                self._confirm_early(name, [*plain, *in_settings], on_confirmed)
            for index, call, placement in _working(plain) if Setting.PLAIN in self._settings else ():
                if call.sizes or index == 0:
                    self._count(op, index, call, placement, ask)

        costs = None
        if seconds:
            usual = median(seconds.values())
            costs = {name: seconds.get(name, usual) for name in names}
            if self._pool.deadline == math.inf:  # With a budget, each op must keep its turn.
                names = sorted(costs, key=costs.__getitem__, reverse=True)
        self._pool.run("Checking", names, check, costs=costs)
        self._reread()

    def _confirm_early(self, op: str, measured: list[Measurement], tell: Callable[[Finding], None]) -> None:
        """Confirm an op's new errors at once. The later stage finds these runs in the journal."""
        for shown, *_ in by_cause(self._faults(op, measured, {}, confirmed=False)):
            if not shown.minor and shown.cause not in self._announced:
                again = self._pool.confirm_now(self._again(shown, measured))
                for cause in by_cause(self._faults(op, [*measured, *again], {}, confirmed=True)):
                    if cause[0].cause == shown.cause:
                        self._announced.add(shown.cause)
                        tell(as_findings([cause], (), self._environment)[0])

    def _confirm_faults(self) -> None:
        self._confirm("Confirming", lambda symptom: KINDS[symptom.kind].step != "time")
        self._confirm("Confirming waste", lambda s: bool(s.evidence.waste or s.evidence.suspect))

    def _probe(self, op: Op, ask: Ask, measured: list[Measurement]) -> None:
        """Find the op's calls and run them, adding each result to `measured`."""
        found = ask(self._side.finding_calls(op))
        calls = found.calls
        if found.code not in TRANSIENT and (earlier := missing_from(calls, op.name, self._known_calls)):
            calls += tuple(earlier)
            if not self._pool.journal.get(key := digest(calls)):
                self._pool.journal.add(
                    Measurement(op=op.name, step="catalog", outcome="pass", key=key, calls=calls)
                )
        measured.append(replace(found, calls=calls))
        for index, call in enumerate(calls):
            for placement in call.builds:
                case = make_case(op.name, call, placement, index=index)
                needs_seeds = case.random and call.origin not in ("option", "method")
                measured.append(ask(Probe(case, self._config.sweep.seeds if needs_seeds else 1)))
                if any(fault.fatal for fault in measured[-1].faults):
                    return  # Each further death would cost a start, or a whole timeout.

    def _try_settings(self, op: Op, plain: Sequence[Measurement], ask: Ask) -> Iterator[Measurement]:
        # A call that once showed a finding is always tried, so that the finding can pass.
        known = {entry.call.identity(op.name) for entry in self._known_calls if entry.op == op.name}
        fatal: set[str] = set()  # the families in which a process died
        # A setting can break a call that lacks a kernel before it reaches that kernel.
        for index, call, placement in _working(plain, but_for="missing-op"):
            is_known = call.identity(op.name) in known
            is_wanted = is_known or not call.plain_only
            settings = [setting for setting in self._settings if setting in FAMILIES and is_wanted]
            if Setting.PLAIN in self._settings and call.inputs and not call.random_weights:
                settings.append(Setting.SIDE_ARGUMENTS)
            for setting in settings:
                if (family := FAMILIES.get(setting, setting)) not in fatal:
                    job = setting_job(op.name, call, placement, index, setting)
                    if self._skips and not is_known:
                        tried = self._skips.or_ask(job, call, plain, ask)
                    else:
                        tried = ask(replace(job, every_input=is_known))
                    fatal.update(family for fault in tried.faults if fault.fatal)
                    yield tried

    def _count(self, op: Op, index: int, call: Call, placement: Placement, ask: Ask) -> None:
        (first, first_sizes), *larger = call.shapes.items()
        case = make_case(op.name, call, placement, first, index=index)
        smallest = self._count_one(case, ask, warm=not self._environment.predicted)
        for shape, sizes in larger if smallest.code not in TRANSIENT else ():
            case = make_case(op.name, call, placement, shape, index=index)
            if self._would_fit(smallest, volume(sizes) / volume(first_sizes)):
                # One cold call is enough here. If a cache adds calls to it, confirmation finds out.
                self._count_one(case, ask, warm=False)
            else:
                self._pool.leave_out(Count(case), Reason.OVER_BUDGET, "too much work or memory for one call")

    def _count_one(self, case: Case, ask: Ask, *, warm: bool) -> Measurement:
        counted = ask(Count(case, warm))
        # Some kernels go wrong only past a size, so probe this shape too. On the emulator, which uses the
        # CPU's kernels, that is needed only to explain a count that failed.
        is_sound = counted.counts and self._environment.predicted
        if (
            not is_sound
            and case.shape != Shape.BASE
            and not _was_too_big(counted)
            and counted.code not in TRANSIENT
        ):
            ask(Probe(case, seeds=1))
        return counted

    def _would_fit(self, smallest: Measurement, factor: float) -> bool:
        """Tell whether `factor` times the smallest shape's data stays within the limits."""
        if not smallest.counts:
            return not _was_too_big(smallest)
        limits = self._config.devices[self._config.device]
        return (
            smallest.counts.written_bytes * factor <= limits.work_gb * GB
            and smallest.counts.peak_bytes * factor <= memory_limit(self._config) * _USABLE_MEMORY
        )

    def _to_time(self, ops: Sequence[str]) -> list[Case]:
        """Return the cases that were counted, those of the busiest ops first."""
        counted = [
            [(m.case, m.counts) for m in self._measured[op] if m.case and m.counts and not m.confirms]
            for op in ops
        ]
        counted.sort(key=lambda pairs: -max((counts.events for _, counts in pairs), default=0))
        return [case for pairs in counted for case, _ in pairs if case.shape != Shape.BASE]

    def _confirm(self, title: str, is_wanted: Callable[[Symptom], bool]) -> None:
        """Run the cases of the wanted causes again, each cause in a fresh process."""
        causes = [cause for cause in self._causes(confirmed=False) if is_wanted(cause[0])]
        places = {turn.op: place for place, turn in reversed(list(enumerate(self.queue)))}
        causes.sort(key=lambda cause: min(places.get(symptom.case.op, 0) for symptom in cause))
        causes.sort(key=lambda cause: (cause[0].minor, cause[0].evidence.fault is None))
        minor = [symptom for cause in causes for symptom in cause if _is_minor_fault(symptom)]
        causes = [cause for cause in causes if not _is_minor_fault(cause[0])]
        causes += [minor[start : start + _MINOR_TOGETHER] for start in range(0, len(minor), _MINOR_TOGETHER)]
        with self._pool.using_the_reserve():
            again = _asking_for(lambda symptom: self._again(symptom, self._measured[symptom.case.op]))
            self._pool.run(title, causes, again, confirms=True)

    def _again(self, symptom: Symptom, measured: Sequence[Measurement]) -> list[Job]:
        """Return the jobs that confirm a symptom."""
        if fault := symptom.evidence.fault:
            call = calls_of(measured)[symptom.case.call]
            return [job_for(symptom.case, call, self._config.sweep.seeds, fault)]
        shown_at = {sighting.shape for sighting in symptom.sightings}
        is_warm = not symptom.evidence.suspect  # No cache changes the sizes that a kernel gets.
        return [Count(case, is_warm) for case in self._cases_like(symptom) if case.shape in shown_at]

    def _time(self, ops: Sequence[str]) -> None:
        self._pool.run_alone("Timing", self._to_time(ops), lambda case, ask: ask(Time(case)))
        suspects, others = worth_attributing(self._pool.journal.measurements(), self._config)
        self._pool.run_alone("Attributing others", others, lambda case, ask: ask(Attribute(case)))
        with self._pool.using_the_reserve():
            self._pool.run_alone("Attributing", suspects, lambda case, ask: ask(Attribute(case)))
            slow = [cause for cause in self._causes(confirmed=False) if cause[0].evidence.kernel]
            alone = _asking_for(lambda symptom: [*map(Time, self._kernel_cases(symptom))])
            self._pool.run_alone("Timing kernels", slow, alone)

            timed = ([s for s in cause if s.rests_on_timing] for cause in self._causes(confirmed=False))
            causes = sorted(filter(None, timed), key=lambda cause: cause[0].minor)
            again = _asking_for(lambda symptom: [*map(Time, self._cases_like(symptom))])
            self._pool.run_alone("Confirming times", causes, again, confirms=True)

    def _kernel_cases(self, symptom: Symptom) -> list[Case]:
        """Return the slow kernel's call alone, at each shape of the op's call."""
        kernel, call = symptom.evidence.kernel, symptom.case.call
        attributions = (
            m.attribution for m in self._measured[symptom.case.op] if m.case and m.case.call == call
        )
        return [case for found in attributions if kernel and (case := kernel_alone(found, kernel))]

    def _cases_like(self, symptom: Symptom) -> list[Case]:
        """Return the symptom's case at each shape that was measured."""
        if symptom.owner == "torch":
            return self._kernel_cases(symptom)
        counted = (m.case for m in self._measured[symptom.case.op] if m.case and m.counts and not m.confirms)
        return [case for case in counted if case.call == symptom.case.call]

    def _causes(self, *, confirmed: bool) -> list[list[Symptom]]:
        return by_cause(filter(self._is_of_interest, self.symptoms(confirmed=confirmed)))

    def _reread(self) -> None:
        self._measured = defaultdict(list)
        for measurement in self._pool.journal.measurements():
            if measurement.op in self._ops:
                self._measured[measurement.op].append(measurement)


def _working(measured: Sequence[Measurement], *, but_for: Kind | None = None) -> Iterator[_Working]:
    """Yield each of an op's calls with the first placement under which its plain case ran to its end."""
    working = {
        (m.case.call, m.case.placement)
        for m in measured
        if m.case
        if (m.on_device and m.ran_to_its_end and not any(fault.assertion for fault in m.faults))
        or {fault.kind for fault in m.faults if not fault.behind} == {but_for}
    }
    # A default device would stay set for the CPU's side of a timing too.
    unfit = (Placement.DEFAULT_DEVICE, Placement.AFTER_USE)
    for index, call in enumerate(calls_of(measured)):
        placements = [name for name in call.builds if (index, name) in working and name not in unfit]
        yield from ((index, call, placement) for placement in placements[:1])


def _asking_for(jobs: Callable[[Symptom], list[Job]]) -> Callable[[list[Symptom], Ask], object]:
    return lambda cause, ask: [ask(job) for symptom in cause for job in jobs(symptom)]


def _is_minor_fault(symptom: Symptom) -> bool:
    return bool(symptom.evidence.fault and symptom.evidence.fault.minor)


def _was_too_big(measurement: Measurement) -> bool:
    return measurement.code in (Reason.OVER_BUDGET, Reason.OUT_OF_MEMORY)
