"""Which missing kernels are only a line in the library's tracker."""

import re

from auditbot.protocol.newest_kernels import GAINED_FOR_MPS, NEWEST_TORCH
from auditbot.records.cases import Op
from auditbot.records.measurements import Fault
from auditbot.records.runs import Environment
from auditbot.runs.ordering import version

_LACKS = re.compile(r"\b(no|not|none|needs?|lacks?|missing|unsupported|requires?)\b", re.IGNORECASE)


def lacks_the_whole_kernel(fault: Fault) -> bool:
    """Otherwise the kernel is there, and refuses only some arguments."""
    return "is not currently implemented" in fault.error


def why_only_listed(fault: Fault, op: Op, on: Environment, *, is_option: bool) -> str | None:
    if fault.kind != "missing-op":
        return None
    if fault.fallback:
        return "the call works, through the CPU"
    if on.device_type != "mps":
        return None
    kernel = (fault.aten_op or "").removeprefix("aten::").partition(".")[0]
    is_absent = lacks_the_whole_kernel(fault)
    if is_option and not is_absent:
        return "torch refuses only this value of an option"
    is_older = version(on.torch_version).release < version(NEWEST_TORCH).release
    if is_absent and is_older and kernel in GAINED_FOR_MPS:
        return f"torch {NEWEST_TORCH} has the kernel"
    if any(_states_it(paragraph, kernel, is_absent=is_absent) for paragraph in op.about_mps):
        return "the op's documentation says so"
    return None


def _states_it(paragraph: str, kernel: str, *, is_absent: bool) -> bool:
    """It says that the kernel is lacking, or gives torch's switch for kernels that are."""
    name = kernel.strip("_").removeprefix("linalg_")
    names_it = bool(name) and re.search(rf"(?<![a-z]){re.escape(name)}\b", paragraph, re.IGNORECASE)
    return bool(names_it and _LACKS.search(paragraph)) or (is_absent and "ENABLE_MPS_FALLBACK" in paragraph)
