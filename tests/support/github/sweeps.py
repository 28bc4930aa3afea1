"""Made-up findings and sweeps, in the records that a real sweep writes."""

from datetime import UTC, datetime, timedelta

import msgspec
from msgspec.structs import replace

from auditbot.records.base import Frame
from auditbot.records.cases import Case
from auditbot.records.causes import Cause
from auditbot.records.findings import Evidence, Finding, Growth, ShapeFigures, Sighting
from auditbot.records.measurements import Counts, Fault, LineCount, Measurement, Timing
from auditbot.records.runs import Environment, LaunchCost, Options, OpTotals, Run
from auditbot.runs import folder

FIRST_DAY = datetime(2026, 1, 1, tzinfo=UTC)
MIXED_DEVICES = "RuntimeError: Expected all tensors to be on the same device, but found mps:0 and cpu!"


def op(name):
    return f"kornia.augmentation.{name}"


def _frame(function):
    return Frame(f"kornia.augmentation.ops:{function}", "kornia/augmentation/ops.py", 42, "x = a + b")


def _finding(kind, names, frame, evidence, step, **more):
    return Finding(
        id=Cause(kind, more.get("owner", "library"), frame.function).id("kornia"),
        kind=kind,
        device="mps",
        subjects=tuple(map(op, names)),
        location=frame.location,
        repro=f'import kornia\n\ndevice = "mps"\nresult = {evidence.op}()\n',
        culprit=frame.function,
        sightings=tuple(Sighting(op(name), step, evidence.placement, evidence.shape) for name in names),
        evidence=evidence,
        **{"owner": "library"} | more,
    )


def bug(*names, culprit=None, kind="device-placement", error=MIXED_DEVICES, **more):
    frame = _frame(culprit or f"{names[0]}.forward")
    tensors = {"a": "mps", "b": "cpu"} if kind == "device-placement" else {}
    fault = Fault(kind=kind, error=error, frames=(frame,), culprit=frame, tensors=tensors, failures=3, runs=3)
    evidence = Evidence(op=op(names[0]), placement="to", shape="base", fault=fault)
    return _finding(kind, names, frame, evidence, "probe", error=error, **more)


def missing_kernel(kernel="linalg_eig", name="Solver"):
    error = (
        f"NotImplementedError: The operator 'aten::{kernel}' is not currently implemented for the MPS device."
    )
    return bug(name, culprit=kernel, kind="missing-op", error=error, owner="torch", aten_op=f"aten::{kernel}")


def _figures(frame, shape, launches, ratio):
    lines = (LineCount(frame, launches, 2),)
    kernels = {"aten::add": launches}
    counts = Counts(
        aten_calls=2 * launches,
        launches=launches,
        syncs=2,
        tiny=9,
        written_bytes=1,
        kernels=kernels,
        lines=lines,
    )
    timing = ratio and Timing((0.009, 0.01, 0.011), (0.01 * ratio,) * 3, 0.5, "slower")
    return ShapeFigures(shape, counts, timing, timing)


def slow(name, ratio=5.0):
    frame = _frame(f"{name}.forward")
    figures = (_figures(frame, "1024x1024", 4, ratio),)
    evidence = Evidence(op=op(name), placement="to", shape="1024x1024", figures=figures)
    return _finding("slow-path", [name], frame, evidence, "time", rests_on_timing=True)


def looping(name, launches=800, ratio=None, **more):
    frame = _frame(f"{name}.forward")
    figures = (_figures(frame, "256x256", 100, ratio), _figures(frame, "batch 8", launches, ratio))
    growth = Growth("launches", "256x256", 100, "batch 8", launches)
    evidence = Evidence(op=op(name), placement="to", shape="batch 8", figures=figures, growth=growth)
    return _finding("launch-bound", [name], frame, evidence, "count", **more)


def measurement(sighting, outcome="pass", **more):
    where = {"placement": sighting.placement, "shape": sighting.shape}
    case = Case(op=sighting.op, imports="", setup="", invocation="f()", **where)
    defaults = {"on_device": True}
    return Measurement(op=sighting.op, step=sighting.step, outcome=outcome, case=case, **defaults | more)


def sweep(
    *findings,
    day=0,
    passing=(),
    unrun=(),
    measurements=(),
    version="0.8.3",
    torch="2.13.0",
    device="mps",
    shard=None,
    **environment,
):
    """`passing` are findings whose cases ran clean; `unrun` those whose ops are public but did not run."""
    device_type, predicted = device.removeprefix("emulated-"), device.startswith("emulated-")
    journal = [*measurements, *(measurement(s) for finding in passing for s in finding.sightings)]
    for finding in findings:
        faults = tuple(filter(None, [finding.evidence and finding.evidence.fault]))
        journal += [measurement(s, "fail" if faults else "pass", faults=faults) for s in finding.sightings]
    exercised = sorted({op("Healthy"), *(m.op for m in journal)})
    skipped = {name: "not selected" for f in unrun for name in f.subjects if name not in exercised}
    started = FIRST_DAY + timedelta(days=day)
    run = Run(
        written_by="these tests",
        id=f"day{day}{device}{torch}{version}",
        started=started,
        finished=started,
        environment=Environment(
            library="kornia",
            library_version=version,
            torch_version=torch,
            python_version="3.11.14",
            platform="macOS-26.5",
            device=device,
            device_type=device_type,
            chip="Test chip",
            predicted=predicted,
            timed=not predicted,
            cpu_threads=4,
            **environment,
        ),
        options=Options(timeout_s=60, config_digest="", shard=shard),
        launch_cost=None if predicted else LaunchCost(270e-6, 17e-6, 3e-6),
        ops=OpTotals(len(exercised) + len(skipped), len(exercised), 1),
        exercised=tuple(exercised),
        skipped=skipped,
    )
    found = tuple(replace(finding, device=device_type, predicted=predicted) for finding in findings)
    return folder.Sweep(run, tuple(journal), found)


def save(made, path):
    path.mkdir(parents=True, exist_ok=True)
    folder.write_json(path / folder.RUN, made.run)
    folder.write_findings(path, made.findings)
    (path / folder.JOURNAL).write_bytes(msgspec.json.Encoder().encode_lines(made.measurements))
    return path
