"""The wheels of torch on a package index, and the commits on its main branch between two of them."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import requests
from packaging.tags import Tag, sys_tags
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from auditbot.errors import AuditError
from auditbot.github.client import api_url, find_token
from auditbot.records.changes import TorchCommits

_NIGHTLIES = "https://download.pytorch.org/whl/nightly/cpu"  # The `cpu` wheels have MPS.
_RELEASES = "https://pypi.org/simple"
_TIMEOUT_S = 30
APPLE_SILICON = "macosx_*_arm64"


@dataclass(frozen=True)
class Wheel:
    version: Version  # without its build, such as `+cpu`
    tags: frozenset[Tag]
    url: str


def nightly_index() -> str:
    return os.environ.get("AUDITBOT_NIGHTLY_INDEX") or _NIGHTLIES


def nightly_wheels() -> list[Wheel]:
    wheels = _read(nightly_index(), "AUDITBOT_NIGHTLY_INDEX")
    return [wheel for wheel in wheels if wheel.version.is_devrelease]


def release_wheels() -> list[Wheel]:
    """Ask the index that uv's variables name, since uv will install from it."""
    index = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL") or _RELEASES
    wheels = _read(re.sub(r"^[\w-]+=", "", index), "UV_DEFAULT_INDEX")  # uv lets an index have a name.
    return [wheel for wheel in wheels if not wheel.version.is_prerelease]


def list_nightlies(platform: str) -> list[str]:
    """Return the nightlies with a wheel for a platform, such as APPLE_SILICON, oldest first."""
    wheels = (w for w in nightly_wheels() if any(fnmatchcase(tag.platform, platform) for tag in w.tags))
    return [str(version) for version in sorted({wheel.version for wheel in wheels})]


def fitting(wheels: Iterable[Wheel]) -> list[Wheel]:
    """Return the wheels that this Python can install."""
    supported = set(sys_tags())
    return [wheel for wheel in wheels if wheel.tags & supported]


def _read(index: str, variable: str) -> list[Wheel]:
    shown = re.sub(r"//[^/]*@", "//", index)  # without a password
    remedy = f"Check the network, or name a mirror in {variable}."
    try:
        reply = requests.get(
            f"{index.rstrip('/')}/torch/", headers={"Accept": "text/html"}, timeout=_TIMEOUT_S
        )
    except (OSError, ValueError) as error:
        raise AuditError(f"The index {shown} did not answer ({type(error).__name__}). {remedy}") from None
    if not (wheels := wheels_on(reply.text, reply.url) if reply.ok else []):
        raise AuditError(f"The index {shown} lists no wheel of torch (status {reply.status_code}). {remedy}")
    return wheels


def wheels_on(page: str, address: str) -> list[Wheel]:
    """Return the wheels of torch that an index's page links to, but for those that were withdrawn."""
    wheels = []

    class WheelLinks(HTMLParser):
        def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
            with suppress(ValueError):  # It is no address, or not that of a wheel.
                url = urlsplit(urljoin(address, dict(attrs).get("href")))
                name, version, _, tags = parse_wheel_filename(unquote(url.path).rpartition("/")[2])
                if name == "torch" and url.scheme in ("http", "https") and "data-yanked" not in dict(attrs):
                    wheels.append(Wheel(Version(version.public), tags, url.geturl()))

    with suppress(AssertionError):  # Python's parser raises it for some broken markup.
        WheelLinks().feed(page)
    return wheels


Build = tuple[str, str | None]  # `torch.__version__` and `torch.version.git_version`

_HASH = r"[0-9a-f]{40}"


def commits_between(
    old: Build, new: Build, repository: str, timeout_s: float
) -> tuple[TorchCommits | None, str | None]:
    """Return the range on main; or else what is known, with a sentence that says why."""

    def commits(first: str, last: str, *, on_main: bool) -> TorchCommits:
        url = f"https://github.com/{repository}/compare/{first}...{last}"
        return TorchCommits(old=first, new=last, on_main=on_main, url=url)

    for version, commit in (old, new):
        if not re.fullmatch(_HASH, commit or ""):
            return None, f"torch {version} does not say which commit it was built from."
    built = commits(str(old[1]), str(new[1]), on_main=False)
    try:
        first, last = (_on_main(build, repository, timeout_s) for build in (old, new))
    except AuditError as error:
        return built, f"The commits on main are unknown, so these are the ones that were built. {error}"
    if first == last:
        return built, "Both versions left main at one commit, so these are the commits that were built."
    return commits(first, last, on_main=True), None


def _on_main(build: Build, repository: str, timeout_s: float) -> str:
    """A nightly is built from a copy of a commit, whose message names it. A release's branch leaves main."""
    version, commit = build
    if ".dev" in version:
        message = _get(f"/repos/{repository}/git/commits/{commit}", timeout_s).get("message")
        found = re.search(rf"nightly release \(({_HASH})\)", str(message))
    else:
        base = _get(f"/repos/{repository}/compare/main...{commit}?per_page=1", timeout_s)
        base = base.get("merge_base_commit", {})
        found = re.fullmatch(f"({_HASH})", str(base.get("sha"))) if isinstance(base, dict) else None
    if not found:
        raise AuditError(f"GitHub's reply for torch {version} names no commit on main.")
    return found[1]


def _get(path: str, timeout_s: float) -> dict[str, Any]:
    """Unlike the filer's client, it needs no token, and never waits for a limit to lift."""
    if timeout_s <= 0:
        raise AuditError("No time was left to ask GitHub.")
    headers = {"User-Agent": "auditbot"}
    if token := find_token():
        headers["Authorization"] = f"token {token}"
    try:
        reply = requests.get(api_url() + path, headers=headers, timeout=timeout_s)
        data = reply.json() if reply.ok else None
    except (OSError, ValueError) as error:
        raise AuditError(f"{api_url()} did not answer ({type(error).__name__}).") from None
    if not isinstance(data, dict):
        raise AuditError(f"GitHub answered with {reply.status_code}.")
    return data
