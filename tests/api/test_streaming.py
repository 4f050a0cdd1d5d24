import math
from contextlib import ExitStack

import pytest

from surefoot.protocol.reports import MetricPoint
from surefoot_api import changes, streaming
from surefoot_harness.waiting import until
from tests.support.service import Api

pytest_plugins = ["tests.support.servers", "tests.support.service"]


def collect(messages):
    lines, events, points = [], [], {}
    for message in messages:
        if message.event == "logs":
            lines += [line["text"] for line in message.json()]
        elif message.event == "events":
            events += [event["id"] for event in message.json()]
        elif message.event == "metrics":
            for name, series in message.json().items():
                for step, value in zip(series["step"], series["value"], strict=True):
                    assert (name, step) not in points
                    points[name, step] = value
    return lines, events, points


def read(api, job, last_id=None, **params):
    headers = {"Last-Event-ID": last_id} if last_id else {}
    with api.http.sse(f"/jobs/{job}/stream", headers=headers, params=params) as source:
        return list(source)


def test_resuming_after_any_message_neither_skips_nor_repeats(api_home, database_url):
    with Api(api_home, database=database_url) as api:
        job = api.submit()
        texts = [f"line {n}\r\n\ndata: x" for n in range(1100)]
        api.print(job, *texts)
        api.record(job, [MetricPoint(0, "loss", step, 1) for step in range(10_500)])
        api.record(job, [MetricPoint(0, "loss", 10_400, math.nan), MetricPoint(0, "sys/x", 0, 1)])
        api.move(job, "succeeded")
        points = {("loss", step): 1 for step in range(10_500)} | {("loss", 10_400): "NaN"}

        messages = read(api, job)
        assert messages[-1].event == "end" and len(messages) > 6
        for cut in range(1, len(messages) + 1):
            rest = read(api, job, messages[cut - 1].id)
            assert collect(messages[:cut] + rest) == (texts, [1, 2, 3], points)
            assert "job" in [message.event for message in rest]


def test_a_live_stream_ends_once_its_job_has_finished_and_is_drained(api):
    job = api.submit()
    with api.http.sse(f"/jobs/{job}/stream?include=logs&worker=w2") as source:
        messages = iter(source)
        assert next(messages).json()["state"] == "queued"
        api.print(job, "not mine")
        api.print(job, "first", worker="w2")
        assert collect([next(messages)])[0] == ["first"]
        api.print(job, "last words", worker="w2")
        api.move(job, "failed")
        *rest, final, end = messages
    assert collect(rest) == (["last words"], [], {})
    assert (final.json()["state"], end.event) == ("failed", "end")


def test_idle_streams_share_one_query_and_only_those_of_a_changed_job_wake(api, monkeypatch):
    asked, woken = [], []
    read_versions, poll = changes.read_versions, streaming.Feed.poll

    def counted_read(connection, job_ids):
        asked.append(job_ids)
        return read_versions(connection, job_ids)

    def counted_poll(feed, connection):
        woken.append(feed.job_id)
        return poll(feed, connection)

    monkeypatch.setattr(changes, "_LONGEST_WAIT", 600)
    monkeypatch.setattr(changes, "read_versions", counted_read)
    monkeypatch.setattr(streaming.Feed, "poll", counted_poll)
    jobs = [api.submit() for _ in range(5)]
    with ExitStack() as stack:
        streams = [
            iter(stack.enter_context(api.http.sse(f"/jobs/{job}/stream?include=logs")))
            for job in jobs
        ]
        for messages in streams:
            next(messages)
        until(lambda: asked.count(set(jobs)) >= 3)
        api.print(jobs[2], "news")
        assert collect([next(streams[2])])[0] == ["news"]
        assert woken == [*jobs, jobs[2]]


def test_a_stream_does_not_outlive_its_token(api):
    job, viewer = api.submit(), api.client_for("wall", "viewer")
    with viewer.sse(f"/jobs/{job}/stream?include=logs") as source:
        messages = iter(source)
        next(messages)
        api.http.delete("/tokens/wall")
        assert list(messages) == []


@pytest.mark.parametrize(
    ("job", "position", "status"), [("no-such-job", "0-0-0", 404), ("train", "9", 422)]
)
def test_a_bad_request_is_refused_before_the_stream_starts(api, job, position, status):
    api.submit()
    response = api.http.get(f"/jobs/{job}/stream", headers={"Last-Event-ID": position})
    assert response.json()["status"] == status
