"""Makes one config of the defaults, the user's file and the command line's options."""

import ast
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

import msgspec
from msgspec.structs import replace
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from auditbot.config.schema import Accepted, Config
from auditbot.errors import InputError, did_you_mean
from auditbot.reading import read_yaml
from auditbot.records.cases import FAMILIES, SETTINGS, Setting
from auditbot.records.kinds import KINDS

MAX_EXPRESSION_CHARACTERS = 10_000
MAX_EXPRESSION_DEPTH = 50


def load_config(path: Path | None = None) -> Config:
    settings = read_yaml(shipped("config.yaml"))
    if path is None:
        return _convert(settings)
    try:
        settings = _merge(settings, _checked(read_yaml(path), Config, ""))
        config = _convert(settings)
        _check_expressions(config)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$.", "`")
        problem += "" if problem.endswith("?") else "."
        raise InputError(f"{path}: {problem} The shipped config.yaml shows every key.") from None

    def beside_the_file(folder: str | None) -> str | None:
        return folder and str((path.parent / Path(folder).expanduser()).absolute())

    filing = replace(config.filing, templates=beside_the_file(config.filing.templates))
    workers = replace(config.workers, weights=beside_the_file(config.workers.weights))
    if workers.weights and not Path(workers.weights).is_dir():
        raise InputError(
            f"{path}: workers.weights names {workers.weights}, which is no folder. Correct or remove it."
        )
    return replace(config, filing=filing, workers=workers)


def _convert(settings: dict[str, Any]) -> Config:
    libraries = settings["libraries"]
    settings["libraries"] = {name: _merge(libraries["default"], own) for name, own in libraries.items()}
    for name, library in settings["libraries"].items():
        library["supports"] = [str(setting).lower() for setting in library["supports"]]
        if unknown := [setting for setting in library["supports"] if setting not in SETTINGS]:
            choices = ", ".join(FAMILIES)
            raise msgspec.ValidationError(
                f"libraries.{name}.supports has {unknown[0]!r:.60}. The settings are {choices}"
            )
    # Not strict, because YAML reads 1e-6 as a string.
    return msgspec.convert(settings, Config, strict=False)


def _merge(defaults: Any, own: Any) -> Any:
    if not (isinstance(defaults, dict) and isinstance(own, dict)):
        return own
    spellings = {str(key).lower(): key for key in defaults}
    merged = dict(defaults)
    for written, value in own.items():
        is_another_device = isinstance(value, dict) and "backend" in value
        key = written if is_another_device else spellings.get(str(written).lower(), written)
        merged[key] = _merge(merged.get(key), value)
    return merged


def _checked(value: Any, expected: Any, where: str) -> Any:
    """Return a user's settings with keys in the schema's letter case, refusing unknown keys."""
    if expected == tuple[Accepted, ...] and isinstance(value, list | None):
        return [_checked_entry(entry, f"{where}[{number}]") for number, entry in enumerate(value or (), 1)]
    is_section = isinstance(expected, type) and issubclass(expected, msgspec.Struct)
    if not is_section and get_origin(expected) is not dict:
        try:
            msgspec.convert(value, expected, strict=False)
        except msgspec.ValidationError as error:
            raise msgspec.ValidationError(f"{where} {_refusal(value, str(error))}") from None
        return value
    if value is None:
        return {}  # A section whose keys are all commented out.
    if not isinstance(value, dict):
        raise msgspec.ValidationError(
            f"{where or 'the file'} must hold `key: value` lines, not {value!r:.60}"
        )
    prefix = f"{where}." if where else ""
    if not is_section:
        return {key: _checked(item, get_args(expected)[1], f"{prefix}{key}") for key, item in value.items()}
    types = {field.name: field.type for field in msgspec.structs.fields(expected)}
    settings = {}
    for written, item in value.items():
        key = str(written).lower()
        if key not in types:
            hint = did_you_mean(key, types) or f" The keys there are {', '.join(types)}"
            raise msgspec.ValidationError(f"unknown key {prefix}{written}.{hint}")
        if key in settings:
            raise msgspec.ValidationError(f"the key {prefix}{key} is given twice; keep one")
        settings[key] = _checked(item, types[key], f"{prefix}{key}")
    return settings


def _checked_entry(value: Any, where: str) -> dict[str, Any]:
    entry: dict[str, Any] = _checked(value, Accepted, where)
    for key, text in entry.items():
        if not (text or "").strip():  # Taken for absent, it would widen the entry.
            raise msgspec.ValidationError(f"{where}.{key} is empty. Give it a value")
    if "reason" not in entry:
        raise msgspec.ValidationError(f"{where} has no reason. Add `reason:`, which the tracker shows")
    if not entry.keys() & {"finding", "op", "kind"}:
        raise msgspec.ValidationError(f"{where} would accept everything. Give it a finding, an op or a kind")
    try:
        SpecifierSet(entry.get("torch", ""))
    except InvalidSpecifier:
        raise msgspec.ValidationError(
            f"{where}.torch is {entry['torch']!r:.60}, which is no version range. "
            'Write it like "<2.14", "==2.13.*" or ">=2.12,<2.14"'
        ) from None
    return entry


def _refusal(value: Any, problem: str) -> str:
    if value is None:
        return "has no value. Give it one, or remove the line to get the default"
    if problem.startswith("Expected `array`"):
        problem = "it is a list, so start each item on a line of its own with a dash"
    elif problem.startswith("Invalid enum value"):
        problem = f"the kinds are {', '.join(KINDS)}"
    elif problem.startswith("Expected `str") and ", got " in problem:
        problem += ". Put text in quotes, or YAML reads it as something else"
    return f"cannot be {value!r:.60}: {problem}"


def _check_expressions(config: Config) -> None:
    for name, library in config.libraries.items():
        for section, table in (("arguments", library.arguments), ("recipes", library.recipes)):
            for key, expressions in table.items():
                for expression in expressions:
                    if problem := _expression_problem(expression, is_recipe=section == "recipes"):
                        raise msgspec.ValidationError(
                            f"under libraries.{name}.{section}, {key} has {expression!r:.80}, which {problem}"
                        )


def _expression_problem(expression: str, *, is_recipe: bool) -> str | None:
    if len(expression) > MAX_EXPRESSION_CHARACTERS:
        return f"is over the limit of {MAX_EXPRESSION_CHARACTERS:,} characters. Compute the value instead"
    try:
        node = ast.parse(expression.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return "is no Python expression. Inside [ ], YAML splits at each comma unless the text is quoted"
    if _depth(node) > MAX_EXPRESSION_DEPTH:
        return f"is nested more than {MAX_EXPRESSION_DEPTH} levels deep. Flatten it"
    if is_recipe and not (isinstance(node, ast.Call) and ast.unparse(node).startswith(("op(", "op."))):
        return "does not call `op`. Write op(...) for a function, and op(...)(...) for a class"
    return None


def _depth(node: ast.AST) -> int:
    depth, level = 0, [node]
    while level:
        depth, level = depth + 1, [child for parent in level for child in ast.iter_child_nodes(parent)]
    return depth


_PACKAGE = Path(__file__).parents[1]


def shipped(name: str) -> Path:
    """Return `config.yaml` or `templates`: inside the package in a wheel, beside it in a checkout."""
    packaged = _PACKAGE / name
    return packaged if packaged.exists() else _PACKAGE.parent / name


@dataclass(frozen=True)
class SweepRequest:
    """What was left out comes from the config."""

    device: str | None = None
    library: str | None = None
    select: tuple[str, ...] = ()
    settings: tuple[Setting, ...] = ()  # empty for all of them
    timeout_s: float | None = None
    budget_s: float | None = None
    shard: tuple[int, int] | None = None
    resume: bool = False
    calls_from: tuple[str, ...] = ()  # beside those of the config


def with_request(config: Config, request: SweepRequest) -> Config:
    device = request.device or config.device
    device = device if device in config.devices else device.lower()
    names = ["auto", *config.devices]
    if device not in names:
        raise InputError(
            f"There is no device {device!r}.{did_you_mean(device, names)} Use one of {', '.join(names)}."
        )
    library = request.library or config.library
    if not all(part.isidentifier() for part in library.split(".")):
        raise InputError(f"The library {library!r} is no import name. For a checkout, put it on PYTHONPATH.")
    sweep = replace(config.sweep, timeout_s=request.timeout_s or config.sweep.timeout_s)
    own = config.for_library(library)
    if added := tuple(path for path in request.calls_from if path not in own.calls_from):
        own = replace(own, calls_from=(*own.calls_from, *added))
        config = replace(config, libraries=config.libraries | {library.partition(".")[0]: own})
    return replace(config, device=device, library=library, sweep=sweep)
