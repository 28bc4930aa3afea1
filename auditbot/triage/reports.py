"""A person's issue as the matcher reads it: its sentences, what it complains of, and where it names an op."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from markdown_it import MarkdownIt

from auditbot.records.issues import Issue
from auditbot.triage.vocabulary import BACKENDS, FAILS, Cues, ErrorText, any_of, cues_in, named_in

MAX_TITLE, MAX_BODY = 1024, 65_536  # GitHub's own limits. A file of issues may hold more.
_MAX_MENTIONS = 40  # of one finding in one issue
_WRAPPED = 50  # characters; a line this long with no full stop goes on in the next

# Only blocks are parsed. Backticks stay in the text, since they mark a word as a name.
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).disable(["inline", "reference"])
_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
_SETUP_HEADING = re.compile(r"\W{0,12}(?:versions?|environment|system info\w{0,7})\W{0,4}$", re.I)
_LOG_LINE = re.compile(r"File |Traceback|[\w.]{0,60}(?:Error|Exception|Warning): |\|")
_SENTENCE_END = re.compile(r"(?<=\S\S[.!?]) (?=[A-Z`#\d])")
_PIECE = re.compile(r".{1,1000}(?: |$)|.{1,1000}")  # bounds the cost of reading one passage
_TRACKER = any_of(r"^\W{0,3}tracking|tracker|(?:tracking|meta)[ -]issue|umbrella|roadmap|op\w{0,6} coverage")
_FRAME = re.compile(r"(?:File |/|\w:/).{0,300}?/(\w{1,80}\.py)\b.{0,100}?\bin (?:[\w<>]{1,99}\.){0,4}(\w+)")

_RANKS = re.compile(r"\b(\w{1,40}?)([123]d(?:/[123]d){1,2})\b")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_IDENTIFIER = re.compile(r"(?<![\w./])[A-Za-z_]\w{0,80}(?:(?:\.|::)\w{1,80}){0,8}")
_CODE_SHAPED = re.compile(r"[A-Za-z\d]_[A-Za-z\d]|^_|[a-z][A-Z]|[A-Z]{2}[a-z]{3}|[a-z]{2}[123][dD]$")
TORCH_MODULE = re.compile(r"(?:torch|F|nn|aten|linalg|functional)(?:\.|::)")
_NOT_AN_OP = re.compile(
    r"(?:Error|Exception|Warning|Tensors?)$|^(?:PyTorch|OpenCV|NumPy|IoU|[Mm]ac|MPS|NaN|[A-Z\d]{1,20}_[A-Z_\d]{1,60}$)"
    r"|^(?:b?float\d{0,2}|u?int\d{0,2}|cuda|mps|cpu|dtype|device|to|backward|channels_last|autocast)$"
)
_QUALIFIER = re.compile(r"(?:[\w.]{1,60}(?:\.|::))?$")
_OTHER_LIBRARY = re.compile(r"(?:np|numpy|scipy|cv2|PIL|torchvision|tf|jax|jnp)\.")
_CLAUSE_END = re.compile(r";|\b(?:while|whereas|although|however)\b|\bbut\b(?! (?:it|not|[a-z]{2,12}s)\b)")
_HEALTHY = any_of(r"fine|ok|works?|worked|correct(?:ly)?|as expected|unaffected|not affected|is fast")
_TESTED = any_of(r"tested|tests? (?:pass|ran)\w{0,2}")
_DEVICES = any_of(r"gpus?|graphics card|(?:on|to) (?:the )?(?:cpu|host)")
_COMPARED = re.compile(r"\b(?:than|unlike|compared (?:to|with)|instead of) `?$", re.I)


def words_in(text: str) -> list[str]:
    return " ".join(_WORD.findall(text)).lower().split()


def key_of(name: str) -> str:
    """Return what `max_pool2d`, `MaxPool2d` and "max pool 2d" have in common."""
    return "".join(words_in(name))


class Names:
    """Whole names, in any letter case and with any separator. `raw_to_*` stands for `raw_to_rgb`."""

    def __init__(self, names: Iterable[str]) -> None:
        self.all = tuple(dict.fromkeys(name for name in names if key_of(name)))
        self.keys = set(map(key_of, self.all))
        spelled = ("[ _.-]?".join(words_in(name)) for name in sorted(self.all, key=len, reverse=True))
        starts = (
            name[: gap.end()] for name in self.all for gap in islice(re.finditer(r"\B_", name), 1, None)
        )
        wildcards = (re.escape(f"{start}*") for start in starts)
        choices = "|".join([*spelled, *wildcards]) or "(?!)"
        self.pattern = re.compile(rf"(?<!\w)_{{0,2}}(?:{choices})(?:_out)?(?:_mps|_cuda)?_?(?!\w)", re.I)


@dataclass(frozen=True)
class Passage:
    """A sentence, a row of a table, or a line of code."""

    text: str
    is_title: bool = False
    is_code: bool = False
    lead: str = ""  # the heading, outer list item or introduction that it stands under

    @cached_property
    def error(self) -> ErrorText | None:
        return ErrorText.quoted_in(self.text)

    @cached_property
    def cues(self) -> Cues:
        if self.error and not self.is_title:
            return {self.error.symptom: self.error.text}
        return {} if self.is_code else cues_in(self.text)


def passages_of(issue: Issue) -> list[Passage]:
    """Return the title, then the body in order, without template text and the section on versions."""
    passages = [Passage(_tidy(issue.title[:MAX_TITLE]), is_title=True)]
    for line, is_code, lead in _lines(issue.body[:MAX_BODY]):
        if not (issue.is_pull_request and line.startswith("[ ]")):  # An empty box is from its template.
            for sentence in [line] if is_code else _SENTENCE_END.split(line):
                passages += [Passage(piece, False, is_code, lead[:300]) for piece in _PIECE.findall(sentence)]
    return passages


def _lines(body: str) -> Iterator[tuple[str, bool, str]]:
    """Yield each line of a body, whether it is code, and its lead."""
    tokens = _MARKDOWN.parse(_COMMENT.sub("", body))
    heading, last, leads = "", "", []
    for index, token in enumerate(tokens):
        lines = []
        if token.type.endswith("_list_open"):
            leads.append(last if token.level or last.endswith(":") else "")
        elif token.type.endswith("_list_close"):
            leads.pop()
        elif token.type == "inline" and tokens[index - 1].type == "heading_open":
            heading = _tidy(token.content)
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
        goes_on = len(line) >= _WRAPPED and not is_log and not line.endswith((".", ":", "!", "?"))
    return "".join(parts).strip().splitlines()


def _tidy(text: str) -> str:
    """Drop bold type, and what differs between systems. Spell out `pool1d/2d`."""
    text = _RANKS.sub(lambda found: " ".join(found[1] + rank for rank in found[2].split("/")), text)
    return " ".join(text.replace("\\", "/").replace("\u2019", "'").replace("**", "").split())


@dataclass(frozen=True)
class Mention:
    written: str
    passage: Passage
    clause: str
    is_name: bool  # False if nothing marks it as code, so that it may be everyday English


class Report:
    """An issue or pull request. It is read once, with no finding in mind."""

    def __init__(self, issue: Issue, package: str, *, in_torch: bool) -> None:
        self.issue, self.package, self.in_torch = issue, package, in_torch
        self.passages = passages_of(issue)
        self.title, labels = self.passages[0].text, ", ".join(issue.labels)[:MAX_TITLE]
        self.text = "\n".join(passage.text for passage in self.passages)
        errors = (passage.error for passage in reversed(self.passages) if passage.error)
        self.quoted = {error.symptom: error.text for error in errors}  # its first error of each symptom
        self.is_tracker = not issue.is_pull_request and any(map(_TRACKER.search, (self.title, labels)))
        # The symptoms in its title and its errors, or else in its labels.
        self.headline = self.passages[0].cues | self.quoted or cues_in(labels)
        # Where it went wrong. The body comes last, because it also names the backends that are fine.
        named = (named_in(BACKENDS, text) for text in (self.title, labels, self.text))
        # Those who write only "GPU" nearly always mean CUDA.
        self.backends = next(filter(None, named), {"cuda"} if "gpu" in self.text.lower() else set())
        self.called = set(re.findall(rf"\b(?:torch|F|{re.escape(package)})[\w.]{{0,99}}\.(\w+)", self.text))
        # Any pull request may say where it was tested.
        about = "\n".join(each.text for each in self.passages if not _TESTED.search(each.text))
        self.is_about_devices = bool(named_in(BACKENDS, f"{labels} {about}") or _DEVICES.search(about))
        # The library's files and functions in a traceback, outermost first.
        lines = (passage.text for passage in self.passages if f"{package}/" in passage.text)
        self.frames = [(frame[1], frame[2]) for line in lines if (frame := _FRAME.match(line))]

    @cached_property
    def complaint(self) -> Cues:
        """Its headline, or else the first symptom in its body."""
        return self.headline or next((passage.cues for passage in self.passages if passage.cues), {})

    @cached_property
    def title_ops(self) -> list[str]:
        """The words of the title that look like an op or that the body calls, and are no argument."""
        return [
            name
            for name in _IDENTIFIER.findall(self.title)
            if _CODE_SHAPED.search(name) or "." in name or f"`{name}" in self.title or name in self.called
            if not (_NOT_AN_OP.search(name.rpartition(".")[2]) or f"{name}=" in self.text)
        ]

    def mentions(self, names: Names, *, of_torch: bool) -> list[Mention]:
        """Return where it may blame one of some names, which are torch's or else the library's."""
        found = (
            (passage, name) for passage in self.passages for name in names.pattern.finditer(passage.text)
        )
        return list(filter(None, (_mention(*each, of_torch) for each in islice(found, _MAX_MENTIONS))))


def _mention(passage: Passage, found: re.Match[str], of_torch: bool) -> Mention | None:
    """Return None for another library's function, an argument, a file, or an op that is said to be fine."""
    head, written, after = passage.text[: found.start()], found[0], passage.text[found.end() :]
    qualifier = _QUALIFIER.findall(head[-62:])[0]
    before = head.removesuffix(qualifier)
    if _OTHER_LIBRARY.match(qualifier) or (TORCH_MODULE.match(qualifier) and not of_torch):
        return None
    if re.match(r"=(?!=)|(?:/\w{1,60}){0,6}\.py\b", after) or _COMPARED.search(before[-40:]):
        return None
    clause = _CLAUSE_END.split(before)[-1] + written + _CLAUSE_END.split(after)[0]
    # "Works on the CPU" is the first half of a complaint.
    has_complaint = FAILS.search(clause) or re.search(r"\b(?:not|never|cpu)\b|n't\b", clause, re.I)
    is_headline = passage.is_title and clause == passage.text  # "X works on CUDA" tells of a fix.
    if _HEALTHY.search(clause) and not (has_complaint or is_headline or cues_in(clause).keys() - {"speed"}):
        return None
    is_marked = qualifier or before.endswith("`") or after.startswith("(") or len(written.split()) > 2
    return Mention(written, passage, clause, bool(is_marked or _CODE_SHAPED.search(written)))
