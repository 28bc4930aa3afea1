"""Where the time goes, on a device whose clock only its own kernels move."""

import pytest
import torch

from auditbot.config import load_config
from auditbot.devices.emulated.device import EmulatedMps
from auditbot.protocol.library_source import LibrarySource
from auditbot.records.cases import Case
from auditbot.worker.bench import Bench
from auditbot.worker.measure.timing import attribute


class CompilesOnce(EmulatedMps):
    now, has_compiled = 0.0, False

    def clock(self):
        return self.now

    def kernel(self, op, args, kwargs):
        if op is torch.ops.aten.sin.default and not self.has_compiled:
            self.now, self.has_compiled = self.now + 5, True
        self.now += 0.01 if op is torch.ops.aten.cos.default else 0
        return op(*args, **kwargs)


def test_a_kernel_is_not_blamed_for_its_cold_start(tmp_path):
    bench = Bench(CompilesOnce(), LibrarySource(str(tmp_path), ()), load_config(), lambda *_: None)
    lines = {
        "imports": "import torch",
        "setup": "x = torch.ones(4).to(device)",
        "invocation": "x.sin().cos()",
    }
    [kernel] = attribute(Case(op="f", placement="function", shape="base", **lines), bench).kernels
    assert (kernel.kernel, kernel.device_s) == ("aten::cos", pytest.approx(0.01))
