"""From a worker's timings through the store and the controller to the scheduler, and back."""

import pytest

from surefoot_harness.server import Server

pytestmark = [pytest.mark.ray, pytest.mark.slow]

# Its workers share something that is slow to change hands, as a disk's head is.
SCRIPT = """
import os, pathlib, time, filelock, torch, surefoot

run = surefoot.init()
model = torch.nn.Linear(4, 1)
run.track(model=model)
holder = pathlib.Path(run.params["shared"])

def loss_fn(batch):
    time.sleep(0.01)
    with filelock.FileLock(f"{holder}.lock"):
        if holder.read_text() != str(os.getpid()):
            holder.write_text(str(os.getpid()))
            time.sleep(0.5)
    return model(batch).square().mean()

for step in run.steps(torch.randn(64, 4), batch_size=8, micro_batch_size=2, max_steps=10**6):
    step.backward(loss_fn)
"""


@pytest.mark.long
def test_a_job_tries_a_second_worker_and_gives_it_back_when_that_is_slower(tmp_path):
    (tmp_path / "shared").touch()
    (tmp_path / "train.py").write_text(SCRIPT)
    spec = {
        "entrypoint": "train.py",
        "params": {"shared": str(tmp_path / "shared")},
        "heartbeat_timeout": 60,
    }
    with Server(tmp_path / "home", "--cpus", 2, "--gpus", 0) as server:
        client = server.client
        job = client.submit(spec, tmp_path / "train.py")

        def timings():
            return client.metrics(job, "sys/workers").get("sys/workers", {}).get("value", [])

        server.until(job, lambda _: len(timings()) >= 8, timeout=150)
        assert client.speedup(job)["items"][1]["speedup"] > 1
        client.scale(job, "1..2")
        found = server.until(job, lambda job: "would not be faster" in job["reason"], timeout=150)
        assert "more than 1 worker" in found["reason"]
        server.until(job, lambda job: len(job["workers"]) == 1)
        seen = len(timings())
        server.until(job, lambda _: len(timings()) >= seen + 7)  # past the time to settle
        sizes = [e["data"]["workers"] for e in client.events(job) if e["kind"] == "scheduled"]
        assert sizes == [2, 1]
        speedup = client.speedup(job)
        assert speedup["items"][1]["measured"] and speedup["items"][1]["speedup"] < 0.9
        assert speedup["advice"].startswith("More than 1 worker adds little")
