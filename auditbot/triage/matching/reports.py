"""What an issue says, read once and without any finding in mind."""

import re
from collections import Counter
from functools import cached_property

from auditbot.records.issues import Issue
from auditbot.records.kinds import Complaint
from auditbot.triage.matching.messages import QuotedError, quoted_message
from auditbot.triage.matching.passages import Passage, passages_of
from auditbot.triage.matching.symptoms import FAILS, REQUEST, Cues, cues_in

MANY_KERNELS = 8  # an issue that asks for this many is a wish list
MANY_SYMPTOMS = 3  # in one title

_TRACKER = re.compile(
    r"^\W{0,3}(?:tracking|epic)\b|\b(?:tracker|(?:tracking|meta)[ -]issue|umbrella|roadmap|wish ?list"
    r"|checklist|op(?:erator)? coverage|most (?:requested|wanted)"
    r"|list (?:of )?(?:failing|crashing|missing|unsupported|known|slow|ops|operators))\b",
    re.IGNORECASE,
)
_KERNEL = re.compile(r"aten::(\w{1,80})")
_BACKENDS = {
    "mps": re.compile(r"(?<![a-z])(?:mps|metal|apple|mac(?:book|os)?\b|m[1-5]\b)", re.IGNORECASE),
    # "CUDA 12.1" describes an installation, not where something went wrong.
    "cuda": re.compile(
        r"(?<![a-z])(?:cuda(?! ?v?\d{1,2}\.)|cudnn|cublas|nvidia|rtx|[ahv]100\b)", re.IGNORECASE
    ),
    "other": re.compile(r"\b(?:rocm|xpu|xla|tpu|npu|vulkan|directml)\b", re.IGNORECASE),
}
_GPU = re.compile(r"\b(?:gpus?|accelerators?)\b", re.IGNORECASE)
_CPU = re.compile(r"\bcpu\b", re.IGNORECASE)
_SOURCE_FILE = re.compile(r"(?<![\w./-])[\w./-]{1,300}\.py\b")
_FRAME = re.compile(r"\.py\b.{0,100}?\bin (?:[\w<>]{1,100}\.){0,4}(\w{1,100})")
_IDENTIFIER = re.compile(r"(?<![\w.])[A-Za-z_][\w.]{0,200}")
_CODE_SHAPED = re.compile(
    r"[A-Za-z\d]_[A-Za-z\d]|^[A-Z].{0,60}[a-z][A-Z]|^[A-Z]{2,9}[a-z]{3}|[a-z]\.[a-z]{2}"
)
_NOT_AN_OP = re.compile(
    r"(?:Error|Exception|Warning|Tensor|\.py)$|^(?:PyTorch|Mac|MPS|NaN|GitHub|OpenCV|NumPy|ComfyUI)|^[A-Z_]+$"
    r"|(?:^|\.)(?:b?float\d{0,2}|u?int\d{0,2}|cuda|mps|device|to|nn|channels_last|no_grad|inference_mode)$"
)
# LIBRARY stands for the audited package. People also import it under a few capitals.
_CALLED = r"\b(?:LIBRARY|torch|nn|aten|[A-Z]{1,3})(?:\.|::)([\w.]{1,200})"
_LIBRARY_NAME = (
    r"(?<![\w./])(?:(?:LIBRARY|[A-EG-Z][A-Z]?)\.[A-Za-z][\w.]{2,200}|[A-Z][a-z]{1,30}[A-Z]\w{1,60})"
)
_PRIVATE_NAME = re.compile(r"(?<![\w/])_[a-z]{1,30}_\w{1,60}")
_METHOD = re.compile(r"\b[A-Z][a-z]{1,30}[A-Z]\w{1,60}\.(?!to\b|cuda\b)[a-z_]{2,60}")
_KEYWORD = re.compile(r"\b(\w{1,60})=")


class Report:
    def __init__(self, issue: Issue, library: str) -> None:
        self.issue = issue
        self._package = re.escape(library.partition(".")[0])
        self.passages = passages_of(issue)
        self.title = self.passages[0].text
        self.text = "\n".join(passage.text for passage in self.passages)
        self._cues: dict[Passage, Cues] = {}

    def cues(self, passage: Passage) -> Cues:
        if passage not in self._cues:
            message = None if passage.is_title else quoted_message(passage.text)
            if message:
                self._cues[passage] = {message.symptom: message.text}
            elif passage.is_title:
                request = REQUEST.search(passage.text)
                self._cues[passage] = cues_in(passage.text) or ({"missing": request[0]} if request else {})
            else:
                self._cues[passage] = {} if passage.is_code else cues_in(passage.text)
        return self._cues[passage]

    @cached_property
    def messages(self) -> list[QuotedError]:
        return [message for passage in self.passages if (message := quoted_message(passage.text))]

    @cached_property
    def headline(self) -> Cues:
        """The symptoms in its title and its errors, or else in its labels."""
        quoted = {message.symptom: message.text for message in reversed(self.messages)}
        return self.cues(self.passages[0]) | quoted or cues_in(", ".join(self.issue.labels)[:1000])

    @cached_property
    def symptoms(self) -> Cues:
        """What the issue complains of: its headline, or else the first thing that it says."""
        return self.headline or next(filter(None, map(self.cues, self.passages)), {})

    @cached_property
    def remarks(self) -> Counter[Complaint]:
        """How many passages speak of each symptom."""
        return Counter(symptom for passage in self.passages for symptom in self.cues(passage))

    @cached_property
    def failure(self) -> str:
        """The words that say that a call fails, if any do."""
        said = FAILS.search(self.prose)
        return said[0] if said else ""

    @cached_property
    def is_tracker(self) -> bool:
        return (
            any(_TRACKER.search(text) for text in (self.title, *self.issue.labels))
            or len(self.cues(self.passages[0])) >= MANY_SYMPTOMS
            or (len(self.kernels) >= MANY_KERNELS and "missing" in self.symptoms)
        )

    @cached_property
    def kernels(self) -> set[str]:
        return set(_KERNEL.findall(self.text))

    @cached_property
    def prose(self) -> str:
        return "\n".join(passage.text for passage in self.passages if not passage.is_code)

    @cached_property
    def headline_backends(self) -> set[str]:
        return _backends_in(self.title) or _backends_in(" ".join(self.issue.labels))

    @cached_property
    def backends(self) -> set[str]:
        """Where it went wrong. The body comes last, because it also names the backends that are fine."""
        if named := self.headline_backends or _backends_in(self.text):
            return named
        return {"gpu"} if _GPU.search(self.text) else {"cpu"} if _CPU.search(self.text) else set()

    @cached_property
    def files(self) -> list[tuple[Passage, str]]:
        with_files = (passage for passage in self.passages if ".py" in passage.text)
        return [(passage, path) for passage in with_files for path in _SOURCE_FILE.findall(passage.text)]

    def frames(self, package: str) -> list[str]:
        """Return the functions of a package that a traceback passes through, in its order."""
        lines = (passage.text for passage in self.passages if f"{package}/" in passage.text)
        return [
            frame[1]
            for line in lines
            if line.startswith(("File", "[", "/", "~")) and (frame := _FRAME.search(line))
        ]

    @cached_property
    def private_names(self) -> list[str]:
        return _PRIVATE_NAME.findall(self.text)

    @cached_property
    def methods(self) -> list[str]:
        """The methods that its prose names with their class."""
        return _METHOD.findall(self.prose)

    @cached_property
    def called(self) -> set[str]:
        """The last part of each name that is reached through a module, as in `K.Resize`."""
        return {name.lower() for name in self._names_like(_CALLED)}

    @cached_property
    def library_names(self) -> set[str]:
        """The classes, and what is reached through a module, that are not torch's."""
        names = self._names_like(_LIBRARY_NAME)
        return {name for name in names if name != "py" and not _NOT_AN_OP.search(name)}

    def _names_like(self, pattern: str) -> list[str]:
        """Return the last part of each dotted name that the pattern finds."""
        found = re.findall(pattern.replace("LIBRARY", self._package), self.text)
        return [name.strip(".").rpartition(".")[2] for name in found]

    @cached_property
    def keywords(self) -> set[str]:
        """The names of the arguments that it passes."""
        return set(_KEYWORD.findall(self.text))

    @cached_property
    def title_ops(self) -> list[str]:
        """The words of the title that look like the name of an op."""
        words = (word.rstrip(".") for word in _IDENTIFIER.findall(self.title))
        return [
            word
            for word in words
            if (_CODE_SHAPED.search(word) or f"`{word}`" in self.title or word.lower() in self.called)
            and not _NOT_AN_OP.search(word)
            and word not in self.keywords
        ]


def _backends_in(text: str) -> set[str]:
    return {name for name, pattern in _BACKENDS.items() if pattern.search(text)}
