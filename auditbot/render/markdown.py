"""Puts captured text into Markdown so that it mentions nobody, links nothing and forges no marker."""

import re

from markupsafe import Markup

from auditbot.records.issues import REFERENCE

_MAX_CODE, _MAX_FENCE = 300, 6000

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CODE_OR_WORD = re.compile(r"(?<!`)`([^`]+)`(?!`)|[^\s`]+|`+")
_HARMLESS = re.compile(r"""(?:[^\W_]|[,.;'"()%×²–/+?!-])*:?""")
_AUTOLINKED = re.compile(r"www\.|gh-\d|\b[0-9a-f]{7,40}\b", re.IGNORECASE)


def _clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def shorten(line: str, limit: int) -> str:
    """Clip Markdown outside its code spans, since half a span would bare what it holds."""
    if len(line) <= limit:
        return line
    cut = limit - 1
    for span in re.finditer(r"(`+)(?!`).*?(?<!`)\1(?!`)", line):
        if span.start() < cut < span.end():
            cut = span.start()
    return f"{line[:cut]}…"


def code(value: object, limit: int = _MAX_CODE) -> Markup:
    """Return a code span, which is safe in a table's cell too."""
    line = _clip(" ".join(_defused(str(value)).split()), limit).replace("|", "¦")
    ticks = "`" * (_longest_run(line) + 1)
    space = " " if "`" in line else ""
    return Markup(f"{ticks}{space}{line}{space}{ticks}" if line else "")


def fence(value: object, language: str = "text", limit: int = _MAX_FENCE) -> Markup:
    body = _defused(str(value)).strip("\n")
    if len(body) > limit:  # Both ends, because a log says most at its end.
        body = f"{body[: limit // 2]}\n… {len(body) - limit:,} characters left out …\n{body[-limit // 2 :]}"
    ticks = "`" * max(3, _longest_run(body) + 1)
    return Markup(f"{ticks}{language}\n{body}\n{ticks}")


def prose(value: object) -> Markup:
    """Return one line of text. Its code spans stay, and any word that GitHub would act on becomes one."""
    line = re.sub(r"\s+", " ", _defused(str(value)))
    pieces: list[tuple[str, bool]] = []  # Spans that touch become one, or their backticks would pair up anew.
    position = 0
    for found in _CODE_OR_WORD.finditer(line):
        word = found[1] or found[0]
        is_code = bool(found[1]) or not _HARMLESS.fullmatch(word) or bool(_AUTOLINKED.search(word))
        if gap := line[position : found.start()]:
            pieces.append((gap, False))
        if is_code and pieces and pieces[-1][1]:
            word = pieces.pop()[0] + word
        pieces.append((word, is_code))
        position = found.end()
    return Markup(
        "".join((code(word) or " ") if is_code else word for word, is_code in pieces) + line[position:]
    )


def link(reference: str, home: str | None) -> Markup:
    """Link to an issue. Outside the home repository, the redirect host leaves no backlink on it."""
    found = REFERENCE.fullmatch(reference)
    if found is None:
        return code(reference)
    repository, number = found.groups()
    if home and repository.lower() == home.lower():
        return Markup(f"#{number}")
    return Markup(f"[`{reference}`](https://redirect.github.com/{repository}/issues/{number})")


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{figure(seconds / size)} {unit}"
    return f"{figure(seconds / 1e-6)} µs"


def figure(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 or number == round(number) else f"{number:.3g}"


def _defused(text: str) -> str:
    text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))
    return text.replace("<!--", "<! --")


def _longest_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
