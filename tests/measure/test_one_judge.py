"""One table of right and wrong results gets the same verdict from the sweep, replay, patches and check."""

import importlib
import sys

import pytest
import torch

from auditbot.config import load_config
from auditbot.config.loading import SweepRequest, with_request
from auditbot.devices.emulated.device import EmulatedMps, install
from auditbot.engine import verification
from auditbot.engine.recording import read_calls
from auditbot.protocol.library_source import LibrarySource
from auditbot.protocol.messages import Compare, Replay
from auditbot.records.cases import Case
from auditbot.records.replays import Replayed
from auditbot.records.verdicts import worst
from auditbot.worker import comparison
from auditbot.worker.bench import Bench, Prepared
from auditbot.worker.judge.numbers import judge
from auditbot.worker.kernel_cases import replay_job
from auditbot.worker.measure.probe import probe
from auditbot.worker.recorder import Recorder

CONFIG = with_request(load_config(), SweepRequest(device="emulated-mps"))
FLOATS = ["float64", "float32", "float16", "bfloat16", "complex64"]
INTEGERS = ["int64", "int32", "int16", "int8", "uint8"]
# Each change is an expression of the right result, r.
TABLE = [
    *((dtype, "r", "pass") for dtype in (*FLOATS, *INTEGERS, "bool")),
    *((dtype, "r * (1 + torch.finfo(r.dtype).eps)", "pass") for dtype in FLOATS),
    *(
        (dtype, change, "fail")
        for dtype in FLOATS
        for change in ("r * 0", "r * 2", "r * 1.1", "r * torch.nan")
    ),
    *((dtype, change, "fail") for dtype in INTEGERS for change in ("r * 0", "r + 1")),
    *((dtype, "r[1:]", "fail") for dtype in ("float32", "int64")),
    ("bool", "~r", "fail"),
]
LIBRARY = """\
import torch

def turn(x):
    r = x.detach().float().to(torch.{dtype}).flip(0)
    return r
"""
CASE = Case(
    op="judged.turn",
    placement="function",
    shape="base",
    imports="import torch\nimport judged",
    setup="x = (torch.rand(8, 8) * 100).to(device)",
    invocation="judged.turn(x)",
)


class Callers:
    """The change is made by the device's kernel for a sweep and a replay, and by an edit for the others."""

    def __init__(self, folder, dtype, change):
        class Changing(EmulatedMps):
            def kernel(self, op, args, kwargs):
                r = op(*args, **kwargs)
                return eval(change, {"torch": torch, "r": r}) if op is torch.ops.aten.flip.default else r

        path = folder / "judged.py"
        path.write_text(LIBRARY.format(dtype=dtype))
        importlib.invalidate_caches()
        self.folder = folder
        self.changing, self.sound = (
            Bench(device, LibrarySource(str(path), ()), CONFIG, lambda *_: None)
            for device in (Changing(), EmulatedMps())
        )
        self.edited = path.read_text().replace("return r", f"return {change}")

    def sweep(self):
        return probe(CASE, self.changing, seeds=1).outcome

    def replay(self):
        prepared = Prepared(CASE, "cpu", 0)
        with Recorder(self.folder, "recording", CONFIG.replay) as recorder:
            prepared.invoke()
        recorder.close()
        call = read_calls(self.folder)[-1].call
        return replay_job(Replay(call, Replayed("", "", ""), str(self.folder)), self.changing).outcome

    def patches(self):
        return self._after_the_edit(allows="casts")

    def check(self):
        return self._after_the_edit(allows="fixes")

    def _after_the_edit(self, allows):
        def side(source):
            def run(job):
                exec(source, vars(importlib.import_module("judged")))
                return comparison.compare(job, self.sound)

            return run

        old, new = side((self.folder / "judged.py").read_text()), side(self.edited)
        compared = verification.compare(old, new, Compare(CASE, allows=allows), ["cpu", "mps"])
        assert compared
        return worst(each.verdict for each in compared).outcome


@pytest.mark.parametrize(("dtype", "change", "verdict"), TABLE)
def test_every_caller_gives_the_verdict(tmp_path, monkeypatch, dtype, change, verdict):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(install()[0], "allows_float64", True)  # as CUDA does
    sys.modules.pop("judged", None)
    callers = Callers(tmp_path, dtype, change)
    verdicts = {name: getattr(callers, name)() for name in ("sweep", "replay", "patches", "check")}
    assert verdicts == dict.fromkeys(verdicts, verdict)


@pytest.mark.parametrize("factor", [0, 2])
@pytest.mark.parametrize(
    "exact",
    [
        lambda x: (x * 2).exp().bfloat16().double(),  # a few large values among small ones
        lambda x: x * 1e-7,  # as small as a gradient
    ],
)
def test_neither_a_large_value_nor_a_small_scale_excuses_a_wrong_result(exact, factor):
    x = torch.randn(32, 32, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    dtype = torch.bfloat16 if exact(x).max() > 1 else torch.float32
    runs = [exact(x), *(exact(x * (1 + sign * torch.finfo(dtype).eps)).to(dtype) for sign in (1, -1))]
    right = exact(x).to(dtype)
    assert judge("result", right * factor, right, CONFIG.values, lambda: runs).wrong
