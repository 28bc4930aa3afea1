"""What went wrong, and where? The words in which people, and torch, say it.

Every repetition in these patterns is bounded, so that no text makes them crawl.
"""

import re
from dataclasses import dataclass

from auditbot.records.kinds import Complaint

Cues = dict[Complaint, str]  # each symptom, with the words that showed it

SAME_SHARE = 0.8  # of an error's words; people trim and reword what they quote
MAX_ERROR_WORDS = 14  # torch appends advice, which changes between releases


def any_of(*patterns: str) -> re.Pattern[str]:
    """Return a pattern for any of these as whole words, in any letter case."""
    return re.compile(rf"(?<![a-z0-9_])(?:{'|'.join(patterns)})(?![a-z0-9_])", re.IGNORECASE)


_GPU = r"(?:mps|cuda|gpus?|metal|apple|mac|accelerators?)"
_DTYPE = r"(?:b?float(?:8|16|64)|fp(?:16|64)|bf16|doubles?|half|complex\w{0,6}|u?int\d\d?|d?types?)"
_LACKS = r"(?:unsupported|(?:not|\w{1,5}n't) (?:\w{1,9} )?(?:support|implement)\w{0,3}|lack(?:s|ing)?)"
_GAP = r"(?:\S{1,40} ){0,3}"  # a few words

# Work that the host does piece by piece. A loop can also be wrong, so it needs a word about its cost.
_SYNCS = any_of(
    r"(?:host|gpu|cuda|device)[ -]sync\w{0,12}|syncs|synchroni[sz]ations|sync points?|\w{4,12}synchronize",
    r"sync(?:ing|hroni[sz]\w{1,6})? (?:for|per|on|at) (?:each |every )?\w{1,20}|vectori[sz]\w{1,5}",
    r"launches|kernel launch|launch[ -](?:bound|overhead|count)|(?:tiny|small) (?:ops|kernels|calls)",
)
_LOOP = any_of(r"loop(?:s|ed|ing)?|iterat\w{1,3} over|one (?:\w{1,12} )?at a time|one by one|item\(\)")
_COST = any_of(
    r"(?:remov|replac|avoid|eliminat|drop|batched|fast|slow|speed|perf|optimi[sz])\w{0,7}",
    r"without|instead|takes?|idle",
)
_CUES: dict[Complaint, re.Pattern[str]] = {
    "placement": any_of(
        r"(?:same|wrong|different|another|two|mix\w{0,3}|clashing|conflicting|target|right|correct) devices?",
        r"devices?[ -](?:mismatch|placement|problem|issue|bug|error|fix|handl|agnostic|differ|switch)\w{0,3}",
        r"mismatch\w{0,2} (?:\w{1,9} )?devices?|cross-device|\w{1,20}'s device|device of|^placement",
        rf"(?:ignor|respect|follow|preserv|propagat|honou?r|hard-?cod|fix|pass|miss)\w{{0,3}} {_GAP}device",
        r"(?:stay|remain|left|leav|keep|kept|stuck|creat|made|buil|allocat|generat|land|return|end)\w{0,4} "
        rf"{_GAP}on (?:the )?(?:cpu|host)(?!/)|(?:is|are) (?:still |always )?on (?:the )?cpu",
        r"(?:not|never|cannot|\w{1,5}n't) (?:\w{1,5} )?(?:move[ds]?|transferred)|without (?:a )?`?device",
        r"(?:output|result)s? to (?:the )?cpu|leaves? the cpu|plain (?:tensor )?attributes?",
        rf"(?:a|passed) cpu tensor|cpu (?:and|with|vs) {_GPU} tensors|either on cpu|to be (?:a )?buffers?",
        rf"register_buffer|(?:mak|mad|regist)\w{{1,5}} {_GAP}(?:a |as )buffers?",
        rf"(?:forget|ignor|left|leav|stay)\w{{0,4}} {_GAP}(?:on |after |by )?`?\.(?:to|cuda)",
        r"to\(\w{0,6}\)`? (?:does ?n[o']t|never|miss\w{0,2}|leaves|ignores)",
        r"placeholder storage has not been allocated|device type (?:tensor to numpy|cpu)",
        r"input type \((?:torch\.cuda\.|mps)\w{1,12}\) and weight type \(torch\.[a-z]{1,8}tensor",
        r"input type \(torch\.[a-z]{1,8}tensor\) and weight type \((?:torch\.cuda|mps\w{1,12})",
    ),
    "dtype": any_of(
        rf"(?:{_LACKS}|no|cannot|can't) {_GAP}['`]?{_DTYPE}|{_DTYPE}`? {_GAP}{_LACKS}",
        rf"(?:float64|fp64|double precision)(?=.{{0,60}}\b{_GPU})|support for that dtype|support float64",
        rf"(?:cast|upcast|promot|hard-?cod|avoid|forc)\w{{0,4}} {_GAP}`?(?:float64|double)",
        r"dtype (?:mismatch|error)|(?:same|wrong) dtype|expected (?:scalar type|dtype)|(?:weight|bias) type",
    ),
    "missing": any_of(
        rf"{_LACKS}|unimplemented|notimplementederror|absent|not run 'aten|(?:op|operator) coverage",
        rf"missing(?! (?:values?|pixels?|import|doc|test))|no (?:{_GPU} )?(?:kernel|implementation|support)",
        r"(?:no|needs) aten|cpu (?:fallback|workaround)|falls? back|(?:use|using) (?:the )?cpu for",
    ),
    "speed": any_of(
        r"slow(?:er|ly|ness|est|down)?|sluggish|crawls?|faster|quicker|speed(?:s? ?up|-up)?|perf|performance",
        r"latency|throughput|overhead|bottleneck|inefficient|wasteful|expensive|optimi[sz](?:e[ds]?|ation)",
        r"(?:longer|more time) than|takes? (?:forever|ages|minutes|seconds|too long)|behind (?:the )?cpu",
        r"los(?:es?|ing) to|utili[sz]ation|(?:cpu|gpu|wall)[ -]time|time-consuming",
        r"(?:huge|excessive|quadratic|too much|peak|out of) (?:memory|intermediate|temporary)|oom",
    ),
    "wrong": any_of(
        r"wrong(?:ly)?(?! (?:device|dtype))|incorrect\w{0,4}|inaccura\w{2,4}|garbage|corrupt\w{0,3}|nans?",
        r"correctness|disagree\w{0,5}|discrepanc\w{1,3}|diverges?|deviates?|differs? (?:from|between|on)",
        r"(?:different|inconsistent|unexpected|bad|correct) (?:results?|outputs?|values?|answers?)",
        r"(?:not|\w{1,5}n't) (?:match|agree|close|correct|right)|(?:numerical?|value|result|output) mismatch",
        rf"mismatch\w{{0,2}} (?:between|with|against) (?:the )?(?:cpu|{_GPU})(?! (?:and \w{{1,4}} )?tensors)",
        r"all[ -](?:zeros?|black)|(?:are|returns?) zeros|(?:black|blank) (?:images?|outputs?)|off[ -]by",
        r"(?:over|under)flows?|non-finite|artifacts|precision (?:loss|issues?|errors?|bugs?)",
        r"(?:its|loses?|poor) precision",
    ),
    "abort": any_of(
        r"abort(?:s|ed|ing)?|seg(?:mentation )?faults?|sig(?:abrt|segv|bus)|bus error|core dumped",
        r"failed assertion|assertion failed|fatal python error|terminating|llvm error|hard[ -]crash\w{0,2}",
        r"(?:kills?|crash\w{0,3}|takes? down) (?:the )?(?:\w{1,9} )?(?:process|interpreter|python)",
        r"(?:process|interpreter|kernel) (?:dies|died|crash\w{0,2}|is killed)",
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
    r"(?:not|\w{1,5}n't|cannot|unable to) (?:be )?(?:work|run|use|handle|accept)\w{0,3}|unusable",
    r"(?:only (?:works|runs)|(?:works|runs) only) (?:on|with) (?:the )?cpu",
)
# In a title that names a backend, this asks for a kernel or brings one.
REQUEST = any_of(r"(?:implement|support|enable|port|add)(?:s|ed|ing|ation)?|native|version|kernel for")
# Two times, or a gain.
TIMING = any_of(r"(?:[\d.]{1,12} ?[mµu]?s\b.{0,80}?){2}|[\d.]{1,12}[x×%] (?:faster|slower|gpu|cpu)|speedup")

BACKENDS = {
    "mps": re.compile(r"(?<![a-z])(?:mps|metal|apple|mac(?:book|os)?\b|m[1-5]\b)", re.I),
    # "CUDA 12.1" describes an installation, not where something went wrong.
    "cuda": re.compile(r"(?<![a-z])(?:cuda(?! ?v?\d{1,2}\.)|cudnn|cublas|nvidia|rtx|[ahv]100\b)", re.I),
    "other": any_of(r"rocm|xpu|xla|tpu|npu|vulkan|directml"),
}
# People do not tell the settings of one family apart.
SETTING_FAMILIES = {
    "float16": "precision",
    "bfloat16": "precision",
    "autocast": "precision",
    "strided": "layout",
    "channels_last": "layout",
}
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


def named_in(patterns: dict[str, re.Pattern[str]], text: str) -> set[str]:
    return {name for name, pattern in patterns.items() if pattern.search(text)}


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
    # A fallback is slow by nature; what is reported is the missing kernel.
    if "missing" in cues and re.search(r"falls? ?back", text, re.I):
        cues.pop("speed", None)
    return cues


_ERROR_START = re.compile(
    r"\b\w{0,40}(?:Error|Exception): |\berror: |failed assertion|Assertion failed|Segmentation fault"
    r"|The operator '|Expected all tensors|terminating (?:with|due to)"
)
_STOCK_ERROR = re.compile(
    r"(?:operator|not run)\W{1,3}aten::|fatal python|segmentation|\bsig[a-z]{3,4}\b", re.I
)
_FILLER = frozenset({"the", "for", "and", "but", "with", "mps", "cuda", "cpu", "torch", "device", "backend"})
_REFUSAL = frozenset({"unsupported", "not", "supported", "implemented", "currently", "yet"})
_BY_PRECEDENCE: tuple[Complaint, ...] = ("abort", "placement", "dtype", "missing", "hang")


@dataclass(frozen=True, slots=True)
class Error:
    text: str
    symptom: Complaint
    words: tuple[str, ...]
    is_telling: bool  # False if any op could raise it, or if it only names the kernel

    @classmethod
    def of(cls, text: str) -> "Error":
        text = " ".join(text[:2000].split())
        cues = cues_in(text)
        symptom: Complaint = next((symptom for symptom in _BY_PRECEDENCE if symptom in cues), "exception")
        words = tuple(dict.fromkeys(_lasting_words(text)))[:MAX_ERROR_WORDS]
        is_stock = symptom in ("placement", "dtype", "hang") or len(words) < 2 or _STOCK_ERROR.search(text)
        return cls(text, symptom, words, not is_stock)

    @classmethod
    def quoted_in(cls, text: str) -> "Error | None":
        start = _ERROR_START.search(text)
        return cls.of(text[start.start() :]) if start else None

    def is_told_by(self, text: str) -> bool:
        """Whether a text has most of this error's words, or its first five in a row."""
        is_begun = len(self.words) > 5 and " ".join(self.words[:5]) in " ".join(_lasting_words(text))
        return self.is_telling and (is_begun or _has_most(set(self.words), text))

    def is_refused_in(self, title: str) -> bool:
        """Whether a title names what the error refuses, as a request for it would."""
        return self.is_telling and _has_most(set(self.words) - _REFUSAL, title)


def _has_most(words: set[str], text: str) -> bool:
    return len(words) > 1 and len(words.intersection(_lasting_words(text))) >= SAME_SHARE * len(words)


def _lasting_words(text: str) -> list[str]:
    """Return the words that stay the same between machines: no paths, numbers or exception types."""
    words = re.findall(
        r"[a-z]{3,}", " ".join(token for token in text.lower().split() if token.count("/") < 2)
    )
    return [word for word in words if word not in _FILLER and not word.endswith(("error", "exception"))]
