"""The settings strided and channels_last: the same values, laid out otherwise in memory."""

from collections.abc import Callable, Iterator

from auditbot.protocol.messages import TrySetting
from auditbot.records.cases import Case
from auditbot.worker.bench import Bench
from auditbot.worker.settings.lines import Lines
from auditbot.worker.settings.rules import SettingRules, Variant

_CHANNELS_LAST = {
    4: ".contiguous(memory_format=torch.channels_last)",
    5: ".contiguous(memory_format=torch.channels_last_3d)",
}


class Strided(SettingRules):
    def variants(self, lines: Lines, job: TrySetting, bench: Bench) -> Iterator[Variant]:
        yield Variant(plain=lines, write=_swapping(".mT", least_rank=2))
        if job.special_inputs and lines.main and len(lines.main.shape) > 2:
            write = _swapping(".transpose(0, 1)", least_rank=3)
            yield Variant(plain=lines, write=write, twist="the first two axes swapped")
            clips = lines.with_values(
                lambda m: f"torch.stack([{m.source}] * 2)" if lines.is_like_main(m) else None
            )
            yield Variant(plain=clips, write=write, twist="one more leading axis, swapped with the next")


def _swapping(swap: str, least_rank: int) -> Callable[[Lines], Case]:
    return lambda plain: plain.written(
        lambda m: f"{swap}.contiguous(){swap}" if len(m.shape) >= least_rank else None
    )


class ChannelsLast(SettingRules):
    def variants(self, lines: Lines, job: TrySetting, bench: Bench) -> Iterator[Variant]:
        yield Variant(
            plain=lines, write=lambda plain: plain.written(lambda m: _CHANNELS_LAST.get(len(m.shape)))
        )
