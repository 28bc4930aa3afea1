"""Tells the kind of an error from its text, since torch's exception classes say little.

The caller knows that the same call passed on the CPU. An error that is no fault of the library
or of torch gets a Reason in place of a kind.
"""

import re
import traceback

from auditbot.records.kinds import Kind
from auditbot.records.verdicts import Reason

MAX_ERROR_CHARACTERS = 2000

_MACHINE = (
    r"MPS allocated: 0 bytes|invalid \w+ watermark|backend is supported on macos"
    r"|not linked with support|not compiled with|without \w+ backend|deserialize object on"
    r"|'aten::empty\S*' with arguments from the '(MPS|CUDA)'|_share_\w+: only available"
    r"|backend is unavailable|requires macOS"
    # Metal's reasons for dropping sound work: another's fault, earlier faults, and the watchdog.
    r"|victim of GPU error|prior/excessive GPU errors|SubmissionsIgnored|Impacting ?Interactivity"
    r"|when fork\(\) was called|XPC_ERROR_CONNECTION_INVALID"
    # The operating system's own words for a full disk, a failing one, or a spent resource.
    r"|no space left on device|dis[ck] quota exceeded|read-only file system|input/output error"
    r"|too many open files|resource temporarily unavailable|can't start new thread"
    r"|PytorchStreamWriter failed writing|inline_container\.cc.*unexpected pos"  # torch.save on a full disk
)
_MEMORY = (
    r"out ?of ?memory|insufficient memory|invalid buffer size|(can't|cannot|failed to) allocate memory"
    r"|bad_alloc|^MemoryError|_ALLOC_FAILED"
)
_DTYPE = (
    r"\b(b?float\d*\w*|b?fp?16|double|half|complex\w*|u?int\d*|long|bool|byte|char|short|integral"
    r"|dtypes?|scalar type)\b"
)
_REFUSAL = (
    r"not (currently? )?(supported|implemented)|(does ?n.t|not) (have )?(support|allow)|unsupported"
    r"|only support|supports? .*(only|got)\b|supported only|only .* are supported"
)
# The limits of a Metal kernel, where the text does not say "support".
_LIMIT = r"\bMPS\b.*(must be|must both|requires|too many)|Metal max|threadgroup memory|limit .* MPS\b"
# Python refuses things too ("unsupported operand type"). A kernel's refusal is a RuntimeError or a
# subclass of it, so an error of any other class counts as one only if it names a backend.
_OTHER_CLASS = r"(?!(Runtime|NotImplemented|Accelerator)Error)(?-i:[A-Z][a-z]*)\w*: "
_NOT_PYTHONS = rf"^(?!{_OTHER_CLASS})|\b(MPS|CUDA|Metal)\b"
_GPU_FAULT = re.compile(r"command buffer (exited with error|was aborted)|SubmissionsIgnored", re.IGNORECASE)
_NO_SHADER = "Error Domain=CompilerError"
_FALLBACK = r"fall(ing)? back (to|on) .*CPU"

# The first rule whose patterns all match decides.
_RULES: tuple[tuple[Kind | Reason, tuple[str, ...]], ...] = (
    (Reason.MACHINE, (_MACHINE,)),
    (Reason.NOT_EMULATED, (r"from the 'Lazy' backend|\blazy:0",)),  # Lazy carries the emulator's tensors.
    (Reason.OUT_OF_MEMORY, (_MEMORY,)),
    ("crash", (_NO_SHADER,)),  # The compiler's own words may say "unsupported".
    ("crash", (r"by an in-?place operation|in an in-?place operation|being modified inplace",)),  # autograd's
    # Cases put every tensor on the device, also one that torch wants on the CPU.
    (Reason.NEEDS_CPU_TENSOR, (r"should be a \dD CPU|expected \S+ to be on cpu\b",)),
    (
        "missing-op",
        (r"operator '\S+' is not current|could not run '\w+::|missing kernel|" + _FALLBACK,),
    ),
    (
        "device-placement",
        (r"same device|different devices|device mismatch|DeviceError|device type tensor to numpy",),
    ),
    ("device-placement", (r"CPU tensor to|storage has not been allocated|device type for generator",)),
    ("device-placement", (r"is on \w+,? but expected|expected object of device type",)),
    ("device-placement", (r"\.is_mps\(\)|be (an )?MPS (tensor|layout)|is not (on the )?MPS",)),
    ("device-placement", (r"type \(torch\.\w+Tensor\)", r"type \((MPS\w+Type|torch\.(cuda|mps)\.\w+)\)")),
    ("unsupported-dtype", (r"not implemented for '\w+'|function state object for|undefined type",)),
    # torch's operators swallow a TypeError, such as MPS's refusal of float64, and Python then says this.
    ("unsupported-dtype", (r"unsupported operand type.*'(Tensor|Parameter)' and '(Tensor|Parameter)'",)),
    ("unsupported-dtype", (_NOT_PYTHONS, _DTYPE, _REFUSAL, r"^(?!.*\bsizes?\b)")),
    ("missing-op", (_NOT_PYTHONS, f"{_REFUSAL}|currently supported|{_LIMIT}")),
    ("device-placement", (r"\bcpu\b", r"\b(mps|cuda):\d")),
)


FALLBACK_WARNING = rf"(?s)(?=.*\bMPS\b).*({_FALLBACK})"


class NotEmulated(NotImplementedError):
    """The emulator cannot do this, though a real device may."""


def classify(text: str) -> Kind | Reason:
    """Return the kind of an exception or a warning."""
    text = text[:MAX_ERROR_CHARACTERS]
    for kind, patterns in _RULES:
        if all(re.search(pattern, text, re.IGNORECASE) for pattern in patterns):
            return kind
    return "crash"


def classify_error(error: BaseException) -> Kind | Reason:
    """Return the kind of an exception. A fault of the machine stays one when a library wraps it."""
    if isinstance(error, NotEmulated):
        return Reason.NOT_EMULATED
    chain = "".join(traceback.format_exception(error, limit=0))
    return Reason.MACHINE if re.search(_MACHINE, chain, re.IGNORECASE) else classify(describe(error))


def excuse_for_death(stderr: str) -> Reason | None:
    """Return why a process's death is no crash, if the end of its stderr shows a reason."""
    if re.search(_MACHINE, stderr, re.IGNORECASE):
        return Reason.MACHINE
    return Reason.OUT_OF_MEMORY if re.search(_MEMORY, stderr, re.IGNORECASE) else None


def lacks_cuda(error: BaseException) -> bool:
    return bool(re.search(r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs", str(error)))


def is_about_a_shader(text: str) -> bool:
    """A virtual GPU cannot compile some shaders. On a real one, that is a bug of torch's."""
    return _NO_SHADER in text


def silent_gpu_fault(stderr: str) -> str | None:
    """Return the line that reports failed GPU work, which torch itself does not notice."""
    return next((line.strip() for line in stderr.splitlines() if _GPU_FAULT.search(line)), None)


def is_fallback(warning: str) -> bool:
    return bool(re.match(FALLBACK_WARNING, warning, re.IGNORECASE))


def without_origin(warning: str) -> str:
    return warning.partition(" (Triggered internally")[0]


def named_kernel(text: str) -> str | None:
    found = re.search(r"'(aten::[\w.]+)'", text)
    return found[1] if found else None


def describe(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}".strip()[:MAX_ERROR_CHARACTERS]
    return re.sub(r"\bLazy(?=[A-Z]\w*Type\b)", "MPS", text)  # Lazy carries the emulator's tensors.


def first_line(error: BaseException) -> str:
    return describe(error).partition("\n")[0][:200]
