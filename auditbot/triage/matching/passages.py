"""An issue's text, cut into sentences and lines of code, without its boilerplate."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from auditbot.records.issues import Issue

# GitHub's own limits. A file of issues may hold more.
MAX_TITLE = 1024
MAX_BODY = 65_536

_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
_HEADING = re.compile(r"#{1,6} |\*\*[^*]{1,80}\*\*:?$")
_SETUP_HEADING = re.compile(r"\W{0,12}(?:versions?|environment|system info\w{0,7})\W{0,4}$", re.IGNORECASE)
_SETUP_LINE = re.compile(
    r"[-* ]{0,4}(?:cc @|\[pip3?\]|\[conda\]|is \w{1,12} available|(?:cuda|cudnn|rocm|nvidia|gpu models)"
    r"[\w /]{0,30}:\s{0,3}(?:\d|n/a|no|could|gpu|$))",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<=\S\S[.!?]) (?=[A-Z`#\d])")
# The cost of reading one passage stays bounded, however long its line is.
_PIECE = re.compile(r".{1,1000}(?: |$)|.{1,1000}")


@dataclass(frozen=True, slots=True)
class Passage:
    text: str
    line: int  # the title is line 0
    is_code: bool = False
    is_heading: bool = False

    @property
    def is_title(self) -> bool:
        return self.line == 0


def passages_of(issue: Issue) -> list[Passage]:
    """Return the title, then the body in order."""
    passages = [Passage(" ".join(issue.title[:MAX_TITLE].split()), 0)]
    for number, (line, is_code) in enumerate(_lines(issue), start=1):
        is_heading = not is_code and (bool(_HEADING.match(line)) or line.endswith(":"))
        for sentence in [line] if is_code else _SENTENCE_END.split(line):
            passages += [Passage(piece, number, is_code, is_heading) for piece in _PIECE.findall(sentence)]
    return passages


def _lines(issue: Issue) -> Iterator[tuple[str, bool]]:
    in_code = in_setup = False
    for raw in _COMMENT.sub("", issue.body[:MAX_BODY]).splitlines():
        line = " ".join(raw.replace("\\", "/").replace("’", "'").split())  # noqa: RUF001
        if line.startswith(("```", "~~~")) and line.count("```") < 2:
            in_code = not in_code
            continue
        if not in_code and _HEADING.match(line):
            in_setup = bool(_SETUP_HEADING.match(line))
        # A box left empty in a pull request is its template speaking.
        is_template = issue.is_pull_request and line.startswith(("- [ ]", "* [ ]"))
        if line and not (in_setup or is_template or _SETUP_LINE.match(line)):
            yield line, in_code
