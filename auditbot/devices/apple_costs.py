"""What work costs on an Apple GPU, for estimates where nothing is timed.

The constants, and most slow kernels, were fitted to kornia's published benchmarks (Apache-2.0) of
release 0.9.1, on an M1 Pro with torch 2.14. For ops held out of the constants' fit, half of the
estimates are within a factor of 1.2 of the measured time, and nine in ten within 2.9.
"""

import functools
from dataclasses import dataclass

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from auditbot.records.explanations import Estimate

_LAUNCH_S, _WAIT_S, _BYTE_S = 11.5e-6, 326e-6, 7.5e-12


@dataclass(frozen=True)
class SlowKernel:
    element_s: float  # for each element of the call's largest tensor
    torch: str  # the releases of which that is assumed
    source: str
    picks: bool = False  # it reads only some of its input, so its output's elements count


_BENCHMARKS = "kornia's 0.9.1 benchmarks, on an M1 Pro with torch 2.14"
_AUDIT = "kornia's MPS audit of September 2026, on an M1 with a torch 2.15 nightly"
_SCATTER, _SORT = SlowKernel(3.74e-9, "<2.17", _BENCHMARKS), SlowKernel(1.53e-9, "<2.17", _BENCHMARKS)
# By aten name. A later torch may replace any of these kernels, so each entry ends with the newest known.
_SLOW_KERNELS = {
    **dict.fromkeys(("scatter_add", "scatter_add_"), _SCATTER),
    **dict.fromkeys(("median", "sort"), _SORT),
    **dict.fromkeys(("index_select", "gather"), SlowKernel(0.198e-9, "<2.17", _BENCHMARKS, picks=True)),
    "bincount": SlowKernel(90e-9, "<2.17", _AUDIT),
    "histc": SlowKernel(55e-9, "<2.17", _AUDIT),
}


def estimate(launches: int, waits: int, moved_bytes: int) -> Estimate:
    return Estimate(launches * _LAUNCH_S + waits * _WAIT_S, moved_bytes * _BYTE_S)


@functools.cache
def slow_kernel(name: str) -> SlowKernel | None:
    known = _SLOW_KERNELS.get(name)
    return known if known and Version(torch.__version__).base_version in SpecifierSet(known.torch) else None
