"""`pip:` through a real server, with wheels made here."""

import shutil

import pytest
import torch

from surefoot_harness.ray_cluster import alive
from surefoot_harness.server import Server
from surefoot_harness.waiting import until
from tests.support.folders import make_wheel

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(900)]

SLOW_PROJECT = 'build-system = {requires = [], build-backend = "slow", backend-path = ["."]}'
SLOW_BUILD = """
import os, pathlib, time
pathlib.Path("pid").write_text(str(os.getpid()))
time.sleep(600)
"""


@pytest.mark.long
def test_requirements_are_installed_beside_the_nodes_torch_or_fail_by_name(tmp_path):
    make_wheel(tmp_path, "torch", "1.0")
    make_wheel(tmp_path, "vision", "1.0", "torch")
    make_wheel(tmp_path, "vision", "2.0", "torch==1.0")  # the newest would bring another torch
    make_wheel(tmp_path, "six", "99")  # the nodes have an older one
    script = tmp_path / "train.py"
    script.write_text(
        "import six, torch, vision\nprint(six.__version__, vision.__version__, torch.__version__)"
    )
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    cache = {"SUREFOOT_CACHE_DIR": str(tmp_path / "cache")}
    with Server(tmp_path / "home", "--cpus", 4, env=cache) as server:

        def submit(*requirements, **more):
            spec = {"entrypoint": "train.py", "env": env, "pip": requirements, **more}
            return client.submit(spec, script, secrets={"TOKEN": "hunter2"})

        client = server.client
        good = submit("vision", "six==99", kind="torchrun")
        missing = submit("no-such-${TOKEN}", secrets=["TOKEN"])
        clashing = submit("vision==2.0")
        assert client.wait(good, 300)["state"] == "succeeded", server.describe(good)
        assert [line["text"] for line in client.logs(good)] == [f"99 1.0 {torch.__version__}"]

        missing = client.wait(missing, 300)
        assert missing["state"] == "failed"
        assert "`pip` could not be installed" in missing["reason"]
        assert "satisfies the requirement no-such-***" in missing["reason"]
        assert "hunter2" not in server.describe(missing)
        assert "depends on torch==1.0" in client.wait(clashing, 300)["error"]

        # A source package whose build never ends.
        (tmp_path / "slow").mkdir()
        (tmp_path / "slow" / "pyproject.toml").write_text(SLOW_PROJECT)
        (tmp_path / "slow" / "slow.py").write_text(SLOW_BUILD)
        slow, pid = submit(str(tmp_path / "slow")), tmp_path / "slow" / "pid"
        server.until(slow, lambda _: pid.exists() and pid.read_text())
        client.cancel(slow)
        assert client.wait(slow, 60)["state"] == "cancelled"
        until(lambda: not alive(int(pid.read_text())))


@pytest.mark.long
def test_a_job_keeps_its_versions_on_a_node_that_never_had_them(tmp_path):
    make_wheel(wheels := tmp_path / "wheels", "vision", "1.0")
    script = tmp_path / "train.py"
    script.write_text("import time, vision\nprint(vision.__version__)\ntime.sleep(600)")
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)}
    spec = {"entrypoint": "train.py", "kind": "torchrun", "env": env, "pip": ["vision"]}
    cache = tmp_path / "cache"
    with Server(tmp_path / "home", "--cpus", 2, env={"SUREFOOT_CACHE_DIR": str(cache)}) as server:
        client = server.client

        def printed(job, count):
            server.until(job, lambda _: len(list(client.logs(job))) >= count, 200)
            return [line["text"] for line in client.logs(job)]

        job = client.submit(spec, script)
        assert printed(job, 1) == ["1.0"]
        client.pause(job)
        server.until(job, lambda found: found["state"] == "paused")
        make_wheel(wheels, "vision", "2.0")
        shutil.rmtree(cache / "pip")
        assert printed(client.submit(spec, script), 1) == ["2.0"]
        client.resume(job)
        assert printed(job, 2) == ["1.0", "1.0"]
        told = [event["data"] for event in client.events(job) if event["kind"] == "packages"]
        assert {data["versions"]["vision"] for data in told} == {"1.0"}
