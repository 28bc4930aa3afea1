"""The plain call with a small argument, such as an angle, left on the CPU."""

import math
import re
from collections.abc import Callable, Iterator

from auditbot.protocol.messages import TrySetting
from auditbot.records.cases import Case
from auditbot.worker.bench import Bench
from auditbot.worker.catalog.discovery import resolve
from auditbot.worker.catalog.signatures import description
from auditbot.worker.settings.lines import MOVE, Lines
from auditbot.worker.settings.rules import SettingRules, Variant

_SMALL = 64  # elements
_ACCEPTS = re.compile(r"\bcpu\b|any device|\bmoved\b|\bcast\b|numpy", re.IGNORECASE)


class SideArguments(SettingRules):
    def variants(self, lines: Lines, job: TrySetting, bench: Bench) -> Iterator[Variant]:
        for side in lines.side_arguments:
            is_small = 0 < math.prod(side.shape) <= _SMALL and len(side.shape) <= 2
            has_more = any(len(other.shape) > len(side.shape) for other in lines.moved)
            if not is_small or not (has_more or "device" in job.case.form.arguments):
                continue
            on_cpu, name = _leaving(side.name, ""), f"`{side.name}` on the CPU"
            yield Variant(plain=lines, write=on_cpu, twist=name, side_argument=side.name)
            if side.is_float:
                yield Variant(
                    plain=lines,
                    write=_leaving(side.name, ".double()"),
                    twist=f"{name} in float64",
                    side_argument=side.name,
                    write_before=on_cpu,
                )


def _leaving(name: str, cast: str) -> Callable[[Lines], Case]:
    return lambda plain: plain.written(move=lambda m: cast if m.name == name else MOVE)


def is_promised(case: Case, argument: str) -> bool:
    """Tell whether the op's documentation accepts an argument on another device or in another dtype."""
    return bool(_ACCEPTS.search(description(resolve(case.op), case.form.module_method, argument)))
