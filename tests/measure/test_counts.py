"""The emulator skips the arithmetic of large calls. The counts must be those of the real call."""

import pytest
import torch
import torch._dynamo  # as in a long sweep

from auditbot.config import load_config
from auditbot.config.loading import SweepRequest, with_request
from auditbot.devices.emulated.device import EmulatedMps
from auditbot.protocol.library_source import LibrarySource
from auditbot.records.cases import Case
from auditbot.worker.bench import Bench
from auditbot.worker.measure.counts import count

CONFIG = with_request(load_config(), SweepRequest(device="emulated-mps"))


class Watched(EmulatedMps):
    computed = 0

    def kernel(self, op, args, kwargs):
        result = op(*args, **kwargs)
        self.computed += op is torch.ops.aten.sin.default and not result.is_meta
        return result


class AlwaysComputing(Watched):
    predicted = False


@pytest.mark.parametrize(
    ("invocation", "needs_values"),
    [
        ("x.sin().mT.contiguous().sum((2, 3))", False),
        ("torch.conv2d(x.sin(), x.new_ones(4, 3, 3, 3)).relu_()", False),
        ("[x.sin() for _ in range(int(x.new_tensor(5).item()))]", False),
        ("[x.sin() for _ in range(int(x.max().ceil()) + 1)]", True),
        ("x[x.sin() > 0.5].cos()", True),
        ("x.sin().cpu().neg()", True),
        ("[x.sin() for _ in range(int(torch.zeros(1, device=device).add_(x.max() + 2)))]", True),
    ],
)
def test_the_counts_are_the_same_and_values_are_computed_only_if_they_are_read(invocation, needs_values):
    setup = "x = torch.rand(1, 3, 256, 256).to(device)"
    case = Case(
        op="f",
        placement="function",
        shape="256x256",
        imports="import torch",
        setup=setup,
        invocation=invocation,
    )
    device = Watched()
    quick, real = (
        count(case, Bench(each, LibrarySource("nowhere", ()), CONFIG, lambda *_: None), warm=False)
        for each in (device, AlwaysComputing())
    )
    assert quick == real
    assert bool(device.computed) == needs_values
