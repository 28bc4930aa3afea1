"""The emulator against torch's own record of what MPS can do in float32, for the installed release."""

import ast
import subprocess
import sys
from importlib.resources import files

import pytest

# Their samples ask for float64, for a tensor that must stay on the CPU, or for a kernel of the CPU.
UNFIT_SAMPLES = {
    *("softmaxwith_dtype", "nn.functional.softminwith_dtype", "tensor_split"),
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",
}
# torch lists these for a sample other than the first, or because its own test cannot compare them.
LISTED_FOR_OTHER_SAMPLES = {
    *(
        "to",
        "svd_lowrank",
        "linalg.norm",
        "linalg.normsubgradients_at_zero",
        "linalg.matrix_norm",
        "masked.median",
        "nn.functional.grid_sample",
    )
}
# Importing torch's test tables changes global state, so it happens in a process of its own.
SURVEY = """
import warnings, torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map_only
from auditbot.devices.emulated.device import EmulatedMps
from auditbot.protocol.error_kinds import NotEmulated

warnings.simplefilter("ignore")
device, found = EmulatedMps(), {}
device.start()
for op in op_db:
    if torch.float32 not in op.dtypes or op.name.startswith(("sparse.", "jiterator", "_scaled_mm")):
        continue
    try:
        sample = next(iter(op.sample_inputs("cpu", torch.float32)))
        given = (sample.input, sample.args, sample.kwargs)
        first, args, kwargs = tree_map_only(torch.Tensor, torch.clone, given)
        op(first, *args, **kwargs)
    except Exception:
        continue
    with device.active():
        try:
            first, args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to("mps"), given)
            op(first, *args, **kwargs | ({"device": "mps"} if "device" in kwargs else {}))
            error = ""
        except NotEmulated:  # It is no refusal, and makes a case unknown.
            continue
        except Exception as caught:
            error = str(caught)[:150]
    for_mps = [d for d in op.decorators if getattr(d, "device_type", "") == "mps"]
    is_excused = any(not d.test_name and not d.dtypes for d in for_mps)
    should_run = torch.float32 in op.supported_dtypes("mps") and not is_excused
    found[op.name, op.variant_test_name] = (error, should_run)
print(repr(found))
"""


def failing_on_mps():
    """Return the names in each of torch's tables that hold for float32. They are locals of one function."""
    source = files("torch").joinpath("testing/_internal/common_mps.py").read_text()
    tables = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.AnnAssign | ast.Assign) and isinstance(node.value, ast.Dict):
            name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
            entries = zip(node.value.keys, map(ast.unparse, node.value.values), strict=True)
            tables.setdefault(
                name, {key.value for key, dtypes in entries if dtypes == "None" or "float32" in dtypes}
            )
    return tables


@pytest.fixture(scope="module")
def survey():
    done = subprocess.run([sys.executable, "-c", SURVEY], capture_output=True, text=True, check=True)
    found = ast.literal_eval(done.stdout.splitlines()[-1])
    assert len(found) > 550
    return found


def is_listed(op, names):
    return op[0] in names or "".join(op) in names


def test_the_emulator_refuses_nothing_that_mps_runs(survey):
    expected = set().union(*(names for table, names in failing_on_mps().items() if "GRAD" not in table))
    refused = {op: error for op, (error, should_run) in survey.items() if error and should_run}
    assert {op: error for op, error in refused.items() if not is_listed(op, expected | UNFIT_SAMPLES)} == {}


def test_the_emulator_refuses_what_mps_lacks(survey):
    lacking = failing_on_mps()["UNIMPLEMENTED_XFAILLIST"] - LISTED_FOR_OTHER_SAMPLES
    assert [op for op, (error, _) in survey.items() if not error and is_listed(op, lacking)] == []
