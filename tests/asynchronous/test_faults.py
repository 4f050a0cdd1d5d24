"""An asynchronous job through kills, freezes, resizes and pauses."""

import os
import signal

import pytest

from tests.support.cases import assert_close, disturbed, script
from tests.support.counting import MODEL, assert_counted_once, counting
from tests.support.jobs import Job, run

SYNC = {"method": "async_sgd", "every": 3}
# Once the test has written a process id, or 0 for the worker's own, that is killed within a push.
IN_MID_PUSH = """
from surefoot.workers.centre.client import CentreClient
call = CentreClient._call

def call_and_kill(client, layout, what, version, arguments):
    due = what == WHEN and (marks / "victim").exists() and once("killed")
    if due:
        if what == "stage":
            call(client, layout, what, version, dict([min(arguments.items())]))
        os.kill(int((marks / "victim").read_text()) or os.getpid(), signal.SIGKILL)
    return call(client, layout, what, version, arguments)

CentreClient._call = call_and_kill
"""


def _servers(job):
    gone = {event.data["server"] for event in job.events("centre_lost")}
    return [it.data["pid"] for it in job.events("centre_started") if it.data["server"] not in gone]


@pytest.mark.parametrize("when", ["stage", "pull"])
@pytest.mark.parametrize("victim", ["worker", "centre"])
def test_a_kill_in_mid_push_loses_no_push_and_applies_none_twice(tmp_path, victim, when):
    with Job(tmp_path, counting(f"WHEN = {when!r}{IN_MID_PUSH}"), 2, [20], sync=SYNC) as job:
        job.run_to(20)
        job.until(lambda _: len(_servers(job)) == 2)
        (job.marks / "victim").write_text(str(_servers(job)[0] if victim == "centre" else 0))
        job.succeed()
    assert_counted_once(job)
    assert len(job.events(f"{victim}_lost")) == 1 and not job.events("shards_lost"), job.story()


def test_a_lost_server_is_replaced_and_losing_all_goes_back_to_a_checkpoint(tmp_path):
    spec = {"sync": SYNC, "checkpoint": {"every_steps": 10}}
    with Job(tmp_path, counting(), 2, [15, 25, 35, 45], **spec) as job:
        for lost, step in enumerate([15, 25, 35, 45]):
            job.run_to(step)
            if step in (15, 35):
                job.until(lambda _: len(_servers(job)) == 2)
                os.kill(_servers(job)[0], signal.SIGKILL)
                job.until(lambda _, n=lost // 2: len(job.events("centre_started")) == 3 + n)
        assert not job.events("shards_lost"), job.story()
        for server in _servers(job):
            os.kill(server, signal.SIGKILL)
        job.succeed()
    assert "Every copy of a part of the centre was lost" in job.story()
    assert_counted_once(job)


@pytest.mark.parametrize("method", ["downpour", "async_easgd", "async_diloco"])
def test_each_sample_counts_once_through_upsets(tmp_path, method):
    spec = {"sync": {"method": method, "every": 3}, "checkpoint": {"every_steps": 7}}
    # So many steps follow the kill that its victim is sure to lease some.
    text = counting().replace("epochs=6", "epochs=20")
    assert_counted_once(disturbed(tmp_path, text, 60, **spec), 20)


STALLING = """
def stall():
    if step.index > 8 and once("stalled"):
        while not (marks / "go").exists():
            time.sleep(0.01)
"""


def test_a_stalled_worker_delays_nobody_and_its_stale_steps_are_leased_again(tmp_path):
    text = counting(STALLING, "stall()").replace("epochs=6", "epochs=20")
    with Job(tmp_path, text, 2, sync=SYNC | {"staleness": 6}) as job:
        job.until(lambda _: len(job.metric("loss")) >= 100)
        (job.marks / "go").touch()
        job.succeed()
    assert "past sync.staleness of 6" in job.events("warning")[0].message
    assert not job.events("worker_lost")
    assert_counted_once(job, 20)


def test_a_frozen_worker_delays_nobody(tmp_path):
    freeze = "step.index > 8 and once('frozen') and os.kill(os.getpid(), signal.SIGSTOP)"
    text = counting(in_step=freeze).replace("epochs=6", "epochs=20")
    with Job(tmp_path, text, 2, sync=SYNC, heartbeat_timeout=100) as job:
        job.until(lambda _: len(job.metric("loss")) >= 100)
        assert not job.events("worker_lost")
        for worker in job.report.workers:
            os.kill(worker.pid, signal.SIGCONT)
        job.succeed()
    assert_counted_once(job, 20)


def test_another_job_starts_from_the_centre(tmp_path):
    source = run(tmp_path, counting(), 2, sync="async_easgd")
    start = {"start_from": {"job": source.launch.job_id, "only": ["model"]}, "source": source}
    look = "for step in run.steps(data, batch_size=4, micro_batch_size=4, max_steps=1): pass"
    started = run(tmp_path, script(MODEL, look), **start).load()
    assert_close(started | {"scheduled": 60}, source.load(), 0)
