"""The backup and restore of docs/storage.md, on a real server beside a Ray that lives on."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from surefoot_harness.ray_cluster import RayCluster, alive
from surefoot_harness.server import Server
from surefoot_harness.waiting import until
from tests.support.paced import STEPS, PacedJob, undisturbed_digest

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(600)]


def back_up(server, copy):
    with (
        closing(sqlite3.connect(server.home / "surefoot.db")) as live,
        closing(sqlite3.connect(copy)) as target,
    ):
        live.backup(target)


def restore(server, copy):
    assert server.stop() == 0
    for name in ("surefoot.db-wal", "surefoot.db-shm"):
        (server.home / name).unlink(missing_ok=True)
    shutil.copy(copy, server.home / "surefoot.db")
    server.start()


@pytest.mark.long
def test_a_job_goes_on_from_its_newest_checkpoint_after_a_restore(tmp_path):
    with RayCluster(cpus=1) as cluster, Server(tmp_path / "home", cluster=cluster) as server:
        job = PacedJob(server, tmp_path, checkpoint={"every": 1, "keep": 3})
        job.trains(attempt=1)
        back_up(server, copy := tmp_path / "copy.db")
        unknown = PacedJob(server, tmp_path, "unknown", resources={"cpu": 64})
        job.trains(attempt=1), job.trains(attempt=1)

        # The supervisor is the one that the backup knows, so it trains on.
        restore(server, copy)
        job.trains(attempt=1)
        (warning,) = job.events("warning")
        assert "restored from a backup" in warning["message"]
        printed = job.steps_printed()
        assert printed == sorted(set(printed))

        server.client.pause(job.id)
        job.until_state("paused")
        server.client.resume(job.id)
        (worker,) = job.trains(attempt=2)["workers"]
        saved = until(
            lambda: [c for c in server.client.checkpoints(job.id) if c["name"].startswith("00002")]
        )

        # Now the database would give out number 2 again, whose supervisor is still alive.
        restore(server, copy)
        job.release()
        done = job.until_state("succeeded")
        assert (done["step"], done["digest"]) == (STEPS, undisturbed_digest())
        assert done["attempt"] == 3 and not alive(worker["pid"])
        assert any("already has attempt 2" in event["message"] for event in job.events("state"))
        (resumed,) = job.events("resumed")
        assert resumed["step"] >= saved[0]["step"]
        checkpoints = server.client.checkpoints(job.id)
        steps = [checkpoint["step"] for checkpoint in checkpoints]
        assert steps[0] == STEPS and steps == sorted(steps, reverse=True)
        assert checkpoints[0]["name"].startswith("00003")
        assert (server.home / "storage" / "jobs" / unknown.id / "code.zip").exists()
