import pytest
from playwright.sync_api import expect

from surefoot_harness.browser import chromium, chromium_path
from tests.support.browser import collect_errors
from tests.support.needs import need
from tests.support.service import Api

expect.set_options(timeout=120_000)


# By module, as Playwright holds this thread's event loop for as long as it is open.
@pytest.fixture(scope="module")
def context():
    need(chromium_path(), "chromium, which .ci/setup/browser.sh installs")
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


# One address for a module's tests, so that the browser compiles plotly.js only once.
@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Api(tmp_path_factory.mktemp("home")) as running:
        yield running


@pytest.fixture
def visit(site, page):
    def go(path, http=None):
        page.request.post(f"{site.url}/api/v1/session", headers=dict((http or site.http).headers))
        page.goto(site.url + path)

    return go
