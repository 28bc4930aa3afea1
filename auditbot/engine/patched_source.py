"""The library's files with a patch: its steps joined, its comments kept, and its lines wrapped."""

import difflib
import io
import re
import subprocess
import sys
import tokenize
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from auditbot.protocol.library_source import LibrarySource
from auditbot.records.base import Frame
from auditbot.records.explanations import Patch, edited

_NO_NEWLINE = "\n\\ No newline at end of file\n"


@dataclass(frozen=True)
class PatchedSource:
    source: LibrarySource
    steps: tuple[Patch, ...] = ()  # each of the text that those before it left
    texts: Mapping[str, str] = field(default_factory=dict)  # of the edited files
    # These have the lines' numbers in the library as it is.
    must_run: tuple[Frame, ...] = ()
    left: tuple[Frame, ...] = ()

    def with_step(self, step: Patch) -> "PatchedSource":
        """Raise OSError or ValueError for a file that cannot be read or edited."""
        before = self.texts.get(step.file) or self._original(step.file)
        after = _with_comments_kept(before, edited(before, step.edits))
        path, depth = Path(self.source.path_of(step.file)), step.file.count("/") + 1
        texts = {**self.texts, step.file: _wrapped(before, after, path, depth)}
        must_run = (*self.must_run, *self._in_the_original(step.must_run))
        left = (*self.left, *self._in_the_original(step.left))
        return PatchedSource(self.source, (*self.steps, step), texts, must_run, left)

    @property
    def patch(self) -> Patch:
        """Return all steps as one patch."""
        first, *others = dict.fromkeys(step.summary for step in self.steps)
        stay = {file: set(self._original_lines(file).values()) for file in self.texts}
        return replace(
            self.steps[0],
            summary="; ".join([first, *(each[:1].lower() + each[1:] for each in others)]),
            side_effect=" ".join(dict.fromkeys(step.side_effect for step in self.steps)).strip(),
            other_functions=tuple(sorted({step.function for step in self.steps} - {self.steps[0].function})),
            edits=(),
            diff="".join(self._diff(file) for file in sorted(self.texts)).removesuffix("\n"),
            must_run=self.must_run,
            left=tuple(frame for frame in dict.fromkeys(self.left) if frame.line in stay[frame.file]),
        )

    def _original(self, file: str) -> str:
        return Path(self.source.path_of(file)).read_bytes().decode()

    def _diff(self, file: str) -> str:
        old, new = _lines(self._original(file)), _lines(self.texts[file])
        lines = difflib.unified_diff(old, new, f"a/{file}", f"b/{file}")
        return "".join(line if line.endswith("\n") else line + _NO_NEWLINE for line in lines)

    def _original_lines(self, file: str) -> dict[int, int]:
        """Return the number that each unchanged line had."""
        blocks = _matcher(self._original(file), self.texts[file]).get_matching_blocks()
        return {new + n: old + n for old, new, size in blocks for n in range(1, size + 1)}

    def _in_the_original(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Leave out the lines that an earlier step edited: a call has run those."""
        for frame in frames:
            if frame.file not in self.texts:
                yield frame
            elif line := self._original_lines(frame.file).get(frame.line):
                yield replace(frame, line=line)


def _lines(text: str) -> list[str]:
    return re.findall(r".*\n|.+", text)


def _matcher(before: str, after: str) -> "difflib.SequenceMatcher[str]":
    return difflib.SequenceMatcher(None, _lines(before), _lines(after), autojunk=False)


def _changed_lines(before: str, after: str) -> list[range]:
    """Return the new lines of each edit, counted from 0."""
    opcodes = _matcher(before, after).get_opcodes()
    return [range(start, end) for tag, _, _, start, end in opcodes if tag != "equal"]


def _with_comments_kept(before: str, after: str) -> str:
    """Put the comments of replaced code above the first edit."""

    def comments(text: str) -> Counter[str]:
        try:
            tokens = list(tokenize.generate_tokens(io.StringIO(text).readline))
        except (tokenize.TokenError, SyntaxError) as error:
            raise ValueError(f"it is no valid Python: {error}") from None
        return Counter(token.string for token in tokens if token.type == tokenize.COMMENT)

    lines, lost = _lines(after), comments(before) - comments(after)
    for place in _changed_lines(before, after)[:1] if lost else ():
        line = lines[min(place.start, len(lines) - 1)]
        indent, ending = line[: len(line) - len(line.lstrip(" \t"))], "\r\n" if "\r\n" in after else "\n"
        lines[place.start : place.start] = [f"{indent}{comment}{ending}" for comment in lost.elements()]
    return "".join(lines)


def _wrapped(before: str, after: str, path: Path, depth: int) -> str:
    """Format the edited statements as the project does. `depth` folders up from `path` lies its top."""
    if not (options := next(filter(None, map(_formatter_options, path.parents[:depth])), None)):
        return after
    ruff = [sys.executable, "-P", "-m", "ruff", *options, "--no-cache", f"--stdin-filename={path}"]
    for lines in filter(None, reversed(_changed_lines(before, after))):
        command = [*ruff, f"--range={lines.start + 1}-{lines.stop + 1}"]
        # A config that this ruff cannot read leaves the lines as they are.
        with suppress(subprocess.SubprocessError):
            done = subprocess.run(command, input=after.encode(), capture_output=True, check=True, timeout=30)
            after = done.stdout.decode()
    return after


def _formatter_options(folder: Path) -> list[str]:
    """Return ruff's arguments for the formatter that a folder sets up. ruff wraps lines as Black does."""
    tools, hooks = {}, ""
    with suppress(OSError, ValueError):
        tools = tomllib.loads((folder / "pyproject.toml").read_text("utf-8-sig")).get("tool", {})
    with suppress(OSError, ValueError):
        hooks = (folder / ".pre-commit-config.yaml").read_text("utf-8-sig")
    if "black" in tools or re.search(r"id: black\b", hooks):
        black = {key.replace("_", "-"): value for key, value in tools.get("black", {}).items()}
        quotes = "preserve" if black.get("skip-string-normalization") else "double"
        length = black.get("line-length", 88)
        return ["format", "--isolated", f"--line-length={length}", f"--config=format.quote-style='{quotes}'"]
    has_ruff = "ruff" in tools or "id: ruff-format" in hooks or any(folder.glob("*ruff.toml"))
    return ["format"] if has_ruff else []
