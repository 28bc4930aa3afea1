"""Finds which sizes of a call can grow, and writes numbers for the others."""

from collections.abc import Iterator, Set
from contextlib import suppress

import msgspec

from auditbot.protocol.cases import at_sizes, other_small_case, with_sizes
from auditbot.records.cases import Call
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench
from auditbot.worker.trace import Reach, WorkLimit

_SMALL_SIDES = (16, 32, 64)


def scalable(op: str, call: Call, bench: Bench) -> Call:
    """Return the call with only those size symbols left that can change."""
    if call.random_weights:
        return frozen(call, call.sizes)
    for free in _subsets(call.sizes):
        candidate = frozen(call, {symbol: size for symbol, size in call.sizes.items() if symbol not in free})
        try:
            with WorkLimit(bench.config.catalog.work_gb):
                bench.run(other_small_case(op, candidate, next(iter(call.builds))), CPU)
        except CASE_ERRORS:
            continue
        return candidate
    return frozen(call, call.sizes)


def least_sizes(op: str, call: Call, steps: Set[object], bench: Bench) -> dict[str, int]:
    """Return smaller sizes at which a call takes the same steps, if there are any."""
    for side in (each for each in _SMALL_SIDES if each < call.sizes.get("H", 0)):
        sizes = {"H": side, "W": side}
        with suppress(*CASE_ERRORS), Reach(bench.config.catalog.work_gb, bench.source) as reach:
            bench.run(at_sizes(op, call, next(iter(call.builds)), 0, sizes), CPU)
            if reach.steps.keys() == steps:
                return sizes
    return {}


def _subsets(sizes: dict[str, int]) -> Iterator[frozenset[str]]:
    symbols = frozenset(sizes)
    choices = (symbols, symbols - {"N"}, symbols - {"B"}, symbols - {"H", "W"}, symbols & {"B"})
    return filter(None, dict.fromkeys(choices))


def frozen(call: Call, sizes: dict[str, int]) -> Call:
    """Return the call with numbers in the place of these symbols."""
    return msgspec.structs.replace(
        call,
        sizes={symbol: size for symbol, size in call.sizes.items() if symbol not in sizes},
        inputs={variable: with_sizes(source, sizes) for variable, source in call.inputs.items()},
        builds={placement: with_sizes(lines, sizes) for placement, lines in call.builds.items()},
        invocation=with_sizes(call.invocation, sizes),
    )
