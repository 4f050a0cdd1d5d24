"""The first three promises on real Ray actors, with a fault scripted at each point of a step."""

import os
import signal

import pytest

from surefoot.checkpoints import catalog
from surefoot_harness.ray_cluster import RayCluster, alive
from surefoot_harness.waiting import until
from tests.support import mlp
from tests.support.cases import OVER_GLOO
from tests.support.counting import assert_counted_once, counting
from tests.support.jobs import Job, run
from tests.support.ray_attempts import RayDriver

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def ray():
    with RayCluster(cpus=8, gpus=2) as cluster:
        driver = RayDriver(cluster, cluster.head.id)
        yield driver
        driver.close()


@pytest.fixture(scope="module")
def digest(tmp_path_factory):
    return run(tmp_path_factory.mktemp("plain"), mlp.SCRIPT, exact=True).report.digest


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_the_weights_equal_a_plain_loop_and_the_digest_is_the_same(ray, tmp_path, digest, workers):
    job = run(tmp_path, mlp.SCRIPT, workers, exact=True, begin=ray.begin)
    mlp.assert_matches_reference(job)
    assert job.report.digest == digest


def test_a_grow_a_kill_and_a_shrink_change_no_bit(ray, tmp_path, digest):
    with Job(tmp_path, mlp.SCRIPT, 1, [2, 4, 6, 8, 10], exact=True, begin=ray.begin) as job:
        (first,) = job.run_to(2).workers
        job.resize(2)
        _, second = job.run_to(4).workers
        job.kill(first)
        job.run_to(6)
        survivor, replacement = job.run_to(8).workers
        assert (survivor.pid, survivor.leader) == (second.pid, True)
        assert replacement.state == "training"
        job.resize(1)
        job.run_to(10)
        job.until(lambda report: len(report.workers) == 1)
        assert job.succeed().digest == digest
    mlp.assert_matches_reference(job)
    assert not job.events("resumed")
    until(lambda: not any(alive(worker.pid) for worker in (first, second, replacement)))


# One job meets them all in turn. Before each, a breakpoint waits for the last one's replacement.
FAULTS = """
from surefoot.checkpoints import catalog
from surefoot.training.errors import Interrupted
from surefoot.training.comm.group import WorkerGroup
from surefoot.training.comm.transport import Transport
from surefoot.workers.elastic import group as elastic
from surefoot.workers.elastic.state_transfer import StateTransfer

def at(index):
    return "step" in globals() and step.index == index

def after(owner, name, fault):
    real = getattr(owner, name)
    def wrapped(*arguments):
        result = real(*arguments)
        fault(*arguments)
        return result
    setattr(owner, name, wrapped)

def mid_reduction(*_):
    if at(3):
        die_once("mid-reduction")

def finished_on_some(group, size, data):
    # One worker never learns that the round ended, and one of those that did learn dies.
    if at(5) and b"rows" in data and not run.is_leader and once("unaware"):
        raise Interrupted("the last transfer failed here only")

def during_join(transfer, *_):
    if transfer.source is not None and os.path.exists(os.environ["MARKS"] + "/second backward"):
        die_once("join")

def during_checkpoint(job, path, data):
    if path.endswith(".safetensors") and os.path.exists(os.environ["MARKS"] + "/join"):
        die_once("checkpoint")

after(Transport, "all_reduce", mid_reduction)
after(Transport, "all_to_all", mid_reduction)
after(WorkerGroup, "gather", mid_reduction)  # in shared memory: the others have begun to add up
after(elastic, "gather_bytes", finished_on_some)
after(StateTransfer, "_pass", during_join)
after(catalog, "write_file", during_checkpoint)
"""
EVERY_POINT = mlp.script(
    setup=FAULTS,
    in_loss="if at(1): die_once('computing')",
    in_second_loss="if at(5) and run.is_leader: die_once('ahead')\n"
    "if at(7): die_once('second backward')",
    after_step="while at(10) and not os.path.exists(os.environ['MARKS'] + '/checkpoint'): pass",
    in_tail="die_once('tail')",
)
POINTS = {
    "computing",
    "mid-reduction",
    "unaware",
    "ahead",
    "second backward",
    "join",
    "checkpoint",
    "tail",
}


@pytest.mark.parametrize("env", [{}, OVER_GLOO], ids=["shared memory", "gloo"])
@pytest.mark.parametrize("exact", [True, False])
def test_a_fault_at_each_point_of_a_step_applies_each_step_once(ray, tmp_path, digest, exact, env):
    more = {"env": env} | ({"begin": ray.begin} if exact == bool(env) else {})
    stops = [3, 5, 7, 8, 9]
    with Job(
        tmp_path, EVERY_POINT, 3, stops, exact=exact, checkpoint={"every_steps": 10}, **more
    ) as job:
        for step in stops:
            job.run_to(step)
            job.until(lambda report: len(report.workers) == 3)
        report = job.succeed()
    assert {mark.name for mark in job.marks.iterdir()} == POINTS
    mlp.assert_matches_reference(job)
    assert not exact or report.digest == digest
    assert not job.events("resumed")
    assert 10 not in [manifest.step for manifest in catalog.list_checkpoints(job.storage)]


def test_each_worker_is_pinned_to_its_own_gpu_and_gives_it_back(ray, tmp_path):
    script = mlp.script(
        after_step="from ray.util import collective\n"
        "group = run._session.group.transport\n"
        "total = torch.ones(2)\n"
        "collective.allreduce(total, group.group_name)\n"
        "(collective.recv if group.rank else collective.send)"
        "(total.add_(group.rank), 1 - group.rank, group.group_name)\n"
        "print('sees', os.environ['CUDA_VISIBLE_DEVICES'], group.backend(), total.tolist())"
    )
    with Job(tmp_path, script, 2, [1], resources={"gpu": 1, "cpu": 1}, begin=ray.begin) as job:
        assert sorted(worker.gpu for worker in job.run_to(1).workers) == ["0", "1"]
        job.succeed()
        until(lambda: ray.ask("available", None, None).get("GPU") == 2)
    assert set(job.lines()) == {f"sees {gpu} SUREFOOT [2.0, 2.0]" for gpu in "01"}
    mlp.assert_matches_reference(job)


def test_a_sharded_job_keeps_the_digest_through_a_kill(ray, tmp_path, digest):
    with Job(tmp_path, mlp.SCRIPT, 3, [4], exact=True, shard="full", begin=ray.begin) as job:
        job.kill(job.run_to(4).workers[0])
        assert job.succeed().digest == digest
    assert not job.events("rollback")


def test_an_asynchronous_job_outlives_an_actor_of_its_centre(ray, tmp_path):
    with Job(tmp_path, counting(), 2, [20, 40], sync="async_sgd", begin=ray.begin) as job:
        job.run_to(20)
        job.until(lambda _: len(job.events("centre_started")) == 2)
        job.run_to(40)
        os.kill(job.events("centre_started")[0].data["pid"], signal.SIGKILL)
        job.succeed()
    assert job.events("centre_lost") and not job.events("rollback")
    assert_counted_once(job)
