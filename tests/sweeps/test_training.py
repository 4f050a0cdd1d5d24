"""The example, as real jobs on embedded Ray."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from surefoot_harness.server import Server
from surefoot_harness.waiting import until

pytestmark = [pytest.mark.ray, pytest.mark.slow]

EXAMPLE = Path(__file__).parents[2] / "examples" / "sweep" / "job.yaml"


@pytest.mark.timeout(600)
@pytest.mark.long
def test_the_example_finds_the_rate_that_learns_through_a_killed_server(tmp_path):
    # With this seed the grid's order is as listed.
    search = {
        "metric": "val_loss",
        "goal": "minimize",
        "method": "grid",
        "parallel": 1,
        "params": {"lr": [3e-3, 1e-6]},
        "early_stopping": {"min_trials": 1, "after_steps": 99},
    }
    changes = [
        f"search={json.dumps(search)}",
        "seed=1",
        "params.steps=3000",
        "heartbeat_timeout=60",
    ]
    command = [sys.executable, "-m", "surefoot_api.cli", "submit", EXAMPLE]
    command += [f"--set={change}" for change in changes]
    with Server(tmp_path / "home", "--cpus", 1, "--gpus", 0) as server:
        client, env = server.client, {**server.env, "SUREFOOT_HOME": str(server.home)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=env, **pipes) as following:
            try:
                sweep_id = following.stdout.readline().strip()
                until(lambda: len(client.sweep(sweep_id)["trials"]) == 2, timeout=240)
                server.stop(signal.SIGKILL)
                server.start()
                printed = following.communicate(timeout=240)[1]
            finally:
                following.kill()
        assert following.returncode == 0, printed
        good, poor = client.sweep(sweep_id)["trials"]
        assert (good["params"], good["state"], good["step"]) == ({"lr": 3e-3}, "succeeded", 3000)
        assert good["value"] < 2 < poor["value"] and "Best: trial 0" in printed
        assert poor["state"] == "stopped" and poor["step"] < 3000
        assert [job["name"] for job in client.jobs()] == ["letters-1", "letters-0"]
        assert client.sweep_curves(sweep_id)[0]["step"] == list(range(99, 3000, 100))
        assert client.download(good["job_id"], tmp_path) == [tmp_path / "model.pt"]
