"""Changes a guess as its error asks: for a least size, a rank, a number of channels, or a named choice."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from auditbot.worker.catalog.drafts import BASE_SIZES, Arguments, CallDraft, called_parameters, parameters_of
from auditbot.worker.catalog.signatures import annotated_types, type_name

_LEAST_SIZE = re.compile(
    r"(?i)(?:at least|larger than|greater than|bigger than|minimum\D{0,20}|>=?) ?\(?(\d{2,3})(?!\d)"
)
_RANK = re.compile(r"(?i)\b([1-5])[- ]?(spatial )?(?:d\b|dim)|(?:rank|ndim|unpack)\D{0,14}([1-5])\b")
_CHANNELS = re.compile(r"to have (\d{1,4}) channels|normalized_shape=\[(\d{1,4})\]")
_TRAILING = re.compile(r"(?:\b[BN]|\.\.\.)((?:x\d{1,2})+)\b")  # as in "a Bx3x3 tensor"
_QUOTED = re.compile(r"""[`'"]([A-Za-z][\w-]{1,30})[`'"]""")
_SHAPES = {1: "N", 2: "N, 32", 3: "B, N, 32", 4: "B, 3, H, W", 5: "B, 1, 16, H, W"}
_MAX_CHOICES = 3
_MANY_CHANNELS = "64"  # Groups and attention heads divide it.


def mends(draft: CallDraft, error: str, target: Any) -> Iterator[CallDraft]:
    yield from _other_sizes(draft, error)
    for word in list(dict.fromkeys(_QUOTED.findall(error)))[: _MAX_CHOICES + 1]:
        yield from _with_choice(draft, repr(word))
    if "None" in error:  # An argument that is optional only by its signature.
        for name in _optional_counts(called_parameters(target, draft.method)):
            yield replace(draft, arguments={name: "0"} | draft.arguments)
        for name in _optional_counts(parameters_of(target)) if draft.constructor else ():
            yield replace(draft, constructor={name: "1"} | (draft.constructor or {}))
    if draft.is_wild:  # An image stood in for what may be a sequence, or a batch of embeddings.
        yield from (_with_shapes(draft, _SHAPES[rank]) for rank in (3, 2))


def _optional_counts(parameters: list[inspect.Parameter]) -> list[str]:
    return [p.name for p in parameters if p.default is None and "int" in map(type_name, annotated_types(p))]


def _other_sizes(draft: CallDraft, error: str) -> Iterator[CallDraft]:
    for size in map(int, _LEAST_SIZE.findall(error)):
        if size >= draft.sizes["H"]:
            yield replace(draft, sizes=BASE_SIZES | {"B": 1, "H": size + 1, "W": size + 1})
    for counted, spatial, named in dict.fromkeys(_RANK.findall(error)):
        if shape := _SHAPES.get(int(counted or named) + 2 * bool(spatial)):
            yield _with_shapes(draft, shape)
    for sizes in _TRAILING.findall(error):
        yield _with_shapes(draft, "N" + sizes.replace("x", ", "))
    for channels, features in _CHANNELS.findall(error):
        yield _with_shapes(draft, channels or features, axis=1 if channels else -1)
    if "divisible" in error or error.endswith("AssertionError:"):
        built = draft.constructor and {
            n: _MANY_CHANNELS if v == "3" else v for n, v in draft.constructor.items()
        }
        yield _with_shapes(replace(draft, constructor=built), _MANY_CHANNELS, axis=1)


def _with_shapes(draft: CallDraft, sizes: str, axis: int | None = None) -> CallDraft:
    """Give each random tensor this shape, or this size along one axis."""

    def reshaped(found: re.Match[str]) -> str:
        shape = found[0].split(", ")
        if axis is None:
            return sizes
        shape[min(axis, len(shape) - 1)] = sizes
        return ", ".join(shape)

    shapes = re.compile(r"(?<=torch\.rand\()[^()]+(?=\))")
    return replace(
        draft, arguments={name: shapes.sub(reshaped, text) for name, text in draft.arguments.items()}
    )


def _with_choice(draft: CallDraft, choice: str) -> Iterator[CallDraft]:
    def each(arguments: Arguments) -> Iterator[Arguments]:
        texts = (name for name, source in arguments.items() if source.startswith("'") and source != choice)
        return (arguments | {name: choice} for name in texts)

    yield from (replace(draft, constructor=changed) for changed in each(draft.constructor or {}))
    yield from (replace(draft, arguments=changed) for changed in each(draft.arguments))
