"""The options of a run as they were typed, and how they override the config."""

from dataclasses import dataclass

from msgspec.structs import replace

from auditbot.config.schema import Config
from auditbot.errors import InputError, did_you_mean
from auditbot.records.cases import Setting


@dataclass(frozen=True)
class SweepRequest:
    """What was left out comes from the config."""

    device: str | None = None
    library: str | None = None
    select: tuple[str, ...] = ()
    settings: tuple[Setting, ...] = ()  # empty for all of them
    timeout_s: float | None = None
    budget_s: float | None = None
    shard: tuple[int, int] | None = None
    resume: bool = False


def with_request(config: Config, request: SweepRequest) -> Config:
    device = request.device or config.device
    device = device if device in config.devices else device.lower()
    names = ["auto", *config.devices]
    if device not in names:
        raise InputError(
            f"There is no device {device!r}.{did_you_mean(device, names)} Use one of {', '.join(names)}."
        )
    library = request.library or config.library
    if not all(part.isidentifier() for part in library.split(".")):
        raise InputError(f"The library {library!r} is no import name. For a checkout, put it on PYTHONPATH.")
    sweep = replace(config.sweep, timeout_s=request.timeout_s or config.sweep.timeout_s)
    return replace(config, device=device, library=library, sweep=sweep)
