"""A made-up run with every part that the report can show."""

from msgspec.structs import replace

from auditbot.records.explanations import Attribution, Gain, KernelTime, Patch, VerifiedPatch, Waste
from auditbot.records.findings import Sighting
from auditbot.records.measurements import Timing
from tests.support.github import sweeps

HOSTILE = """</script></pre><img src=x onerror="document.title='run'"><!-- `<b>` {{ 7 * 7 }} &amp;"""


def measured(name, shape, launches, cpu_s=None, device_s=None, **more):
    counts = sweeps.looping(name, launches).evidence.figures[-1].counts
    verdict = "slower" if cpu_s and device_s > cpu_s else "not slower"
    timing = cpu_s and Timing((cpu_s,), (device_s,), 1.0, verdict)
    sighting = Sighting(sweeps.op(name), "time", "to", shape)
    return sweeps.measurement(sighting, counts=counts, timing=timing, **more)


def probed(name, outcome="pass", **more):
    return sweeps.measurement(Sighting(sweeps.op(name), "probe", "to", "base"), outcome, **more)


def explained(name, text="pool"):
    """Return a slow path that takes 50 ms, of which one kernel holds 40."""
    finding = sweeps.slow(name)
    (at,) = finding.evidence.figures
    frame = replace(at.counts.lines[0].frame, source=text)
    kernel = KernelTime(kernel="aten::mean", frame=frame, order=0, calls=1, device_s=0.04, cpu_s=0.001)
    fix = VerifiedPatch(
        rewrite=Patch(summary=text, function="f", file="f.py", edits=(), diff=f"-mean\n+{text}\n"),
        shape=at.shape,
        gains=(Gain("mps", (0.05,), (0.005,)), Gain("cpu", (0.01,), (0.02,))),
        value_difference=1e-7,
        gradient_difference=None,
        checked=(text,),
        unchecked=("float16",),
    )
    evidence = replace(
        finding.evidence,
        figures=(replace(at, attribution=Attribution((kernel,), 0.002)),),
        kernel=kernel,
        waste=Waste(frame, "aten::mean", (9, 9), 2**30, 2**20),
        fixes=(fix,),
    )
    return replace(finding, evidence=evidence)


def run(text="plain", **how):
    """`text` stands wherever a library or an error has a say."""
    shear = sweeps.bug("Shear", error=f"RuntimeError: {text}")
    shear = replace(shear, repro=f'device = "mps"\n# {text}\n')
    findings = (shear, sweeps.looping("Loop"), explained("Pool", text), sweeps.missing_kernel())
    minor = sweeps.looping("Chatty", minor=True)
    measurements = [
        measured("Loop", "256x256", 98, 1e-3, 5e-3),
        measured("Loop", "batch 8", 798, 1e-2, 9e-2),
        probed("Healthy"),
        measured("Healthy", "256x256", 9, 1e-1, 1e-3),
        measured("Healthy", "batch 8", 9, 1.0, 1e-3),
        measured("Pool", "1024x1024", 4, 1e-2, 5e-2),
    ]
    made = sweeps.sweep(*findings, minor, measurements=measurements, **how)
    skipped = {"kornia.io.load": "reads or writes files", f"kornia.odd{text}": f"it gave {text}"}
    return replace(made, run=replace(made.run, skipped=skipped, notes=(text,)))
