"""The matcher's vocabulary: how people and torch word a symptom, a backend, a setting and a kernel.

Every repetition in these patterns is bounded, so that no text makes them crawl.
"""

import re
from dataclasses import dataclass

from auditbot.records.kinds import Complaint

Cues = dict[Complaint, str]  # each symptom, with the words that showed it

SAME_SHARE = 0.8  # of an error's words; people trim and reword what they quote
_MAX_ERROR_WORDS = 14  # torch appends advice, which changes between releases


def any_of(*patterns: str) -> re.Pattern[str]:
    """Return a pattern for any of these as whole words, in any letter case."""
    return re.compile(rf"(?<![a-z0-9_])(?:{'|'.join(patterns)})(?![a-z0-9_])", re.IGNORECASE)


_GPU = r"(?:mps|cuda|gpus?|metal|apple|mac|m[1-5])"
_DTYPE = r"(?:b?float(?:8|16|64)|fp(?:16|64)|bf16|doubles?|half|complex\w{0,6}|u?int\d\d?|d?types?)"
_LACKS = r"(?:unsupported|(?:not|\w{1,5}n't) (?:\w{1,9} )?(?:support|implement)\w{0,3}|lack(?:s|ing)?)"
_GAP = r"(?:\S{1,40} ){0,3}"  # a few words
_EFFECT = r"(?:results?|outputs?|values?|errors?|gradients?|than|on|the|cpu|when|running|run)"

# Work that the host does piece by piece. A loop can also be wrong, so it needs a word about its cost.
_SYNCS = any_of(
    r"(?:host|gpu|cuda|device)[ -]sync\w{0,12}|syncs|synchroni[sz]ations|sync (?:for|per)|vectori[sz]\w{1,5}",
    r"launches|kernel launch|launch[ -](?:bound|overhead)|(?:tiny|small) (?:ops|kernels|calls)",
)
_LOOP = any_of(
    r"(?<!training )(?<!my )(?<!our )loop(?:s|ed|ing)?",  # not the reporter's own
    r"iterat\w{1,3} over|one (?:\w{1,12} )?at a time|one by one|item\(\)",
)
_COST = any_of(r"(?:remov|replac|avoid|batched|fast|slow|speed|perf|optimi[sz])\w{0,7}|without|takes?")
_CUES: dict[Complaint, re.Pattern[str]] = {
    "placement": any_of(
        r"(?:same|wrong|different|another|two|mix\w{0,3}|right|correct) devices?|cross-device",
        r"devices?[ -](?:mismatch|placement|problem|issue|bug|error|fix|handl|agnostic)\w{0,3}",
        rf"(?:ignor|respect|follow|preserv|propagat|hard-?cod|fix|pass|miss)\w{{0,3}} {_GAP}device",
        rf"(?:stay|remain|left|leav|keep|kept|creat|made|buil|allocat|return)\w{{0,4}} {_GAP}on (?:the )?cpu",
        r"(?:not|never|cannot|\w{1,5}n't) (?:\w{1,5} )?move[ds]?|without (?:a )?`?device|cpu tensor",
        rf"register_buffer|(?:a|as) buffers?|(?:ignor|left|leav)\w{{0,4}} {_GAP}`?\.(?:to|cuda)",
        # Torch's own errors.
        r"placeholder storage has not been allocated|device type (?:tensor to numpy|cpu)",
        r"input type \((?:torch\.cuda\.|mps)\w{1,12}\) and weight type \(torch\.[a-z]{1,8}tensor",
        r"input type \(torch\.[a-z]{1,8}tensor\) and weight type \((?:torch\.cuda|mps\w{1,12})",
    ),
    "dtype": any_of(
        rf"(?:{_LACKS}|no|cannot|can't) {_GAP}['`]?{_DTYPE}|{_DTYPE}`? {_GAP}{_LACKS}",
        rf"(?:float64|fp64|double precision)(?=.{{0,60}}\b{_GPU})|support for that dtype|support float64",
        r"dtype (?:mismatch|error)|(?:same|wrong) dtype|expected (?:scalar type|dtype)|(?:weight|bias) type",
    ),
    "missing": any_of(
        rf"{_LACKS}|unimplemented|notimplementederror|not run 'aten|(?:op|operator) coverage",
        rf"(?:no|missing) (?:{_GPU} )?(?:kernel|implementation|support|op|operator|aten)s?",
        rf"missing (?:on|for|in|from) (?:the )?{_GPU}|cpu fallback|falls? back",
    ),
    "speed": any_of(
        r"slow(?:er|ly|ness|est|down)?|faster|speed(?:s? ?up|-up)?|perf|performance|latency|throughput",
        r"overhead|bottleneck|inefficient|expensive|optimi[sz](?:e[ds]?|ation)|(?:longer|more time) than",
        r"takes? (?:forever|ages|minutes|seconds|too long)|(?:too much|peak|out of) memory|oom",
    ),
    "wrong": any_of(
        r"wrong(?:ly)?(?! (?:device|dtype))|incorrect\w{0,4}|inaccura\w{2,4}|garbage|corrupt\w{0,3}|nans?",
        r"correctness|disagree\w{0,5}|discrepanc\w{1,3}|diverges?|differs? (?:from|between|on)",
        r"(?:different|inconsistent|unexpected|bad) (?:results?|outputs?|values?)|all[ -]zeros?",
        r"(?:not|\w{1,5}n't) (?:match|agree|correct)|(?:numerical?|value|result|output) mismatch",
        r"(?:over|under)flows?|non-finite|precision (?:loss|issues?|errors?)",
    ),
    "abort": any_of(
        r"abort(?:s|ed|ing)?|seg(?:mentation )?faults?|sig(?:abrt|segv|bus)|bus error|core dumped",
        r"failed assertion|assertion failed|fatal python error|terminating|llvm error",
        r"(?:kills?|crash\w{0,3}) (?:the )?(?:\w{1,9} )?(?:process|interpreter|python)",
    ),
    "hang": any_of(r"hang(?:s|ing)?|hung|freez\w{1,3}|deadlocks?|time[sd]? ?out|no result in|never returns"),
    "exception": any_of(r"assert(?:ion)?|illegal memory access|out of bounds|shape mismatch"),
}
# "No longer hangs" and "no more syncs" tell of a fix for that very symptom, so they deny nothing.
_DENIED = re.compile(
    r"\b(?:no(?! longer| more)|not|never|nobody|nothing|unlike|\w{1,5}n't) (?:\w{1,9} ){0,3}$", re.I
)

# Says that a call fails, and not how.
FAILS = any_of(
    r"fail\w{0,4}|crash\w{0,3}|\w{0,20}errors?|exception|raises?d?|throws?|breaks?|broken|dies|reject\w{0,3}",
    r"(?:not|\w{1,5}n't|cannot|unable to) (?:be )?(?:work|run|use|handle|accept)\w{0,3}",
    r"(?:only (?:works|runs)|(?:works|runs) only) (?:on|with) (?:the )?cpu",
)
# In a title that names a backend, this asks for a kernel or brings one.
REQUEST = any_of(r"(?:implement|support|enable|port|add)(?:s|ed|ing|ation)?|native|kernel for")
# It fails only for some arguments.
LIMIT = any_of(
    r"limit\w{0,5}|(?:larger|more|greater|bigger) than|above|over|beyond|exceed\w{0,3}|large|\d{3,12}"
)

BACKENDS = {
    "mps": re.compile(r"(?<![a-z])(?:mps|metal|apple|mac(?:book|os)?\b|m[1-5]\b)", re.I),
    # "CUDA 12.1" describes an installation, not where something went wrong.
    "cuda": re.compile(r"(?<![a-z])(?:cuda(?! ?v?\d{1,2}\.)|cudnn|cublas|nvidia|rtx|[ahv]100\b)", re.I),
    "other": any_of(r"rocm|xpu|xla|tpu|npu|vulkan|directml"),
}
# By family, since people do not tell the settings of one family apart.
SETTINGS = {
    "precision": any_of(r"b?float16|[bf][fp]16|half(?! (?:an?|of|the|pixel)\b|-pixel)|autocast|(?<!\.)amp"),
    "layout": any_of(
        r"(?:non|not|dis)[ -]?contiguous|strided|channels.last|nhwc|memory.(?:format|layout)",
        r"(?:transposed|permuted|sliced) (?:inputs?|tensors?|images?|views?)",
    ),
    # In an image library, a gradient alone may be that of an image.
    "backward": any_of(
        r"backwards?(?! compat|-compat)|backprop\w{0,7}|autograd|gradcheck|grads?",
        r"(?:nan|inf|wrong|incorrect|zero|finite|weight|input) gradients?|gradients (?:are|of|at|for|have)",
    ),
}

# The functions that torch 2.13 documents as "Alias for" another, less `fix`, which is a common word.
_TORCH_ALIASES = {
    "abs": "absolute", "acos": "arccos", "acosh": "arccosh", "asin": "arcsin", "asinh": "arcsinh",
    "atan": "arctan", "atan2": "arctan2", "atanh": "arctanh", "cat": "concat concatenate", "clamp": "clip",
    "digamma": "psi", "div": "divide true_divide", "ge": "greater_equal", "gt": "greater",
    "householder_product": "orgqr", "igamma": "gammainc", "igammac": "gammaincc", "inv": "inverse",
    "le": "less_equal", "lt": "less", "movedim": "moveaxis", "mul": "multiply", "mvlgamma": "multigammaln",
    "ne": "not_equal", "neg": "negative", "outer": "ger", "pinv": "pinverse", "sigmoid": "expit",
    "sub": "subtract", "transpose": "swapaxes swapdims", "trapezoid": "trapz", "vstack": "row_stack",
}  # fmt: skip
# Kernels whose Python function has another name altogether.
_PYTHON_NAMES = {
    r"convolution": "conv2d conv1d conv3d conv_transpose2d conv_transpose1d conv_transpose3d",
    r"batch_norm": "batch_norm2d batch_norm1d batch_norm3d",
    r"b?mm|addb?mm|baddbmm": "matmul",
    r"[rc]2[rc]": "fft rfft irfft fft2 rfft2 fftn",
    r"grid_sampler": "grid_sample",
    r"unique\w+": "unique",
    r"im2col": "unfold",
    r"col2im": "fold",
    r"upsample_\w+": "interpolate upsample",
    r"[a-z]+_pad": "pad",
}
# The parts of a kernel's name that its Python function lacks, in the order that they are dropped.
_INTERNAL_PARTS = (
    r"_backward\w*$",
    r"_(?:forward|generator|ex|with_indices|stable|impl|helper|legit\w*)$",
    r"^(?:native|slow|cudnn|mps)_",
    r"^(?:linalg|special|fft)_",
    r"_?[123]d$",
)


def kernel_names(kernel: str) -> list[str]:
    """Return the names that mean a kernel, its own first."""
    names = [kernel]
    for part in _INTERNAL_PARTS:
        names.append(re.sub(part, "", names[-1]))
    others = [others for pattern, others in _PYTHON_NAMES.items() if re.fullmatch(pattern, names[-1])]
    return names + " ".join([*others, _TORCH_ALIASES.get(names[-1], "")]).split()


def named_in(patterns: dict[str, re.Pattern[str]], text: str) -> set[str]:
    return {name for name, pattern in patterns.items() if pattern.search(text)}


def is_on_a_gpu(cue: str, title: str) -> bool:
    """Tell whether a title puts the words of a symptom on a GPU, as "slow on MPS" and "[MPS] ... slow" do."""
    place = rf"(?:on|with|for|in|under|using) (?:an? |the |my )?{_GPU}\b"
    patterns = (
        rf"^\W{{0,3}}{_GPU}\W",
        rf"{re.escape(cue)} (?:{_EFFECT} ){{0,4}}{place}",
        rf"{place}\W? {_GAP}{re.escape(cue)}",
    )
    return any(re.search(pattern, title, re.IGNORECASE) for pattern in patterns)


def loop_in(text: str) -> str:
    """Return the words that blame launches or syncs, if a text has any."""
    found = _SYNCS.search(text) or (_COST.search(text) and _LOOP.search(text))
    return found[0] if found else ""


def cues_in(text: str) -> Cues:
    """Return each symptom that a text claims, with its most telling words."""
    cues: Cues = {}
    for symptom, pattern in _CUES.items():
        found = pattern.finditer(text)
        if claims := [cue[0] for cue in found if not _DENIED.search(text[: cue.start()][-40:])]:
            cues[symptom] = max(claims, key=len)
    if loop := loop_in(text):
        cues["speed"] = loop
    if "dtype" in cues:
        cues.pop("missing", None)
    return cues


_ERROR_START = re.compile(
    r"\b\w{0,40}(?:Error|Exception): |\berror: |failed assertion|Assertion failed|Segmentation fault"
    r"|The operator '|Expected all tensors|Input type \(|terminating (?:with|due to)"
)
_STOCK_ERROR = re.compile(
    r"(?:operator|not run)\W{1,3}aten::|fatal python|segmentation|\bsig[a-z]{3,4}\b", re.I
)
_FILLER = frozenset({"the", "for", "and", "but", "with", "mps", "cuda", "cpu", "torch", "device", "backend"})
_BY_PRECEDENCE: tuple[Complaint, ...] = ("abort", "placement", "dtype", "missing", "hang")


@dataclass(frozen=True, slots=True)
class ErrorText:
    """An error message, reduced to what stays the same when a person quotes it."""

    text: str
    symptom: Complaint
    words: tuple[str, ...]
    is_specific: bool  # False if any op could raise it, or if it only names the kernel

    @classmethod
    def of(cls, text: str) -> "ErrorText":
        text = " ".join(text[:2000].split())
        cues = cues_in(text)
        symptom: Complaint = next((symptom for symptom in _BY_PRECEDENCE if symptom in cues), "exception")
        words = tuple(dict.fromkeys(_lasting_words(text)))[:_MAX_ERROR_WORDS]
        is_stock = symptom in ("placement", "dtype", "hang") or len(words) < 2 or _STOCK_ERROR.search(text)
        return cls(text, symptom, words, not is_stock)

    @classmethod
    def quoted_in(cls, text: str) -> "ErrorText | None":
        start = _ERROR_START.search(text)
        return cls.of(text[start.start() :]) if start else None

    def is_in(self, text: str) -> bool:
        """Tell whether a text has most of this error's words, or its first five in a row."""
        theirs = _lasting_words(text)
        is_begun = len(self.words) > 5 and " ".join(self.words[:5]) in " ".join(theirs)
        return is_begun or len(set(self.words).intersection(theirs)) >= SAME_SHARE * len(self.words)


def _lasting_words(text: str) -> list[str]:
    """Return the words that stay the same between machines: no paths, numbers or exception types."""
    without_paths = " ".join(token for token in text.lower().split() if token.count("/") < 2)
    words = re.findall(r"[a-z]{3,}", without_paths)
    return [word for word in words if word not in _FILLER and not word.endswith(("error", "exception"))]
