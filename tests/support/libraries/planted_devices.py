"""Emulated devices with faults planted in their kernels."""

import ctypes
import os
import sys
import time
import traceback
import warnings

import torch

from auditbot.devices.emulated import dispatch, kernels
from auditbot.devices.emulated.device import EmulatedMps
from auditbot.records.verdicts import Reason
from auditbot.worker.bench import Refused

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
        if op is aten.acosh.default and not args[0].is_contiguous():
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


class Stalls(FakeClock):
    """At a large shape, expm1 is given up under the clock, and log1p already while it is counted.

    It answers as the parent does after a timeout, so that no test has to wait for one.
    """

    def kernel(self, op, args, kwargs):
        if op is aten.expm1.default and args[0].numel() > 2**18 and _is_timed():
            raise Refused("no result in time", Reason.OVER_BUDGET)
        if op is aten.log1p.default and args[0].numel() > 2**21:
            raise Refused("no result in time", Reason.TIMED_OUT)
        self.now += 0.02 * (op in (aten.expm1.default, aten.log1p.default))
        return super().kernel(op, args, kwargs)


def _is_timed():
    return any(step.name == "time_case" for step in traceback.extract_stack())


class Uneven(FakeClock):
    """expm1 takes 20 s. The first five calls of log1p after a pause take five times as long as the rest."""

    last_call = streak = 0

    def kernel(self, op, args, kwargs):
        self.now += 20 * (op is aten.expm1.default)
        if op is aten.log1p.default:
            self.streak = self.streak + 1 if self.now - self.last_call < 3e-3 else 0
            self.now += 4e-3 * (self.streak < 5)
            self.last_call = self.now
        return op(*args, **kwargs)


METAL_REASONS = {
    aten.erf.default: "Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)",
    aten.sinh.default: "Discarded (victim of GPU error/recovery)",
    aten.cosh.default: "Impacting Interactivity",
    aten.tan.default: "Ignored (for causing prior/excessive GPU errors)",
    aten.expm1.default: "Caused GPU Hang Error",
}


class Metal(BrokenKernels):
    """It fails as torch 2.15 does on a Mac, and words its own errors as no rule expects."""

    def start(self):
        super().start()
        dispatch._MIXED = "batch2 is not where this kernel looks for it"
        kernels._REFUSES_THE_COPY = True

    def kernel(self, op, args, kwargs):
        if op in METAL_REASONS:
            self.deferred = RuntimeError(f"MPS command buffer execution failed: {METAL_REASONS[op]}")
        if op is aten.atan.default:
            print(
                "Error: command buffer exited with error status.\nInsufficient Memory",
                file=sys.stderr,
                flush=True,
            )
        if op is aten.atan2.default and args[0].dtype != args[1].dtype:
            os.abort()
        if op is aten.asinh.default:
            warnings.warn("asinh: too large for MPS. Falling back on CPU.", stacklevel=1)
        return op(*args, **kwargs)


class AbortsOnMixedDtypes(EmulatedMps):
    """Metal kills the process for a product of half and float32 operands, where the CPU raises."""

    def kernel(self, op, args, kwargs):
        try:
            return op(*args, **kwargs)
        except RuntimeError:
            if len({arg.dtype for arg in args if torch.is_tensor(arg) and arg.is_floating_point()}) > 1:
                print("failed assertion `cannot have different datatype'", file=sys.stderr, flush=True)
                os.abort()
            raise


class LacksAShader(EmulatedMps):
    def kernel(self, op, args, kwargs):
        if op is aten.erf.default:
            raise RuntimeError(
                "Failed to create pipeline state: Error Domain=CompilerError Code=2 unsupported"
            )
        return op(*args, **kwargs)


class VirtualAndLacksAShader(LacksAShader):
    def is_virtual(self):
        return True
