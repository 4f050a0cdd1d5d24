"""`surefoot server` with its own Ray, which lives and dies with it."""

import signal
import subprocess

import pytest

from surefoot.linux import session_members
from surefoot_harness.ray_cluster import alive
from surefoot_harness.server import Server
from surefoot_harness.waiting import until
from tests.support.paced import PacedJob

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(600)]
pytest_plugins = ["tests.support.servers"]

SMALL = ("--cpus", 1, "--gpus", 0)


def test_a_job_resumes_with_no_gap_in_its_metrics_however_the_server_ends(tmp_path):
    with Server(tmp_path / "home", *SMALL) as server:
        job = PacedJob(server, tmp_path, checkpoint={"every": 1})
        job.trains()
        second = subprocess.run(server.command, env=server.env, capture_output=True, text=True)
        assert second.returncode == 1 and "Another server is using" in second.stderr

        # While the controller is frozen, checkpoints get ahead of the metrics in the database.
        controller = server.controller()
        controller.suspend()
        stored = job.now()["step"]
        until(lambda: any(c["step"] > stored + 2 for c in server.client.checkpoints(job.id)))
        controller.kill()
        until(lambda: not session_members(controller.pid), timeout=30)
        job.trains(attempt=2)

        controller = server.controller()
        server.stop(signal.SIGKILL)
        until(lambda: not session_members(controller.pid), timeout=30)
        server.start()
        job.trains(attempt=3)

        assert server.stop(signal.SIGHUP) == 0  # its terminal has closed
        job.release()
        server.start()
        assert job.finish()["attempt"] == 4
        stopped = next(e for e in job.events("state") if "server was stopped" in e["message"])
        resumed = [event["message"] for event in job.events("resumed")]
        assert len(resumed) == 3 and f"step {stopped['step']}." in resumed[-1]


def test_gpus_that_the_machine_lacks_are_logical_and_the_job_says_so(tmp_path):
    with Server(tmp_path / "home", "--cpus", 2, "--gpus", 2) as server:
        job = PacedJob(server, tmp_path, workers=2, resources={"cpu": 1})
        assert "GPUs are logical" in job.trains(workers=2)["reason"]
        job.finish()
        assert ["GPUs are logical" in event["message"] for event in job.events("warning")] == [True]


@pytest.mark.long
def test_a_job_whose_only_node_has_an_unusable_gpu_fails_without_a_step(tmp_path):
    real = {"SUREFOOT_LOGICAL_GPUS": "0"}  # as if the machine had a card
    with Server(tmp_path / "home", "--cpus", 1, "--gpus", 1, env=real) as server:
        job = PacedJob(server, tmp_path, resources={"cpu": 1})
        failed = server.until(job.id, lambda found: found["state"] == "failed", timeout=300)
        assert "torch cannot use the GPU of" in failed["reason"] and "driver" in failed["reason"]
        assert not job.steps_printed()


@pytest.mark.long
def test_of_two_servers_with_a_ray_each_only_one_runs_a_job(postgres_url, tmp_path):
    flags = (*SMALL, "--database", postgres_url, "--storage", tmp_path / "storage")
    env = {"SUREFOOT_SECRET_KEY": "k" * 32, "SUREFOOT_LEASE_TIME": "5"}
    with (
        Server(tmp_path / "first", *flags, env=env) as first,
        Server(tmp_path / "second", *flags, env=env) as second,
    ):
        until(lambda: "Standing by" in second.log(), describe=second.log)
        job = PacedJob(second, tmp_path, checkpoint={"every": None})
        (worker,) = job.trains(attempt=1)["workers"]
        frozen = first.controller()
        assert worker["pid"] in [process.pid for process in session_members(frozen.pid)]

        # Its Ray lives on, and learns of the new attempt through the storage alone.
        frozen.suspend()
        job.trains(attempt=2)
        until(lambda: not alive(worker["pid"]), timeout=60)
        frozen.resume()
        until(lambda: "Stepping down" in first.log(), describe=first.log)
        assert job.finish()["attempt"] == 2
        assert [e["worker"] for e in job.events("worker_started")] == ["w1", "w1.2"]
