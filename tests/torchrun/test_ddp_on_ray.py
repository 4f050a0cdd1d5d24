"""A plain DDP script on real Ray."""

import pytest
import torch

from surefoot_harness.ray_cluster import RayCluster, alive
from surefoot_harness.server import Server
from surefoot_harness.waiting import until
from tests.support.jobs import Job
from tests.support.ray_attempts import RayDriver

pytestmark = pytest.mark.ray

# It trains until the file MARKS/finish exists, and raises on rank 1 once MARKS/raise does.
SCRIPT = """
import os, pathlib, time
import torch, torch.distributed as dist

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
marks = pathlib.Path(os.environ["MARKS"])
path = pathlib.Path(os.environ["SUREFOOT_CHECKPOINT_DIR"], "state.pt")
torch.manual_seed(0)
model, data, step = torch.nn.Linear(4, 1).double(), torch.randn(12, 4).double(), 0
if path.exists():
    step, weights = torch.load(path)
    model.load_state_dict(weights)
ddp, first = torch.nn.parallel.DistributedDataParallel(model), step
opt = torch.optim.SGD(model.parameters(), lr=1e-4)
while True:
    opt.zero_grad()
    (ddp(data[rank::size]) - step).square().mean().backward()
    opt.step()
    step += 1
    if rank == 0:
        torch.save((step, model.state_dict()), path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    finish = torch.tensor(int((marks / "finish").exists()))
    dist.all_reduce(finish)
    if step == first + 3:
        print("training", rank, size, first, os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"])
    if rank == 1 and (marks / "raise").exists():
        raise ValueError("a bug of the user's")
    if finish and step >= first + 3:
        break
    time.sleep(0.05)
dist.destroy_process_group()
os._exit(0)  # or a thread of Gloo's may free a tensor while Python ends, and abort the process
"""


def assert_matches_a_plain_loop(steps, weights):
    torch.manual_seed(0)
    model, data = torch.nn.Linear(4, 1).double(), torch.randn(12, 4).double()
    opt = torch.optim.SGD(model.parameters(), lr=1e-4)
    for step in range(steps):
        opt.zero_grad()
        (model(data) - step).square().mean().backward()
        opt.step()
    torch.testing.assert_close(weights, model.state_dict(), rtol=1e-10, atol=1e-12)


def runs_in(lines):
    """What each rank printed, three steps into each run of the script."""
    return [line.split()[1:] for line in lines if line.startswith("training ")]


@pytest.mark.slow
def test_it_goes_on_after_a_kill_and_a_bug_fails_it_with_its_own_traceback(tmp_path):
    spec = {"kind": "torchrun", "resources": {"cpu": 1, "gpu": 1}}
    with RayCluster(cpus=2, gpus=2) as cluster:
        driver = RayDriver(cluster, cluster.head.id)
        try:
            with Job(tmp_path, SCRIPT, 2, begin=driver.begin, **spec) as job:
                first, _ = job.until(lambda _: len(runs_in(job.lines())) == 2).workers
                job.kill(first)
                job.until(lambda _: len(runs_in(job.lines())) == 4)
                (job.marks / "raise").touch()
                report = job.fail()
                until(lambda: driver.ask("available", None, None).get("GPU") == 2)
        finally:
            driver.close()
    runs = runs_in(job.lines())
    assert [int(start) > 0 for _, _, start, _, _ in runs] == [False, False, True, True]
    assert all(sorted(devices.split(",")) == ["0", "1"] for *_, devices in runs)
    assert report.reason == "Rank 1 (w3) failed: ValueError: a bug of the user's"
    assert report.error.startswith("Traceback") and 'raise ValueError("a bug' in report.error
    assert not any(alive(int(pid)) for _, _, _, pid, _ in runs)
    assert_matches_a_plain_loop(*job.load("state.pt"))


@pytest.mark.slow
@pytest.mark.long
def test_through_the_server_it_outlasts_resizes_a_lost_node_and_a_pause(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    spec = {"entrypoint": "train.py", "kind": "torchrun", "env": {"MARKS": str(tmp_path)}}
    sizes = []

    def trains_on(size):
        sizes.extend([size] * size)

        def runs():
            return runs_in(line["text"] for line in client.logs(job))

        found = server.until(job, lambda _: len(runs()) >= len(sizes), timeout=120)
        assert [int(run[1]) for run in runs()] == sizes, server.describe(job)
        return found["workers"], runs()

    with RayCluster() as cluster:
        assert cluster.add_node().id != cluster.add_node().id
        with Server(tmp_path / "home", cluster=cluster) as server:
            client = server.client
            job = client.submit(spec, tmp_path / "train.py")
            (first,), _ = trains_on(1)
            client.scale(job, 2)
            workers, _ = trains_on(2)
            assert len({worker["node"] for worker in workers}) == 2

            cluster.node(first["node"]).kill()  # rank 0's, and it may not run on one worker
            server.until(job, lambda job: job["state"] == "queued")
            assert cluster.add_node().id
            trains_on(2)

            client.pause(job)
            server.until(job, lambda job: job["state"] == "paused")
            assert "state.pt" in [file["path"] for file in client.artifacts(job)]
            client.resume(job)
            trains_on(2)
            client.scale(job, 1)
            _, runs = trains_on(1)
            (tmp_path / "finish").touch()
            server.until(job, lambda job: job["state"] == "succeeded")
            (path,) = client.download(job, tmp_path, "state.pt")
            assert not any(alive(int(run[3])) for run in runs)
    starts = [int(run[2]) for run in runs if run[0] == "0"]
    assert starts == sorted(set(starts))
    assert_matches_a_plain_loop(*torch.load(path))
