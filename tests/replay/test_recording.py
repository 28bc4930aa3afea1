"""What a signature keeps, and that a recorded call comes back as it was."""

import pytest
import torch

from auditbot.engine.recording import read_calls
from auditbot.engine.variants import narrowed, variants
from auditbot.errors import InputError
from auditbot.records.replays import CALLS
from auditbot.worker.bench import Prepared
from auditbot.worker.kernel_cases import read_storage, script_of

BASE = torch.arange(48.0).reshape(2, 3, 2, 4)
SQUARE, OTHER, LARGE = torch.rand(4, 4), torch.rand(4, 4), torch.rand(2**14, 4)


def prepared(call, folder):
    return Prepared(script_of([call], lambda stored: read_storage(folder, stored)), "cpu", 0)


@pytest.mark.parametrize(
    ("work", "signatures"),
    [
        (lambda: (SQUARE.neg(), OTHER.neg()), 1),
        (lambda: (LARGE[1:5].neg(), LARGE[2:6].neg()), 1),
        (lambda: (SQUARE.neg(), SQUARE.t().neg()), 2),
        (lambda: (LARGE[:4].neg(), LARGE[1:5].neg()), 2),
        (lambda: (SQUARE.neg(), LARGE[:4].neg()), 2),
        (lambda: (SQUARE.sum(-1), SQUARE.sum(1), SQUARE.sum(-2)), 3),
        (lambda: (SQUARE + 1, SQUARE + 1.0, SQUARE + 0.0, SQUARE + -0.0), 4),
        (lambda: (SQUARE * SQUARE, SQUARE * OTHER), 2),
    ],
)
def test_layouts_scalars_and_sharing_tell_calls_apart_and_values_do_not(record, work, signatures):
    assert len(record(work)[0]) == signatures


def test_a_view_comes_back_with_its_layout_its_storage_and_its_values_from_before_the_call(record, tmp_path):
    base = BASE.clone()
    left, right = base[1:, 1:, :, ::2], base[:1, :2, :, 1::2]
    [call], _ = record(lambda: left.add_(right))
    first, second = map(prepared(call, tmp_path).variables.get, ("x0", "x1"))
    assert (first.stride(), first.storage_offset()) == (left.stride(), left.storage_offset())
    assert torch.equal(first, BASE[1:, 1:, :, ::2])
    assert first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64, torch.int16, torch.bool])
def test_a_script_builds_the_values_and_the_layout_of_a_call_and_each_variant(record, tmp_path, dtype):
    x, y = BASE.to(dtype)[:, 1:], torch.rand(200).to(dtype)[:4].expand(2, 4)
    [call], _ = record(lambda: x * y)
    made = dict(variants(narrowed(call)))
    assert len(made) >= 8
    for name, variant in {"recorded": call, **made}.items():
        variables = prepared(variant, tmp_path).variables
        for index, operand in enumerate(variant.operands):
            tensor, layout = variables[f"x{index}"], operand.layout
            assert (tensor.shape, tensor.stride()) == (layout.shape, layout.strides), name
            assert tensor.storage_offset() == layout.offset, name
            if not name.startswith("past"):
                assert torch.equal(tensor, (x, y)[index].to(tensor.dtype)), name


def test_infinity_and_nan_survive_the_file_and_the_script(record, tmp_path):
    x = torch.tensor([float("nan"), float("-inf"), 1])
    [call], _ = record(lambda: x.nan_to_num(float("inf"), neginf=-2.0))
    assert prepared(call, tmp_path).invoke().tolist() == [float("inf"), -2, 1]


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_call_with_an_empty_tensor_has_a_script_that_runs(record, tmp_path, place):
    parts = [SQUARE, OTHER[1:]]
    parts.insert(place, torch.empty(0, 4))
    [call], _ = record(lambda: torch.cat(parts))
    assert torch.equal(prepared(call, tmp_path).invoke(), torch.cat(parts))


def test_backward_calls_are_recorded_as_such(record, tmp_path):
    record(lambda: SQUARE.clone().requires_grad_().tanh().sum().backward())
    backward = {recorded.call.name: recorded.backward for recorded in read_calls(tmp_path)}
    assert (backward["tanh"], backward["tanh_backward"]) == (False, True)


@pytest.mark.parametrize(
    ("limits", "kept", "left_out", "uncounted"),
    [
        ({"max_call_mb": 0.1}, 2, {"over replay.max_call_mb": 2}, 0),
        ({"max_disk_mb": 0.4}, 3, {"over replay.max_disk_mb": 1}, 0),
        ({"max_signatures": 1}, 1, {}, 3),
    ],
)
def test_what_a_limit_leaves_out_is_counted(record, limits, kept, left_out, uncounted):
    calls, recorder = record(lambda: (LARGE.neg(), LARGE.abs(), SQUARE.neg(), SQUARE.abs()), **limits)
    assert (len(calls), recorder.left_out, recorder.uncounted_calls) == (kept, left_out, uncounted)


def test_a_call_that_cannot_be_saved_still_runs(record):
    sparse = SQUARE.to_sparse()
    calls, recorder = record(lambda: sparse.to_dense())
    assert (calls, recorder.left_out.total()) == ([], 1)


def test_a_torn_last_line_is_dropped_and_a_name_that_is_code_is_refused(record, tmp_path):
    record(lambda: SQUARE.neg())
    path = tmp_path / f"recording{CALLS}"
    line = path.read_text()
    path.write_text(line + line[:20])
    assert len(read_calls(tmp_path)) == 1
    path.write_text(line.replace('"neg"', '"neg();print"'))
    with pytest.raises(InputError, match="line 1 is damaged"):
        read_calls(tmp_path)
