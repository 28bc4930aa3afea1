"""What a setting has to say about itself, and the special inputs on which settings tend to fail."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from auditbot.protocol.messages import TrySetting
from auditbot.records.base import Frame
from auditbot.records.cases import Case
from auditbot.records.measurements import Fault
from auditbot.records.verdicts import Unknown
from auditbot.worker.bench import Bench
from auditbot.worker.judge.results import Result
from auditbot.worker.settings.lines import Change, Lines, Moved


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One way to run a call in a setting."""

    plain: Lines  # the same input in the plain call, which must pass and be finite
    write: Callable[[Lines], Case]
    inputs: str | None = None  # its name, for people and in stored issues; None for the call's own input
    dtype: torch.dtype = torch.float32  # the narrowest that its results may have
    side_argument: str | None = None  # the one that it leaves on the CPU, or in another dtype
    # The case whose result on the CPU it is judged against.
    write_reference: Callable[[Lines], Case] = Lines.written
    # The case that lacks only what this variant tries. If that goes wrong too, it is the one to report.
    write_before: Callable[[Lines], Case] = Lines.written


@dataclass(frozen=True)
class Observed:
    """What one run of a variant showed. With neither a fault nor a doubt, it passed."""

    fault: Fault | None = None
    doubt: Unknown | None = None


class SettingRules:
    """The protocol of a setting. Each has a file beside this one, and a line in `trial.RULES`."""

    # The words with which documentation speaks of the setting, where it states a limit.
    named_by: re.Pattern[str] | None = None

    def variants(self, lines: Lines, job: TrySetting, bench: Bench) -> Iterator[Variant]:
        """Yield the ways to run a call, on its own input first. Yield none if the setting does not apply."""
        raise NotImplementedError

    def judge(self, variant: Variant, found: Result, compare: Callable[[], Observed]) -> Observed:
        """Judge a result. `compare` is the one judge's word on it, against the variant's reference."""
        return compare()

    def judge_error(self, variant: Variant, text: str, reference_runs: Callable[[], bool]) -> Observed | None:
        """Say what an error means in this setting, or return None if it is an ordinary one."""
        return None

    def origin(self, case: Case, fault: Fault, bench: Bench) -> tuple[tuple[Frame, ...], str | None] | None:
        """Return where a fault began and why that makes it minor, or None to search in the usual way."""
        return None


def with_special_inputs(
    lines: Lines, job: TrySetting, names: Sequence[str] | None = None
) -> Iterator[tuple[str | None, Lines]]:
    """Yield the call's own input, then each special one that applies to it."""
    yield None, lines
    if not job.special_inputs:
        return
    edits = _special_inputs(lines)
    for name in names or edits:
        if (changed := lines.with_values(edits[name])).values != lines.values:
            yield name, changed
    if job.wide and not names:
        yield "a width past 2,048", Lines.of(replace(job.wide, setting=job.case.setting))


def _special_inputs(lines: Lines) -> dict[str, Change]:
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
