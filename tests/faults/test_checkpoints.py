"""Damaged checkpoints, and storage that is full, gone, silent or not shared."""

import os
import resource
import shutil
import socket
from dataclasses import replace

import psutil
import pytest

from surefoot.checkpoints import catalog
from tests.support import mlp

pytestmark = [pytest.mark.ray, pytest.mark.timeout(900)]  # a test may start cold nodes

EVERY_TWO = {"every_steps": 2, "keep": 5}


def saved(job):
    return [manifest.step for manifest in catalog.list_checkpoints(job.storage)]


def folders(job):
    return [job.storage.local_path / m.folder for m in catalog.list_checkpoints(job.storage)]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
def test_the_newest_valid_checkpoint_is_used_and_with_none_the_job_fails(spread):
    with spread(mlp.SCRIPT, 2, [9, 11], checkpoint=EVERY_TWO) as job:
        workers = job.run_to(9).workers
        job.until(lambda _: saved(job) == [8, 6, 4, 2])
        half_written, flipped, cut, _ = folders(job)
        (half_written / "manifest.json").unlink()
        flip_a_bit(flipped / "tensors-00000.safetensors")
        os.truncate(cut / "manifest.json", 100)
        job.kill(*workers)
        job.run_to(11)
        assert [event.step for event in job.events("resumed")] == [2]
        assert job.steps_redone() == [7]
        told = [event.message for event in job.events("checkpoint_invalid")]
        whys = ["does not match its checksum", "is not a whole manifest", "was never finished"]
        assert all(why in message for why, message in zip(whys, told, strict=True))

        job.stop()
        states = {folder / "state.json": None for folder in folders(job)}
        for path in states:
            states[path] = path.read_bytes()
            flip_a_bit(path)
        job.resume(1)
        assert "None of the job's checkpoints is valid" in job.fail().reason
        for path, data in states.items():  # as the message advises
            path.write_bytes(data)
        job.resume(1)
        job.ends_undisturbed()
    assert [event.step for event in job.events("resumed")] == [2, 11]


def test_training_goes_on_through_a_full_disk_and_a_lost_mount(spread, tmp_path):
    def fails(times):
        job.until(lambda _: len(job.events("storage_failed")) == times)

    with spread(mlp.SCRIPT, 2, [3, 5, 7, 9, 11], checkpoint=EVERY_TWO) as job:
        leader, other = sorted(job.run_to(3).workers, key=lambda worker: not worker.leader)
        job.until(lambda _: saved(job) == [2])
        process = psutil.Process(leader.pid)  # the kernel now refuses it more than 2 KiB a file
        process.rlimit(resource.RLIMIT_FSIZE, (2048, resource.RLIM_INFINITY))
        job.run_to(5)
        fails(1)
        assert "File too large" in job.events("storage_failed")[0].message
        assert saved(job) == [2] and len(job.storage.names("checkpoints")) == 1
        process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        job.run_to(7)
        job.until(lambda _: job.events("storage_recovered"))
        assert saved(job) == [6, 2]

        # An empty mount point takes every write, and keeps none.
        mounted, away = tmp_path / "storage", tmp_path / "away"
        mounted.rename(away)
        job.kill(other)
        job.until(lambda _: "refused" in dict(job.losses()).values())
        job.run_to(9)
        fails(2)
        job.orders = replace(job.orders, stop="checkpoint")
        fails(3)
        assert "The last try failed" in job.until(lambda r: "failed" in r.reason).reason
        job.orders = replace(job.orders, stop=None)
        job.until(lambda report: "Stopping" not in report.reason)
        assert saved(job) == []
        shutil.rmtree(mounted)
        away.rename(mounted)
        job.run_to(11)
        job.until(lambda _: len(job.events("storage_recovered")) == 2)
        assert saved(job) == [10, 6, 2]
        job.ends_undisturbed()
    assert not job.events("resumed")


@pytest.mark.slow
def test_storage_that_neither_answers_nor_fails_is_warned_of(spread):
    hang = """
import time
from surefoot.checkpoints import catalog
from surefoot.workers.elastic import publisher
publisher.STORAGE_SILENCE, write = 1, catalog.write_file
def hanging(*arguments):
    while not os.path.exists(os.environ["MARKS"] + "/back"):
        time.sleep(0.05)
    return write(*arguments)
catalog.write_file = hanging
"""
    with spread(mlp.script(setup=hang), 1, [9], checkpoint=EVERY_TWO) as job:
        job.run_to(9)
        job.until(lambda _: job.events("storage_failed"))
        assert "has not answered" in job.events("storage_failed")[0].message
        (job.marks / "back").touch()
        job.ends_undisturbed()
    assert job.events("storage_recovered")


@pytest.mark.parametrize(
    "blind", ["The node", pytest.param("The Ray head", marks=pytest.mark.slow)]
)
def test_storage_that_is_not_shared_is_refused_before_the_first_step(spread, site, tmp_path, blind):
    """The storage is under HOME, and one node's HOME lacks it."""
    seeing = site.nodes()[:2] if blind == "The Ray head" else [site.cluster.head, site.nodes()[0]]
    for node in seeing:
        (node.home / tmp_path.name).symlink_to(tmp_path / "storage")

    def under_home(launch):
        return replace(launch, storage_url=f"~/{tmp_path.name}")

    with spread(mlp.SCRIPT, 2, change=under_home) as job:
        reason = job.fail().reason
    assert reason.startswith(blind) and "cannot see the job's files" in reason
    assert socket.gethostname() in reason and "must share" in reason
    assert not job.metric("loss")
