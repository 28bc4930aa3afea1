"""Results that a device may rightly give, beside ones that it may not."""

import pytest
import torch

from auditbot.config import load_config
from auditbot.protocol import aten_facts
from auditbot.worker import aten
from auditbot.worker.judge.kernels import KernelRun, judge_kernel, run_on_cpu
from auditbot.worker.tensors import map_tensors

MATRIX = torch.rand(4, 4, generator=torch.Generator().manual_seed(0)) + torch.eye(4)
SYMMETRIC, HALF, LONG = MATRIX @ MATRIX.T, MATRIX.bfloat16(), MATRIX.flatten().repeat(4096)
NEAR_SINGULAR = torch.tensor([[1, 1], [1, 1.000001]])
TIED, DISTINCT = torch.tensor([2.0, 2.0, 1.0]), torch.tensor([2.0, 3.0, 1.0])
TWICE, ONCE, SIGNS = torch.tensor([0, 0, 1]), torch.tensor([0, 2, 1]), torch.tensor([-1.0, 1, -1, 1])
BELOW, SOME, PLANE = torch.tensor([-1.5, 5.5]), torch.tensor([2, 0]), DISTINCT.view(1, 1, 3)
ONE, BOTH_ENDS, SQUARE = torch.tensor(1.0), torch.tensor([-1, 2]), MATRIX[:2, :2].clone()


ZEROS_FIRST, REPEATS = torch.tensor([0.0, 0, 5, 1]), torch.tensor([1.0, 2, 2, 3])
COUNTS, BIG = torch.arange(0, 100_000, 1000), torch.tensor([2**60, 2**60 + 2])


class FirstCall(aten.Watcher):
    found = None

    def on_call(self, op, args, kwargs):
        if not self.found and aten.does_work(op):
            self.found = op, map_tensors(aten.named_arguments(op, args, kwargs), torch.clone)
        return op(*args, **kwargs)


def verdict_on(work, change, change_operand=lambda operand: operand):
    with FirstCall() as watcher:
        work()
    op, arguments = watcher.found
    cpu = run_on_cpu(op, arguments, torch.clone)
    device = KernelRun(change(cpu.result), [*map(change_operand, cpu.operands)])
    return judge_kernel(op, arguments, cpu, device, load_config().values)


@pytest.mark.parametrize(
    ("work", "change", "expected"),
    [
        (lambda: LONG.sum(), lambda r: r * (1 + 1e-5), "pass"),
        (lambda: LONG.sum(), lambda r: r * 1.01, "fail"),
        (lambda: HALF.neg(), lambda r: r * (1 + 2**-7), "pass"),
        (lambda: MATRIX.neg(), lambda r: r[:2], "fail"),
        (lambda: BELOW.clamp(min=1e-7), lambda r: r.masked_fill(r < 1, 0), "fail"),
        (lambda: BELOW * 2.0, lambda r: r + 1e-7, "pass"),
        (lambda: torch.rand(3), lambda r: r + 1, "unknown"),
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
        (lambda: torch.searchsorted(REPEATS, DISTINCT), lambda r: r + 1000, "fail"),
        (lambda: DISTINCT.topk(2, sorted=False), lambda r: (r[0], r[1] * 0), "fail"),
        (lambda: ZEROS_FIRST.argmax(), lambda r: r * 0, "fail"),
        (lambda: ZEROS_FIRST.argmin(), lambda r: 1 - r, "pass"),
        (lambda: TIED.sort(), lambda r: (r[0], r[1][[0, 2, 1]]), "pass"),
        (lambda: TIED.sort(), lambda r: (r[0], r[1][[0, 1, 1]]), "fail"),
        (lambda: TIED.sort(stable=True), lambda r: (r[0], r[1][[0, 2, 1]]), "fail"),
        (lambda: COUNTS * 1, lambda r: r + 50, "fail"),
        (lambda: BIG * 1, lambda r: r + 1, "fail"),
    ],
)
def test_verdict(work, change, expected):
    verdict = verdict_on(work, change)
    assert ("fail" if verdict.wrong else "unknown" if verdict.unknown else "pass") == expected


def test_a_kernel_that_damages_its_input_is_wrong():
    assert verdict_on(MATRIX.neg, lambda result: result, lambda operand: operand + 1).wrong.output == "x0"


def test_each_name_in_the_table_of_facts_is_an_op_of_some_supported_torch():
    tables = [
        table for name, table in vars(aten_facts).items() if isinstance(table, set | dict) and name.isupper()
    ]
    names = set().union(*tables) - aten_facts.WORKSPACE_OUTPUTS - aten_facts.MAY_BE_ON_CPU
    assert len(names) > 100
    assert {name for name in names if not hasattr(torch.ops.aten, name)} <= {
        "_upsample_lanczos2d_aa",
        "cholesky",
    }
