"""An emulated device whose fake clock charges what kernels were reported to cost on an Apple M1.

The figures follow kornia's MPS audit of September 2026. They test our logic, and measure nothing.
"""

from auditbot.devices.emulated.device import EmulatedMps
from auditbot.worker import aten
from auditbot.worker.aten import waits
from auditbot.worker.tensors import flat_tensors

LAUNCH_S, SYNC_S, CPU_CALL_S = 17e-6, 253e-6, 3e-6


def nanoseconds_an_element(name, args):
    """Return the cost on the CPU and on the device."""
    dims = args[1] if len(args) > 1 else None
    if name == "mean" and isinstance(dims, list) and args[0].dim() > 5:
        return 4.4, 40
    if name in ("sum", "mean"):
        return (0.07, 1.6) if isinstance(dims, list) and len(dims) > 1 else (0.07, 0.08)
    if name == "max" and isinstance(dims, int) and args[0].dim() > 4:
        return 3, 5.5
    return {"histc": (2, 55), "convolution": (5, 0.4)}.get(name, (0.4, 0.15))


class M1(EmulatedMps):
    timed = True
    now = 0.0

    def start(self):
        super().start()
        self.meter = _Meter(self).__enter__()

    def clock(self):
        self.now += 1e-9
        return self.now

    def synchronize(self):
        self.now += SYNC_S


class _Meter(aten.Watcher):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def on_call(self, op, args, kwargs):
        result = op(*args, **kwargs)
        tensors = flat_tensors([args, result])
        self.device.now += SYNC_S * waits(op, args, kwargs, result)
        if aten.does_work(op) and tensors:
            on_device = not all(tensor.is_cpu for tensor in tensors)
            each = nanoseconds_an_element(aten.short_name(op), args)[on_device] * 1e-9
            self.device.now += (LAUNCH_S if on_device else CPU_CALL_S) + each * max(
                t.numel() for t in tensors
            )
        return result
