"""An emulated device whose fake clock charges what kernels were reported to cost on an Apple M1.

The figures follow kornia's MPS audit of September 2026. They test our logic, and measure nothing.
"""

from auditbot.devices.emulated.device import EmulatedMps
from auditbot.worker.trace import Trace, all_on_cpu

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
        self.meter = Trace(self.charge).__enter__()

    def clock(self):
        self.now += 1e-9
        return self.now

    def synchronize(self):
        self.now += SYNC_S

    def charge(self, call):
        call.run()
        self.now += SYNC_S * call.waits
        if call.does_work and call.tensors:
            on_device = not all_on_cpu(call.tensors)
            each = nanoseconds_an_element(call.name, call.args)[on_device] * 1e-9
            self.now += (LAUNCH_S if on_device else CPU_CALL_S) + each * max(t.numel() for t in call.tensors)
