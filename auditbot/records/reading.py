"""The one place that reads users' files, as people really save them, within stated limits."""

import codecs
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from auditbot.errors import InputError
from auditbot.records.base import FORMAT

MB = 2**20
MAX_JSON_BYTES = 512 * MB
MAX_YAML_BYTES = 1 * MB
MAX_YAML_DEPTH = 30
MAX_YAML_VALUES = 100_000  # with every alias written out

T = TypeVar("T")

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path, max_bytes: int, errors: str = "strict") -> str:
    """Return a file's text with LF line ends, whatever its byte order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > max_bytes:
        raise InputError(
            f"{path} is over the limit of {max_bytes // MB} MB. Check that it is the right file."
        )
    encoding = next((name for mark, name in _ENCODING_BY_MARK.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not valid UTF-8 or UTF-16. Save it as UTF-8.") from None
    if "\0" in text and errors == "strict":
        raise InputError(f"{path} holds NUL bytes: it is binary, or UTF-16 with no mark. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, record_type: type[T], *, remedy: str) -> T:
    """Return one of auditbot's own JSON files, refusing a format that is newer than this release."""
    try:
        data = msgspec.json.decode(read_text(path, MAX_JSON_BYTES))
        version = data.get("format") if isinstance(data, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise InputError(f"{path} has format {version}; this auditbot reads {FORMAT}. Upgrade auditbot.")
        return msgspec.convert(data, record_type)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged: {error}. {remedy}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be one of auditbot's files. {remedy}") from None


def read_yaml(path: Path) -> Any:
    text = read_text(path, MAX_YAML_BYTES)
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        _check_yaml_size(path, yaml.parse(text, loader))
        _check_repeated_keys(path, yaml.compose(text, loader))
        return yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(
            f"{path}{line}: not valid YAML ({problem}). Indent with spaces, and quote a value "
            "that starts with * or holds a colon."
        ) from None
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
            raise InputError(f"{path} is nested more than {MAX_YAML_DEPTH} levels deep. Flatten it.")
        if values > MAX_YAML_VALUES:
            raise InputError(f"{path} expands to more than {MAX_YAML_VALUES:,} values. Use fewer aliases.")


def _check_repeated_keys(path: Path, node: yaml.Node | None) -> None:
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_repeated_keys(path, item)
    elif isinstance(node, yaml.MappingNode):
        line_by_key: dict[str, int] = {}
        for key, value in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in line_by_key:
                raise InputError(
                    f"{path}, line {line}: the key {name} repeats line {line_by_key[name]}. Keep one of them."
                )
            line_by_key[name] = line
            _check_repeated_keys(path, value)
