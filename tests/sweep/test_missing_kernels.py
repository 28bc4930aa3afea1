"""Which missing kernels are only tracker lines."""

import pytest
import torch
from msgspec.structs import replace

from auditbot.devices.emulated.kernels import entries, support
from auditbot.engine.faults import fault_symptoms
from auditbot.engine.patches import may_have_a_patch
from auditbot.protocol.aten_facts import GAINED_FOR_MPS, NEWEST_TORCH
from auditbot.records.cases import Call, Op
from auditbot.records.measurements import Measurement
from auditbot.runs.order import version
from tests.support.github import sweeps


@pytest.mark.parametrize(
    ("kernel", "torch_version", "docs", "fallback", "why"),
    [
        ("_linalg_eigh.eigenvalues", "2.13.0", "", False, "has the kernel"),
        ("_linalg_eigh.eigenvalues", f"{NEWEST_TORCH}.0", "", False, None),
        ("channel_shuffle", "2.13.0", "", False, None),
        ("channel_shuffle", "2.13.0", "", True, "through the CPU"),
        ("channel_shuffle", "2.13.0", "MPS has no ``channel_shuffle``.", False, "documentation"),
        ("channel_shuffle", "2.13.0", "On MPS, set PYTORCH_ENABLE_MPS_FALLBACK=1.", False, "documentation"),
        ("channel_shuffle", "2.13.0", "MPS does not support float64.", False, None),
    ],
)
def test_it_is_listed_under_the_same_id(kernel, torch_version, docs, fallback, why):
    found = sweeps.missing_kernel(kernel)
    fault = replace(found.evidence.fault, aten_op=found.aten_op, fallback=fallback)
    measured = [sweeps.measurement(found.sightings[0], "fail", faults=(fault,))]
    op = Op(found.subjects[0], found.culprit, found.location, about_mps=(docs,))
    on = sweeps.sweep(torch=torch_version).run.environment
    [symptom] = fault_symptoms(op, measured, {}, on, confirmed=False)
    assert (symptom.minor, symptom.family) == (why is not None, "")
    assert why is None or why in symptom.evidence.fault.minor


@pytest.mark.parametrize(("torch_version", "is_minor"), [("2.13.0", True), (f"{NEWEST_TORCH}.0", False)])
def test_torch_is_not_asked_for_a_kernel_that_its_newest_release_has(torch_version, is_minor):
    found = sweeps.missing_kernel("_linalg_eigh.eigenvalues")
    fault = replace(found.evidence.fault, aten_op=found.aten_op, in_kernel=True)
    measured = [sweeps.measurement(found.sightings[0], "fail", faults=(fault,))]
    op = Op(found.subjects[0], found.culprit, found.location)
    on = sweeps.sweep(torch=torch_version).run.environment
    symptoms = fault_symptoms(op, measured, {}, on, confirmed=False)
    assert {(s.owner, s.minor) for s in symptoms} == {("torch", is_minor), ("library", is_minor)}


def test_a_kernel_that_refuses_some_arguments_gets_no_detour_and_behind_an_option_no_issue():
    found = sweeps.missing_kernel("grid_sampler_3d")
    fault = replace(found.evidence.fault, error="RuntimeError: Unsupported Bicubic interpolation")
    measured = sweeps.measurement(found.sightings[0], "fail", faults=(fault,))
    op, on = Op(found.subjects[0], found.culprit, found.location), sweeps.sweep().run.environment
    for origin, is_listed in (("example", False), ("option", True)):
        call = Call(
            origin=origin,
            trusted=True,
            random=False,
            sizes={},
            imports="",
            inputs={},
            builds={},
            invocation="op()",
        )
        catalog = Measurement(op=op.name, step="catalog", outcome="pass", calls=(call,))
        [symptom] = fault_symptoms(op, [catalog, measured], {}, on, confirmed=False)
        assert (symptom.minor, may_have_a_patch(symptom)) == (is_listed, False)


def test_the_table_agrees_with_the_installed_torch():
    supports = (support(name) for name in entries() if name.partition(".")[0] in GAINED_FOR_MPS)
    missing = {name.partition(".")[0] for how, name in supports if how == "missing"} & GAINED_FOR_MPS
    release = version(torch.__version__).release[:2]
    if release >= version(NEWEST_TORCH).release:
        assert not missing
    elif release == (2, 13):
        assert missing == GAINED_FOR_MPS
    else:
        pytest.skip("the table says nothing about this torch")
