import csv
import io
import math

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from surefoot.jobs.parsing import parse_spec
from surefoot.media import Histogram, Image, encode
from surefoot.protocol.reports import Event, MediaItem, MetricPoint, WorkerInfo
from surefoot_dashboard import exports
from tests.support.service import Api
from tests.support.verbs import cli

pytest_plugins = ["tests.support.servers", "tests.support.service"]


def table(api, job, **query):
    text = api.http.get(f"/jobs/{job}/export/metrics.csv", params=query).text
    return list(csv.reader(io.StringIO(text, newline="")))


def test_csv_has_every_point_exactly(api, monkeypatch):
    monkeypatch.setattr(exports, "_POINTS_PER_CHUNK", 2)
    job, values = api.submit(), [0.1 + 0.2, -1e-300, math.inf, -math.inf, math.nan]
    api.record(job, [MetricPoint(1.5, 'a,"b"\né', s, value) for s, value in enumerate(values)])
    api.record(job, [MetricPoint(2, "sys/workers", 0, 2)])
    header, *rows = table(api, job)
    assert header == ["name", "step", "time", "value"]
    assert rows == [['a,"b"\né', str(s), "1.500000", repr(v)] for s, v in enumerate(values)]
    assert len(table(api, job, system=True)) == 7
    assert table(api, job, name="sys/workers")[1:] == [["sys/workers", "0", "2.000000", "2.0"]]


def test_no_name_is_a_formula_in_a_spreadsheet(api):
    shown = {"=1+1": "'=1+1", "+1": "'+1", "-x": "'-x", "@a": "'@a", " =1": "' =1"}
    shown |= {"a;=1": "a;'=1", "a\n=1": "a\n'=1", "top-1": "top-1"}
    job = api.submit()
    api.record(job, [MetricPoint(0, name, 0, 1) for name in shown])
    assert {row[0] for row in table(api, job)[1:]} == set(shown.values())


def test_tensorboard_reads_the_event_file(api, tmp_path):
    job, long = api.submit(), "é" * 256
    points = {0: 0.5, 127: -2.0, 128: math.inf, 2**40: 3.0}
    api.record(job, [MetricPoint(7.25, "val/loss", step, v) for step, v in points.items()])
    api.record(job, [MetricPoint(8, long, 1, math.nan), MetricPoint(8, long, 2, 1e300)])
    response = api.http.get(f"/jobs/{job}/export/metrics.tfevents")
    (tmp_path / "run").mkdir()
    name = response.headers["content-disposition"].split('"')[1]
    (tmp_path / "run" / name).write_bytes(response.content)

    read = EventAccumulator(str(tmp_path / "run")).Reload()
    scalars = [(point.wall_time, point.step, point.value) for point in read.Scalars("val/loss")]
    assert scalars == [(7.25, step, value) for step, value in points.items()]
    assert [repr(point.value) for point in read.Scalars(long)] == ["nan", "inf"]


def test_the_log_is_exported_whole(api):
    job = api.submit()
    api.print(job, *map(str, range(2100)), worker="w2")
    lines = api.http.get(f"/jobs/{job}/export/logs.txt").text.splitlines()
    assert [line.split(" ", 1)[1] for line in lines] == [f"[w2] {n}" for n in range(2100)]


def test_an_exported_spec_reads_back_the_same(api):
    texts = ["1e-3", "007", "no", "y", "Null", "a: b", "a #b", "x\n", "é\u00a0", "<<", "", "a "]
    params = {"texts": texts, "1e3": 1.0, "lr": 1e-5, "none": None, "empty": {}}
    job = api.submit(params=params, seed=2**63 - 1, checkpoint={"every": "never"})
    again = parse_spec(api.http.get(f"/jobs/{job}/export/spec.yaml").text)
    assert again.model_dump(mode="json") == api.http.get(f"/jobs/{job}").json()["spec"]
    assert type(again.params["1e3"]) is float


def test_prometheus_sees_jobs_and_the_cluster(api_home, database_url):
    with Api(api_home, database=database_url) as api:
        name = 'a "quoted" \\ name'
        job, _ = api.submit(name=name, workers="1..3"), api.submit()
        api.move(job, "running", step=7, workers=[WorkerInfo("w1", "n", "training")])
        many = [MetricPoint(0, f"layer{n}", 0, 0) for n in range(100)]
        own = [MetricPoint(0, "loss", 0, math.inf), MetricPoint(0, "sys/samples_per_second", 0, 5)]
        api.record(job, [*many, *own, Event(0, "worker_lost", "Lost.")])
        api.snapshot(gpus=4)

        assert api.client().get(f"{api.url}/metrics").status_code == 401
        text = api.client_for("prometheus", "viewer").get(f"{api.url}/metrics").text
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]

    def value(name, **labels):
        (found,) = (s for s in samples if s.name == name and labels.items() <= s.labels.items())
        return found.value

    assert [value("surefoot_jobs", state=s) for s in ("running", "queued", "failed")] == [1, 1, 0]
    expected = {"step": 7, "workers": 1, "workers_max": 3, "loss": math.inf}
    expected |= {"samples_per_second": 5, "workers_lost_total": 1, "recoveries_total": 0}
    assert {key: value(f"surefoot_job_{key}", job_name=name) for key in expected} == expected
    assert value("surefoot_cluster_gpus") == 4
    assert value("surefoot_cluster_age_seconds") == pytest.approx(0, abs=60)
    assert value("surefoot_http_request_seconds_count", handler="submit_job", status="201") == 2


def test_tensorboard_reads_the_media_and_an_empty_export_says_so(api, tmp_path):
    job, export = api.submit(), ["--format", "tensorboard", "-o", tmp_path]
    assert "has no points" in cli("export", job, *export).stderr
    logged = {"said": "é", "seen": Image(np.eye(2, 3)), "spread": Histogram([1, 1, 3])}
    api.record(job, [MediaItem(8, name, 4, *encode(it)) for name, it in logged.items()])
    assert not cli("export", job, *export).stderr
    assert "has no points" in cli("export", job, "-o", tmp_path / "all.csv").stderr
    read = EventAccumulator(str(tmp_path)).Reload()
    (image,), (text,), (spread,) = (
        read.Images("seen"),
        read.Tensors("said"),
        read.Histograms("spread"),
    )
    assert (image.step, image.height, image.width) == (4, 2, 3)
    assert text.tensor_proto.string_val == ["é".encode()]
    assert read.PluginTagToContent("text").keys() == {"said"}
    counts = spread.histogram_value.bucket
    assert (counts[0], counts[-1], spread.histogram_value.sum) == (2, 1, 5)


def test_the_oldest_media_go_first_past_the_limit(api, monkeypatch):
    monkeypatch.setattr("surefoot.store.media.MOST_BYTES", 5000)
    job = api.submit()
    api.record(job, [MediaItem(8, "a", step, "text", b"x" * 976) for step in (0, 1, 2, 3, 3)])
    assert api.http.get(f"/jobs/{job}/media").json()["items"][0]["steps"] == [2, 3]
    assert api.http.get(f"/jobs/{job}/media/item?name=a&step=1").status_code == 404
