"""A server on PostgreSQL, beside a Ray cluster that does not depend on it."""

import signal
import subprocess
import sys

import pytest

from surefoot_harness.ray_cluster import RayCluster, alive
from surefoot_harness.server import Server
from surefoot_harness.waiting import until
from tests.support.paced import STEPS, PacedJob

pytestmark = pytest.mark.ray
pytest_plugins = ["tests.support.servers"]

TUNING = {
    "SUREFOOT_SECRET_KEY": "k" * 32,
    "SUREFOOT_LEASE_TIME": "3",
    "SUREFOOT_SETTLE_TIME": "0",
    # No autoscaler runs here, so these never come.
    "SUREFOOT_NODE_GROUPS": '[{"name": "s", "max_nodes": 4, "cpus": 1, "labels": {"m": "spot"}}]',
}

# For each line of input, prints how many workers Ray's autoscaler would be asked to place.
PENDING = """
import sys
from ray._raylet import GcsClient
from ray.autoscaler.v2.sdk import get_cluster_resource_state

client = GcsClient(sys.argv[1])
for _ in sys.stdin:
    requests = get_cluster_resource_state(client).pending_resource_requests
    print(sum(r.count for r in requests if r.request.resources_bundle), flush=True)
"""


@pytest.fixture(scope="module")
def cluster():
    with RayCluster(cpus=2, gpus=2) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def make_server(cluster, postgres, tmp_path_factory):
    folder = tmp_path_factory.mktemp("external")
    flags = ["--database", postgres.new_database(), "--storage", folder / "storage"]
    return lambda name: Server(folder / name, *flags, cluster=cluster, env=TUNING)


@pytest.fixture(scope="module")
def shared_server(make_server):
    with make_server("first") as server:
        yield server


@pytest.fixture
def server(shared_server):
    if shared_server.process.poll() is not None:
        shared_server.start()
    yield shared_server
    if shared_server.process.poll() is None:
        for job in shared_server.client.jobs(state=["queued", "starting", "running"]):
            shared_server.client.wait(shared_server.client.cancel(job), timeout=60)


def supervisors(cluster):
    return [p for p in cluster.head.processes() if p.name().startswith("ray::Supervisor")]


@pytest.mark.slow
@pytest.mark.long
def test_jobs_queue_shrink_preempt_and_time_out(server, cluster, tmp_path):
    on_a_gpu = {"cpu": 1, "gpu": 1}
    low = PacedJob(server, tmp_path, "low", workers="1..3", resources=on_a_gpu)
    running = low.trains(workers=2)
    low.until(lambda job: "2 micro-batches, which caps it at 2 of the 3" in job["reason"])
    devices = until(
        lambda: [d for d in server.client.cluster()["nodes"][0]["devices"] if d["job_id"]][1:]
    )
    assert (devices[0]["index"], devices[0]["job_name"]) == ("1", "low")

    never = PacedJob(server, tmp_path, "never", workers=3, resources=on_a_gpu)
    never.until(lambda job: "the cluster holds at most 2" in job["reason"])
    urgent = PacedJob(server, tmp_path, "urgent", resources={"cpu": 2}, timeout=2)
    urgent.until(lambda job: "needs 1 worker of 1 GPU and 2 CPUs" in job["reason"])
    waiting = until(lambda: server.client.cluster()["waiting"][1:])
    assert [job["name"] for job in waiting] == ["urgent"]
    assert low.now()["workers"][0]["pid"] == running["workers"][0]["pid"]

    server.client.update(urgent.id, priority=5)
    preempted = low.until_state("queued")
    assert preempted["reason"].startswith("Preempted by urgent, whose priority is 5 to its 0")
    assert server.client.checkpoints(low.id)[0]["step"] == preempted["step"]
    assert not any(alive(worker["pid"]) for worker in running["workers"])
    server.client.pause(low.id)

    late = urgent.until_state("failed")
    assert "timeout of 2 s" in late["reason"] and 2 <= late["seconds_run"] <= late["gpu_seconds"]
    assert server.client.checkpoints(urgent.id)[0]["step"] == late["step"]

    # Resumed, it has a new allowance. This time it only makes the other job shrink.
    server.client.resume(low.id)
    low.until(lambda job: len(job["workers"]) == 2)
    server.client.update(urgent.id, resources={"cpu": 1})
    server.client.resume(urgent.id)
    again = urgent.until(lambda job: job["state"] == "failed" and job["attempt"] == 2)
    assert again["step"] > late["step"] and again["seconds_run"] >= late["seconds_run"] + 2
    assert any("gives 1 worker to urgent" in e["message"] for e in low.events("scheduled"))
    server.client.scale(low.id, 1)
    assert low.finish()["attempt"] == 2
    assert low.printed_each_step_once()

    server.client.cancel(never.id)
    until(lambda: not supervisors(cluster) and not server.client.cluster()["nodes"][0]["gpus_used"])


@pytest.mark.slow
def test_ray_sees_a_waiting_jobs_demand_come_and_go(server, cluster, tmp_path):
    command, pipe = [sys.executable, "-c", PENDING, cluster.address], subprocess.PIPE
    with subprocess.Popen(command, env=cluster.env, stdin=pipe, stdout=pipe, bufsize=0) as ray:

        def pending():
            ray.stdin.write(b"\n")
            return int(ray.stdout.readline())

        on_spot = {"cpu": 1, "gpu": 0, "labels": {"m": "spot"}}
        job = PacedJob(server, tmp_path, workers=3, resources=on_spot)
        until(lambda: pending() == 3, describe=pending)
        job.until(lambda now: now["reason"].startswith("Waiting for nodes"))
        for change, left in [
            (lambda: server.client.scale(job.id, 5), 0),  # more than could ever come
            (lambda: server.client.scale(job.id, 4), 4),
            (lambda: server.client.scale(job.id, 2), 2),
            (lambda: server.client.pause(job.id), 0),
            (lambda: server.client.resume(job.id), 2),
            (lambda: server.client.cancel(job.id), 0),
        ]:
            change()
            until(lambda left=left: pending() == left, describe=pending)


@pytest.mark.slow
def test_training_goes_on_whatever_happens_to_servers_and_the_database(
    server, make_server, cluster, postgres, tmp_path
):
    job = PacedJob(server, tmp_path)
    (worker,) = job.trains()["workers"]
    with make_server("second") as second:
        until(lambda: "Standing by" in second.log(), describe=second.log)

        # Frozen, the first loses its lease. Awake again, it must not store what it last heard.
        frozen = server.controller()
        frozen.suspend()
        job.trains()
        assert "Adopted job" in second.log()
        frozen.resume()
        until(lambda: "Stepping down" in server.log(), describe=server.log)

        before = job.now()["step"]
        postgres.stop()
        try:
            until(lambda: "The database is out of reach" in second.log(), describe=second.log)
        finally:
            postgres.start()
        until(lambda: any("database was out of reach" in e["message"] for e in job.events()))
        assert job.trains()["step"] > before

        second.stop(signal.SIGKILL)
    until(lambda: "Adopted job" in server.log(), describe=server.log)
    assert job.trains()["workers"][0]["pid"] == worker["pid"]
    assert len(supervisors(cluster)) == 1

    # The controller dies amid a flood of records, and the job may well end before the next is up.
    job.release()
    job.until(lambda now: now["step"] > STEPS / 4)
    server.controller().kill()
    assert job.finish()["attempt"] == 1
    assert job.printed_each_step_once()
    assert len(job.events("worker_started")) == 1
