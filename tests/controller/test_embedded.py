"""`surefoot server` with its own Ray, which lives and dies with it."""

import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.clusters import Server, session_members, until
from tests.support.paced import PacedJob

pytestmark = pytest.mark.ray


def test_a_job_outlives_every_way_of_ending_the_server(tmp_path):
    home = tmp_path / ("deep" * 30) / "home"
    with Server(home, "--cpus", 1, "--gpus", 0, env={"SUREFOOT_TOKEN": "t" * 32}) as server:
        job = PacedJob(server, tmp_path, checkpoint={"every_steps": 5})
        worker = psutil.Process(job.trains()["workers"][0]["pid"])
        assert worker.environ()["HOME"] == str(Path.home())
        assert "SUREFOOT_TOKEN" not in worker.environ()
        ours = session_members(server.controller().pid)
        addresses = {link.laddr.ip for process in ours for link in process.net_connections()}
        assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}
        assert (home / "url").read_text().strip() == server.url

        second = subprocess.run(server.command, env=server.env, capture_output=True, text=True)
        assert second.returncode == 1 and "Another server is using" in second.stderr

        until(lambda: server.client.checkpoints(job.id))
        controller = server.controller()
        controller.kill()
        until(lambda: not session_members(controller.pid), timeout=30)
        job.trains(attempt=2)

        controller = server.controller()
        server.stop(signal.SIGKILL)
        until(lambda: not session_members(controller.pid), timeout=30)
        server.start()
        job.trains(attempt=3)

        controller = server.controller()
        assert server.stop(signal.SIGINT) == 0
        assert not session_members(controller.pid) and not (home / "url").exists()
        job.release()
        server.start()
        assert job.finish()["attempt"] == 4
        stopped = next(e for e in job.events("state") if "server was stopped" in e["message"])
        resumed = [event["message"] for event in job.events("resumed")]
        assert len(resumed) == 3 and f"step {stopped['step']}." in resumed[-1]
        assert job.steps_printed().count(stopped["step"] - 1) == 1
