import os

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, chromium_path, collect_errors

expect.set_options(timeout=120_000)


# By module, as Playwright holds this thread's event loop for as long as it is open.
@pytest.fixture(scope="module")
def context():
    if chromium_path() is None:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("chromium is not installed; .ci/setup/browser.sh installs it")
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(context):
    """It fails the test on a console error, unless that holds a text listed in `page.expected`."""
    context.clear_cookies()
    page = context.new_page()
    errors, page.expected = collect_errors(page), []
    yield page
    unexpected = [error for error in errors if not any(text in error for text in page.expected)]
    page.evaluate("() => { try { localStorage.clear() } catch {} }")
    page.close()
    assert unexpected == []
