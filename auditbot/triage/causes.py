"""Which bisected cause an issue or a tracker's line keeps. It comes from an artifact, so it is only data."""

import re

from msgspec.structs import replace

from auditbot.records.findings import Bisected, Finding

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_TORCH = re.compile(r"\d[\w.+]{0,60}", re.ASCII)
# Handles, addresses, and the author's name that GitHub puts in the subject of a merge.
_PERSON = re.compile(r"\S*@\S*|(?<=\d) from [\w-]+/\S+")
_MAX_CHARACTERS = 120


def cause_after(known: Bisected | None, finding: Finding) -> Bisected | None:
    """Only the sweep that bisected has the cause, so it is kept. A range gives way to an exact answer."""
    found = cause_of(finding)
    return found if found and (known is None or (found.exact and not known.exact)) else known


def cause_of(finding: Finding) -> Bisected | None:
    """Return a finding's cause without anyone's name, or None if it names no commits or versions."""
    if (cause := finding.cause) is None:
        return None
    name = _COMMIT if cause.over == "commits" else _TORCH
    if not (name.fullmatch(cause.last_good) and name.fullmatch(cause.first_bad)):
        return None
    in_torch = cause.torch_commits
    return replace(
        cause,
        op=cause.op[:_MAX_CHARACTERS],
        subject=" ".join(_PERSON.sub("", cause.subject[: 4 * _MAX_CHARACTERS]).split())[:_MAX_CHARACTERS],
        torch_commits=in_torch if in_torch and all(map(_COMMIT.fullmatch, in_torch)) else None,
    )
