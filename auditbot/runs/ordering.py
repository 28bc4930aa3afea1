"""Which of two sweeps is older, and which lane a sweep belongs to.

Time is the sweep's own and never the clock of the filing job, so applying a sweep again changes nothing.
"""

import re
from datetime import UTC, datetime

from packaging.version import InvalidVersion, Version

from auditbot.records.state import Stamp

_NEVER = datetime.min.replace(tzinfo=UTC)


def moment(time: datetime | None) -> datetime:
    """Return a time that compares with any other."""
    return _NEVER if time is None else time if time.tzinfo else time.replace(tzinfo=UTC)


def version(text: str | None) -> Version:
    """Return a version without its build, such as `+cpu`. An unknown one is older than any."""
    try:
        return Version(Version(text or "").public)
    except InvalidVersion:
        return Version("0.dev0")


def library_age(stamp: Stamp) -> tuple[Version, datetime]:
    return version(stamp.library_version), moment(stamp.commit_date)


def _order(stamp: Stamp) -> tuple[Version, datetime, Version, datetime]:
    return *library_age(stamp), version(stamp.torch_version), moment(stamp.started)


def is_older(stamp: Stamp, other: Stamp) -> bool:
    """Shards start at different times, but a sweep is never older than itself."""
    return stamp.id != other.id and _order(stamp) < _order(other)


def is_superseded(stamp: Stamp, other: Stamp, days: int) -> bool:
    """Tell whether `other` overrides a sweep: it is later, or it had a newer library within `days`.

    Torch's version plays no part, since people go back to an earlier torch and stay there.
    """
    if stamp.id == other.id:
        return False
    if library_age(stamp) == library_age(other):
        return moment(stamp.started) < moment(other.started)
    return library_age(stamp) < library_age(other) and days_between(other, stamp) < days


def has_older_versions(stamp: Stamp, other: Stamp) -> bool:
    torch_is_older = version(stamp.torch_version) < version(other.torch_version)
    return torch_is_older or library_age(stamp) < library_age(other)


def days_between(earlier: Stamp, later: Stamp) -> int:
    return (moment(later.started) - moment(earlier.started)).days


def lane_name(library: str, device: str, torch_version: str | None) -> str:
    # "2.15.0.dev20260913" is a nightly wheel, and "2.15.0a0+git1234" a build from source.
    nightly = re.search(r"dev|a0", (torch_version or "").partition("+")[0])
    return f"{library}/{device}/{'nightly' if nightly else 'stable'}"


def nightly_date(torch_version: str | None) -> datetime | None:
    try:
        return datetime.strptime(str(version(torch_version).dev), "%Y%m%d").replace(tzinfo=UTC)
    except ValueError:
        return None
