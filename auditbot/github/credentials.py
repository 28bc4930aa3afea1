"""Where GitHub is, and the token for it."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from auditbot.errors import InputError

NO_TOKEN = "there is no token. Set GH_TOKEN or GITHUB_TOKEN, or run `gh auth login`"
_PUBLIC_API = "https://api.github.com"
_GH_TIMEOUT_S = 10


@dataclass(frozen=True)
class Credentials:
    api_url: str
    token: str = field(repr=False)


def find_credentials() -> Credentials | None:
    for source in ("GH_TOKEN", "GITHUB_TOKEN", "gh auth token"):
        token = (_ask_gh() if source.startswith("gh") else os.environ.get(source, "")).strip()
        if not token:
            continue
        if not re.fullmatch(r"[!-~]+", token):
            raise InputError(f"{source} holds spaces or other characters that no token has. Set it again.")
        return Credentials(api_url(), token)
    return None


def api_url() -> str:
    url = os.environ.get("GITHUB_API_URL", "").strip().rstrip("/") or _PUBLIC_API
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username:
            return url
    except ValueError:
        pass
    raise InputError(f"GITHUB_API_URL is no address of an API. Write it like {_PUBLIC_API}, or unset it.")


def _ask_gh() -> str:
    if (gh := shutil.which("gh")) is None:
        return ""
    # Left to itself, gh gives its default host's token, whichever host is about to get it.
    host = urlsplit(api_url()).netloc.removeprefix("api.")
    try:
        done = subprocess.run(
            [gh, "auth", "token"],
            capture_output=True,
            stdin=subprocess.DEVNULL,
            timeout=_GH_TIMEOUT_S,
            env=os.environ | {"GH_HOST": host},
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace") if done.returncode == 0 else ""
