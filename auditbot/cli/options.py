"""Options that several commands share."""

import functools
import re
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from auditbot.config.loading import SweepRequest
from auditbot.records.cases import SETTINGS, Setting

Command = Callable[..., None]

config_option = click.option(
    "--config",
    "config_path",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A config file to merge over the defaults.",
)
out_option = click.option(
    "--out",
    type=click.Path(path_type=Path),
    default="audit",
    show_default=True,
    metavar="DIR",
    help="Where files are written.",
)
device_option = click.option("--device", metavar="D", help="mps, cuda, emulated-mps or auto (the default).")
library_option = click.option("--library", metavar="NAME", help="The library to audit (kornia by default).")


def seconds(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    number = r"(\d{1,6}(?:\.\d+)?)"
    found = re.fullmatch(f"(?:{number}h)?(?:{number}m)?(?:{number}s?)?", text.lower().replace(" ", ""))
    parts = zip(found.groups(), (3600, 60, 1), strict=True) if found else ()
    if seconds := sum(float(amount) * unit for amount, unit in parts if amount):
        return seconds
    raise click.BadParameter(f"{text!r} is no length of time. Write it like 90s, 30m or 1h30m.")


def _shard(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\d{1,4})/(\d{1,4})", text.strip())
    if found and 1 <= int(found[1]) <= int(found[2]):
        return int(found[1]), int(found[2])
    raise click.BadParameter(f"{text!r} is no shard. Write I/N with I from 1 to N, like 1/2.")


def _settings(ctx: click.Context, param: click.Parameter, names: tuple[str, ...]) -> tuple[Setting, ...]:
    chosen = tuple(setting for setting in SETTINGS if setting in names)
    return () if chosen == SETTINGS else chosen


setting_option = click.option(
    "--setting",
    "settings",
    type=click.Choice([setting.value for setting in SETTINGS], case_sensitive=False),
    multiple=True,
    callback=_settings,
    help="Only this way of calling the ops. Repeatable; all of them by default.",
)
budget_option = click.option(
    "--budget", "budget_s", callback=seconds, metavar="TIME", help="A limit for the whole run, such as 30m."
)
resume_option = click.option("--resume", is_flag=True, help="Go on with the run in --out.")
_SWEEP_OPTIONS = (
    device_option,
    library_option,
    click.option(
        "--select", multiple=True, metavar="GLOB", help="Only ops whose dotted name matches. Repeatable."
    ),
    setting_option,
    click.option(
        "--timeout", "timeout_s", callback=seconds, metavar="SECONDS", help="The limit for one case."
    ),
    budget_option,
    click.option("--shard", callback=_shard, metavar="I/N", help="Only the I-th of N parts of the ops."),
    resume_option,
)


def sweep_options(command: Command) -> Command:
    """Add the sweep options, and pass them on as one `request`."""

    @functools.wraps(command)
    def with_request(**given: Any) -> None:
        request = SweepRequest(**{field.name: given.pop(field.name) for field in fields(SweepRequest)})
        command(request=request, **given)

    return functools.reduce(lambda wrapped, option: option(wrapped), reversed(_SWEEP_OPTIONS), with_request)
