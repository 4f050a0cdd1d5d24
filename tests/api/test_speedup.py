import math

import pytest

from surefoot import Client
from surefoot.protocol.reports import MetricPoint
from surefoot.scheduling.steptime import SERIES, Sample
from surefoot.store.control import read_job
from surefoot_actors.controller.cluster_snapshot import History, job_to_schedule
from tests.support.verbs import as_json, cli

pytest_plugins = ["tests.support.service"]


def report(api, job, steps, sample, noise_scale=1100):
    series = {**dict(zip(SERIES, sample, strict=True)), "sys/noise_scale": noise_scale}
    api.record(job, [MetricPoint(0, name, s, v) for s in steps for name, v in series.items()])


def test_the_curve_comes_from_the_latest_timings_at_each_count(api):
    job = api.submit()
    with Client() as client:
        assert client.speedup(job)["items"] == [] and "Advice" not in cli("status", job).stdout
        api.move(job, "running", useful_workers=8, step=9000)
        report(api, job, range(0, 2000, 50), Sample(1, 256, 5, 0.6, 0))  # while it was compiling
        report(api, job, range(2000, 4000, 50), Sample(1, 256, 0.9, 0.1, 0))
        report(api, job, range(4000, 9000, 50), Sample(2, 256, 0.54, 0.1, 0.04))
        found = client.speedup(job)
    assert (found["noise_scale"], found["batch_size"]) == (1100, 256)
    assert found["advice"] == (
        "Even its cap of 8 workers is only 3.3 times as fast as one, because 37% of a step is "
        "work that each repeats; the batch could grow 4 times."
    )
    assert [item["measured"] for item in found["items"]] == [True] * 2 + [False] * 6
    assert found["items"][7] == pytest.approx(
        {"workers": 8, "step_seconds": 0.27, "speedup": 0.9 / 0.27, "cost": 2.4, "measured": False}
    )
    assert found["items"][3]["speedup"] > found["items"][6]["speedup"]
    shown = " ".join(cli("status", job).stdout.split())
    assert found["advice"] in shown and "8 270.0 ms 3.33x 2.40x predicted" in shown
    assert as_json("status", job)["speedup"] == found


def test_odd_values_and_huge_batches_give_a_short_finite_answer(api):
    job = api.submit()
    api.move(job, "running", useful_workers=100_000)
    report(api, job, [0], Sample(2, 10**6, 500, 0.01, 0), noise_scale=math.inf)
    report(api, job, [1], Sample(*[math.nan] * 5), noise_scale=math.nan)
    found = api.http.get(f"/jobs/{job}/speedup").json()
    assert found["noise_scale"] is None and found["items"][-1]["workers"] == 100_000
    assert len(found["items"]) <= 50 and len(cli("status", job).stdout.splitlines()) < 40
    torchrun = api.submit(kind="torchrun")
    assert "not measured" in api.http.get(f"/jobs/{torchrun}/speedup").json()["advice"]


def test_the_controller_hands_the_same_model_to_the_scheduler(api):
    job, history = api.submit(), History()
    api.move(job, "running", useful_workers=8)
    for step in range(5):
        report(api, job, [step], Sample(2, 256, 0.54, 0.1, 0.04))
        with api.service.database.read() as connection:
            timing = job_to_schedule(read_job(connection, job), history, stopping=False).timing
    assert timing.seconds(8) == pytest.approx(0.27)
