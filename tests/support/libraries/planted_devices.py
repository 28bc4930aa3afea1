"""Emulated devices with faults planted in their kernels."""

import ctypes
import os
import sys
import time

import torch

from auditbot.devices.emulated.device import EmulatedMps

aten = torch.ops.aten


class BrokenKernels(EmulatedMps):
    deferred = None

    def kernel(self, op, args, kwargs):
        self.refuse_some_inputs(op, args, kwargs)
        result = op(*args, **kwargs)
        if op is aten.erf.default:
            print("failed assertion `buffer is not large enough'", file=sys.stderr, flush=True)
            os.abort()
        if op is aten.sinh.default:
            ctypes.string_at(0)
        if op is aten.topk.default:  # Sound, like the next: it only settles what torch leaves open.
            values, indices = op(args[0].flip(0), *args[1:])
            return values, len(args[0]) - 1 - indices
        if op is aten.index_put.default:
            return op(args[0], [args[1][0].flip(0)], args[2].flip(0))
        if op is aten.cosh.default:
            return result + 0.25
        if op is aten.tan.default:
            self.deferred = RuntimeError("the kernel trapped")
        if op is aten.atan.default:
            print("Error: command buffer exited with error status.", file=sys.stderr, flush=True)
        if op is aten.asinh.default:
            hoard = [torch.ones(2**24) for _ in range(24)]
            time.sleep(60)
            return hoard[0]
        return result

    def refuse_some_inputs(self, op, args, kwargs):
        if op is aten.repeat_interleave.Tensor:
            if args[0].sum() != kwargs["output_size"]:
                os.abort()  # A GPU asserts where the CPU raises.
            raise RuntimeError("it trapped")
        if op is aten.erfinv.default:
            raise RuntimeError("it trapped" if args[0].any() else "it trapped on zeros")
        if op is aten.log1p.default and args[0].numel() > 2**16:
            raise RuntimeError("Output channels > 65536 not supported at the MPS device.")

    def synchronize(self):
        error, self.deferred = self.deferred, None
        if error:
            raise error


class FakeClock(EmulatedMps):
    """Timed by a clock that only its own kernels, and each look at it, move."""

    timed = True
    now = 0.0

    def clock(self):
        self.now += 1e-3
        return self.now

    def kernel(self, op, args, kwargs):
        self.now += 1e-5
        if op is aten.sign.default:
            self.now += 5e-5
        if op is aten.expm1.default:
            self.now += 1e-8 * args[0].numel()
        return op(*args, **kwargs)
