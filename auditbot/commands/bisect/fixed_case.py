"""The one case that runs at every step, taken from the sweep that showed the finding."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.engine.sweep.stages import WIDE
from auditbot.errors import InputError
from auditbot.protocol.cases import at_sizes
from auditbot.protocol.messages import Attribute, Count, Probe, Time, TrySetting
from auditbot.records.base import Record
from auditbot.records.cases import Call, Case, Op, Placement, Setting
from auditbot.records.findings import Finding, Sighting
from auditbot.records.measurements import Fault, Measurement, calls_of
from auditbot.records.reasons import Reason

FixedJob = Probe | TrySetting | Count | Time | Attribute


class FixedCase(Record, kw_only=True):
    finding: Finding
    op: str
    jobs: tuple[FixedJob, ...] = ()  # none if the finding is that the library does not import
    fault: Fault | None = None  # as this case showed it; None for a finding about speed
    other_faults: tuple[Fault, ...] = ()  # that it showed as well, and so do not hide this one
    call: Call | None = None
    too_heavy: tuple[Measurement, ...] = ()  # shapes that the sweep left out; a smaller one then counts


def fixed_case_of(finding: Finding, measurements: Sequence[Measurement], config: Config) -> FixedCase:
    evidence = finding.evidence
    if evidence and evidence.imported:
        return FixedCase(finding=finding, op=evidence.op, fault=evidence.fault)
    own = [m for m in measurements if evidence and m.op == evidence.op]
    seen = {replace(sighting, family="") for sighting in finding.sightings}
    showing = [(m, m.case) for m in own if m.case and Sighting.of(m.case, m.step) in seen]
    if evidence and evidence.fault:
        showing = [(m, case) for m, case in showing if _like(evidence.fault, m.faults)]
    if not evidence or not showing:
        raise InputError(f"The finding {finding.id} comes from no case of a sweep, so it cannot be bisected.")
    # The one that the issue shows. Only its confirmation has located a death.
    measured, case = max(
        showing,
        key=lambda p: (p[1].placement == evidence.placement, p[1].shape == evidence.shape, p[0].confirms),
    )
    call = calls_of(own)[case.call]
    fixed = FixedCase(finding=finding, op=evidence.op, call=call)
    if evidence.fault and (fault := _like(evidence.fault, measured.faults)):
        others = tuple(other for other in measured.faults if other != fault)
        probes = _jobs_for(fault, replace(case, call=0), call, config)
        return replace(fixed, jobs=probes, fault=fault, other_faults=others)
    counted = {m.case.shape: m.case for m in own if m.case and m.counts and m.case.call == case.call}
    cases = [replace(each, call=0) for each in counted.values() if each.placement != Placement.KERNEL]
    jobs: list[FixedJob] = [Count(each, warm=not evidence.suspect) for each in cases]
    if measured.step == "time":
        timed = replace(case, call=0)
        jobs += [Time(timed), Attribute(timed), Time(timed)]  # Both timings must agree.
    too_heavy = tuple(
        replace(m, case=replace(m.case, call=0))
        for m in own
        if m.case and m.case.call == case.call and m.code == Reason.OVER_BUDGET
    )
    return replace(fixed, jobs=tuple(jobs), too_heavy=too_heavy)


def _like(shown: Fault, faults: Sequence[Fault]) -> Fault | None:
    def cause(fault: Fault) -> tuple[object, ...]:
        return fault.kind, None if fault.fatal else fault.culprit and fault.culprit.function

    return next((fault for fault in faults if cause(fault) == cause(shown)), None)


def _jobs_for(fault: Fault, case: Case, call: Call, config: Config) -> tuple[FixedJob, ...]:
    if case.setting == Setting.PLAIN:
        return (Probe(case, config.sweep.seeds if case.random else 1, watch_kernels=fault.fatal),)
    is_special = bool(fault.inputs) or (fault.fatal and not call.heavy)  # A death does not name its input.
    can_widen = is_special and "W" in call.sizes and not call.costly
    wide = at_sizes(case.op, call, case.placement, 0, WIDE) if can_widen else None
    job = TrySetting(case, is_special, wide, watch_kernels=fault.fatal)
    if not (fault.inputs and fault.case):
        return (job,)
    # That job passes over a special input that the plain call refuses, so those very lines run too.
    return job, Probe(replace(fault.case, setting=Setting.PLAIN), seeds=1)


def op_now(name: str, ops: Sequence[Op]) -> Op | None:
    """Follow an op that has moved to another module. Of several namesakes, none is chosen."""
    if op := next((op for op in ops if name in (op.name, *op.aliases)), None):
        return op
    found = namesakes(name, ops)
    return found[0] if len(found) == 1 else None


def namesakes(name: str, ops: Sequence[Op]) -> list[Op]:
    return [op for op in ops if op.name.rpartition(".")[2] == name.rpartition(".")[2]]


def with_names_now(job: FixedJob, ops: Sequence[Op]) -> FixedJob:
    """Return the job with each of the library's names spelled as at this step. Nothing else changes."""
    job = replace(job, case=_renamed(job.case, ops))
    return replace(job, wide=_renamed(job.wide, ops)) if isinstance(job, TrySetting) and job.wide else job


def _renamed(case: Case, ops: Sequence[Op]) -> Case:
    known = {name for op in ops for name in (op.name, *op.aliases)}
    moved: dict[str, str] = {}

    def follow(found: re.Match[str]) -> str:
        parts = found[0].split(".")
        names = [".".join(parts[:length]) for length in range(len(parts), 1, -1)]  # It may end in a method.
        for name in () if known.intersection(names) else names:
            if op := op_now(name, ops):
                moved[name] = op.name
                return op.name + found[0].removeprefix(name)
        return found[0]

    dotted = rf"(?<![\w.]){re.escape(case.op.partition('.')[0])}(?:\.\w+)+"
    op, setup, invocation = (re.sub(dotted, follow, text) for text in (case.op, case.setup, case.invocation))
    left = {f"import {name.rpartition('.')[0]}" for name in moved}
    imports = [line for line in case.imports.splitlines() if line not in left]
    imports += [f"import {name.rpartition('.')[0]}" for name in moved.values()]
    return replace(case, op=op, imports="\n".join(dict.fromkeys(imports)), setup=setup, invocation=invocation)
