"""Which public ops a sweep takes on."""

import zlib
from collections.abc import Sequence

from auditbot.errors import InputError, did_you_mean
from auditbot.records.cases import Op
from auditbot.records.runs import Options


def choose(ops: Sequence[Op], options: Options, skip: dict[str, str]) -> tuple[list[Op], dict[str, str]]:
    """Return the ops to run, and why each other one is left out."""
    for pattern in options.select:
        if not any(op.matches(pattern) for op in ops):
            hint = nearest_patterns(pattern, ops)
            raise InputError(f"--select {pattern!r} matches none of the {len(ops)} public ops.{hint}")
    reasons = {op.name: reason for op in ops if (reason := _reason_to_leave(op, options, skip))}
    return [op for op in ops if op.name not in reasons], reasons


def _reason_to_leave(op: Op, options: Options, skip: dict[str, str]) -> str | None:
    if options.select and not any(op.matches(pattern) for pattern in options.select):
        return "not selected"
    # By name, so that an op keeps its shard when others come and go.
    if options.shard and zlib.crc32(op.name.encode()) % options.shard[1] != options.shard[0] - 1:
        return "in another shard"
    return next((reason for pattern, reason in skip.items() if op.matches(pattern)), None)


def nearest_patterns(pattern: str, ops: Sequence[Op]) -> str:
    """Return a sentence, led by a space, for someone whose pattern matched nothing."""
    if any(op.matches(f"{pattern}.*") for op in ops):
        return f" Did you mean '{pattern}.*'?"
    patterns = [f"'*.{op.name.rpartition('.')[2]}'" for op in ops]
    hint = did_you_mean(f"'*.{pattern.rpartition('.')[2].strip('*')}'", patterns, cutoff=0.75)
    return hint or (f" It is matched against whole dotted names, such as {ops[0].name}." if ops else "")
