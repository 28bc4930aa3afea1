"""The inputs beside a call's own on which a setting is tried: special values, and those that people have."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec
import torch

from auditbot.protocol.messages import TrySetting
from auditbot.records.cases import Case
from auditbot.worker.bench import Bench
from auditbot.worker.catalog.roles import in_the_scene, photo
from auditbot.worker.settings.lines import Change, Lines, Moved
from auditbot.worker.settings.ranges import ranges_of

# Filed issues store the name of the input that showed them, so a name must keep its meaning.
WIDE = "a width past 2,048"
_GEOMETRY, _MAGNITUDES, _PHOTO = "real camera geometry", "real magnitudes", "a dark photo"
STRIP, _MANY = "an image 4,202 pixels wide", "thousands of items"

_EXACT_INTEGERS = 2048  # float16 holds every integer up to this
_MAX_LARGE_BYTES, _MAX_LARGE_STEPS = 256e6, 2000  # of a call on a large input


def special_inputs(lines: Lines, job: TrySetting, names: Sequence[str] | None = None) -> Iterator[Lines]:
    """Yield the call's own input, then each special one that applies to it."""
    yield lines
    if not job.special_inputs:
        return
    edits = _special_values(lines)
    for name in names or edits:
        if (changed := lines.with_values(edits[name])).values != lines.values:
            yield replace(changed, name=name)
    if job.wide and not names:
        yield replace(_lines_of(job.wide, job), name=WIDE)


def _lines_of(case: Case, job: TrySetting) -> Lines:
    return Lines.of(msgspec.structs.replace(case, setting=job.case.setting))


def _special_values(lines: Lines) -> dict[str, Change]:
    first = lines.main

    def images(template: str) -> Change:
        # A flat image or a zero vector is ordinary. Points or a matrix of one value are just invalid.
        shape = first.shape if first else ()
        is_ordinary = shape[-1] > 8 if len(shape) > 2 else math.prod(shape) <= 8
        return lambda m: template.format(shape=shape) if is_ordinary and lines.is_like_main(m) else None

    def identity(m: Moved) -> str | None:
        is_matrix = m.is_float and len(m.shape) in (2, 3) and m.shape[-2] <= m.shape[-1] <= 4
        return f"torch.eye{m.shape[-2:]}.repeat{(*m.shape[:-2], 1, 1)}" if is_matrix else None

    def near_the_first(m: Moved) -> str | None:
        if not first or not lines.is_like_main(m) or sum(map(lines.is_like_main, lines.moved)) < 2:
            return None
        ramp = f"torch.rand({m.shape}, generator=torch.Generator().manual_seed(0)) / 4"
        return ramp if m.name == first.name else f"{ramp} + 0.002"

    def in_pixels(m: Moved) -> str | None:
        are_points = lines.is_like_main(m) and len(m.shape) == 3 and m.shape[1] > 4 and m.shape[2] == 2
        # A matrix beside them would have to be in pixels too.
        are_alone = all(len(other.shape) < 3 or lines.is_like_main(other) for other in lines.moved)
        return (
            f"({m.source}) * 500" if are_points and are_alone and m.source.startswith("torch.rand(") else None
        )

    def large_labels(m: Moved) -> str | None:
        return f"({m.source}) * 3000" if m.tensor is not None and m.tensor.dtype == torch.int64 else None

    return {
        "zeros": images("torch.zeros({shape})"),
        "a flat input": images("torch.full({shape}, 0.5)"),
        "a nearly flat input": images("0.8 + 0.02 * torch.rand({shape})"),
        "an identity matrix": identity,
        "two nearly equal inputs": near_the_first,
        "points in pixels": in_pixels,
        "large labels": large_labels,
    }


def real_values(lines: Lines) -> Iterator[Lines]:
    """Yield the call with a real value for each argument whose role is known, if any is."""
    # A small image has no room for the positions of a large one.
    known = [m for m in lines.moved if m.role and not m.role.label and not (m.role.position and lines.image)]
    if not known:
        return
    own = [m.role.value(m.source, m.shape) if m.role and m in known else None for m in lines.moved]
    scene, values = in_the_scene([value or m.source for value, m in zip(own, lines.moved, strict=True)])
    in_words = {f"`{m.parameter}` holds {m.role.in_words}": None for m in known if m.role}
    name = _GEOMETRY if any(m.role and m.role.geometry for m in known) else _MAGNITUDES
    yield replace(lines, values=tuple(values), scene=scene, name=name, in_words="; ".join(in_words))


def risky_inputs(lines: Lines, job: TrySetting, bench: Bench) -> Iterator[Lines]:
    """Yield a dark photo and a large input, each only if float32's ranges say that float16 may fail."""
    if not job.special_inputs and not job.large:
        return
    sample = _with_photo(lines) if lines.image else next(real_values(lines), lines)
    ranges = ranges_of(sample.written(), torch.float16, bench)
    if lines.image and job.special_inputs and (job.every_input or any(step.how for step in ranges.steps)):
        yield sample
    if not job.large:
        return
    large = _lines_of(job.large, job)
    if not lines.main or not large.main:
        return
    more_work = math.prod(large.main.shape) / max(math.prod(lines.main.shape), 1)
    is_cheap = ranges.work_bytes * more_work < _MAX_LARGE_BYTES and len(ranges.steps) < _MAX_LARGE_STEPS
    is_cheap = is_cheap and (large.image is not None or not ranges.selects_by_value)
    # Coordinates, counts and sums grow with the input, and any value may be one of those.
    longer = max(large.main.shape) / max(lines.main.shape)
    may_grow = 2 * ranges.largest * max(more_work, longer) > _EXACT_INTEGERS
    if is_cheap and (job.every_input or may_grow):
        yield _as_strip(large) if large.image else replace(next(real_values(large), large), name=_MANY)


def _with_photo(lines: Lines) -> Lines:
    image = lines.image
    changed = lines.with_values(
        lambda m: photo(m.shape) if image and m.is_float and m.shape == image.shape and not m.role else None
    )
    return replace(
        changed, name=_PHOTO, in_words="the image is black above an edge, and fades from bright to dark below"
    )


def _as_strip(lines: Lines) -> Lines:
    """Positions go to the far end of the strip, where half precision cannot tell pixels apart."""

    def far_right(m: Moved) -> str | None:
        is_points = m.role and m.role.position and len(m.shape) > 1 and m.shape[-2:] not in ((3, 3), (2, 3))
        if not is_points:
            return None
        offset = [4001.0, 0, 4001, 0] if m.shape[-1] == 4 else [4001.0, *[0] * (m.shape[-1] - 1)]
        return f"({m.source}) + torch.tensor({offset})"

    in_words = "the image is wide so that its coordinates are large; one of a few hundred pixels may do"
    return replace(lines.with_values(far_right), name=STRIP, in_words=in_words)
