"""Chromium under Playwright. It is found on PATH, or named by CHROMIUM."""

import os
import shutil
import tempfile
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    # The browser's own calls home go nowhere, and neither would a page's call to a CDN.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def chromium_path():
    return shutil.which(os.environ.get("CHROMIUM", "chromium"))


@contextmanager
def chromium(patience=120):
    """A new profile on disk, since a private window does not cache as a user's browser does."""
    with tempfile.TemporaryDirectory() as profile, sync_playwright() as playwright:
        context = playwright.chromium.launch_persistent_context(
            profile,
            executable_path=chromium_path(),
            args=_FLAGS,
            viewport={"width": 1280, "height": 1100},
        )
        context.set_default_timeout(patience * 1000)
        try:
            yield context
        finally:
            context.close()


def collect_errors(page):
    """A list that grows by each console error, policy violation and uncaught exception."""
    errors = []
    page.on("console", lambda said: said.type == "error" and errors.append(said.text))
    page.on("pageerror", lambda error: errors.append(error.stack or error.message))
    return errors


def until_drawn(page, chart, condition="true", timeout=120):
    """Waits until a chart's `data` and `layout`, as plotly has them, meet a condition."""
    page.locator(chart).scroll_into_view_if_needed()
    # Not `wait_for_function`: that compiles its text in the page, which the policy forbids.
    script = f"""async ([chart, deadline]) => {{
      const began = performance.now();
      for (;;) {{
        const {{ data, layout }} = document.querySelector(`${{chart}} .canvas`) ?? {{}};
        if (data?.length && ({condition})) return data;
        if (performance.now() - began > deadline) throw new Error(JSON.stringify(data));
        await new Promise((resume) => setTimeout(resume, 10));
      }}
    }}"""
    return page.evaluate(script, [chart, timeout * 1000])
