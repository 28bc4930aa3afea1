"""Which nightlies of torch there are, and which wheel fits a machine."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from packaging.tags import sys_tags

from auditbot.github.torch_index import Wheel, nightly_wheels

APPLE_SILICON = "macosx_*_arm64"


def list_nightlies(platform: str | None = None) -> list[str]:
    """Return the nightlies that have a wheel, oldest first, such as "2.17.0.dev20261224".

    `platform` is a pattern for a wheel's platform tag, such as APPLE_SILICON; a wheel for any Python
    then counts. Without it, the wheel must fit this Python on this machine.
    AUDITBOT_NIGHTLY_INDEX replaces PyTorch's index. It raises AuditError if that cannot be read.
    """
    wheels = nightly_wheels()
    if platform is None:
        wheels = fitting(wheels)
    else:
        wheels = [w for w in wheels if any(fnmatchcase(tag.platform, platform) for tag in w.tags)]
    return [str(version) for version in sorted({wheel.version for wheel in wheels})]


def fitting(wheels: Iterable[Wheel]) -> list[Wheel]:
    """Return the wheels that this Python can install."""
    supported = set(sys_tags())
    return [wheel for wheel in wheels if wheel.tags & supported]
