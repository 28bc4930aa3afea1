"""Makes one finding of each kernel and kind that a fresh process confirmed."""

import textwrap
from collections.abc import Sequence

from msgspec.structs import replace

from auditbot.engine.replay.suspects import Proof, Suspect, Trial
from auditbot.records.cases import Op
from auditbot.records.explanations import KERNEL_ALONE
from auditbot.records.findings import Evidence, Finding, ShapeFigures, Sighting, fingerprint
from auditbot.records.replays import KERNEL_SUBJECT, ReplayEvidence
from auditbot.records.runs import Environment

_MAX_SUBJECTS = 20

_COMPARING_SCRIPT = """\
{imports}

device = "{device}"


def run(device):
{setup}
    result = {invocation}
    return ({output}).cpu()


torch.testing.assert_close(run(device), run("cpu"), {tolerance}, equal_nan=True)
"""


def as_finding(
    proof: Proof, suspects: Sequence[Suspect], ops: Sequence[Op], environment: Environment
) -> Finding:
    kind, kernel = proof.suspect.cause
    names = {op.definition: op.name for op in ops}
    trial = proof.suspect.trial
    # One sighting for each subject is enough to tell later that it passes, and issues must hold them.
    shown_by: dict[str, Trial] = {}
    for suspect in suspects:
        if len(shown_by) < _MAX_SUBJECTS:
            shown_by.setdefault(_subject(suspect.trial, names), suspect.trial)
    frame = trial.recorded.frames[-1] if trial.recorded.frames else None
    fault = replace(proof.fault, aten_op=kernel, in_kernel=True) if proof.fault else None
    figures = ShapeFigures(proof.call.shapes, timing=proof.timing, first_timing=proof.suspect.timing)
    evidence = Evidence(
        op=_subject(trial, names),
        placement=KERNEL_ALONE,
        shape=proof.call.shapes,
        fault=fault,
        figures=(figures,) if proof.timing else (),
        replay=ReplayEvidence(
            variant=trial.variant,
            test=trial.recorded.test,
            frame=frame,
            backward=trial.recorded.backward,
            recorded=trial.recorded.call.describe(),
            smallest=proof.call.describe(),
            neighbour=proof.neighbour.describe() if proof.neighbour else None,
            order_dependent=proof.order_dependent,
            signatures=len({suspect.trial.recorded.signature for suspect in suspects}),
        ),
    )
    return Finding(
        id=fingerprint(environment.library.partition(".")[0], kind, "torch", kernel),
        kind=kind,
        owner="torch",
        device=environment.device_type,
        subjects=tuple(sorted(shown_by)),
        aten_op=kernel,
        location=frame.location if frame else None,
        error=fault.error if fault else None,
        predicted=environment.predicted,
        repro=_reproducer(proof, environment.device_type),
        culprit=kernel,
        rests_on_timing=proof.timing is not None,
        sightings=tuple(
            sorted(Sighting(op, "replay", t.variant, t.call.shapes) for op, t in shown_by.items())
        ),
        evidence=evidence,
    )


def _subject(trial: Trial, names: dict[str, str]) -> str:
    """Return the public op that made a call. Failing that, the kernel is the public name."""
    for frame in trial.recorded.frames:
        module, _, qualified = frame.function.partition(":")
        if name := names.get(f"{module}:{qualified.partition('.')[0]}"):
            return name
    return KERNEL_SUBJECT + trial.call.name


def _reproducer(proof: Proof, device: str) -> str:
    case = proof.script
    if not proof.fault:
        return case.timing_script(device)
    if not (wrong := proof.fault.difference):
        return f"{case.script(device)}getattr(torch, device).synchronize()\n"
    # Half the error that was seen. An error that has no size shows at any tolerance.
    atol = wrong.device_error / 2 if wrong.device_error else max(wrong.scale, 1)
    return _COMPARING_SCRIPT.format(
        imports=case.imports,
        device=device,
        setup=textwrap.indent(case.setup, "    "),
        invocation=case.invocation,
        output=wrong.output,
        tolerance=f"rtol=0, atol={atol:.3g}",
    )
