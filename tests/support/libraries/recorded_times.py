"""A library with an op for each recorded row of times, and a device whose clock charges those times.

Each op scales its input by its row's number, which is how the clock knows what to charge.
The times are kornia's published ones for an M1 Pro (Apache-2.0). They test the logic, and measure nothing.
"""

import json
from pathlib import Path

import torch

from auditbot.devices.emulated.device import EmulatedMps
from auditbot.worker import aten

FLOOR_US = 270
ROWS = json.loads((Path(__file__).parents[2] / "data" / "m1-pro-times.json").read_text())["rows"]


def _wins_when_large(name, cpu_us, ratio, calls):
    """From the original audit: so many times the CPU's time at 256x256, and half of it at large sizes."""
    times = {1: ratio, 8: 0.5, 32: 0.5}
    by_batch = {str(n): {"cpu": cpu_us * n, "mps": cpu_us * n * share} for n, share in times.items()}
    return {"name": name, "times_us": by_batch, "calls": calls}


# The audit gave only the ratios of these two. Their CPU times are made up, and long enough to matter.
ROWS += [_wins_when_large("ScaleSpaceDetector", 20_000, 2.4, 200), _wins_when_large("jpeg", 5_000, 2.9, 160)]


def times_at(row, batch, items):
    """The sweep's three shapes stand for batch 1, batch 8 and the largest batch."""
    largest = max(row["times_us"], key=int)
    return row["times_us"].get(largest if items > 256 else str(batch), row["times_us"]["1"])


def source():
    op = "def row{0}(points):\n    few = points[:, ::256, 0]\n    return [few * {0} for _ in range({1})][0]\n"
    return "".join(op.format(number, row.get("calls", 1)) for number, row in enumerate(ROWS))


class Replaying(EmulatedMps):
    timed = True
    now = 0.0

    def start(self):
        super().start()
        self.meter = _Meter(self).__enter__()

    def clock(self):
        self.now += 1e-9
        return self.now

    def synchronize(self):
        self.now += FLOOR_US / 1e6


class _Meter(aten.Watcher):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def on_call(self, op, args, kwargs):
        if op is torch.ops.aten.mul.Tensor and isinstance(args[1], int) and args[0].dim() == 2:
            row = ROWS[args[1]]
            times = times_at(row, len(args[0]), 256 * args[0].shape[1])
            microseconds = times["cpu"] if args[0].is_cpu else max(times["mps"] - FLOOR_US, 0)
            self.device.now += microseconds / row.get("calls", 1) / 1e6
        return op(*args, **kwargs)
