"""Real cuts between separate hosts."""

import time
from itertools import pairwise

import pytest

from surefoot.protocol.reports import LEASE
from surefoot_harness.waiting import until
from tests.support.paced import PacedJob

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(900)]


class Job(PacedJob):
    """One worker on each node. The hosts share files, so its steps show whatever is cut."""

    def __init__(self, machines, folder, workers=2):
        self._clock = folder / "steps"
        env = {"BRAKE": str(folder / "paced.brake"), "STEP_TIMES": str(self._clock)}
        spec = {"workers": workers, "heartbeat_timeout": 5, "env": env}
        super().__init__(machines.server, folder, **spec)
        self.first = self.trains(2)["workers"]

    def times(self):
        return list(map(float, self._clock.read_text().split()))

    def trains_for(self, seconds):
        end = time.time() + seconds
        until(lambda: self.times()[-1] > end, seconds + 60, self.story)

    def stalls(self):

        return [gap for a, b in pairwise(self.times()) if (gap := b - a) > 3]

    def event(self, kind, timeout=90):
        return until(lambda: self.events(kind), timeout, self.story)[0]

    def story(self):
        return self.server.describe(self.id)

    def pids(self):
        return [worker["pid"] for worker in self.trains(2)["workers"]]


@pytest.mark.parametrize("seconds", [15, pytest.param(120, marks=pytest.mark.long)])
def test_two_nodes_that_lose_each_other_cost_one_stall(machines, tmp_path, seconds):
    job = Job(machines, tmp_path)
    machines.hosts.cut(machines.n1.host, [machines.n2.host])
    partition = job.event("partition")
    assert "n1 (" in partition["message"] and "n2 (" in partition["message"]
    job.trains_for(seconds)
    machines.hosts.heal()
    job.event("partition_healed")
    job.trains(2)
    job.finish()
    (stall,), (recovery,) = job.stalls(), job.events("recovered")
    assert recovery["data"]["steps_redone"] == 0
    assert recovery["data"]["seconds"] == pytest.approx(stall, abs=2)  # a step and a beat
    assert len(job.events("worker_lost")) == 1 and job.printed_each_step_once()


@pytest.mark.parametrize(
    ("cut", "seconds"),
    [
        ("both", 20),
        pytest.param("one", 8, marks=pytest.mark.long),
        pytest.param("both", 40, marks=pytest.mark.long),
        pytest.param("both", LEASE - 20, marks=pytest.mark.long),
        pytest.param("one", 40, marks=pytest.mark.long),
    ],
)
def test_workers_train_on_without_the_head(machines, tmp_path, cut, seconds):
    job, before = Job(machines, tmp_path), machines.nodes()
    machines.hosts.cut(machines.head.host, None if cut == "both" else [machines.n1.host])
    job.trains_for(seconds)
    assert "Out of touch with" in job.now()["reason"]
    machines.hosts.heal()
    assert job.event("recovered")["data"] == {"seconds": 0, "steps_redone": 0}
    assert job.pids() == [worker["pid"] for worker in job.first]
    job.finish()
    assert not job.stalls() and not job.events("worker_lost") and job.printed_each_step_once()
    assert machines.nodes()["n1"]["id"] == before["n1"]["id"]


def test_nodes_that_were_just_lost_are_waited_for(machines, tmp_path):
    machines.hosts.cut(machines.head.host)
    until(lambda: machines.nodes().keys() == {"head"})
    job = PacedJob(machines.server, tmp_path)
    job.until(lambda now: now["reason"].startswith("Waiting for nodes to come back"))
    machines.hosts.heal()
    job.finish()


@pytest.mark.long
@pytest.mark.parametrize("seconds", [40, 2 * LEASE])
def test_a_node_whose_link_was_down_trains_again(machines, tmp_path, seconds):
    job, before = Job(machines, tmp_path, workers={"min": 1, "max": 2}), machines.nodes()
    machines.hosts.cut(machines.n2.host)
    job.trains_for(seconds)
    machines.hosts.heal()
    job.trains(2)
    job.finish()
    assert len(job.stalls()) == 1 and job.printed_each_step_once()
    written_off = machines.nodes()["n2"]["id"] != before["n2"]["id"]
    assert written_off == (seconds > LEASE)


@pytest.mark.long
def test_past_the_lease_the_job_goes_on_from_its_checkpoint(machines, tmp_path):
    job = Job(machines, tmp_path)
    machines.hosts.cut(machines.head.host)
    job.event("worker_lost", LEASE + 30)
    machines.hosts.heal()
    assert not set(job.pids()) & {worker["pid"] for worker in job.first}
    job.finish()


@pytest.mark.long
def test_lost_packets_cost_no_worker(machines, tmp_path):
    job = Job(machines, tmp_path)
    machines.hosts.lose_packets(5)
    job.trains_for(30)
    machines.hosts.heal()
    job.finish()
    assert not job.events("worker_lost") and job.printed_each_step_once()
