"""What the pages say is true."""

import re
import time
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from surefoot.protocol.reports import Event, MetricPoint, WorkerInfo
from surefoot.scheduling import view
from surefoot.store.jobs import update_job
from surefoot.store.snapshots import write_snapshot
from tests.support.browser import LOSS, log, running, until_drawn

pytestmark = pytest.mark.slow


def point_at(page, chart, share):
    box = page.locator(f"{chart} .plot").bounding_box()
    page.mouse.move(box["x"] + 58 + (box["width"] - 76) * share, box["y"] + 100)


def test_undone_steps_are_marked_and_the_timeline_runs_up_to_the_loss(site, page, visit):
    job, began = running(site), time.time()

    def steps(first, last, delay):
        return [MetricPoint(began + delay + s, "train/loss", s, 1234.2) for s in range(first, last)]

    lost = Event(began + 20, "worker_lost", "Worker w1 was lost.", "w1", 20)
    rollback = Event(began + 21, "rollback", "Back.", data={"steps": 13, "to": 7})
    site.record(job, [*steps(0, 20, 0), lost, rollback, *steps(7, 10, 15)])
    visit(f"/jobs/{job}")
    expect(page.locator("#figures")).to_contain_text(re.compile("Loss1,234.2.*13 steps redone"))
    chart = "[data-metric='train/loss']"
    kept, undone = until_drawn(page, chart, "data.length === 2")
    assert (kept["x"][-1], undone["x"][-1], undone["line"]["dash"]) == (9, 19, "dot")
    expect(page.locator(chart)).to_contain_text("a return to a checkpoint undid")
    traces = until_drawn(page, "#timeline", "data.at(-1).line?.dash === 'dot'")
    (mark,) = next(trace["x"] for trace in traces if trace.get("name") == "worker_lost")
    assert mark - traces[-1]["x"][-1] == pytest.approx(1, abs=0.01) and None in traces[-2]["x"]


def test_close_values_are_told_apart_and_hidden_ones_are_named(site, page, visit):
    short, long = running(site, name="short"), running(site, name="long")
    log(site, short, [123456.21, 123456.22])
    log(site, long, [123456.24] * 20)
    log(site, long, [-1, 1], "gain")
    visit(f"/compare?job={short}&job={long}&axis=step&flipped=gain")
    until_drawn(page, LOSS, "data.length === 2")
    expect(page.locator("#compared tbody")).to_contain_text(re.compile("123,456.22.*123,456.24"))
    ticks = page.locator(f"{LOSS} .ytick").all_text_contents()
    assert len(set(ticks)) == len(ticks) > 2
    point_at(page, LOSS, 0.8)
    expect(page.locator(f"{LOSS} .tip th")).to_have_text(["long"])
    expect(page.locator("[data-metric=gain]")).to_contain_text("hides values of 0 and below")


def test_compare_tells_code_large_seeds_and_types_apart_and_outlasts_a_deletion(site, page, visit):
    first = site.submit(params={"n": 1, "seed": 2**53})
    second = site.submit(params={"n": "1", "seed": 2**53 + 1})
    third = site.submit(params={"n": 1, "seed": 2**53}, code=("train.py", b"other()"))
    for job in (first, second):
        log(site, job, [1, 2])
        site.move(job, "succeeded")
    visit(f"/compare?job={first}&job={third}")
    expect(page.locator("#compared footer")).to_contain_text("Their code differs, in 1 file")
    expect(page.locator("th.param")).to_have_text(["train.py"])
    visit(f"/compare?job={first}&job={second}")
    expect(page.locator("td.param")).to_have_text(["1", str(2**53), '"1"', str(2**53 + 1)])
    expect(page.locator("#compared footer")).to_contain_text("Their code is the same")

    until_drawn(page, LOSS, "data.length === 2")
    page.expected.append("404")
    site.http.delete(f"/jobs/{second}")
    page.locator(f"{LOSS} .plot").press("-")
    expect(page.locator("#compared")).to_contain_text("has been deleted")
    until_drawn(page, LOSS, "data.length === 1 && layout.xaxis.range[1] > 1.2")
    expect(page.locator("#problem")).to_be_hidden()


def test_a_trial_that_failed_is_never_among_the_best(site, page, visit):
    sweep = site.submit_sweep({"method": "grid", "parallel": 3, "params": {"a": [0, 1, 2]}})
    jobs = [trial["job_id"] for trial in site.trials(sweep, 3)]
    log(site, jobs[0], [0.5])
    site.move(jobs[0], "failed")
    assert site.sweep(sweep, lambda it: it["counts"].get("failed"))["best"] is None
    for job, loss in zip(jobs[1:], (2, 1), strict=True):
        log(site, job, [loss])
        site.move(job, "succeeded")
    visit(f"/sweeps/{sweep}")
    expect(page.locator("#trials tbody a")).to_have_text(["Trial 2", "Trial 1", "Trial 0"])
    link = page.get_by_role("link", name="Compare the best 2")
    expect(link).to_have_attribute("href", f"/compare?job={jobs[2]}&job={jobs[1]}")


def test_the_cluster_shows_each_node_and_the_queue_as_it_is_now(site, page, visit):
    for job in site.http.get("/jobs?state=queued").json()["items"]:
        site.http.post(f"/jobs/{job['id']}/cancel")
    never, seen, _ = (site.submit(name=name) for name in ("never", "seen", "new"))
    waiting = [
        view.WaitingJob(
            job_id=it, name="", owner="", priority=0, workers=1, reason="", can_start=can
        )
        for it, can in ((never, False), ("started since", True), (seen, True))
    ]
    worker = view.WorkerView(
        id="w1", job_id="j", job_name="held", owner="o", state="training", cpus=2.5, gpus=1
    )
    sizes = {"address": "", "cpus": 8, "gpus": 1, "memory_bytes": 1}
    nodes = [
        view.NodeView(id="a", hostname="first", workers=[worker], gpus_used=1, **sizes),
        view.NodeView(id="b", hostname="second", draining=True, **sizes),
        view.NodeView(id="c", hostname="third", unreachable=True, **sizes),
    ]
    with site.service.database.write() as connection:
        snapshot = view.ClusterView(time=datetime.now(UTC), nodes=nodes, waiting=waiting)
        write_snapshot(connection, snapshot)
    visit("/cluster")
    titles = ["first", "seconddraining", "thirdunreachable", re.compile("Queue"), "Can never start"]
    expect(page.locator(".card > header")).to_have_text(titles)
    expect(page.locator(".card a")).to_have_text(["held", "seen", "new", "never"])
    expect(page.locator(".figures")).to_contain_text("Nodes31 drainingGPUs held1 / 3")
    expect(page.locator("[data-title='CPUs held']")).to_have_text("2.5")


def test_a_job_shows_its_gpus_its_nodes_and_a_drain(site, page, visit):
    def on(name, node, state, percent):
        usage = {"gpu_percent": percent, "gpu_memory_bytes": 3 * 2**30}
        return WorkerInfo(name, node, state, gpu="1", usage=usage)

    job = running(site, [on("w1", "node-a", "leaving", 12), on("w2", "node-b", "training", 97)])
    site.record(job, [Event(time.time(), "drain", "Node node-a is draining.", "w1")])
    visit(f"/jobs/{job}")
    until_drawn(page, "#timeline", "data.find((trace) => trace.name === 'drain').x.length === 1")
    page.get_by_role("tab", name="Workers").click()
    rows = [re.compile("w1leavingnode-aGPU 1.*12%3 GiB"), re.compile("node-bGPU 1.*97%3 GiB")]
    expect(page.locator("#workers tbody tr")).to_have_text(rows)


def test_a_sharded_job_shows_what_each_worker_holds_and_warns_of_missing_copies(site, page, visit):
    job = running(site, shard="full")

    def report(short):
        usage = {"shards": 7, "shard_bytes": 3 << 30, "short_shards": short}
        with site.service.database.write() as connection:
            update_job(connection, job, workers=(WorkerInfo("w1", "a", "training", usage=usage),))

    report(short=2)
    visit(f"/jobs/{job}#workers")
    expect(page.locator("#workers tbody")).to_contain_text(re.compile("7 shards3(.0)? GiB"))
    expect(page.locator("#workers [role=alert]")).to_contain_text("2 shards with fewer than 2 cop")
    report(short=0)
    expect(page.locator("#workers [role=alert]")).to_have_count(0)
