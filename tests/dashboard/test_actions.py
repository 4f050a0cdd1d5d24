"""An action happens once, or says that it did not; and every page has something to show."""

import os
import re
import zipfile

import pytest
from playwright.sync_api import expect

from surefoot_dashboard.sign_in_url import sign_in_link
from tests.support.browser import running
from tests.support.kubernetes import Authority
from tests.support.proxies import proxy
from tests.support.service import SCRIPT

pytestmark = pytest.mark.slow

UPLOAD = {"name": "train.py", "mimeType": "text/x-python", "buffer": SCRIPT}


def test_a_double_click_pauses_once_and_a_lost_request_is_told(site, page, visit):
    job = site.submit()
    visit(f"/jobs/{job}#events")
    page.get_by_role("button", name="Pause").click()
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)

    page.expected.append("net::ERR_")
    page.route("**/resume", lambda route: route.abort())
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#problem")).to_contain_text("may not have been done")
    expect(page.locator("#offline")).to_be_hidden()
    assert site.http.get(f"/jobs/{job}").json()["state"] == "paused"
    page.unroute("**/resume")
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("h1 .badge")).to_have_text("queued")
    expect(page.locator("#problem")).to_be_hidden()


def test_signing_out_needs_no_server(site, page, visit):
    visit("/docs")
    expect(page.locator(".account")).to_contain_text("admin")
    page.expected.append("net::ERR_")
    page.route("**/session", lambda route: route.abort())
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_text("Signed out")).to_be_visible()
    page.unroute("**/session")
    page.goto(site.url)
    assert [cookie["name"][-4:] for cookie in page.context.cookies()] == ["_out"]
    page.get_by_label("Token").fill(site.settings.home_token())
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("Jobs")


@pytest.mark.parametrize(("query", "made"), [("", "jobs"), ("?sweep", "sweeps")])
def test_every_template_submits(page, visit, query, made):
    visit(f"/submit{query}")
    page.get_by_label("Code").set_input_files(UPLOAD)
    page.get_by_role("button", name="Submit").click()
    page.wait_for_url(re.compile(rf"/{made}/\w+$"))


def test_a_submit_names_a_file_that_has_changed_and_a_server_that_is_away(page, visit, tmp_path):
    (script := tmp_path / "train.py").write_bytes(SCRIPT)
    visit("/submit")
    page.get_by_label("Code").set_input_files(script)
    page.expected.append("net::ERR_")
    page.route("**/jobs", lambda route: route.abort())
    page.get_by_role("button", name="Submit").click()
    expect(page.locator("#other-errors")).to_contain_text("Try again")
    expect(page.locator("#offline")).to_be_hidden()
    page.unroute("**/jobs")

    script.write_bytes(SCRIPT * 2)
    os.utime(script, (0, script.stat().st_mtime + 60))
    page.get_by_role("button", name="Submit").click()
    expect(page.locator("#code-errors")).to_contain_text("train.py has changed on disk")
    page.get_by_label("Code").set_input_files(script)
    page.get_by_role("button", name="Submit").click()
    expect(page.locator("h1")).to_have_text("trainqueued")


def test_the_spec_and_a_checkpoint_are_one_download_each(site, page, visit):
    site.checkpoint(job := running(site, name="saved"), 5)
    visit(f"/jobs/{job}#files")
    with page.expect_download() as download:
        page.get_by_role("link", name="step-5.zip").click()
    assert zipfile.Path(download.value.path(), "state.safetensors").read_bytes() == b"weights"
    page.get_by_role("tab", name="Spec").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert "name: saved" in download.value.path().read_text()


def test_an_error_is_a_page_in_a_browser(site, page, visit):
    page.expected += ["403", "404", "422"]
    for path, said in (("/<b>x", "no page at this address"), ("/api/v1/jobs?sort=bad", "sort:")):
        visit(path)
        expect(page.locator("main")).to_contain_text(said)
    visit("/submit", site.client_for("wall", "viewer"))
    expect(page.locator("main")).to_contain_text("A viewer's token can only read")
    expect(page.locator("form")).to_have_count(0)


def test_behind_an_https_proxy_the_cookie_is_secure_and_works(site, page, tmp_path):
    job, session = site.submit(), page.context.new_cdp_session(page)
    session.send("Security.setIgnoreCertificateErrors", {"ignore": True})
    with proxy(site.port, certificate=Authority(tmp_path).issue("proxy")) as port:
        url = f"https://127.0.0.1:{port}"
        page.goto(sign_in_link(url, site.settings.home_token()) + f"&next=/jobs/{job}")
        page.get_by_role("button", name="Pause").click()
        expect(page.locator("h1 .badge")).to_have_text("paused")
        assert [(it["secure"], it["httpOnly"]) for it in page.context.cookies()] == [(True, True)]
        page.get_by_role("button", name="Sign out").click()
        page.wait_for_url(f"{url}/signin")
        assert not any(cookie["httpOnly"] for cookie in page.context.cookies())
