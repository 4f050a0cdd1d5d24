"""The commands of docs/cluster.md, and what they do when a part fails."""

import json
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from surefoot_harness.waiting import until
from tests.support.machines import SUREFOOT
from tests.support.paced import PacedJob

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]


def faults(machines):
    ran = machines.head.run("doctor", "--json")
    found = [it for it in json.loads(ran.stdout)["findings"] if it["status"] == "fault"]
    assert ran.returncode == bool(found) and all(it["remedy"] for it in found)
    return {(it["node"], it["check"]): it["detail"] for it in found}


@pytest.mark.long
def test_the_demo_trains_through_a_grow_a_kill_a_partition_and_a_shrink(machines, tmp_path):
    def typed(line, *more):
        words = [*SUREFOOT, *shlex.split(line)[1:], *more]
        ran = subprocess.run(
            words, env=machines.head.env, cwd=tmp_path, capture_output=True, text=True
        )
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    def trains(workers, without=None):
        def ready(job):
            states = [it["state"] for it in job["workers"] if it["id"] != without]
            return states == ["training"] * workers

        step = server.until(job, ready)["step"]
        return server.until(job, lambda now: now["step"] > step + 5 and ready(now))["workers"]

    def happens(kind):
        server.until(job, lambda _: any(it["kind"] == kind for it in server.client.events(job)))

    server = machines.server
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    doctor, submit, scale, wait, download = machines.commands[-5:]
    table = typed(doctor)
    assert re.search(r"n1 +link to n2 +\w+ +Gloo [\d.]+ Gbit/s", table), table
    assert "the same bits through a kill, on 2 nodes" in table and not list(server.client.jobs())

    typed(submit, "--set", "heartbeat_timeout=4")
    job = server.client.job("demo")
    trains(1)
    typed(scale)
    victim = next(it for it in trains(2) if it["leader"])
    os.kill(victim["pid"], signal.SIGKILL)
    happens("recovered")
    assert len({it["node"] for it in trains(2, without=victim["id"])}) == 2
    machines.hosts.cut(machines.n1.host, [machines.n2.host])
    happens("partition")
    machines.hosts.heal()
    happens("partition_healed")
    trains(2)
    typed("surefoot scale demo 1")
    trains(1)
    typed(wait)
    typed(download)

    assert (tmp_path / "outputs" / job["id"] / "sample.txt").read_text().startswith("The ")
    recoveries = [it["data"] for it in server.client.events(job) if it["kind"] == "recovered"]
    assert [it["steps_redone"] for it in recoveries] == [0, 0]
    assert server.client.job(job)["digest"] in typed("surefoot run examples/demo/job.yaml")


@pytest.mark.long
def test_a_node_that_lacks_the_storage_and_shared_memory_is_named(machines, tmp_path):
    host = machines.n2.host
    host.run("mount", "-t", "tmpfs", "other", machines.storage)
    try:
        job = PacedJob(machines.server, tmp_path, workers=2)
        assert "The node n2 cannot see" in job.until_state("failed")["reason"]
        machines.n1.host.run("mount", "-o", "remount,size=64m", "/dev/shm")
        assert faults(machines).keys() == {("n2", "storage"), ("n1", "/dev/shm")}
    finally:
        host.run("umount", machines.storage)
        machines.n1.host.run("mount", "-o", "remount,size=50%", "/dev/shm")


@pytest.mark.long
def test_the_doctor_finds_a_cut_link(machines):
    machines.hosts.cut(machines.n1.host, [machines.n2.host])
    assert faults(machines).keys() == {("n1", "link to n2"), ("n2", "link to n1")}


@pytest.mark.long
def test_a_node_whose_raylet_dies_joins_again(machines):
    before = machines.nodes()["n1"]["id"]
    family = psutil.Process(machines.n1.process.pid).children(recursive=True)
    next(it for it in family if it.name() == "raylet").kill()
    until(lambda: machines.nodes().get("n1", {}).get("id") not in (None, before), 90, machines.logs)


@pytest.mark.long
def test_nodes_join_a_new_head_and_the_job_resumes(machines, tmp_path):
    job = PacedJob(machines.server, tmp_path, workers=2)
    job.trains(2)
    machines.head.stop_node()
    machines.start_head()
    until(lambda: job.now()["attempt"] == 2, 300, machines.logs)
    job.trains(2)
    job.finish()


@pytest.mark.long
def test_ctrl_c_drains_a_node(machines, tmp_path):
    job = PacedJob(machines.server, tmp_path, workers={"min": 1, "max": 2})
    job.trains(2)
    machines.n2.process.send_signal(signal.SIGINT)
    assert machines.n2.process.wait(60) == 0
    machines.join(machines.n2)
    job.trains(2)
    job.finish()
    assert job.events("drain") and not job.events("worker_lost")


@pytest.mark.long
def test_a_wrong_token_is_refused(machines, tmp_path):
    (tmp_path / "token").write_text("f" * 64)
    address = machines.head.host.address
    ran = machines.n1.run("node", "--join", address, "--token-file", tmp_path / "token")
    assert ran.returncode == 1 and "Give it the head's token" in ran.stderr
