"""Tells the kind of an error from its text, since torch's exception classes say little.

The caller knows that the same call passed on the CPU. Nothing here imports torch.
"""

import re
from typing import Literal

from auditbot.records.base import Kind

# Each makes the outcome unknown.
NoFinding = Literal["out of memory", "a fault of this machine", "needs a tensor on the CPU"]

MAX_ERROR_CHARACTERS = 2000

# Lazy is the device that carries the emulator's tensors.
_MACHINE = (
    r"MPS allocated: 0 bytes|Error Domain=CompilerError|invalid \w+ watermark|backend is supported on macos"
    r"|not linked with support|not compiled with|without \w+ backend|deserialize object on"
    r"|'aten::empty\S*' with arguments from the '(MPS|CUDA)'|from the 'Lazy' backend|\blazy:0"
    r"|_share_\w+: only available"
    r"|when fork\(\) was called|XPC_ERROR_CONNECTION_INVALID"
)
_MEMORY = r"out of memory|invalid buffer size|can't allocate memory|bad_alloc|^MemoryError|_ALLOC_FAILED"
_DTYPE = r"\b(b?float\d+\w*|double|half|complex\w+|u?int\d+|dtypes?)\b"
_REFUSAL = (
    r"not (currently? )?(supported|implemented)|(does ?n.t|not) (have )?support|unsupported|only support"
)
_GPU_FAULT = re.compile(r"command buffer (exited with error|was aborted)|SubmissionsIgnored", re.IGNORECASE)

# The first rule whose patterns all match decides.
_RULES: tuple[tuple[Kind | NoFinding, tuple[str, ...]], ...] = (
    ("a fault of this machine", (_MACHINE,)),
    ("out of memory", (_MEMORY,)),
    # Cases put every tensor on the device, also one that torch wants on the CPU.
    ("needs a tensor on the CPU", (r"should be a \dD CPU|expected \S+ to be on cpu\b",)),
    (
        "missing-op",
        (r"operator '\S+' is not current|could not run '\w+::|missing kernel|fall(ing)? back to .*CPU",),
    ),
    (
        "device-placement",
        (r"same device|different devices|device mismatch|DeviceError|device type tensor to numpy",),
    ),
    ("device-placement", (r"CPU tensor to|storage has not been allocated|device type for generator",)),
    ("device-placement", (r"is on \w+,? but expected|expected object of device type",)),
    ("device-placement", (r"type \(torch\.\w+Tensor\)", r"type \((MPS\w+Type|torch\.(cuda|mps)\.\w+)\)")),
    ("unsupported-dtype", (r"not implemented for '\w+'|function state object for",)),
    ("unsupported-dtype", (_DTYPE, _REFUSAL, r"^(?!.*\bsizes?\b)")),
    ("missing-op", (_REFUSAL + r"|currently supported|\bMPS: .*must be",)),
    ("device-placement", (r"\bcpu\b", r"\b(mps|cuda):\d")),
)


def classify(text: str) -> Kind | NoFinding:
    """Return the kind of an exception or a warning."""
    text = text[:MAX_ERROR_CHARACTERS]
    for kind, patterns in _RULES:
        if all(re.search(pattern, text, re.IGNORECASE) for pattern in patterns):
            return kind
    return "crash"


def classify_death(stderr: str) -> Literal["crash"] | NoFinding:
    """Return the kind of a process's last words. Whatever they name, dying of it is a crash."""
    if re.search(_MACHINE, stderr, re.IGNORECASE):
        return "a fault of this machine"
    return "out of memory" if re.search(_MEMORY, stderr, re.IGNORECASE) else "crash"


def silent_gpu_fault(stderr: str) -> str | None:
    """Return the line that reports failed GPU work, which torch itself does not notice."""
    return next((line.strip() for line in stderr.splitlines() if _GPU_FAULT.search(line)), None)


def is_fallback(warning: str) -> bool:
    return (
        re.search(r"\bMPS\b", warning) is not None
        and re.search(r"fall(ing)? back to .*CPU", warning) is not None
    )


def named_kernel(text: str) -> str | None:
    found = re.search(r"'(aten::[\w.]+)'", text)
    return found[1] if found else None


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip()[:MAX_ERROR_CHARACTERS]


def first_line(error: BaseException) -> str:
    return describe(error).partition("\n")[0][:200]
