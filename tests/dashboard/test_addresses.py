"""A view outlasts reload and Back, and a link shows it to someone else."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import LOSS, log, running, until_drawn

pytestmark = pytest.mark.slow


def test_a_list_keeps_its_page_its_owner_and_its_ticks(site, page, visit):
    other = site.client_for("Other", "user")
    jobs = [site.submit(name=f"paged-{n:02}", http=other) for n in range(52)]
    site.submit(name="mine")
    visit("/?sort=bad&page=x")
    names = page.locator("tbody a")
    expect(names.first).to_have_text("mine")
    page.get_by_label("Owner", exact=True).select_option("Other")
    expect(page.locator("footer")).to_contain_text("50 of 52")
    page.get_by_role("button", name="Next").click()
    for name in ("paged-00", "paged-01"):
        page.get_by_label(f"Compare {name}").check()
    page.reload()
    expect(page.locator("footer")).to_contain_text("51\N{EN DASH}52 of 52")
    names.first.click()
    expect(page.locator("h1")).to_contain_text("paged-01")
    page.go_back()
    expect(names).to_have_text(["paged-01", "paged-00"])

    expect(page.locator("#compare")).to_have_text("Compare 2")
    site.http.post(f"/jobs/{jobs[0]}/cancel")
    site.http.delete(f"/jobs/{jobs[0]}")
    expect(page.locator("#compare")).to_have_text("Compare 1")
    page.get_by_role("button", name="Untick all").click()
    expect(page.locator("#compare")).to_be_disabled()
    visit("/?owner=Other&page=9")
    expect(names).to_have_text(["paged-01"])
    page.get_by_label("Only mine").check()
    expect(names).to_have_text(["mine"])


def test_the_sweeps_keep_their_page(site, page, visit):
    for n in range(51):
        sweep = site.submit_sweep({"trials": 1, "params": {"a": [1]}}, name=f"sweep-{n}")
        site.http.post(f"/sweeps/{sweep}/cancel")
    visit("/sweeps")
    page.get_by_role("button", name="Next").click()
    page.reload()
    expect(page.locator("tbody a")).to_have_text(["sweep-0"])


def test_a_link_to_a_comparison_shows_the_same_in_another_browser(site, page, visit):
    jobs = [running(site, name=name) for name in ("shown", "unticked")]
    for job in jobs:
        log(site, job, range(1, 101))
        log(site, job, [1, 2], "accuracy")
    visit(f"/compare?job={jobs[0]}&job={jobs[1]}")
    until_drawn(page, LOSS, "data.length === 4")
    page.get_by_label("Show unticked").uncheck()
    page.get_by_label("Filter metrics").fill("los")
    page.get_by_label("Log scale", exact=True).check()
    page.get_by_label("Smoothing").fill("0")
    page.locator(LOSS).get_by_role("button", name="wide").click()
    page.locator(f"{LOSS} .plot").press("+")
    same = "data.length === 1 && layout.yaxis.type === 'log' && data[0].x[0] > 20"
    before = until_drawn(page, LOSS, same)[0]["x"]

    page.evaluate("localStorage.setItem('charts', JSON.stringify({axis: 'time', smoothing: 0.9}))")
    page.goto(page.url)
    assert until_drawn(page, LOSS, same)[0]["x"] == before
    expect(page.locator("[data-metric]")).to_have_class([re.compile("wide")])
    page.locator(LOSS).get_by_role("button", name="log").click()
    page.reload()
    until_drawn(page, LOSS, "layout.yaxis.type === 'linear'")


def test_the_log_and_the_events_keep_their_filters_and_the_download_has_them(site, page, visit):
    job = running(site)
    site.print(job, "one \x1b[31mhit", "a miss")
    site.print(job, "one hit elsewhere", worker="w2")
    visit(f"/jobs/{job}#events")
    page.get_by_label("Kind of event").select_option("worker_joined")
    page.get_by_role("tab", name="Logs").click()
    page.get_by_label("Worker", exact=True).select_option("w1")
    page.get_by_label("Search the log").fill("one hit")
    lines = page.locator("#log-lines > div > span")
    expect(lines).to_have_text(["one hit"])
    page.reload()
    expect(lines).to_have_text(["one hit"])
    expect(page.get_by_label("Worker", exact=True)).to_have_value("w1")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.path().read_text().count("\n") == 1
    page.get_by_role("tab", name="Events").click()
    expect(page.locator("#events tbody tr")).to_have_count(1)


def test_a_typed_spec_outlasts_back_and_signing_in_again(site, page, visit):
    visit(f"/submit?like={site.submit(name='model')}")
    spec = page.get_by_label("Spec")
    expect(spec).to_have_value(re.compile("name: model"))
    spec.fill("name: typed")
    page.get_by_role("link", name="Jobs").click()
    page.go_back()
    expect(spec).to_have_value("name: typed")
    page.context.clear_cookies()
    page.reload()
    page.get_by_label("Token").fill(site.settings.home_token())
    page.keyboard.press("Enter")
    expect(spec).to_have_value("name: typed")
