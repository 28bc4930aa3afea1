"""An emulated device with the triggers of fifteen public MPS bugs planted in its kernels."""

import os
import sys
from contextlib import contextmanager

import torch

from auditbot.devices.emulated.device import EmulatedMps
from auditbot.devices.emulated.tensor import DeviceTensor


def is_channels_last(tensor):
    return tensor.dim() == 4 and tensor.stride(1) == 1 and tensor.stride(3) > 1


def running_average(values, width, stride):
    """Pool the last dim with a float32 sum that takes each value in, and later out again."""
    totals = []
    for row in values.reshape(-1, values.shape[-1]).numpy():
        total = row[:width].sum()
        totals.append(total)
        for entering, leaving in zip(row[width:], row, strict=False):
            total = total + entering - leaving
            totals.append(total)
    return torch.tensor(totals).reshape(*values.shape[:-1], -1)[..., ::stride] / width


def linear_ignoring_strides(x, weight, bias=None):
    as_if_dense = weight.values_on_cpu.as_strided(weight.shape, (weight.shape[1], 1))
    return DeviceTensor(torch.nn.functional.linear(x.values_on_cpu, as_if_dense))


class KnownBugs(EmulatedMps):
    """Each method named after a kernel gets the right result and the arguments, and returns a result."""

    timed = True
    now = 0.0

    def __init__(self):
        self.bounds_by_shape = {}

    def start(self):
        super().start()
        # The emulator splits this op up, where MPS has a kernel for it.
        self.library = torch.library.Library("aten", "IMPL")
        self.library.impl("linear", linear_ignoring_strides, "AutogradLazy")

    @contextmanager
    def active(self):
        """Note which operands are on the CPU, which `kernel` cannot tell."""

        def noting(op, args, kwargs):
            self.on_host = [argument for argument in args if type(argument) is torch.Tensor]
            # The emulator may lack this kernel, and so never reach `kernel`.
            if op is torch.ops.aten._linalg_svd.default:
                return self.singular_values(*args, **kwargs)
            return dispatch(op, args, kwargs)

        with super().active():
            dispatch, DeviceTensor.dispatch = DeviceTensor.dispatch, noting
            try:
                yield
            finally:
                DeviceTensor.dispatch = dispatch

    def clock(self):
        self.now += 1e-3
        return self.now

    def kernel(self, op, args, kwargs):
        result = op(*args, **kwargs)
        planted = getattr(self, "on_" + op.name().partition("::")[2].partition(".")[0], None)
        return planted(result, *args, **kwargs) if planted else result

    def on_avg_pool2d(self, result, x, kernel, stride=(), padding=0, ceil_mode=False, *rest):
        if ceil_mode and (x.shape[-1] - kernel[-1]) % (stride or kernel)[-1]:
            result[..., -1] /= 2
        if x.shape[-1] > 16_000 and kernel[0] == 1 and x.max() > 1e6:
            return running_average(x, kernel[-1], (stride or kernel)[-1])
        return result

    def on_mm(self, result, *matrices):
        for matrix in matrices:
            if matrix.storage_offset() and matrix.untyped_storage().nbytes() // 4 > 2**15:
                raise RuntimeError("subRange.start (1) is not less than length of dimension[0]")
        return result

    def on_max_pool3d_with_indices(self, result, x, *rest):
        self.now += 1e-7 * x.numel()
        return result

    def on_hardshrink(self, *_):
        raise NotImplementedError(
            "The operator 'aten::hardshrink.out' is not currently implemented for the MPS device."
        )

    def on_where(self, result, condition, x, y):
        if condition.dim() == 2 and condition.stride() == (1, condition.shape[0]):
            return torch.where(condition.t().reshape(condition.shape), x, y)
        return result

    def on_native_batch_norm(self, result, x, *rest):
        if is_channels_last(x) and x.storage_offset():
            return torch.native_batch_norm(x.as_strided(x.shape, x.stride(), 0), *rest)
        return result

    def on_convolution(self, result, x, *rest):
        if is_channels_last(x) and x.stride(3) > x.shape[1]:
            _, channels, height, width = x.shape
            dense = (channels * height * width, 1, channels * width, channels)
            return torch.convolution(x.as_strided(x.shape, dense), *rest)
        return result

    def on_div(self, result, x, other, **options):
        if any(other is tensor for tensor in self.on_host):
            return torch.div(x, other.as_strided((), (), 0), **options)
        return result

    def on_constant_pad_nd(self, result, x, pad, *rest):
        if x.dim() == 5 and any(pad[4:6]) and x.shape[3] * x.shape[4] >= 2**16:
            return result.roll(1, 2)
        return result

    def on_sum(self, result, x, dims=None, *rest, **options):
        if x.dim() == 5 and 1 in x.shape and dims and min(dims) < 0:
            print("failed assertion `Axis must be in range'", file=sys.stderr, flush=True)
            os.abort()
        return result

    def on_clamp(self, result, x, low=None, high=None):
        if isinstance(low, int | float) and abs(low) < 1e-6:
            return x.clamp(self.bounds_by_shape.setdefault(x.shape, low), high)
        return result

    def singular_values(self, matrices, *rest, **options):
        if matrices.numel() >= 2**13:
            raise RuntimeError("Failed to create pipeline state object")
        parts = torch.ops.aten._linalg_svd(matrices.values_on_cpu, *rest, **options)
        return tuple(map(DeviceTensor, parts))

    def on_adaptive_max_pool2d(self, result, x, size):
        rows, columns = (have - have % want for have, want in zip(x.shape[-2:], size, strict=True))
        if rows and columns:
            return torch.ops.aten.adaptive_max_pool2d(x[..., :rows, :columns], size)[0], result[1]
        return result
