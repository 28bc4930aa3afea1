"""Results that a device may rightly give, beside ones that it may not."""

import pytest
import torch

from auditbot.config import load_config
from auditbot.worker.judge.judging import run_on_cpu, wrong_output
from auditbot.worker.judge.values import NotComparable
from auditbot.worker.kernels.operands import Operands

MATRIX = torch.rand(4, 4, generator=torch.Generator().manual_seed(0)) + torch.eye(4)
SYMMETRIC, HALF, LONG = MATRIX @ MATRIX.T, MATRIX.bfloat16(), MATRIX.flatten().repeat(4096)
NEAR_SINGULAR = torch.tensor([[1, 1], [1, 1.000001]])
TIED, DISTINCT = torch.tensor([2.0, 2.0, 1.0]), torch.tensor([2.0, 3.0, 1.0])
TWICE, ONCE, SIGNS = torch.tensor([0, 0, 1]), torch.tensor([0, 2, 1]), torch.tensor([-1.0, 1, -1, 1])
BELOW, SOME, PLANE = torch.tensor([-1.5, 5.5]), torch.tensor([2, 0]), DISTINCT.view(1, 1, 3)
ONE, BOTH_ENDS, SQUARE = torch.tensor(1.0), torch.tensor([-1, 2]), MATRIX[:2, :2].clone()


@pytest.fixture
def judge(record, tmp_path):
    def judge(work, change):
        inputs = Operands(record(work)[0][0], tmp_path)
        result, operands = run_on_cpu(inputs)
        try:
            wrong = wrong_output(inputs, run_on_cpu(inputs), (change(result), operands), load_config().values)
        except NotComparable:
            return "unknown"
        return "fail" if wrong else "pass"

    return judge


@pytest.mark.parametrize(
    ("work", "change", "expected"),
    [
        (lambda: LONG.sum(), lambda r: r * (1 + 1e-5), "pass"),
        (lambda: LONG.sum(), lambda r: r * 1.01, "fail"),
        (lambda: HALF.neg(), lambda r: r * (1 + 2**-7), "pass"),
        (lambda: MATRIX.neg(), lambda r: r[:2], "fail"),
        (lambda: BELOW.clamp(min=1e-7), lambda r: r.masked_fill(r < 1, 0), "fail"),
        (lambda: BELOW * 2.0, lambda r: r + 1e-7, "pass"),
        (lambda: torch.rand(3), lambda r: r + 1, "pass"),
        (lambda: torch.rand(3), lambda r: r[:2], "fail"),
        (lambda: TIED.max(0), lambda r: (r[0], 1 - r[1]), "pass"),
        (lambda: TIED.max(0), lambda r: (r[0] - 1, r[1]), "fail"),
        (lambda: DISTINCT.max(0), lambda r: (r[0], 1 - r[1]), "fail"),
        (lambda: DISTINCT.topk(2, sorted=False), lambda r: (r[0].flip(0), r[1].flip(0)), "pass"),
        (lambda: torch.linalg.svd(MATRIX), lambda r: (r[0] * SIGNS, r[1], r[2] * SIGNS[:, None]), "pass"),
        (lambda: torch.linalg.svd(MATRIX), lambda r: (r[0] * SIGNS, r[1], r[2]), "fail"),
        (lambda: torch.linalg.eigh(SYMMETRIC), lambda r: (r[0], r[1] * SIGNS), "pass"),
        (lambda: torch.linalg.eigh(SYMMETRIC), lambda r: (r[0], r[1].flip(1)), "fail"),
        (lambda: torch.linalg.eig(MATRIX), lambda r: (r[0].flip(0), r[1].flip(1)), "pass"),
        (lambda: torch.linalg.eig(MATRIX), lambda r: (r[0] + 1, r[1]), "fail"),
        (lambda: torch.linalg.qr(MATRIX), lambda r: (r[0] * SIGNS, r[1] * SIGNS[:, None]), "pass"),
        (lambda: torch.linalg.inv_ex(NEAR_SINGULAR), lambda r: (r[0] * torch.nan, r[1]), "unknown"),
        (lambda: torch.linalg.inv_ex(MATRIX), lambda r: (r[0] * 2, r[1]), "fail"),
        (lambda: TIED.index_put((TWICE,), DISTINCT), lambda r: r + 1, "unknown"),
        (lambda: TIED.index_put((ONCE,), DISTINCT), lambda r: r + 1, "fail"),
        (lambda: TIED.index_put((TWICE,), DISTINCT, accumulate=True), lambda r: r + 1, "fail"),
        (lambda: TIED.scatter(0, TWICE, DISTINCT), lambda r: r + 1, "unknown"),
        (lambda: TIED.scatter(0, SOME, DISTINCT), lambda r: r + 1, "fail"),
        (lambda: TIED.scatter(0, TWICE, -1.0), lambda r: r + 1, "fail"),
        (lambda: TIED.index_copy(0, TWICE, DISTINCT), lambda r: r + 1, "unknown"),
        (lambda: TIED.index_put((TWICE,), ONE), lambda r: r + 1, "fail"),
        (lambda: TIED.put(BOTH_ENDS, BELOW), lambda r: r + 1, "unknown"),
        (lambda: TIED.as_strided_scatter(SQUARE, (2, 2), (1, 1)), lambda r: r + 1, "unknown"),
        (lambda: SIGNS.as_strided_scatter(SQUARE, (2, 2), (2, 1)), lambda r: r + 1, "fail"),
        (lambda: TIED.put(TWICE, DISTINCT), lambda r: r + 1, "unknown"),
        (lambda: torch.ops.aten.max_unpool2d(PLANE, TWICE.view(1, 1, 3), [2, 2]), lambda r: r + 1, "unknown"),
        (lambda: torch.ops.aten.max_unpool2d(PLANE, ONCE.view(1, 1, 3), [2, 2]), lambda r: r + 1, "fail"),
        (lambda: BELOW.to(torch.uint8), lambda r: r * 0, "unknown"),
        (lambda: BELOW.to(torch.int8), lambda r: r * 0, "fail"),
    ],
)
def test_verdict(judge, work, change, expected):
    assert judge(work, change) == expected


def test_a_kernel_that_damages_its_input_is_wrong(record, tmp_path):
    inputs = Operands(record(MATRIX.neg)[0][0], tmp_path)
    result, [operand] = cpu = run_on_cpu(inputs)
    assert wrong_output(inputs, cpu, (result, [operand + 1]), load_config().values).output == "x0"
