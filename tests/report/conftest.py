import os
import shutil

import pytest

from tests.support.github.story import story

__all__ = ["story"]

_OFF_THE_NETWORK = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    executable = os.environ.get("AUDITBOT_TEST_CHROMIUM") or next(found, None)
    if executable is None:
        pytest.skip("no Chromium on PATH; install it, or name it in AUDITBOT_TEST_CHROMIUM")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=_OFF_THE_NETWORK)
