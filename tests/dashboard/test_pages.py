"""The pages in Chromium, against the real API. The tests play the controller's part."""

import math
import re
import time
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from surefoot.protocol.reports import Event, WorkerInfo
from surefoot.scheduling import view
from surefoot.store.snapshots import write_snapshot
from surefoot_dashboard.sign_in_url import sign_in_link
from tests.support.browser import LOSS, log, running, until_drawn
from tests.support.service import SCRIPT

MARKUP = '<img src=x><a href="/x">a</a> &lt; %{y}'


def test_the_link_signs_in_and_its_token_is_in_no_address(site, page):
    token, asked = site.settings.home_token(), []
    page.on(
        "request", lambda request: asked.append(request.url + str(request.headers.get("referer")))
    )
    page.goto(sign_in_link(site.url, token) + "&next=//elsewhere.invalid/")
    page.wait_for_url(f"{site.url}/")
    assert not [url for url in asked if token in url]
    assert page.evaluate("[document.cookie, localStorage.length]") == ["", 0]

    page.get_by_role("button", name="Sign out").click()
    page.wait_for_url("**/signin")
    page.goto(f"{site.url}/sweeps?a=1#b")
    page.expected.append("401")
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#refusal")).to_contain_text("not one of this server's")
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    page.wait_for_url(f"{site.url}/sweeps?a=1#b")


@pytest.mark.slow
def test_the_list_pages_sorts_searches_and_keeps_focus(site, page, visit):
    jobs = [site.submit(name=f"listed-{n:02}") for n in range(52)]
    site.move(jobs[7], "running", step=25, total_steps=100)
    log(site, jobs[7], [2], "sys/step_seconds")
    log(site, jobs[7], [0.125])
    visit("/?search=listed")
    names = page.locator("tbody a")
    expect(names.first).to_have_text("listed-51")
    page.get_by_role("button", name="Next").click()
    expect(names).to_have_text(["listed-01", "listed-00"])
    page.get_by_role("button", name="Name").click()
    expect(names.first).to_have_text("listed-00")
    page.get_by_label("Search jobs").fill("LISTED-5")
    expect(names).to_have_text(["listed-50", "listed-51"])
    page.get_by_label("Running").check()
    expect(page.get_by_text("No job matches")).to_be_visible()
    page.get_by_label("Search jobs").fill("listed")
    expect(page.locator("tbody")).to_contain_text("25 / 1002 min 30 s left0 of 10.125")

    page.get_by_label("Compare listed-07").press("Space")
    site.move(jobs[3], "running")
    expect(names).to_have_text(["listed-03", "listed-07"])
    expect(page.get_by_label("Compare listed-07")).to_be_focused()
    expect(page.get_by_label("Compare listed-07")).to_be_checked()


@pytest.mark.slow
def test_a_chart_keeps_spikes_and_zooms_smooths_and_changes_axes(site, page, visit):
    job, values = running(site), [1.0] * 5000
    values[1234], values[2000], values[3000] = 50, math.nan, -math.inf
    log(site, job, values)
    visit(f"/jobs/{job}")
    raw, smoothed, broken = until_drawn(page, LOSS)
    assert len(raw["x"]) < 1100 and raw["y"][raw["x"].index(1234)] == 50
    assert broken["x"] == [2000, 3000]
    at_spike = pytest.approx(1 + 49 * (1 - 0.6 ** (1000 / 5000)))
    assert max(smoothed["y"]) == at_spike

    box = page.locator(f"{LOSS} .plot").bounding_box()
    page.mouse.move(box["x"] + 58 + (box["width"] - 76) * 0.25, box["y"] + 100)
    expect(page.locator(f"{LOSS} .tip strong")).to_have_text("50")
    page.mouse.down()
    page.mouse.move(box["x"] + 58 + (box["width"] - 76) * 0.4, box["y"] + 100, steps=3)
    page.mouse.up()
    zoomed = until_drawn(page, LOSS, "data[0].x[0] > 1000")[0]["x"]
    assert zoomed[:500] == list(range(zoomed[0], zoomed[0] + 500))
    page.locator(f"{LOSS} .plot").press("-")
    assert max(until_drawn(page, LOSS, "data[0].x[0] < 1000")[1]["y"]) == at_spike
    page.locator(f"{LOSS} .plot").press("0")
    until_drawn(page, LOSS, "data[0].x[0] === 0")

    page.get_by_label("Log scale", exact=True).check()
    page.get_by_label("Smoothing").fill("0")
    page.get_by_label("Time", exact=True).check()
    until_drawn(
        page, LOSS, "layout.yaxis.type === 'log' && data.length === 2 && data[0].x.at(-1) < 4000"
    )


def test_users_text_stays_text_and_a_narrow_window_holds_it(site, page, visit):
    job = running(site, name=MARKUP, params={MARKUP: MARKUP * 9})
    other = site.submit(params={MARKUP: 1})
    log(site, job, [0, math.nan, 1e308, 5e-324, -1e308], MARKUP)
    log(site, job, [math.nan] * 2, "__proto__")
    site.print(job, MARKUP)
    site.checkpoint(job, 1, artifacts={"<img src=x> #?%.txt": b"kept"})
    site.move(job, "failed", MARKUP, error=f"Traceback\n{MARKUP}")

    def shows(selector, text=MARKUP):
        expect(page.locator(selector).first).to_contain_text(text)
        assert page.locator("main img, main a[*|href='/x']").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 390

    page.set_viewport_size({"width": 390, "height": 1600})
    visit(f"/jobs/{job}")
    shows("h1")
    shows("#failure")
    assert (
        page.locator("#failure").bounding_box()["y"] < page.locator("#figures").bounding_box()["y"]
    )
    shows("#timeline .annotation", "__proto__")
    page.get_by_label("Metric on the timeline").select_option(MARKUP)
    shows("#timeline .annotation")
    until_drawn(page, "[data-metric=__proto__]", "data.at(-1).x.length === 2")
    for tab in ("Logs", "Events", "Spec"):
        page.get_by_role("tab", name=tab).click()
        shows(f"#panel-{tab.lower()}")
    page.get_by_role("tab", name="Spec").press("ArrowLeft")
    with page.expect_download() as download:
        page.get_by_role("link", name="<img src=x> #?%.txt").click()
    assert download.value.path().read_bytes() == b"kept"
    for path, selector in (("/", "#jobs"), (f"/compare?job={job}&job={other}", "#compared thead")):
        visit(path)
        shows(selector)


@pytest.mark.slow
def test_a_lost_connection_is_told_and_caught_up_without_gaps(site, page, visit):
    job = running(site)
    site.print(job, "before")
    log(site, job, [1, 2])
    visit(f"/jobs/{job}#logs")
    lines = page.locator("#log-lines > div > span")
    expect(lines).to_have_text(["before"])
    site.print(job, "live")
    expect(lines).to_have_text(["before", "live"])

    page.expected.append("net::ERR_")
    site.stop()
    try:
        expect(page.get_by_text("Connection lost.")).to_be_visible()
        site.print(job, "Missed (a)", worker="w2")
        log(site, job, [3, 4], first=2)
        site.record(job, [Event(time.time(), "worker_lost", "Worker w2 was lost.", "w2")])
    finally:
        site.start(site.port)
    expect(lines).to_have_text(["before", "live", "Missed (a)"])
    expect(page.get_by_text("Connection lost.")).to_be_hidden()

    page.get_by_label("Worker", exact=True).select_option("w1")
    expect(lines).to_have_text(["before", "live"])
    page.get_by_label("Worker", exact=True).select_option("")
    page.get_by_label("Search the log").fill("missed (")
    expect(page.locator("#log mark")).to_have_text(["Missed ("])
    page.get_by_role("tab", name="Metrics").click()
    assert until_drawn(page, LOSS)[0]["y"] == [1, 2, 3, 4]
    page.get_by_role("tab", name="Events").click()
    expect(page.locator("#events tbody tr")).to_have_count(5)


@pytest.mark.slow
def test_the_log_follows_until_scrolled_and_pages_backward(site, page, visit):
    job = running(site)
    site.print(job, *(f"line {n}" for n in range(600)))
    visit(f"/jobs/{job}#logs")
    page.get_by_label("Log lines").scroll_into_view_if_needed()
    expect(page.get_by_text("line 599")).to_be_in_viewport()
    page.get_by_role("button", name="Show earlier lines").click()
    expect(page.locator("#log-lines > div")).to_have_count(600)
    expect(page.get_by_label("Follow")).not_to_be_checked()
    site.print(job, "line 600")
    expect(page.get_by_text("line 600")).to_be_attached()
    expect(page.get_by_text("line 100")).to_be_in_viewport()
    page.get_by_label("Follow").check()
    expect(page.get_by_text("line 600")).to_be_in_viewport()


@pytest.mark.slow
def test_steering_and_a_straggler(site, page, visit):
    spent = {"data": 1, "compute": 6, "waiting": 0, "communication": 3}
    slow = WorkerInfo("w1", "n", "training", seconds=spent, usage={"speed": 0.3})
    job = running(site, [slow])
    visit(f"/jobs/{job}#workers", site.client_for("wall", "viewer"))
    row = page.locator("[data-key=w1]")
    expect(row).to_contain_text(re.compile("straggler.*data 10% · compute 60% · waiting 0%"))
    expect(page.locator("#actions > *")).to_have_text(["Compare"])

    visit(f"/jobs/{job}?again#events")
    page.expected.append("422")
    page.get_by_role("button", name="Resize").click()
    page.get_by_label("Minimum workers").fill("3")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("min (3) is more than max (1)")
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Priority").click()
    page.get_by_role("spinbutton", name="Priority").fill("5")
    page.keyboard.press("Enter")
    expect(page.locator("#events")).to_contain_text("admin set priority to 5")
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("h1 .badge")).to_have_text("pausing")
    site.move(job, "paused")
    expect(page.locator("h1 .badge")).to_have_text("paused")
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("h1 .badge")).to_have_text("queued")


@pytest.mark.slow
def test_the_form_shows_errors_in_place_and_loses_nothing(site, page, visit):
    visit("/submit")
    page.expected.append("422")
    script = {"name": "fit.py", "mimeType": "text/x-python", "buffer": SCRIPT}
    page.get_by_label("Code").set_input_files(script)
    expect(page.get_by_label("Spec")).to_have_value(re.compile("entrypoint: fit.py"))

    def submit(spec):
        page.get_by_label("Spec").fill(spec)
        page.get_by_role("button", name="Submit").click()

    submit("params:\n  gpu: 1\nentrypoint: fit.py\nworker: 2\nresources:\n  gpu: -1")
    expect(page.locator("#spec-errors")).to_contain_text("did you mean workers?")
    expect(page.locator("#gutter .bad")).to_have_text(["4", "6"])
    submit("entrypoint: fit.py\nsecrets: [KEY]")
    expect(page.locator("#secrets-errors")).to_contain_text("no value was sent for KEY")
    page.get_by_label("Secret's name").fill("KEY")
    page.get_by_label("Secret's value").fill("hush")
    submit("entrypoint: fit.py\nsecrets: [KEY]")
    expect(page.locator("h1")).to_have_text("fitqueued")


@pytest.mark.slow
def test_compare_draws_each_job_and_lists_only_what_differs(site, page, visit):
    first = site.submit(params={"lr": 0.1, "same": 1, "net": {"depth": 2}})
    second = site.submit(name="rival", seed=3, params={"lr": 0.2, "same": 1, "net": {"depth": 4}})
    log(site, first, [3, 2])
    log(site, second, [5, 4, 1])
    visit(f"/compare?job={first}")
    page.get_by_label("Add a job").fill("rival")
    page.get_by_role("button", name=re.compile(f"rival.*{second}")).click()
    expect(page.locator("th.param")).to_have_text(["lr", "net.depth", "spec.seed"])
    lines = until_drawn(page, LOSS, "data.length === 2")
    assert [line["y"] for line in lines] == [[3, 2], [5, 4, 1]]
    page.get_by_role("button", name="Switch between light and dark").click()
    until_drawn(page, LOSS, f"data[0].line.color !== '{lines[0]['line']['color']}'")
    page.get_by_label("Show rival").uncheck()
    until_drawn(page, LOSS, "data.length === 1")


@pytest.mark.slow
def test_a_sweep_shows_its_best_trial_and_the_curves(site, page, visit):
    search = {"metric": "loss", "method": "grid", "parallel": 2, "params": {"a": ["<b>b</b>", "c"]}}
    sweep = site.submit_sweep(search, name="hunt")
    for trial in site.trials(sweep, 2):
        log(site, trial["job_id"], [9, 1 if trial["params"]["a"] == "c" else 5])
        site.move(trial["job_id"], "succeeded")
    site.sweep(sweep, lambda found: found["state"] == "succeeded")
    visit("/sweeps")
    page.get_by_role("link", name="hunt").click()
    expect(page.locator("#best dd")).to_have_text("c")
    assert [line["y"] for line in until_drawn(page, "#curves")] == [[9, 5], [9, 1]]
    expect(page.locator("#effect .xtick")).to_have_text(["<b>b</b>", "c"])


@pytest.mark.slow
def test_the_cluster_and_the_api_reference(site, page, visit):
    held = view.DeviceView(
        index="0", job_id="j", job_name=MARKUP, gpu_percent=80, gpu_memory_bytes=2**30
    )
    sizes = {"cpus": 8, "gpus": 2, "gpus_used": 1, "memory_bytes": 1}
    devices = [held, view.DeviceView(index="1")]
    node = view.NodeView(id="n", hostname="n1", address="", draining=True, devices=devices, **sizes)
    demand = view.DemandView(job_id="k", job_name="k", workers=3, cpus=2, gpus=1)
    long_ago = datetime.fromtimestamp(time.time() - 600, UTC)
    with site.service.database.write() as connection:
        snapshot = view.ClusterView(time=long_ago, nodes=[node], demand=[demand])
        write_snapshot(connection, snapshot)
    visit("/cluster")
    expect(page.locator(".devices li")).to_have_text([f"GPU 0{MARKUP}80% · 1 GiB", "GPU 1free"])
    for text in ("last saw the cluster 10 min", "n1draining", "31 GPU, 2 CPU"):
        expect(page.locator("#cluster")).to_contain_text(text)

    page.get_by_role("link", name="API").click()
    paths = site.http.get(f"{site.url}/openapi.json").json()["paths"]
    expect(page.locator("details")).to_have_count(sum(map(len, paths.values())))
    page.get_by_text("/api/v1/jobs/{id}/logs", exact=True).click()
    expect(page.get_by_text("Only the last so many lines that match")).to_be_visible()


def test_lanes_end_with_a_lost_supervisor(site, page, visit):
    def event(second, kind, worker=None, **data):
        moment = datetime.fromtimestamp(second, UTC).isoformat()
        return {"time": moment, "kind": kind, "worker": worker, "data": data}

    events = [
        event(1, "worker_started", "w10"),
        event(1, "worker_started", "w2"),
        event(5, "state", state="starting", previous="running"),
        event(3, "worker_lost", "w2"),
        event(7, "worker_started", "w1.2"),
        event(9, "state", state="paused", previous="running"),
    ]
    visit("/docs")
    module = re.search(r"/static/\w+", page.content())[0] + "/job/history.js"
    told = page.evaluate("async ([at, all]) => (await import(at)).retell(all)", [module, events])
    lanes = [(lane["id"], lane["started"], lane["ended"]) for lane in told["lanes"]]
    assert lanes == [("w2", 1, 3), ("w10", 1, 5), ("w1.2", 7, 9)]
