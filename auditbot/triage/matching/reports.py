"""What does an issue say? It is read once, with no finding in mind."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from markdown_it import MarkdownIt

from auditbot.records.issues import Issue
from auditbot.triage.matching.symptoms import BACKENDS, FAILS, Cues, Error, any_of, cues_in, named_in

# GitHub's own limits. A file of issues may hold more.
MAX_TITLE = 1024
MAX_BODY = 65_536
WRAPPED = 50  # characters; a line this long with no full stop goes on in the next
MANY_KERNELS = 8  # an issue that asks for this many is a wish list
MANY_SYMPTOMS = 3  # in one title

# Only blocks are parsed. Backticks stay in the text, since they mark a word as a name.
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table").disable(["inline", "reference"])
_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
_SETUP_HEADING = re.compile(r"\W{0,12}(?:versions?|environment|system info\w{0,7})\W{0,4}$", re.I)
_SETUP_LINE = re.compile(
    r"cc @|\[pip3?\]|\[conda\]|[\w-]{1,20}-by:|is \w{1,12} available|cud\w\w? \w{1,9} version", re.I
)
_LOG_LINE = re.compile(r"File |Traceback|[\w.]{0,60}(?:Error|Exception|Warning): |\|")
_SENTENCE_END = re.compile(r"(?<=\S\S[.!?]) (?=[A-Z`#\d])")
_PIECE = re.compile(r".{1,1000}(?: |$)|.{1,1000}")  # bounds the cost of reading one passage
_BRACES = re.compile(r"(?<![\w{])(\w{0,40})\{(\w{1,30}(?:, ?\w{1,30}){1,9})\}(\w{0,40})")
_SCOPE = re.compile(r"^(\w{1,12})\(([^()]{1,60})\)!?:")  # "perf(color):" calls no function

_TRACKER = any_of(
    r"^\W{0,3}(?:tracking|epic)|tracker|(?:tracking|meta)[ -]issue|umbrella|roadmap|wish ?list|checklist",
    r"op(?:erator)? coverage|most (?:requested|wanted)|list of",
)
_SOURCE_FILE = re.compile(r"(?<![\w./-])[\w./-]{1,300}\.py\b")
_FRAME = re.compile(r"(?:File |/|\w:/).{0,300}?/(\w{1,80}\.py)\b.{0,100}?\bin (?:[\w<>]{1,99}\.){0,4}(\w+)")
_IDENTIFIER = re.compile(r"(?<![\w./])[A-Za-z_]\w{0,80}(?:(?:\.|::)\w{1,80}){0,8}")
_CLASS = re.compile(r"[A-Z][a-z]{1,30}[A-Z]|[A-Z]{2,9}[a-z]{3}")
_NO_MODULE = re.compile(r"[\w.]{1,200}?(?:\.[A-Z]|[_\d(])")
CODE_SHAPED = re.compile(rf"[A-Za-z\d]_[A-Za-z\d]|^_|\b(?:{_CLASS.pattern})|[a-z]{{2}}[123][dD]$")
TORCH_MODULE = re.compile(r"(?:torch|F|nn|aten|linalg|functional)(?:\.|::)")
_NOT_AN_OP = re.compile(
    r"(?:Error|Exception|Warning|Tensor|Type)$|^(?:PyTorch|Torch[A-Z]|Mac|MPS|NaN|GitHub|Open[A-Z]|NumPy|Comfy|test_)"
    r"|^(?:[A-Z\d]{1,20}_[A-Z_\d]{1,60}|CPU|CUDA|b?float\d{0,2}|u?int\d{0,2}|cuda|mps|cpu|d?type|device|tensor|to|py|nn|backends?|backward"
    r"|channels_last|no_grad|autocast|half|compile|export|contiguous|item|size|shape|main)$"
)


@dataclass(frozen=True)
class Passage:
    """A sentence, a row of a table, or a line of code."""

    text: str
    line: int  # the title is 0; the sentences of a paragraph or list item share one
    is_code: bool = False
    lead: str = ""  # the heading, outer list item or introduction that it stands under

    @property
    def is_title(self) -> bool:
        return self.line == 0

    @cached_property
    def error(self) -> Error | None:
        return Error.quoted_in(self.text)

    @cached_property
    def cues(self) -> Cues:
        if self.error and not self.is_title:
            return {self.error.symptom: self.error.text}
        return {} if self.is_code else cues_in(self.text)


def passages_of(issue: Issue) -> list[Passage]:
    """Return the title, then the body in order, without template text and environment dumps."""
    passages = [Passage(_SCOPE.sub(r"\1: \2:", _tidy(issue.title[:MAX_TITLE])), 0)]
    for number, (line, is_code, lead) in enumerate(_lines(issue.body[:MAX_BODY]), start=1):
        # A box left empty in a pull request is its template speaking.
        if not _SETUP_LINE.match(line) and not (issue.is_pull_request and line.startswith("[ ]")):
            for sentence in [line] if is_code else _SENTENCE_END.split(line):
                passages += [
                    Passage(piece, number, is_code, lead[:300]) for piece in _PIECE.findall(sentence)
                ]
    return passages


def _lines(body: str) -> Iterator[tuple[str, bool, str]]:
    """Yield each line of a body, whether it is code, and its lead."""
    tokens = _MARKDOWN.parse(_COMMENT.sub("", body))
    heading, last, leads, cells = "", "", [], []
    for index, token in enumerate(tokens):
        opener = tokens[index - 1].type
        lines = []
        if token.type in ("bullet_list_open", "ordered_list_open", "table_open"):
            leads.append(last if token.level or last.endswith(":") else "")
        elif token.type in ("bullet_list_close", "ordered_list_close", "table_close"):
            leads.pop()
        elif token.type == "inline" and opener == "heading_open":
            heading = _tidy(token.content)
        elif token.type == "inline" and opener in ("th_open", "td_open"):
            cells.append(token.content)
        elif token.type == "tr_close":
            lines, cells = [_tidy(f"| {' | '.join(cells)} |")], []
        elif token.type == "inline":
            lines = _unwrapped(token.content)
        elif token.type in ("fence", "code_block"):
            lines = [_tidy(line) for line in token.content.splitlines()]
        for last in () if _SETUP_HEADING.match(heading) else lines:
            yield last, token.tag == "code", next(filter(None, reversed(leads)), heading)


def _unwrapped(paragraph: str) -> list[str]:
    """Join the lines that an editor broke, and keep apart those of a log that has no fence."""
    parts, goes_on = [], False
    for line in map(_tidy, paragraph.splitlines()):
        is_log = _LOG_LINE.match(line)
        parts += [" " if goes_on and not is_log else "\n", line]
        goes_on = len(line) >= WRAPPED and not is_log and not line.endswith((".", ":", "!", "?"))
    return "".join(parts).strip().splitlines()


def _tidy(text: str) -> str:
    """Write out `rgb_to_{hsv,hls}`, and drop what differs between systems."""
    text = " ".join(text.replace("\\", "/").replace("\u2019", "'").replace("**", "").split())
    return _BRACES.sub(
        lambda set_: ", ".join(set_[1] + each.strip() + set_[3] for each in set_[2].split(",")), text
    )


class Report:
    def __init__(self, issue: Issue, package: str, *, in_torch: bool) -> None:
        self.issue, self.package, self.in_torch = issue, package, in_torch
        self.passages = passages_of(issue)
        self.title = self.passages[0].text
        self.labels = ", ".join(issue.labels)[:MAX_TITLE]
        self.text = "\n".join(passage.text for passage in self.passages)
        self.prose = "\n".join(passage.text for passage in self.passages if not passage.is_code)

    @cached_property
    def errors(self) -> list[Error]:
        return [passage.error for passage in self.passages if passage.error]

    @cached_property
    def headline(self) -> Cues:
        """The symptoms in its title and its errors, or else in its labels."""
        quoted = {error.symptom: error.text for error in reversed(self.errors)}
        return self.passages[0].cues | quoted or cues_in(self.labels)

    @cached_property
    def is_feature(self) -> bool:
        """Whether it is about new code, whose speed and corner cases are told with no complaint."""
        return bool(re.match(r"\W{0,3}(?:feat|add|new|implement)", self.title, re.I)) and not self.headline

    @cached_property
    def symptoms(self) -> Cues:
        """What it complains of: its headline, or else the first thing that it says."""
        if self.headline or (self.is_feature and self.issue.is_pull_request):
            return self.headline
        return next((passage.cues for passage in self.passages if passage.cues), {})

    @cached_property
    def failure(self) -> str:
        """The words that say that a call fails, if any do."""
        return said[0] if (said := FAILS.search(self.prose)) else ""

    @cached_property
    def kernels(self) -> set[str]:
        return set(re.findall(r"aten::(\w{1,80})", self.text))

    @cached_property
    def is_tracker(self) -> bool:
        return not self.issue.is_pull_request and (
            bool(_TRACKER.search(self.title) or _TRACKER.search(self.labels))
            or len(self.passages[0].cues) >= MANY_SYMPTOMS
            or (len(self.kernels) >= MANY_KERNELS and "missing" in self.symptoms)
        )

    @cached_property
    def headline_backends(self) -> set[str]:
        return named_in(BACKENDS, self.title) or named_in(BACKENDS, self.labels)

    @cached_property
    def backends(self) -> set[str]:
        """Where it went wrong. The body comes last, because it also names the backends that are fine."""
        named = self.headline_backends or named_in(BACKENDS, self.text)
        # Those who write only "GPU" nearly always mean CUDA.
        return named or ({"cuda"} if re.search(r"\b(?:gpu|accelerator)s?\b", self.text, re.I) else set())

    @cached_property
    def files(self) -> list[str]:
        """The source files that it names, other than tests and other packages' files."""
        paths = _SOURCE_FILE.findall(self.text) if ".py" in self.text else []
        return [path for path in paths if f"{self.package}/" in path or not re.search("test|packages/", path)]

    @cached_property
    def frames(self) -> list[tuple[str, str]]:
        """The names of the library's files and functions in a traceback, outermost first."""
        ours = (passage.text for passage in self.passages if f"{self.package}/" in passage.text)
        return [(frame[1], frame[2]) for line in ours if (frame := _FRAME.match(line))]

    @cached_property
    def ops(self) -> list[str]:
        """The ops of its repository that it names beyond doubt: classes, and calls through a module."""
        module = (
            TORCH_MODULE if self.in_torch else re.compile(rf"(?:{re.escape(self.package)}|[A-EG-Z][A-Z]?)\.")
        )
        names = (
            found[0]
            for found in _IDENTIFIER.finditer(self.text)
            if _CLASS.match(found[0])
            or (module.match(found[0]) and (self.in_torch or _NO_MODULE.match(self.text, found.start())))
        )
        return [name for name in dict.fromkeys(names) if not _NOT_AN_OP.search(last_part(name))]

    @cached_property
    def title_ops(self) -> list[str]:
        """The words of the title that name an op, and not an argument or a family."""
        known = {last_part(name).lower() for name in self.ops}
        return [
            name
            for name in _IDENTIFIER.findall(self.title)
            if CODE_SHAPED.search(name)
            or TORCH_MODULE.match(name)
            or f"`{name}" in self.title
            or name.lower() in known
            if not (_NOT_AN_OP.search(last_part(name)) or f"{name}=" in self.text or f"{name}*" in self.title)
        ]


def last_part(dotted: str) -> str:
    """Return the last part of a name, or the class if that part is a method."""
    parts = re.split(r"\.|::", dotted)
    return next((part for part in parts if re.match(r"_?[A-Z]\w{2}", part) and part != "Tensor"), parts[-1])
