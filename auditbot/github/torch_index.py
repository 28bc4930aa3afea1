"""The wheels of torch on a package index: PyPI for releases, and PyTorch's own for nightlies."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from html.parser import HTMLParser
from urllib.parse import unquote, urljoin, urlsplit

import requests
from packaging.tags import Tag
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from auditbot.errors import AuditError

_NIGHTLIES = "https://download.pytorch.org/whl/nightly/cpu"  # The `cpu` wheels have MPS.
_RELEASES = "https://pypi.org/simple"
_TIMEOUT_S = 30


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
    links, wheels = _Links(), []
    with suppress(AssertionError):  # Python's parser raises it for some broken markup.
        links.feed(page)
    for link in links.found:
        with suppress(ValueError):
            url = urljoin(address, link)
            parts = urlsplit(url)
            name, version, _, tags = parse_wheel_filename(unquote(parts.path).rpartition("/")[2])
            if name == "torch" and parts.scheme in ("http", "https"):
                wheels.append(Wheel(Version(version.public), tags, url))
    return wheels


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = dict(attrs)
        if tag == "a" and "data-yanked" not in given and (link := given.get("href")):
            self.found.append(link)
