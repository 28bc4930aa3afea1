"""From two builds of torch to the commits on its main branch that lie between them."""

import re
from typing import Any

import requests

from auditbot.errors import AuditError
from auditbot.github.credentials import api_url, find_credentials
from auditbot.records.bisections import TorchCommits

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
    credentials = find_credentials()
    headers = {"Authorization": f"token {credentials.token}"} if credentials else {}
    try:
        reply = requests.get(
            api_url() + path, headers=headers | {"User-Agent": "auditbot"}, timeout=timeout_s
        )
        data = reply.json() if reply.ok else None
    except (OSError, ValueError) as error:
        raise AuditError(f"{api_url()} did not answer ({type(error).__name__}).") from None
    if not isinstance(data, dict):
        remedy = " A token in GH_TOKEN lifts the rate limit." * (reply.status_code in (403, 429))
        raise AuditError(f"GitHub answered with {reply.status_code}.{'' if credentials else remedy}")
    return data
