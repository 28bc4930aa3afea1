"""The one place that reads users' files, as people really save them, within stated limits."""

import codecs
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from auditbot.errors import InputError
from auditbot.records.base import FORMAT, MB

MAX_JSON_BYTES = 512 * MB
MAX_YAML_BYTES = 1 * MB
MAX_YAML_DEPTH = 30
MAX_YAML_VALUES = 100_000  # with every alias written out

YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

T = TypeVar("T")

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

# What a parser's own message does not name, told from the text where it stopped.
_FENCE = (r"\s*```", "It holds a Markdown code fence; remove the lines with ```.")
_CURLY = (r"[\u2018\u2019\u201c\u201d]", "It has curly quotes; use straight ones.")
_YAML_CAUSES = (_FENCE, (r" *\t", "It is indented with a tab; use spaces."))
_JSON_CAUSES = (
    _FENCE,
    _CURLY,
    (r"/[/*]|#", "JSON has no comments; remove that one."),
    (r"'", "JSON has no single quotes; use double ones."),
    (r"-?(NaN|Infinity)|None|True|False", "JSON has no such word; write null, true, false or a number."),
    (r",?\s*[\]}]", "Look for a comma before that closing bracket."),
)


def read_text(path: Path, max_bytes: int, errors: str = "strict") -> str:
    """Return a file's text with LF line ends, whatever its byte order mark."""
    with within_memory(path):
        return _decoded(path, _read_bytes(path, max_bytes), errors)


@contextmanager
def within_memory(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Check that it is the right file.") from None


def _read_bytes(path: Path, max_bytes: int) -> bytearray:
    data = bytearray()
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            # In pieces, since a pipe does not tell its size.
            while size <= max_bytes and (piece := file.read(MB)):
                data += piece
                size = len(data)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if size > max_bytes:
        raise InputError(
            f"{path} is over the limit of {max_bytes // MB} MB. Check that it is the right file."
        )
    return data


def _decoded(path: Path, data: bytearray, errors: str) -> str:
    encoding = next((name for mark, name in _ENCODING_BY_MARK.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not valid UTF-8 or UTF-16. Save it as UTF-8.") from None
    if "\0" in text and errors == "strict":
        raise InputError(f"{path} holds NUL bytes: it is binary, or UTF-16 with no mark. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(
    path: Path, record_type: type[T], *, remedy: str, tidy: Callable[[Any], None] | None = None
) -> T:
    """Return one of auditbot's own JSON files, refusing a format that is newer than this release."""
    text = read_text(path, MAX_JSON_BYTES)
    if not text.strip():
        raise InputError(f"{path} is empty. {remedy}")
    try:
        with within_memory(path):
            data = msgspec.json.decode(text)
        version = data.get("format") if isinstance(data, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise InputError(f"{path} has format {version}; this auditbot reads {FORMAT}. Upgrade auditbot.")
        refuse_huge_numbers(data)
        if tidy:
            tidy(data)
        return msgspec.convert(data, record_type)
    except OverflowError as error:
        raise InputError(f"{path} is damaged: {error}. {remedy}") from None
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged: {_json_problem(text, str(error))} {remedy}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be one of auditbot's files. {remedy}") from None


def refuse_huge_numbers(data: object) -> None:
    """Raise OverflowError for a whole number that JSON allows, but that no float can hold."""
    try:
        msgspec.msgpack.encode(data)
    except OverflowError:
        raise OverflowError("it holds a whole number of more than 64 bits") from None


def _json_problem(text: str, problem: str) -> str:
    """Return msgspec's message with a line in the place of its byte offset."""
    found = re.fullmatch(r"(JSON is malformed: .*) \(byte (\d+)\)", problem)
    if found is None:
        return f"{problem}."
    before = text.encode()[: int(found[2])].decode(errors="ignore")
    line = before.count("\n") + 1
    return f"{found[1]}, at line {line}.{json_cause(text, len(before))}"


def json_cause(text: str, position: int) -> str:
    """Return a sentence, led by a space, on why JSON stops being valid there; or nothing."""
    return _cause(text[position : position + 80], _JSON_CAUSES)


def _cause(rest: str, causes: tuple[tuple[str, str], ...]) -> str:
    return next((f" {cause}" for pattern, cause in causes if re.match(pattern, rest)), "")


def read_yaml(path: Path) -> Any:
    # Text that was copied from a web page has no-break spaces, which YAML takes for letters.
    text = read_text(path, MAX_YAML_BYTES).replace("\xa0", " ")
    try:
        _check_yaml_size(path, yaml.parse(text, YAML_LOADER))
        _check_nodes(path, yaml.compose(text, YAML_LOADER))
        return yaml.load(text, YAML_LOADER)
    except yaml.MarkedYAMLError as error:
        if "nest" in (error.problem or ""):  # libyaml reads ahead, and has a limit of its own.
            raise _too_deep(path) from None
        index = error.problem_mark.line if error.problem_mark else 0
        cause = _cause("".join(text.split("\n")[index : index + 1]), _YAML_CAUSES)
        problem = ", ".join(filter(None, (error.context, error.problem)))
        advice = f" Check its indentation, and quote a value that starts with * or holds a colon ({problem})."
        raise InputError(f"{path}, line {index + 1}: not valid YAML.{cause or advice}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {error}. Correct or quote that value.") from None


def _check_yaml_size(path: Path, events: Any) -> None:
    """Measure the document from its events, before anything recursive touches it."""
    values = 0
    size_by_anchor: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            # An alias inside its own anchor never ends.
            size_by_anchor[event.anchor] = MAX_YAML_VALUES
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            size_by_anchor[anchor] = values - before
        values += size_by_anchor.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_YAML_DEPTH:
            raise _too_deep(path)
        if values > MAX_YAML_VALUES:
            raise InputError(f"{path} expands to more than {MAX_YAML_VALUES:,} values. Use fewer aliases.")


def _too_deep(path: Path) -> InputError:
    return InputError(f"{path} is nested more than {MAX_YAML_DEPTH} levels deep. Flatten it.")


def _check_nodes(path: Path, node: yaml.Node | None) -> None:
    """Refuse what YAML accepts but nobody means: curly quotes around a value, and a repeated key."""
    if isinstance(node, yaml.ScalarNode) and not node.style and (cause := _cause(node.value, (_CURLY,))):
        raise InputError(f"{path}, line {node.start_mark.line + 1}: {node.value:.60} is not quoted.{cause}")
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_nodes(path, item)
    elif isinstance(node, yaml.MappingNode):
        line_by_key: dict[str, int] = {}
        for key, value in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in line_by_key:
                raise InputError(
                    f"{path}, line {line}: the key {name} repeats line {line_by_key[name]}. Keep one of them."
                )
            line_by_key[name] = line
            _check_nodes(path, key)
            _check_nodes(path, value)
