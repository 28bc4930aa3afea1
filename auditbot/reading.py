"""The one place that reads users' files, as people really save them, within stated limits."""

import io
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec
import yaml

from auditbot.errors import InputError
from auditbot.records.base import FORMAT, MB, to_json

MAX_JSON_BYTES = 512 * MB
MAX_YAML_BYTES = 1 * MB
MAX_YAML_DEPTH = 30
MAX_YAML_VALUES = 100_000  # with every alias written out

YAML_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

T = TypeVar("T")

_TOO_DEEP = f"It is nested more than {MAX_YAML_DEPTH} levels deep. Flatten it."
# Common mistakes that parsers do not name: a pattern for the text where parsing stopped, and the advice.
_FENCE = (r"\s*```", "It holds a Markdown code fence; remove the lines with ```.")
_CURLY = (r"[\u2018\u2019\u201c\u201d]", "It has curly quotes; use straight ones.")
_YAML_CAUSES = (
    _FENCE,
    (r" *\t", "It is indented with a tab; use spaces."),
    (rf".*[\[{{]{{{MAX_YAML_DEPTH + 1}}}", _TOO_DEEP),
)
_JSON_CAUSES = (
    _FENCE,
    _CURLY,
    (r"/[/*]|#", "JSON has no comments; remove that one."),
    (r"'", "JSON has no single quotes; use double ones."),
    (r"-?(NaN|Infinity)|None|True|False", "JSON has no such word; write null, true, false or a number."),
    (r",?\s*[\]}]", "Look for a comma before that closing bracket."),
)


def read_text(path: Path, max_bytes: int, errors: str = "strict") -> str:
    """Return a file's text with LF line ends. It may be UTF-8, UTF-16 or UTF-32."""
    try:
        with within_memory(path), path.open("rb") as file:
            size = path.stat().st_size
            data = file.read(size or max_bytes + 1) if size <= max_bytes else b""  # A pipe has no size.
            if max(size, len(data)) > max_bytes:
                raise InputError(
                    f"{path} is over the limit of {max_bytes // MB} MB. Check that it is the right file."
                )
            return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not valid UTF-8 or UTF-16. Save it as UTF-8.") from None


@contextmanager
def within_memory(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Check that it is the right file.") from None


def read_json(
    path: Path, record_type: type[T], *, remedy: str, tidy: Callable[[Any], None] | None = None
) -> T:
    """Return one of auditbot's own JSON files, refusing a format that is newer than this release."""
    text = read_text(path, MAX_JSON_BYTES)
    if not text.strip():
        raise InputError(f"{path} is empty. {remedy}")
    try:
        with within_memory(path):
            data = parse_json(text)
        version = data.get("format") if isinstance(data, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise InputError(f"{path} has format {version}; this auditbot reads {FORMAT}. Upgrade auditbot.")
        if tidy:
            tidy(data)
        return msgspec.convert(data, record_type)
    except json.JSONDecodeError as error:
        problem = f"{error.msg}, at line {error.lineno}.{json_cause(text, error.pos)}"
        raise InputError(f"{path} is damaged: {problem} {remedy}") from None
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is damaged: {error}. {remedy}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be one of auditbot's files. {remedy}") from None


def parse_json(text: str) -> Any:
    """Refuse the numbers that Python's parser accepts, but that would break arithmetic later."""

    def refuse(number: str, problem: str = "Expecting a finite number") -> NoReturn:
        raise json.JSONDecodeError(problem, text, text.find(number))

    def whole(number: str) -> int:
        fits = len(number) < 22 and abs(int(number)) < 2**64
        return int(number) if fits else refuse(number, "A whole number has more than 64 bits")

    def real(number: str) -> float:
        return float(number) if math.isfinite(float(number)) else refuse(number)

    data = json.loads(text, parse_int=whole, parse_float=real, parse_constant=refuse)
    # An escape can spell half of a surrogate pair, which no issue or file can hold. It becomes "?".
    return json.loads(to_json(data)) if re.search(r"\\u[dD]", text) else data


def json_cause(text: str, position: int) -> str:
    """Return a sentence, led by a space, on why JSON stops being valid there; or nothing."""
    return _cause(text[position : position + 80], _JSON_CAUSES)


def _cause(rest: str, causes: tuple[tuple[str, str], ...]) -> str:
    return next((f" {cause}" for pattern, cause in causes if re.match(pattern, rest)), "")


def read_yaml(path: Path) -> Any:
    # Text that was copied from a web page has no-break spaces, which YAML takes for letters.
    text = read_text(path, MAX_YAML_BYTES).replace("\xa0", " ")
    try:
        _check_depth(text, path)
        _check_nodes(yaml.compose(text, YAML_LOADER), path)
        return yaml.load(text, YAML_LOADER)
    except yaml.MarkedYAMLError as error:
        index = error.problem_mark.line if error.problem_mark else 0
        cause = _cause("".join(text.split("\n")[index : index + 1]), _YAML_CAUSES)
        problem = ", ".join(filter(None, (error.context, error.problem)))
        advice = f" Check its indentation, and quote a value that starts with * or holds a colon ({problem})."
        raise InputError(f"{path}, line {index + 1}: not valid YAML.{cause or advice}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {error}. Correct or quote that value.") from None


def _check_depth(text: str, path: Path) -> None:
    """Go by the parser's events, since libyaml builds nodes by recursion and could overflow its stack."""
    depth = 0
    for event in yaml.parse(text, YAML_LOADER):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_YAML_DEPTH:
            raise InputError(f"{path}: {_TOO_DEEP}")


def _check_nodes(root: yaml.Node | None, path: Path) -> None:
    """Refuse too many values, and what YAML accepts but nobody means."""
    nodes = [root]  # It grows as it is walked, and has a node again for each alias of it.
    for node in nodes:
        if isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif isinstance(node, yaml.MappingNode):
            _check_keys([key for key, _ in node.value if isinstance(key, yaml.ScalarNode)], path)
            nodes += (child for pair in node.value for child in pair)
        elif isinstance(node, yaml.ScalarNode) and not node.style and re.match(_CURLY[0], node.value):
            line = node.start_mark.line + 1
            raise InputError(f"{path}, line {line}: {node.value:.60} is not quoted. {_CURLY[1]}")
        if len(nodes) > MAX_YAML_VALUES:
            raise InputError(f"{path} expands to more than {MAX_YAML_VALUES:,} values. Use fewer aliases.")


def _check_keys(keys: list[yaml.ScalarNode], path: Path) -> None:
    lines: dict[str, int] = {}
    for key in keys:
        line = key.start_mark.line + 1
        if first := lines.get(key.value):
            raise InputError(f"{path}, line {line}: the key {key.value} repeats line {first}. Keep one.")
        lines[key.value] = line
