"""Chromium under Playwright. It is found on PATH, or named by CHROMIUM."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import BrowserContext, sync_playwright

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    # The browser's own calls home go nowhere, and neither would a page's call to a CDN.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def chromium_path() -> str | None:
    return shutil.which(os.environ.get("CHROMIUM", "chromium"))


@contextmanager
def chromium(timeout: float = 120) -> Iterator[BrowserContext]:
    """A new profile on disk, since a private window does not cache as a user's browser does."""
    with tempfile.TemporaryDirectory() as profile, sync_playwright() as playwright:
        context = playwright.chromium.launch_persistent_context(
            profile,
            executable_path=chromium_path(),
            args=_FLAGS,
            viewport={"width": 1280, "height": 1100},
        )
        context.set_default_timeout(timeout * 1000)
        try:
            yield context
        finally:
            context.close()
