"""How long the dashboard takes to open a job with a million points, and a list of 10,000 jobs.

Each is also measured at a tenth of the size, to show how the cost grows. The server is the real
API on SQLite, and the browser is Chromium. Run it as `python benchmarks/dashboard.py`.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from surefoot.jobs.parsing import parse_spec
from surefoot.protocol.reports import Event, MetricPoint
from surefoot.store.jobs import create_job
from surefoot_dashboard.sign_in_url import sign_in_link
from surefoot_harness.api_server import ApiServer
from surefoot_harness.browser import chromium

# Resolves with the time since the navigation began, at the frame after the last selector matches.
OPENED = """async (selectors) => {
  while (!selectors.every((selector) => document.querySelector(selector))) {
    await new Promise((resume) => setTimeout(resume, 5));
  }
  await new Promise(requestAnimationFrame);
  return performance.now() / 1000;
}"""


def add_job(api, points):
    form, files = {"spec": "entrypoint: train.py"}, {"code": ("train.py", b"pass")}
    job = api.http.post("/jobs", data=form, files=files).raise_for_status().json()["id"]
    began = time.time() - points / 10
    values = np.exp(-np.linspace(0, 3, points)) + np.random.default_rng(0).normal(0, 0.02, points)
    api.move(job, "running", step=points, started_at=began)
    api.record(job, [Event(began, "worker_joined", "Worker w1 joined.", "w1")])
    for start in range(0, points, 50_000):
        some = enumerate(values[start : start + 50_000].tolist(), start)
        api.record(job, [MetricPoint(began + s / 10, "loss", s, value) for s, value in some])
    return job


def add_jobs(api, count):
    spec = parse_spec("{entrypoint: train.py, resources: {cpu: 1, gpu: 0}, params: {lr: 0.1}}")
    with api.service.database.write() as connection:
        for number in range(count):
            create_job(connection, spec.model_copy(update={"name": f"run-{number}"}), owner="admin")


def median(repeats, measure):
    return statistics.median(measure() for _ in range(repeats))


def request_seconds(api, route):
    began = time.perf_counter()
    api.http.get(route).raise_for_status()
    return time.perf_counter() - began


def report(label, api, browser, repeats, route, path, selectors):
    page = browser.new_page()  # each server has a port of its own, so nothing is cached yet
    page.goto(sign_in_link(api.url, api.settings.home_token()) + "&next=/docs")
    page.wait_for_url("**/docs")

    def open_page():
        page.goto(f"{api.url}/docs")
        page.goto(api.url + path, wait_until="commit")
        return page.evaluate(OPENED, selectors)

    first, later = open_page(), median(repeats, open_page)
    page.close()
    request = median(repeats, partial(request_seconds, api, route))
    size = len(api.http.get(route).content) / 1024
    print(
        f"{label:<20}{request:>9.3f} s{size:>7.0f} KiB{first:>11.2f} s{later:>12.2f} s", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the sizes, once each")
    quick = parser.parse_args().quick
    repeats, shrink = (1, 10) if quick else (5, 1)
    print(f"{'':<20}{'request':>11}{'response':>11}{'first visit':>13}{'later visits':>14}")
    with chromium(timeout=300) as browser:
        for points in (100_000 // shrink, 1_000_000 // shrink):
            with tempfile.TemporaryDirectory() as home, ApiServer(Path(home)) as api:
                job = add_job(api, points)
                route = f"/jobs/{job}/metrics/curves?name=loss&smoothing=0.6"
                drawn = ["#timeline .js-line", "[data-metric=loss] .js-line"]
                report(f"{points:,} points", api, browser, repeats, route, f"/jobs/{job}", drawn)
        for count in (1000 // shrink, 10_000 // shrink):
            with tempfile.TemporaryDirectory() as home, ApiServer(Path(home)) as api:
                add_jobs(api, count)
                measure = partial(report, api=api, browser=browser, repeats=repeats)
                listed = ["#jobs tbody tr"]
                measure(f"{count:,} jobs", route="/jobs?limit=50", path="/", selectors=listed)
                query = "search=run&sort=-seconds_run"
                route, path = f"/jobs?limit=50&{query}", f"/?{query}"
                measure("  searched, sorted", route=route, path=path, selectors=listed)


if __name__ == "__main__":
    main()
