"""Judges a whole result against another: the device's, a setting's, or that of edited code."""

import functools
import re
import reprlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from auditbot.config.schema import ValuesConfig
from auditbot.records.cases import Case
from auditbot.records.verdicts import (
    KNOWN_FINITE,
    PASS,
    Difference,
    Reason,
    Unknown,
    Verdict,
    differs,
    undecided,
    worst,
)
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench, Prepared
from auditbot.worker.judge import numbers
from auditbot.worker.judge.numbers import NOISY_RUNS, ON_ONE_DEVICE, TOLERANCE, NotComparable
from auditbot.worker.judge.results import Part, Result, is_private, result_of
from auditbot.worker.judge.shadow import Freedom, shadowed
from auditbot.worker.tensors import map_tensors, widened
from auditbot.worker.trace import LiveCall, Trace

# An op or a part with such a word in its name may tell where or how it runs, and so is meant to differ.
_TELLS_WHERE_IT_RUNS = re.compile(
    r"(\b|_)(devices?|mps|cuda|gpu|cpu|backend|autocast|dtype|n?bytes|contiguous|strides?)(\b|_)"
)
_MISSING = Part("missing", "")
_UNINITIALISED = 77  # fits every dtype, and is no value that fresh memory tends to hold


@dataclass(frozen=True)
class Comparison:
    """Compares two results part by part. Its functions are asked only about a part that differs."""

    found: Result
    expected: Result
    limits: ValuesConfig
    # Why no difference can prove anything here, as when the two drew other random numbers.
    doubt: Unknown | None = None
    # The parts that differ between two runs on the CPU, and so prove nothing.
    unsteady: Callable[[], Collection[str]] = tuple
    # The expected result at its most exact, then with noise on the inputs. See `numbers.judge`.
    other_runs: Callable[[], Sequence[Result]] | None = None
    # What else may explain that a part is not as expected.
    excuse: Callable[[str, Part, Part], Unknown | None] = lambda *_: None
    may_be_reordered: Callable[[str], bool] = lambda _: False

    @functools.cached_property
    def differing(self) -> dict[str, tuple[Part, Part]]:
        """Return what was found and expected, for each part that is not close or cannot be read."""
        pairs = pairs_of(self.found, self.expected)
        return {name: pair for name, pair in pairs.items() if not self._are_close(*pair)}

    def verdict(self) -> Verdict:
        # What a container holds cannot be paired once the container itself differs.
        reshaped: list[str] = []
        verdicts = []
        for name, (found, expected) in self.differing.items():
            if not name.startswith(tuple(reshaped)):
                verdicts.append(self._judge(name, found, expected))
                reshaped += [f"{name}[", f"{name}."] if verdicts[-1] != PASS else []
        # Of several doubts, the one that leaves the most open is reported.
        return worst(sorted(verdicts, key=lambda v: v.unknown is not None and v.unknown.code in KNOWN_FINITE))

    def _limits_for(self, part: Part) -> ValuesConfig:
        """Python and NumPy hold numbers in float64 that were computed in float32."""
        least = max(self.limits.min_error, TOLERANCE[torch.float32])
        return self.limits if part.is_tensor else replace(self.limits, min_error=least)

    def _are_close(self, found: Part, expected: Part) -> bool:
        if tensors := _tensors_of(found, expected):
            return numbers.is_close(tensors[0], tensors[1], self._limits_for(expected))
        return found.value is not None and found.holds_the_same_as(expected)

    def _judge(self, name: str, found: Part, expected: Part) -> Verdict:
        if found.was_skipped or expected.was_skipped:
            return undecided(Reason.UNREADABLE, name)
        if found.type == expected.type and (found.value is None or expected.value is None):
            return undecided(Reason.UNREADABLE, f"{name} is a {expected.type}")
        if found is _MISSING and (is_private(name) or name in self.expected.written):
            return undecided(Reason.UNREADABLE, f"only one side has {name}")
        if self.doubt:
            return undecided(self.doubt.code, self.doubt.detail)
        if name in self.unsteady():
            return undecided(Reason.UNSTEADY, name)
        verdict = self._weigh(name, found, expected, lambda tensor: tensor)
        if verdict != PASS and (why := self.excuse(name, found, expected)):
            return undecided(why.code, why.detail)
        if verdict != PASS and self.may_be_reordered(name):
            as_sets = self._weigh(name, found, expected, _in_order)
            return verdict if as_sets.wrong else undecided(Reason.OPEN_CHOICE, f"the order of {name}")
        return verdict

    def _weigh(self, name: str, found: Part, expected: Part, arrange: Callable[[Tensor], Tensor]) -> Verdict:
        def other_tensors() -> list[Tensor]:
            tensors = _tensors_of(*self._in_other_runs(name))
            if not tensors:
                raise NotComparable(f"{name} has another type with noise on the inputs")
            return list(map(arrange, tensors))

        if not (pair := _tensors_of(found, expected)):
            try:
                is_steady = all(
                    part.in_float32().holds_the_same_as(expected.in_float32())
                    for part in self._in_other_runs(name)
                    if part.type != expected.type or not isinstance(part.value, Tensor)
                )
            except NotComparable as why:
                return undecided(Reason.NOT_JUDGED, str(why))
            return (
                differs(_in_words(name, found, expected)) if is_steady else undecided(Reason.ROUNDING, name)
            )
        ours, theirs = map(arrange, pair)
        others = other_tensors if self.other_runs else None
        verdict = numbers.judge(name, ours, theirs, self._limits_for(expected), others)
        if not verdict.wrong:
            return verdict
        wrong = replace(verdict.wrong, output=expected.reading.format(name), is_tensor=expected.is_tensor)
        if pair[0].shape != pair[1].shape or (expected.type in ("number", "bool") and not pair[0].dim()):
            wrong = replace(wrong, found=_shown(found), expected=_shown(expected))
        return differs(wrong)

    def _in_other_runs(self, name: str) -> list[Part]:
        runs = self.other_runs() if self.other_runs else []
        before = self.found.overwritten | self.expected.overwritten
        return [run.returned.get(name) or run.written.get(name) or before.get(name, _MISSING) for run in runs]


def pairs_of(found: Result, expected: Result) -> dict[str, tuple[Part, Part]]:
    """Pair the parts of two results by name.

    An input that only one side wrote to stands beside its value before the call. State or a private
    attribute that only `found` has is left out, since it may be a cache.
    """
    added = (name for name in found.returned if not is_private(name))
    pairs = {
        name: (found.returned.get(name, _MISSING), expected.returned.get(name, _MISSING))
        for name in dict.fromkeys([*expected.returned, *added])
    }
    for name in expected.written | found.written:
        ours, theirs = (
            side.written.get(name) or (other.overwritten.get(name) if name in side.untouched else None)
            for side, other in ((found, expected), (expected, found))
        )
        if theirs and (ours or not is_private(name)):
            pairs[name] = ours or _MISSING, theirs
    return pairs


def _tensors_of(*parts: Part) -> list[Tensor]:
    """Return the numbers of parts that are of one type, or nothing. Python's 0 and 0.0 are one number."""
    tensors = [part.value for part in parts if isinstance(part.value, Tensor) and part.type == parts[0].type]
    if len(tensors) < len(parts):
        return []
    are_mixed = parts[0].type == "number" and len({tensor.dtype for tensor in tensors}) > 1
    return [tensor.double() for tensor in tensors] if are_mixed else tensors


def _in_words(name: str, found: Part, expected: Part) -> Difference:
    if found.type == expected.type:
        output, ours, theirs = expected.reading.format(name), _shown(found), _shown(expected)
    else:
        output, ours, theirs = f"type({name}).__name__", found.type, expected.type
    return Difference(output, None, 0, 0, 1.0, found=ours, expected=theirs, is_tensor=False, is_text=True)


def _shown(part: Part) -> str:
    if not isinstance(part.value, Tensor):
        return f"{part.value:.80}" or part.type
    is_scalar = not part.is_tensor and not part.value.dim()
    return reprlib.repr(part.value.item()) if is_scalar else f"of shape {tuple(part.value.shape)}"


def _in_order(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.flatten().sort().values


def _fill_fresh_memory(call: LiveCall) -> None:
    """Fill what `torch.empty` returns, so that a result which reads it comes out different."""
    if call.name.removeprefix("new_").startswith("empty"):
        call.run().fill_(_UNINITIALISED)


def unsteady_parts(first: Result, case: Case, seed: int, bench: Bench) -> set[str]:
    """Run a case on the CPU again, and name the parts that differ: times, ids, uninitialised memory."""
    try:
        with Trace(_fill_fresh_memory):
            second = result_of(case, CPU, seed, bench)
    except CASE_ERRORS:
        return {*first.returned, *first.written}
    # Threads may sum a tensor in another order. Any other value has to be the same to the last bit.
    moved = Comparison(second, first, ON_ONE_DEVICE).differing
    pairs = pairs_of(second, first).items()
    return {*moved, *(name for name, (a, b) in pairs if not b.is_tensor and not a.holds_the_same_as(b))}


def excused(verdict: Verdict, case: Case) -> Verdict:
    """Make a difference unknown if the case is one that cannot prove a wrong result."""
    if not verdict.wrong:
        return verdict
    if not case.trusted:
        return undecided(Reason.NOT_JUDGED, "the call is a guess that may be invalid")
    names = f"{case.called} {verdict.wrong.output}".lower()
    if not verdict.wrong.is_tensor and _TELLS_WHERE_IT_RUNS.search(names):
        return undecided(Reason.NOT_JUDGED, "by its name, the result tells where or how it runs")
    if not verdict.wrong.is_tensor and "device" in case.form.arguments and not case.form.inputs:
        return undecided(Reason.NOT_JUDGED, "it is asked about a device, so its answer may depend on that")
    return verdict


def judge_on_device(case: Case, seed: int, cpu: Result, device: Result, bench: Bench) -> Verdict:
    shadow = functools.cache(lambda: shadowed(case, seed, bench))
    unsteady = functools.cache(functools.partial(unsteady_parts, cpu, case, seed, bench))
    limits, doubt = bench.config.values, None
    if bench.device.type == "mps":  # It has no float64, so float32 is the right answer there.
        cpu, device = (result.with_parts(Part.without_float64) for result in (cpu, device))
    if case.random_weights or not device.drew_the_same_as(cpu):
        doubt = Unknown(Reason.RANDOM_VALUES, "its weights are random" if case.random_weights else "")

    def freedom_of(name: str) -> Freedom:
        return Freedom.NONE if shadow().wrong else shadow().freedom_of_part(name)

    comparison = Comparison(
        device,
        cpu,
        limits,
        doubt=doubt,
        unsteady=unsteady,
        other_runs=functools.cache(lambda: _other_runs(case, seed, cpu, bench)),
        excuse=lambda name, *_: (
            Unknown(Reason.OPEN_CHOICE, name) if freedom_of(name) == Freedom.ANY else None
        ),
        may_be_reordered=lambda name: freedom_of(name) == Freedom.ORDER,
    )
    verdict = comparison.verdict()
    if verdict.unknown and verdict.unknown.code in (Reason.ROUNDING, Reason.NOT_JUDGED) and shadow().wrong:
        # Rounding is no excuse where a kernel is wrong on its own inputs.
        verdict = worst([Comparison(device, cpu, limits, unsteady=unsteady).verdict(), verdict])
    return excused(verdict, case)


def _other_runs(case: Case, seed: int, cpu: Result, bench: Bench) -> list[Result]:
    """Return a run in float64, then runs with noise on the inputs."""
    generator = torch.Generator().manual_seed(seed)
    noisy = functools.partial(numbers.with_noise, limits=bench.config.values, generator=generator)

    def add_noise(prepared: Prepared) -> None:
        prepared.variables.update(map_tensors(prepared.variables, noisy))

    try:
        runs = [_in_float64(case, seed, bench)]
        runs += [result_of(case, CPU, seed, bench, add_noise) for _ in range(NOISY_RUNS)]
    except CASE_ERRORS:
        raise NotComparable("the call fails in float64, or with noise on its inputs") from None
    if not all(run.drew_the_same_as(cpu) for run in runs):
        raise NotComparable("the call takes another path in float64, or with noise on its inputs")
    return runs


def _in_float64(case: Case, seed: int, bench: Bench) -> Result:
    def widen(prepared: Prepared) -> None:
        prepared.variables.update(map_tensors(prepared.variables, widened))
        if isinstance(module := prepared.variables.get("module"), nn.Module):
            module.double()

    def widen_constants_too(prepared: Prepared) -> None:
        widen(prepared)
        torch.set_default_dtype(torch.float64)

    try:
        return result_of(case, CPU, seed, bench, widen)
    except CASE_ERRORS:  # Only as a second choice, since it changes what random functions draw.
        return result_of(case, CPU, seed, bench, widen_constants_too)


def judge_edit(
    old: Result, new: Result, unsteady: Callable[[], Collection[str]] = tuple
) -> tuple[Verdict, float | None]:
    """Judge what edited code gives against what it gave before, and return the largest difference too.

    `unsteady` names the parts that prove nothing. See `unsteady_parts`.
    """
    pairs = pairs_of(new, old)
    if all(part.type == "NoneType" for pair in pairs.values() for part in pair):
        return undecided(Reason.UNREADABLE, "the call returns nothing, and writes to nothing"), None
    tensors = filter(None, (_tensors_of(*pair) for pair in pairs.values()))
    largest = max((numbers.largest_difference(*pair) for pair in tensors), default=None)
    return Comparison(new, old, ON_ONE_DEVICE, unsteady=functools.cache(unsteady)).verdict(), largest
