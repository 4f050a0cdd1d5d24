"""The service from end to end, as a user starts it, with every call to the network traced."""

import re
import shutil
import signal
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest

from surefoot.linux import session_members
from surefoot_harness.ray_cluster import alive
from surefoot_harness.server import Server
from surefoot_harness.waiting import until
from tests.support.needs import program
from tests.support.paced import SPEC, PacedJob

pytestmark = pytest.mark.ray

# With -D the server stays the test's own child, and gets its signals.
STRACE = ["strace", "-D", "-f", "--seccomp-bpf", "-qq", "-s0", "-A", "-e", "signal=none"]
STRACE += ["-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("main")
    home = folder / ("deep" * 30) / "home"  # too long a path for a socket
    server = Server(home, "--cpus", 2, "--gpus", 0, env={"SUREFOOT_TOKEN": "t" * 32})
    server.trace = folder / "trace"
    if shutil.which("strace"):
        server.command = [*STRACE, server.trace, *server.command]
    with server:
        yield server


def family(job):
    workers = [psutil.Process(worker["pid"]) for worker in job["workers"]]
    return [process for worker in workers for process in (worker, *worker.children(True))]


def assert_nothing_is_held(server, processes):
    until(lambda: not any(alive(process.pid) for process in processes), timeout=30)

    def idle():
        (node,) = server.client.cluster()["nodes"]
        names = [process.name() for process in session_members(server.controller().pid)]
        actors = [name for name in names if name.startswith(("ray::Super", "ray::Worker"))]
        return not node["cpus_used"] and not node["workers"] and not actors

    until(idle, timeout=30, describe=server.client.cluster)


def test_a_job_is_resized_paused_and_stopped_with_the_server_and_redoes_no_step(server, tmp_path):
    client = server.client
    other = PacedJob(server, tmp_path, "other", params={"child": True})
    job = PacedJob(server, tmp_path, workers="1..2", params={"child": True})
    (first,) = job.trains(workers=1)["workers"]
    job.until(lambda now: "room for 1 of up to 2 workers" in now["reason"])
    environment = psutil.Process(first["pid"]).environ()
    assert environment["HOME"] == str(Path.home()) and "SUREFOOT_TOKEN" not in environment

    third = PacedJob(server, tmp_path, "third")
    third.until(lambda now: "needs 1 worker of 1 CPU, and there is room for 0" in now["reason"])
    assert client.cancel(third.id)["attempt"] == 0

    cancelled = family(other.trains())
    assert "sleep" in [process.name() for process in cancelled]
    client.cancel(other.id)
    assert other.until_state("cancelled")["workers"] == []
    assert job.trains(workers=2)["workers"][0]["pid"] == first["pid"]
    assert not any(alive(process.pid) for process in cancelled)

    client.scale(job.id, 1)
    shrunk = job.trains(workers=1)
    assert shrunk["workers"][0]["pid"] == first["pid"]

    processes = family(shrunk)
    client.pause(job.id)
    paused = job.until_state("paused")
    assert client.checkpoints(job.id)[0]["step"] == paused["step"]
    assert_nothing_is_held(server, processes)
    client.scale(job.id, 2)
    client.resume(job.id)

    processes, controller = family(job.trains(workers=2, attempt=2)), server.controller()
    assert server.stop(signal.SIGINT) == 0
    assert not session_members(controller.pid) and not (server.home / "url").exists()
    assert not any(alive(process.pid) for process in processes)
    server.start()
    processes = family(job.trains(workers=2, attempt=3))
    stopped = next(e for e in job.events("state") if "server was stopped" in e["message"])
    assert f"step {stopped['step']}." in job.events("resumed")[-1]["message"]

    client.scale(job.id, 1)
    assert job.finish()["attempt"] == 3 and job.printed_each_step_once()
    assert [path.read_text() for path in client.download(job.id, tmp_path / "out")] == ["done"]
    assert_nothing_is_held(server, processes)
    assert "A worker died" not in server.log() and "Traceback" not in server.log()


def test_a_script_that_raises_fails_its_job_at_the_first_try(server, tmp_path):
    (tmp_path / "train.py").write_text("def load():\n    raise KeyError('no data')\n\nload()\n")
    job = server.client.submit({**SPEC, "workers": 2}, tmp_path / "train.py")
    failed = server.client.wait(job, timeout=60)
    assert (failed["state"], failed["attempt"]) == ("failed", 1)
    assert failed["reason"] == "KeyError: 'no data'"
    assert re.findall(r'File "(.*?)"', failed["error"])[0].endswith("train.py")
    started = [e for e in server.client.events(job) if e["kind"] == "worker_started"]
    assert 1 <= len(started) <= 2
    assert_nothing_is_held(server, [])


def destinations(trace):
    found = re.findall(r'port=htons\((\d+)\).*?inet_(?:addr|pton)\((?:AF_INET6, )?"(.*?)"', trace)
    return {(ip_address(host.removeprefix("::ffff:")), int(port)) for port, host in found}


def test_embedded_ray_listens_on_loopback_and_calls_nothing_else(server):
    ours = [psutil.Process(server.process.pid), *session_members(server.controller().pid)]
    bound = {link.laddr.ip for process in ours for link in process.net_connections()}
    assert bound and bound <= {"127.0.0.1", "::ffff:127.0.0.1"}

    program("strace", "strace")
    trace = server.trace.read_text()
    called = destinations(trace)
    assert len(called) > 3, "Ray's calls to itself must show"
    # A name server may well be on loopback.
    assert not [(host, port) for host, port in called if not host.is_loopback or port == 53]
    unread = [line for line in trace.splitlines() if "AF_INET" in line and not destinations(line)]
    assert not unread
