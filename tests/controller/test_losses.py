"""A job on PostgreSQL and S3 loses its supervisor, and all of Ray, in each way there is."""

import pytest

from surefoot_harness.ray_cluster import RayCluster, alive
from surefoot_harness.server import Server
from surefoot_harness.waiting import until
from tests.support.paced import STEPS, PacedJob

pytestmark = [pytest.mark.ray, pytest.mark.slow]
pytest_plugins = ["tests.support.servers"]


def supervisors(cluster):
    return [p for p in cluster.head.processes() if p.name().startswith("ray::Supervisor")]


@pytest.mark.timeout(600)
@pytest.mark.long
def test_a_job_resumes_once_for_each_loss(postgres_url, s3_url, tmp_path):
    flags = ("--database", postgres_url, "--storage", s3_url)
    env = {"SUREFOOT_SUPERVISOR_TIMEOUT": "8"}
    with (
        RayCluster() as cluster,
        Server(tmp_path / "home", *flags, cluster=cluster, env=env) as server,
    ):
        node = cluster.add_node()
        job = PacedJob(server, tmp_path, checkpoint={"every": 1})
        (worker,) = job.trains()["workers"]
        assert worker["node"] == node.id
        until(lambda: server.client.checkpoints(job.id))
        (supervisor,) = supervisors(cluster)
        supervisor.kill()
        (second,) = job.trains(attempt=2)["workers"]
        assert not alive(worker["pid"])

        (frozen,) = supervisors(cluster)
        frozen.suspend()
        job.until(lambda now: now["attempt"] == 3)
        assert not alive(frozen.pid)
        (third,) = job.trains(attempt=3)["workers"]
        assert not alive(second["pid"])

        cluster.head.kill()
        job.until(lambda now: "the server is trying again" in now["reason"])
        cluster.start_head()
        node = cluster.add_node()
        assert job.trains(attempt=4)["workers"][0]["node"] == node.id

        # With notice, as when its pod is deleted, the job is saved first.
        cluster.head.drain()
        noticed = job.until_state("queued")
        assert server.client.checkpoints(job.id)[0]["step"] == noticed["step"]
        until(lambda: cluster.head.ended)
        cluster.head.kill()
        job.release()
        cluster.start_head()
        cluster.add_node()

        assert job.finish()["attempt"] == 5
        *_, before_notice, after_notice = (event["step"] for event in job.events("resumed"))
        assert after_notice == noticed["step"]
        # Losses without notice may have repeated any of these steps, but this one repeats none.
        assert job.steps_printed()[before_notice - STEPS :] == list(range(before_notice, STEPS))
        queued = [e["message"] for e in job.events("state") if e["message"].startswith("Queued")]
        causes = ["was lost", "did not answer for 8 s", "restart of Ray", "head was given notice"]
        assert all(cause in message for cause, message in zip(causes, queued, strict=True))
        assert len(job.events("resumed")) == 4
        costs = [event["data"] for event in job.events("recovered")]
        assert len(costs) == 3 and all(cost["seconds"] > 0 for cost in costs)
        (done,) = server.client.download(job.id, tmp_path / "out")
        until(lambda: not alive(third["pid"]))  # whose node outlived the killed head
        assert done.read_text() == "done" and not (server.home / "storage").exists()
