"""The templates, and the filters by which a value stays text in Markdown and in HTML."""

import base64
import hashlib
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from statistics import median

import jinja2
from markupsafe import Markup, escape

from auditbot.config.loading import shipped
from auditbot.errors import InputError, did_you_mean
from auditbot.reading import read_text
from auditbot.records.base import MB
from auditbot.records.issues import REFERENCE
from auditbot.render import wording
from auditbot.runs.order import is_minor

SUFFIX = ".md.j2"
_PAGE_SUFFIX = ".html.j2"
MAX_TEMPLATE_BYTES = 1 * MB
MAX_COMMENT_BYTES = 65_000  # GitHub refuses a longer body or comment.
_MAX_TITLE = 256
_ROWS_TO_TRY = (128, 64, 32, 16, 8, 4, 2, 1)  # in each table of a summary
# Blank lines between fences are captured text; all others are a template's layout.
_FENCE_OR_BLANKS = re.compile(r"^(`{3,})\w*\n.*?\n\1$|\n{3,}", re.MULTILINE | re.DOTALL)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CODE_OR_WORD = re.compile(r"(?<!`)`([^`]+)`(?!`)|[^\s`]+|`+| ")
_HARMLESS = re.compile(r"""(?:[^\W_]|[,.;'"()%×²–/+?!-])*:?""")
_AUTOLINKED = re.compile(r"www\.|gh-\d|\b[0-9a-f]{7,40}\b", re.IGNORECASE)


class Templates:
    """The shipped templates, with those of a user's folder in their place."""

    def __init__(self, folder: str | None = None) -> None:
        self._paths = {path.name: path for path in shipped("templates").glob("*.j2")}
        self._overrides = {} if folder is None else _overrides(Path(folder), set(self._paths))
        self._paths |= self._overrides
        self._markdown = self._environment(code=code, fence=fence, link=link)
        self._markdown.tests["minor"] = self._markdown.tests["weak"] = lambda row: is_minor(row.rank)
        self._markdown.globals.update(name_of=wording.short_name, headline=wording.headline)
        self._markdown.finalize = lambda value: value if isinstance(value, Markup) else prose(value)
        self._html = self._environment(
            prose=_html_prose, dotted=_html_dotted, link=_html_link, script_hash=_script_hash
        )
        for name in self._overrides:
            with self._explained(name):
                is_for_page = name.endswith((_PAGE_SUFFIX, ".css.j2", ".js.j2"))
                (self._html if is_for_page else self._markdown).get_template(name)

    def render(self, name: str, /, **context: object) -> str:
        with self._explained(name + SUFFIX):
            text = self._markdown.get_template(name + SUFFIX).render(context)
            if "<!-- auditbot:begin" in text or "<!-- auditbot:end" in text or "<!-- auditbot:state" in text:
                raise ValueError("it writes a marker, which auditbot adds by itself")
        return _FENCE_OR_BLANKS.sub(lambda found: found[0] if found[1] else "\n\n", text).strip()

    def render_issue(self, name: str, /, **context: object) -> tuple[str, str]:
        """Return a title, which is the first line, and a text."""
        first, _, text = self.render(name, **context).partition("\n")
        title = first.removeprefix("#").strip()
        if not title:
            raise InputError(f"{self._paths[name + SUFFIX]} gives no title. Its first line is the title.")
        return shorten(title, _MAX_TITLE), text.strip()

    def render_within(self, name: str, /, max_bytes: int = MAX_COMMENT_BYTES, **context: object) -> str:
        """Render a summary with as many `rows` in each table as fit."""
        for rows in _ROWS_TO_TRY:
            text = self.render(name, rows=rows, **context)
            if len(text.encode()) <= max_bytes:
                return text
        return "The result is too long to show here. It is in the run folder."

    def render_page(self, name: str, /, **context: object) -> str:
        with self._explained(name + _PAGE_SUFFIX):
            page = self._html.get_template(name + _PAGE_SUFFIX).render(context)
        # JSON can hold half of a surrogate pair, which no file can.
        return page.strip().encode(errors="backslashreplace").decode() + "\n"

    def _environment(self, **filters: Callable[..., object]) -> jinja2.Environment:
        environment = jinja2.Environment(
            loader=jinja2.FunctionLoader(self._load),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            # A value is text unless a filter says otherwise, in a user's template too.
            autoescape=True,
        )
        environment.filters.update(filters, duration=wording.duration, figure=wording.figure, median=median)
        return environment

    def _load(self, name: str) -> tuple[str, str, None] | None:
        path = self._paths.get(name)
        return (read_text(path, MAX_TEMPLATE_BYTES), str(path), None) if path else None

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        """Turn a mistake in a template into a message with its file and line."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # A template can raise anything.
            files = set(map(str, self._paths.values()))
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
            path = Path(frames[-1].filename) if frames else self._paths[name]
            where = f"{path}, line {frames[-1].lineno}" if frames else path
            problem = error.message if isinstance(error, jinja2.TemplateError) else error
            if isinstance(error, RecursionError):
                problem = "it is nested too deeply, or extends or includes its own name"
            remedy = "Correct it, or remove it to get the shipped one."
            if self._overrides and path.name not in self._overrides:
                yours = ", ".join(map(str, sorted(self._overrides.values())))
                remedy = f"It may need a macro that one of yours lacks ({yours}). Copy that file anew."
            raise InputError(
                f"{where}: the template is broken ({type(error).__name__}: {problem}). {remedy}"
            ) from None


def _overrides(folder: Path, known: set[str]) -> dict[str, Path]:
    if not folder.is_dir():
        raise InputError(f"filing.templates is {folder}, which is no folder. Correct it, or set it to null.")
    paths = {path.name: path for path in folder.glob("*.j2") if not path.name.startswith(".")}
    for path in sorted(folder.iterdir()):
        # An editor's .txt, or a forgotten .j2, would otherwise leave the shipped template in use.
        meant = path.name.lower().removesuffix(".txt").removesuffix(".j2") + ".j2"
        if meant in known and meant not in paths:
            raise InputError(f"{path} replaces no template. Name it {meant}.")
        if path.name in paths and path.name not in known and not path.name.startswith("_"):
            raise InputError(
                f"{path} replaces no template.{did_you_mean(path.name, known)} "
                "The name of a file that is only included starts with an underscore."
            )
    return paths


# The filters for Markdown. What they return mentions nobody, links nothing and forges no marker.


def shorten(line: str, limit: int) -> str:
    """Clip Markdown outside its code spans, since half a span would bare what it holds."""
    if len(line) <= limit:
        return line
    cut = limit - 1
    for span in re.finditer(r"(`+)(?!`).*?(?<!`)\1(?!`)", line):
        if span.start() < cut < span.end():
            cut = span.start()
    return f"{line[:cut]}…"


def code(value: object, limit: int = 300) -> Markup:
    """Return a code span, which is safe in a table's cell too."""
    line = " ".join(_defused(str(value)).split()).replace("|", "¦")
    line = line if len(line) <= limit else f"{line[: limit - 1]}…"
    ticks = "`" * (_longest_run(line) + 1)
    space = " " if "`" in line else ""
    return Markup(f"{ticks}{space}{line}{space}{ticks}" if line else "")


def fence(value: object, language: str = "text", limit: int = 6000) -> Markup:
    body = _defused(str(value)).strip("\n")
    if len(body) > limit:  # Both ends, because a log says most at its end.
        body = f"{body[: limit // 2]}\n… {len(body) - limit:,} characters left out …\n{body[-limit // 2 :]}"
    ticks = "`" * max(3, _longest_run(body) + 1)
    return Markup(f"{ticks}{language}\n{body}\n{ticks}")


def prose(value: object) -> Markup:
    """Return one line of text. Its code spans stay, and any word that GitHub would act on becomes one."""
    line = re.sub(r"\s+", " ", _defused(str(value)))
    pieces = []
    # Spans that touch become one, or their backticks would pair up anew.
    for is_code, touching in groupby(_CODE_OR_WORD.finditer(line), key=_is_code):
        text = "".join(found[1] or found[0] for found in touching)
        pieces.append((code(text) or " ") if is_code else text)
    return Markup("".join(pieces))


def _is_code(found: re.Match[str]) -> bool:
    return bool(found[1] or not _HARMLESS.fullmatch(found[0].strip()) or _AUTOLINKED.search(found[0]))


def link(reference: str, home: str | None) -> Markup:
    """Link to an issue. Outside the home repository, the redirect host leaves no backlink on it."""
    found = REFERENCE.fullmatch(reference)
    if found is None:
        return code(reference)
    repository, number = found.groups()
    if home and repository.lower() == home.lower():
        return Markup(f"#{number}")
    return Markup(f"[`{reference}`](https://redirect.github.com/{repository}/issues/{number})")


def _defused(text: str) -> str:
    text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))
    return text.replace("<!--", "<! --")


def _longest_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


# The filters for the report. Each escapes its input.


def _html_prose(value: object) -> Markup:
    """Return a reason or a note, whose names stand in backticks."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(value))))


def _html_dotted(name: str) -> Markup:
    """Return a long name that may break after its dots."""
    return Markup(".<wbr>").join(name.split("."))


def _html_link(reference: str, server: str) -> Markup:
    found = REFERENCE.fullmatch(reference)
    if found is None:
        return escape(reference)
    return Markup('<a href="{}/{}/issues/{}" rel="noreferrer">{}</a>').format(
        server, *found.groups(), reference
    )


def _script_hash(script: str) -> str:
    """Return the source that lets a Content-Security-Policy run this one script."""
    return f"sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}"
