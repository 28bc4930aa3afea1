"""What a setting has to say about itself."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from auditbot.config.schema import ValuesConfig
from auditbot.protocol.messages import TrySetting
from auditbot.records.cases import Case
from auditbot.records.measurements import Fault
from auditbot.records.verdicts import Unknown
from auditbot.worker.bench import CPU, Bench
from auditbot.worker.judge.results import Result
from auditbot.worker.measure.origins import first_wrong_line, origin_of
from auditbot.worker.settings.lines import Lines


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One way to run a call in a setting."""

    plain: Lines  # the same input in the plain call, which must pass and be finite
    write: Callable[[Lines], Case]
    twist: str = ""  # what it does beyond the setting, such as "`kernel` in float32"
    dtype: torch.dtype = torch.float32  # the narrowest that its results may have
    limits: ValuesConfig | None = None  # None for those between two devices
    may_be_refused: bool = False  # torch itself would raise for such a call, so only wrong values count
    loses_gradient: str | None = None  # the input by which its result, a gradient, should not be zero
    side_argument: str | None = None  # the one that it leaves on the CPU, or in another dtype
    # The case whose result on the CPU it is judged against.
    write_reference: Callable[[Lines], Case] = Lines.written
    # The case that lacks only what this variant tries. If that goes wrong too, it is the one to report.
    write_before: Callable[[Lines], Case] = Lines.written

    @property
    def inputs(self) -> str | None:
        """Return its name, for people and in stored issues. The call's own input has none."""
        return " ".join(filter(None, (self.plain.name, self.twist))) or None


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

    def located(self, variant: Variant, fault: Fault, bench: Bench) -> Fault | Unknown:
        """Give a fault that raised nothing the stack at which it began. The search may also excuse it."""
        case, reference = variant.write(variant.plain), variant.write_reference(variant.plain)
        if fault.difference:
            on = CPU if reference == case else bench.device.type
            tolerance = 0.01 if variant.dtype == torch.float32 else 0.05
            return replace(fault, frames=first_wrong_line(case, reference, on, 0, tolerance, bench))
        frames = origin_of(case, 0, lambda t: t.is_floating_point() and not t.isfinite().all(), bench)
        return replace(fault, frames=frames) if fault.assertion else fault
