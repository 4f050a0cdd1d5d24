import math

import numpy as np
import pytest

from surefoot.protocol.reports import MetricPoint
from surefoot.store.metrics import POINT
from surefoot_dashboard.curves import smooth, thin, window
from tests.support.service import Api

pytest_plugins = ["tests.support.servers", "tests.support.service"]


def series(values):
    made = np.zeros(len(values), POINT)
    made["step"], made["time"], made["value"] = range(len(values)), range(len(values)), values
    return made


@pytest.mark.parametrize("seed", range(40))
def test_thinning_agrees_with_a_plain_loop(seed):
    random = np.random.default_rng(seed)
    buckets = int(random.integers(1, 20))
    values = random.normal(size=random.integers(2 * buckets + 1, 300))
    broken = random.random(len(values)) < random.choice([0, 0.05, 0.9, 1])
    values[broken] = random.choice([math.nan, math.inf, -math.inf], broken.sum())

    size = math.ceil(len(values) / buckets)
    kept, means = {0, len(values) - 1}, []
    for start in range(0, len(values), size):
        steps = range(start, min(start + size, len(values)))
        kept.update([step for step in steps if broken[step]][:1])
        if finite := [step for step in steps if not broken[step]]:
            kept.update([min(finite, key=values.item), max(finite, key=values.item)])
            means.append(values[finite].mean())

    curve = thin(series(values), buckets)
    assert curve.points["step"].tolist() == sorted(kept)
    assert curve.means["value"].tolist() == pytest.approx(means)


@pytest.mark.parametrize(("count", "per_point"), [(200, 0.6), (4000, 0.6**0.25)])
def test_smoothing_agrees_with_a_plain_loop_at_whichever_steps(count, per_point):
    random = np.random.default_rng(count)
    values = np.where(random.random(count) < 0.1, math.nan, random.normal(size=count))
    expected, total, weight = [], 0, 0
    for value in values:
        total, weight = per_point * total, per_point * weight
        if not math.isnan(value):
            total, weight = total + value, weight + 1
        expected.append(value if math.isnan(value) else total / weight)
    for steps in (np.arange(count), random.permutation(count)[:7]):
        smoothed = smooth(series(values), 0.6, steps)
        assert smoothed == pytest.approx(np.array(expected)[steps], nan_ok=True)


def test_one_spike_in_a_million_points_survives():
    values = np.ones(1_000_000)
    values[[123_457, 876_543, 500_001]] = 9, -9, math.nan
    curve = thin(series(values), 500)
    assert {123_457, 876_543, 500_001} <= set(curve.points["step"])
    assert (curve.count, len(curve.points) <= 1502) == (1_000_000, True)


def test_the_mean_of_huge_values_is_finite():
    assert thin(series([1e308] * 8), 2).means["value"].tolist() == [1e308] * 2


def test_by_time_redone_steps_come_last():
    points = series([0, 1, 2, 3])
    points["time"] = 10, 40, 20, 30
    assert window(points, "time", None, None)["step"].tolist() == [0, 2, 3, 1]


def test_a_zoom_returns_every_point_in_it_and_a_neighbour_on_each_side(api_home, database_url):
    with Api(api_home, database=database_url) as api:
        job = api.submit()
        api.record(job, [MetricPoint(100 + s, "loss", s, s) for s in range(3000)])
        api.record(job, [MetricPoint(0, "rare", s, math.inf) for s in (0, 5, 2000, 9000)])

        def curves(**query):
            query["name"] = ["loss", "rare", "absent"]
            return api.http.get(f"/jobs/{job}/metrics/curves", params=query).json()["items"]

        assert api.http.get(f"/jobs/{job}/metrics/names").json()["items"] == ["loss", "rare"]
        loss, _ = curves(buckets=10)
        assert (loss["count"], len(loss["step"]), loss["means"]["value"][0]) == (
            3000,
            20,
            pytest.approx(149.5),
        )
        loss, rare = curves(start=1024, end=1279.5)
        assert (loss["step"], loss["means"]) == (list(range(1023, 1281)), None)
        assert (rare["step"], rare["value"]) == ([5, 2000], ["Infinity"] * 2)
        assert curves(axis="time", start=110, end=112)[0]["step"] == [9, 10, 11, 12, 13]
        assert curves(start=1e18)[0]["step"] == [2999]
