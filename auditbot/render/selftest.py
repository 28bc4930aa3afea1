"""Renders every template with made-up findings, so that a broken one is refused before a long sweep."""

from datetime import UTC, datetime
from typing import Any, get_args

from msgspec.structs import replace

from auditbot.config.schema import FilingConfig
from auditbot.records.base import Frame
from auditbot.records.cases import Case, Placement, Shape
from auditbot.records.findings import Evidence, Finding, Growth, ShapeFigures
from auditbot.records.issues import Change, Comment, Match
from auditbot.records.kinds import KINDS, Kind
from auditbot.records.measurements import Counts, Fault, LineCount, Measurement, Repeats, Timing
from auditbot.records.runs import Environment, LaunchCost, Options, OpTotals, Run, Sweep
from auditbot.render.issues import Renderer, render_drafts
from auditbot.render.report import Triaged, render_report
from auditbot.render.templates import Templates
from auditbot.runs.audit import Audit
from auditbot.triage.board import Board, Situation
from auditbot.triage.history import after_sighting, first_state
from auditbot.triage.planner import plan

_OP, _FRAME = "lib.area.op", Frame("lib.area:op", "lib/area.py", 1, "return x")
_CASE = Case(op=_OP, placement=Placement.FUNCTION, shape=Shape.BASE, imports="", setup="", invocation="op()")
_LINES = (LineCount(_FRAME, 2, 1),)
_COUNTS = Counts(aten_calls=3, launches=2, syncs=1, tiny=1, written_bytes=1, kernels={"add": 2}, lines=_LINES)
_TIMING = Timing((1.0,), (2.0,), 3.0, "slower")


def rehearsed_templates(filing: FilingConfig) -> Templates:
    """Return the templates, after a trial rendering if the user has replaced any."""
    templates = Templates(filing.templates)
    if not filing.templates:
        return templates
    audit = Audit.from_sweep(Sweep(_run(), _measurements(), _findings()))
    renderer = Renderer(templates, filing, audit)
    matches = {finding.id: Match("new") for finding in audit.findings}
    decided = plan(Situation(audit, Board(), matches, renderer.title, filing))
    render_drafts(renderer, decided, matches)
    for triaged in (None, Triaged(plan=decided, names={})):
        render_report(audit, templates, triaged)

    finding = audit.findings[0]
    state = first_state(finding, "title", after_sighting({}, finding, audit), audit)
    for name in get_args(Comment.__annotations__["name"]):
        comment = Comment(name, "rehearsal", audit.stamp)
        renderer.write(
            Change(action="update", issue=None, state=state, evidence=finding, comment=comment), {}
        )
    return templates


def _findings() -> tuple[Finding, ...]:
    """Return a finding for each template of an issue."""
    return (
        *(_finding(kind, kind) for kind in KINDS),
        replace(_finding("torch-finding", "missing-op"), owner="torch"),
        _finding("left-on-cpu", "wrong-result", assertion="assert result"),
        _finding("setting", "wrong-result", assertion="assert result", case=_CASE),
        _finding("repeated-syncs", "launch-bound", repeats=Repeats("mask", _LINES, 3)),
        _finding("broken-import", "crash", imported="lib 0.9"),
    )


def _finding(
    name: str, kind: Kind, imported: str | None = None, repeats: Repeats | None = None, **of_fault: Any
) -> Finding:
    evidence = Evidence(op=_OP, placement="function", shape="base", imported=imported, repeats=repeats)
    if KINDS[kind].is_speed:
        figures = (ShapeFigures("base", _COUNTS, _TIMING, _TIMING),)
        evidence = replace(evidence, figures=figures, growth=Growth("syncs", "base", 1, "large", 2))
    else:
        fault = Fault(kind=kind, error="Error", frames=(_FRAME,), culprit=_FRAME, **of_fault)
        evidence = replace(evidence, fault=fault)
    return Finding(
        id=name,
        kind=kind,
        owner="library",
        device="mps",
        subjects=(_OP,),
        aten_op="aten::add",
        location=_FRAME.location,
        error=evidence.fault.error if evidence.fault else None,
        repro='device = "mps"',
        culprit=_FRAME.function,
        evidence=evidence,
    )


def _measurements() -> tuple[Measurement, ...]:
    timed = Measurement(op=_OP, step="time", outcome="pass", counts=_COUNTS, timing=_TIMING)
    return tuple(replace(timed, case=replace(_CASE, shape=at)) for at in (Shape.ONE_SAMPLE, Shape.BATCH))


def _run() -> Run:
    environment = Environment(
        library="lib",
        library_version="1.0",
        torch_version="2.0",
        python_version="3.11",
        platform="macOS",
        device="mps",
        device_type="mps",
        chip="M1",
        predicted=False,
        timed=True,
        cpu_threads=1,
    )
    return Run(
        id="rehearsal",
        started=datetime(2000, 1, 1, tzinfo=UTC),
        environment=environment,
        options=Options(timeout_s=1, config_digest=""),
        launch_cost=LaunchCost(1.0, 1.0, 1.0),
        ops=OpTotals(1, 1, 1),
    )
