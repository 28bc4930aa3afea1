"""The words in which people, and torch, say what went wrong.

Every repetition in these patterns is bounded, so that no text makes them crawl.
"""

import re
from collections.abc import Iterable

from auditbot.records.kinds import Complaint

# Each symptom with the words that showed it.
Cues = dict[Complaint, str]

_GPU = r"(?:mps|cuda|gpus?|metal|apple silicon|accelerators?)"
_DTYPE = r"(?:b?float(?:8|16|64)|fp(?:16|64)|bf16|double|half|complex\w{0,6}|u?int(?:8|16|32|64)|d?types?)"
_ENDS_UP = (
    r"(?:stay|remain|left|leav|keep|kept|stuck|creat|made|buil|allocat|generat|land|return|end|liv)\w{0,4}"
)
_LACKS = r"(?:unsupported|not (?:\w{1,9} )?(?:support|implement)\w{0,3}|n't support|no|lacks?|cannot|can't)"


def any_of(*patterns: str) -> re.Pattern[str]:
    """Return a pattern for any of these as whole words, in any letter case."""
    return re.compile(rf"(?<![a-z0-9_])(?:{'|'.join(patterns)})(?![a-z0-9_])", re.IGNORECASE)


HOST_LOOP = any_of(
    r"(?:(?:host|gpu|cuda|device) )?sync(?:s|ing|hroni[sz]\w{1,6})? (?:for|per|on) (?:each |every )?\w{1,20}",
    r"(?:host|gpu|cuda|device)[ -]sync\w{0,12}|syncs|synchroni[sz]ations|sync points?",
    r"(?:python|for|while|nested|host)[ -]loops?|loop(?:s|ing)? (?:over|in python|through)",
    r"(?:kernel )?launches|launch[ -](?:bound|overhead)|vectori[sz]\w{1,5}|item\(\)",
    r"iterat\w{1,3} over|per-\w{1,12} (?:\w{1,12} )?loops?",
    r"(?:tiny|small) (?:ops|kernels|calls)|one (?:\w{1,12} )?at a time",
)

_CUES: dict[Complaint, re.Pattern[str]] = {
    "placement": any_of(
        r"(?:same|wrong|different|other|another|two|mix\w{0,3}|clashing|target|right|correct) devices?",
        r"devices?[ -](?:mismatch\w{0,2}|placement|problem|issue|bug|error|fix|handling|agnostic|conflict)",
        r"mismatch\w{0,2} (?:\w{1,9} )?devices?|devices differ\w{0,3}|placement|cross-device",
        r"\w{1,20}'s device|device of|(?:without|missing|lacks) (?:a )?`?device|register_buffer|as buffers",
        r"(?:ignor|respect|follow|preserv|propagat|honou?r|hard-?cod)\w{0,3} (?:\w{1,12} ){0,2}device",
        rf"{_ENDS_UP} (?:[\w`]{{1,30}} ){{0,3}}on (?:the )?cpu",
        r"(?:is|are) (?:still |always )?on (?:the )?cpu|(?:output|result)s? to (?:the )?cpu|a cpu tensor",
        r"(?:not|never|\w{1,5}n't) (?:\w{1,5} )?(?:moved?|transferred)|leaves? the cpu|passed cpu tensor",
        rf"cpu (?:and|with|vs) {_GPU} tensors|transferred to {_GPU}|either on cpu",
        r"(?:make|made|register\w{0,2}) (?:\w{1,20} ){1,3}(?:a |as )buffers?|plain (?:tensor )?attributes?",
        r"placeholder storage has not been allocated|device type (?:tensor to numpy|cpu)",
        r"input type \((?:torch\.cuda\.|mps)\w{1,12}\) and weight type \(torch\.[a-z]{1,8}tensor",
        r"input type \(torch\.[a-z]{1,8}tensor\) and weight type \((?:torch\.cuda|mps\w{1,12})",
    ),
    "dtype": any_of(
        rf"{_LACKS} (?:[\w'`]{{1,12}} ){{0,4}}['`]?{_DTYPE}",
        rf"{_DTYPE}`? (?:\w{{1,12}} ){{0,3}}(?:{_LACKS}|isn't supported)",
        r"(?:float64|fp64|double precision|double\(\))(?=.{0,60}\b(?:mps|apple|mac))",
        r"(?:cast|upcast|promot|convert|hard-?cod|avoid|forc)\w{0,4} (?:\w{1,12} ){0,3}`?(?:float64|double)",
        r"support for that dtype|doesn't support float64",
    ),
    "missing": any_of(
        r"not (?:\w{1,9} )?(?:implemented|supported)|\w{1,5}n't (?:\w{1,9} )?(?:implemented|supported)",
        r"unimplemented|unsupported|notimplementederror|absent|(?:does not|doesn't) support|not run 'aten",
        r"missing(?! (?:values?|pixels?|import|doc))|(?:op|operator) coverage|lack(?:s|ing)?",
        rf"no (?:{_GPU} )?(?:kernel|implementation|support|aten)|needs aten|cpu fallback|falls? back",
        r"(?:use|using) (?:the )?cpu for|cpu workaround",
    ),
    "speed": any_of(
        r"slow(?:er|ly|ness|est|down)?|sluggish|crawls?|fast(?:er)|quicker|speed(?:s? ?up|-up)?|perf",
        r"performance|latency|throughput|overhead|bottleneck|inefficient|wasteful|expensive|optimi[sz]e",
        r"(?:longer|more time) than|takes? (?:forever|ages|minutes|seconds|too long)|behind (?:the )?cpu",
        r"los(?:es?|ing) to|\d[\d.,]{0,8} ?(?:ms|µs|s|seconds)|\d[\d.,]{0,8}[x×](?! (?!on|at|in|vs)[a-z])",
        r"utili[sz]ation|(?:cpu|gpu|wall)[ -]time|time-consuming",
        r"(?:huge|excessive|quadratic|too much|peak) (?:memory|intermediate|temporary)",
        HOST_LOOP.pattern,
    ),
    "wrong": any_of(
        r"wrong(?! device)|incorrect(?:ly)?|inaccura\w{2,4}|garbage|corrupt\w{0,3}|nans?|correctness",
        r"disagree\w{0,5}|discrepanc\w{1,3}|inconsistent (?:results?|outputs?|values?)|diverges?",
        r"differs? (?:from|between|on)|different (?:results?|outputs?|values?|answers?|from)|deviates?",
        r"(?:not|\w{1,5}n't) (?:match|agree)|(?:numerical?|values?|results?|outputs?) mismatch\w{0,2}",
        rf"mismatch\w{{0,2}} (?:between|with|against) (?:the )?(?:cpu|{_GPU})(?! (?:and \w{{1,4}} )?tensors)",
        r"all[ -](?:zeros?|black)|(?:black|blank) (?:images?|outputs?)|(?:is|are) off|off[ -]by|artifacts",
        r"(?<!half )(?<!double )(?<!mixed )(?<!low )precision",
        r"(?:over|under)flows?|not (?:close|correct|right)",
        r"(?:correct|right|unexpected|bad) (?:results?|answers?|values?|outputs?)|(?:are|returns?) zeros",
    ),
    "abort": any_of(
        r"abort(?:s|ed|ing)?|seg(?:mentation )?faults?|sig(?:abrt|segv|bus)|bus error|core dumped",
        r"failed assertion|assertion failed|fatal python error|terminating|llvm error|hard[ -]crash\w{0,2}",
        r"(?:kills?|crash\w{0,3}|takes? down) (?:the )?(?:\w{1,9} )?(?:process|interpreter|python)",
        r"(?:process|interpreter|kernel) (?:dies|died|crash\w{0,2}|is killed)",
    ),
    "hang": any_of(
        r"hang(?:s|ing)?|hung|freez\w{1,3}|deadlocks?|time[sd]? ?out|no result in",
        r"(?:never|not) (?:return|finish|complete)\w{0,2}(?= (?:in|within|on)\b|[.,]|$)",
    ),
    "exception": any_of(r"assert(?:ion)?|illegal memory access|out of (?:memory|bounds)|oom|shape mismatch"),
}

# These cues have an everyday meaning too: a loop can be wrong and not slow, and an image can be
# shifted 2x. Each counts only in a text that also has one of the words beside it.
_NEEDS_SUPPORT = (
    (
        any_of(r".*loop.*|iterat.*|\d[\d.,]*[x×]"),
        any_of(
            r"slow\w{0,4}|fast\w{0,3}|speed\w{0,3}|perf\w{0,7}|time|takes?|cpu|sync\w{0,12}|launch\w{0,2}",
            r"(?:remov|replac|avoid|eliminat|drop|batch|vectori[sz]|optimi[sz])\w{0,5}|without|instead",
        ),
    ),
    (any_of("placement"), any_of(r"devices?|tensors?|buffers?|cpu")),
    (any_of("precision"), any_of(r"los\w{1,3}|issues?|problems?|errors?|bugs?|poor|bad|lower|worse|cpu")),
)

# In a title, this asks for a kernel or brings one. In a body it is everyday talk.
REQUEST = any_of(
    rf"(?:implement|support|enable|port)\w{{0,5}}(?=.{{0,80}}\b{_GPU}\b)|{_GPU} (?:support|version)",
    rf"(?<=\] )(?:implement|support|enable|add)\w{{0,3}}|add(?=.{{1,60}} (?:for|on|to) {_GPU}\b)",
)
# Says that a call fails, and not how.
FAILS = any_of(
    r"fail\w{0,4}|crash\w{0,3}|\w{0,20}errors?|exception|raises?d?|throws?|breaks?|broken|dies|reject\w{0,3}",
    r"(?:not|\w{1,5}n't|cannot|unable to) (?:be )?(?:work|run|use|handle|accept)\w{0,3}|unusable",
    r"(?:only (?:works|runs)|(?:works|runs) only) (?:on|with) (?:the )?cpu",
)
# Waste that people meet as memory before they meet it as time.
MEMORY = any_of(r"memory(?! (?:access|format|layout|leak))|oom|v?ram")
_DENIED = re.compile(
    r"\b(?:no|not|never|nobody|nothing|without|isn't|aren't|wasn't) (?:\w{1,9} ){0,2}$", re.IGNORECASE
)
_DTYPE_NAME = any_of(r"b?float(?:8|16|64)|fp(?:16|64)|bf16|double|half|complex\w{0,6}|u?int(?:8|16|32|64)")
_DTYPE_SYNONYMS = {
    "double": "float64",
    "fp64": "float64",
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
}


def cues_in(text: str) -> Cues:
    """Return each symptom that a text claims, with its most telling words."""
    cues: Cues = {}
    for symptom, pattern in _CUES.items():
        claims = [cue[0] for cue in pattern.finditer(text) if not _is_denied(text[: cue.start()])]
        if claims := [claim for claim in dict.fromkeys(claims) if _is_supported(claim, text)]:
            cues[symptom] = max(claims, key=len)
    if "abort" in cues:
        cues.pop("exception", None)
    if "dtype" in cues:
        cues.pop("missing", None)
    # A fallback is slow by nature; what is reported is the missing kernel.
    if "missing" in cues and re.search(r"fall ?back", text, re.IGNORECASE):
        cues.pop("speed", None)
    return cues


def words_for(cues: Cues, symptoms: Iterable[Complaint]) -> str:
    """Return the words that claim one of some symptoms, or nothing."""
    return next((cues[symptom] for symptom in symptoms if symptom in cues), "")


def _is_supported(cue: str, text: str) -> bool:
    return all(support.search(text) for everyday, support in _NEEDS_SUPPORT if everyday.fullmatch(cue))


def _is_denied(before: str) -> bool:
    # "No longer hangs" and "no more syncs" tell of a fix for that very symptom.
    return bool(_DENIED.search(before[-40:].replace("no longer", "").replace("no more", "")))


def dtypes_in(text: str) -> set[str]:
    """Return the dtypes that a text names, other than the default one."""
    names = {name.lower() for name in _DTYPE_NAME.findall(text)}
    return {"complex" if name.startswith("complex") else _DTYPE_SYNONYMS.get(name, name) for name in names}
