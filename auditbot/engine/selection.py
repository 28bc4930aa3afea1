"""Which public ops a sweep takes on, which it exercised, and why it left out the others."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.config.schema import LibraryConfig, patterns_in
from auditbot.engine.turns import unfinished
from auditbot.errors import InputError, did_you_mean
from auditbot.records.cases import Op
from auditbot.records.measurements import Measurement, calls_of
from auditbot.records.runs import IN_ANOTHER_SHARD, Options, OpTotals, Run


def choose(ops: Sequence[Op], options: Options, library: LibraryConfig) -> tuple[list[Op], dict[str, str]]:
    """Return the ops to run, and why each other one is left out."""
    for pattern in options.select:
        if not any(op.matches(pattern) for op in ops):
            hint = nearest_patterns(pattern, ops)
            raise InputError(f"--select {pattern!r} matches none of the {len(ops)} public ops.{hint}")
    reasons = {op.name: reason for op in ops if (reason := _reason_to_leave(op, options, library))}
    return [op for op in ops if op.name not in reasons], reasons


def _reason_to_leave(op: Op, options: Options, library: LibraryConfig) -> str | None:
    if options.select and not any(op.matches(pattern) for pattern in options.select):
        return "not selected"
    # By name, so that an op keeps its shard when others come and go.
    if options.shard and zlib.crc32(op.name.encode()) % options.shard[1] != options.shard[0] - 1:
        return IN_ANOTHER_SHARD
    return library.why_skipped(op)


def find_op(wanted: str, ops: Sequence[Op], library: str) -> Op:
    """Take a whole dotted name, or its end; letter case counts only where it tells ops apart."""

    def ends_with(name: str, end: str) -> bool:
        return f".{name}".endswith(f".{end}")

    for matches in (
        lambda name: name == wanted,
        lambda name: ends_with(name, wanted),
        lambda name: ends_with(name.lower(), wanted.lower()),
    ):
        found = [op for op in ops if any(map(matches, (op.name, *op.aliases)))]
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(
                f"{wanted!r} names several ops. Choose one of {', '.join(op.name for op in found)}."
            )
    nearest = did_you_mean(wanted.rpartition(".")[2], (op.name.rpartition(".")[2] for op in ops))
    hint = nearest or " For an op of another library, give its whole dotted name."
    raise InputError(f"{library} has no public op {wanted!r}.{hint}")


def nearest_patterns(pattern: str, ops: Sequence[Op]) -> str:
    """Return a sentence, led by a space, for someone whose pattern matched nothing."""
    if any(op.matches(f"{pattern}.*") for op in ops):
        return f" Did you mean '{pattern}.*'?"
    patterns = [f"'*.{op.name.rpartition('.')[2]}'" for op in ops]
    hint = did_you_mean(f"'*.{pattern.rpartition('.')[2].strip('*')}'", patterns, cutoff=0.75)
    return hint or (f" It is matched against whole dotted names, such as {ops[0].name}." if ops else "")


def unmatched_names(config: Config, ops: Sequence[Op]) -> Iterator[str]:
    """Yield a note for each name that matches nothing. One config may serve several versions."""
    package = config.library.partition(".")[0]
    for name in config.libraries:
        if name.lower() != package.lower() and (hint := did_you_mean(name, [package], cutoff=0.8)):
            yield f"The config's libraries.{name} is not used.{hint}"
    for key in config.for_library(package).recipes:
        for pattern in patterns_in(key):
            if not any(op.matches(pattern) for op in ops):
                yield f"The recipe for {pattern!r} matches no public op.{nearest_patterns(pattern, ops)}"


def failed_recipes(measurements: Iterable[Measurement]) -> Iterator[str]:
    for measurement in measurements:
        for recipe, why in measurement.unused_recipes.items():
            yield f"The recipe {recipe!r:.120} is not used for {measurement.op}: {why}"


def with_totals(run: Run, measurements: Sequence[Measurement]) -> Run:
    by_op: dict[str, list[Measurement]] = defaultdict(list)
    for measurement in measurements:
        by_op[measurement.op].append(measurement)
    exercised = sorted(op for op, measured in by_op.items() if any(m.on_device for m in measured))
    skipped = run.skipped | {op: _reason(by_op[op]) for op in by_op.keys() - exercised}
    scaled, left = sum(_is_scaled(by_op[op]) for op in exercised), unfinished(measurements)
    unchecked, untimed = (sum(turn.is_timed == timed for turn in left) for timed in (False, True))
    return replace(
        run,
        ops=OpTotals(run.ops.public, len(exercised), scaled, unchecked, untimed * run.environment.timed),
        exercised=tuple(exercised),
        skipped=dict(sorted(skipped.items())),
    )


def _reason(measured: list[Measurement]) -> str:
    return next((m.reason for m in measured if m.reason), "it never ran on the device")


def _is_scaled(measured: list[Measurement]) -> bool:
    """Tell whether a call that has a size, not only a batch, ran on the device at each of its shapes."""
    counted = {(m.case.call, m.case.shape) for m in measured if m.case and m.counts}
    return any(
        call.sizes.keys() - {"B"} and all((index, shape) in counted for shape in call.shapes)
        for index, call in enumerate(calls_of(measured))
    )
