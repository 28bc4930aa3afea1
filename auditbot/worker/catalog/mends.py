"""Changes a guess as its error asks: for a least size, a rank, a number of channels, or a named choice."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from auditbot.worker.catalog.drafts import BASE_SIZES, Arguments, CallDraft, called_parameters
from auditbot.worker.catalog.signatures import annotated_types, type_name

_LEAST_SIZE = re.compile(
    r"(?i)(?:at least|larger than|greater than|bigger than|minimum\D{0,20}|>=?) ?\(?(\d{2,3})(?!\d)"
)
_RANK = re.compile(r"(?i)\b([1-5])[- ]?(spatial )?(?:d\b|dim)|(?:rank|ndim|unpack)\D{0,14}([1-5])\b")
_CHANNELS = re.compile(r"to have (\d{1,4}) channels|normalized_shape=\[(\d{1,4})\]")
_QUOTED = re.compile(r"""[`'"]([A-Za-z][\w-]{1,30})[`'"]""")
_SHAPES = {1: "N", 2: "N, 32", 3: "B, N, 32", 4: "B, 3, H, W", 5: "B, 1, 16, H, W"}
_MAX_CHOICES = 3


def mends(draft: CallDraft, error: str, target: Any) -> Iterator[CallDraft]:
    for size in map(int, _LEAST_SIZE.findall(error)):
        if size >= draft.sizes["H"]:
            yield replace(draft, sizes=BASE_SIZES | {"B": 1, "H": size + 1, "W": size + 1})
    for counted, spatial, named in dict.fromkeys(_RANK.findall(error)):
        if shape := _SHAPES.get(int(counted or named) + 2 * bool(spatial)):
            yield _with_shapes(draft, lambda _, shape=shape: shape)  # type: ignore[misc]
    for channels, features in _CHANNELS.findall(error):
        place = 1 if channels else -1
        yield _with_shapes(draft, lambda sizes, at=place, n=channels or features: _with_size(sizes, at, n))  # type: ignore[misc]
    for word in list(dict.fromkeys(_QUOTED.findall(error)))[: _MAX_CHOICES + 1]:
        yield from _with_choice(draft, repr(word))
    if "None" in error:  # An argument that is optional only by its signature.
        optional = (p for p in called_parameters(target, draft.method) if p.default is None)
        counts = {p.name: "0" for p in optional if "int" in map(type_name, annotated_types(p))}
        yield from (replace(draft, arguments={name: "0"} | draft.arguments) for name in counts)


def _with_shapes(draft: CallDraft, change: Callable[[str], str]) -> CallDraft:
    def reshaped(source: str) -> str:
        return re.sub(r"(?<=torch\.rand\()[^()]+(?=\))", lambda found: change(found[0]), source)

    return replace(draft, arguments={name: reshaped(source) for name, source in draft.arguments.items()})


def _with_size(shape: str, place: int, size: str) -> str:
    sizes = shape.split(", ")
    sizes[min(place, len(sizes) - 1)] = size
    return ", ".join(sizes)


def _with_choice(draft: CallDraft, choice: str) -> Iterator[CallDraft]:
    def each(arguments: Arguments) -> Iterator[Arguments]:
        texts = (name for name, source in arguments.items() if source.startswith("'") and source != choice)
        return (arguments | {name: choice} for name in texts)

    yield from (replace(draft, constructor=changed) for changed in each(draft.constructor or {}))
    yield from (replace(draft, arguments=changed) for changed in each(draft.arguments))
