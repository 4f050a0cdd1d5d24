"""A server on a private cluster, and the job that is running on it."""

import json
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

from surefoot.client import Client, ClientError
from surefoot.home import TOKEN_FILE, URL_FILE
from surefoot.jobs.parsing import parse_spec
from surefoot.linux import end_session
from surefoot_harness.ray_cluster import NodeProcess, RayCluster, clean_env

Json = dict[str, Any]
T = TypeVar("T")

STEPS = 600
HEARTBEAT_TIMEOUT = 5.0
WORKERS_PER_NODE = 2
_TIMEOUT = 300.0
_SUREFOOT = [sys.executable, "-P", "-m", "surefoot_api.cli"]
_SPEC = {
    "entrypoint": "train.py",
    "resources": {"cpu": 1, "gpu": 0},
    "checkpoint": {"every_steps": 10, "keep": 5},
    "heartbeat_timeout": HEARTBEAT_TIMEOUT,
}


def spec_with(overrides: list[str]) -> Json:
    """An asynchronous job has no digest to keep. It must still count each sample once an epoch."""
    sync = parse_spec(json.dumps(_SPEC), overrides).sync
    params = {"steps": STEPS, "asynchronous": sync.asynchronous}
    spec = _SPEC | {"exact": not sync.asynchronous, "params": params}
    return parse_spec(json.dumps(spec), overrides).model_dump(mode="json")


class SoakFailure(Exception):
    """A promise was not kept, and the soak cannot go on."""


def wait(what: str, condition: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + _TIMEOUT
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise SoakFailure(f"Waited {_TIMEOUT:g} s in vain for {what}.")
        time.sleep(0.2)
    return value


class Harness:
    def __init__(self, folder: Path, cluster: RayCluster, nodes: int, spec: Json) -> None:
        self.cluster, self.spec = cluster, spec
        self.job = ""
        # One node is spare, so that a replacement has somewhere to go.
        self.most_workers = min(WORKERS_PER_NODE * (nodes - 1), 6)
        self._home, self._code, self._throttle_file = (
            folder / "home",
            folder / "code",
            folder / "throttle",
        )
        self._code.mkdir()
        self._disk = folder / "disk"
        self._disk.mkdir()
        self._home.mkdir()
        (self._home / "storage").mkdir()
        self.mount(available=True)
        shutil.copy(Path(__file__).with_name("train.py"), self._code)
        for _ in range(nodes):
            cluster.add_node(WORKERS_PER_NODE)
        flags = ["--home", str(self._home), "--port", "0", "--ray-address", cluster.address]
        with (folder / "server.log").open("w") as log:
            self._server = subprocess.Popen(
                [*_SUREFOOT, "server", *flags],
                env={**cluster.env, "SUREFOOT_SETTLE_TIME": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def await_node(self, node: NodeProcess, tries: int = 3) -> None:
        """Ray gives a node 30 s to start, which on a busy machine may not do."""
        try:
            assert node.id
        except RuntimeError as error:
            if tries == 1:
                raise SoakFailure(str(error)) from None
            node.kill()
            self.cluster.nodes.remove(node)
            self.await_node(self.cluster.add_node(WORKERS_PER_NODE), tries - 1)

    def connect(self) -> None:
        for node in list(self.cluster.nodes):
            self.await_node(node)
        url = self._home / URL_FILE
        wait("the server to start", lambda: url.exists() or self._server.poll() is not None)
        if not url.exists():
            raise SoakFailure("The server did not start.")
        self.client = Client(url.read_text().strip(), (self._home / TOKEN_FILE).read_text().strip())

    def close(self) -> None:
        controllers = self.controllers()
        end_session(self._server.pid)
        self._server.wait()
        for controller in controllers:
            end_session(controller.pid)
        if (scratch := self._home / "ray" / "scratch").is_symlink():
            shutil.rmtree(scratch.readlink(), ignore_errors=True)

    def undisturbed_digest(self) -> str:
        """From one process, with no cluster and no shards."""
        spec = self._code / "job.yaml"
        spec.write_text(json.dumps(self.spec | {"shard": None}))
        command = [*_SUREFOOT, "run", spec.name]
        ran = subprocess.run(command, cwd=spec.parent, env=clean_env(), capture_output=True)
        if not (found := re.search(rb"digest ([0-9a-f]+)", ran.stdout)):
            raise SoakFailure(f"The job failed undisturbed.\n{ran.stderr.decode()}")
        return found[1].decode()

    def submit(self) -> None:
        self._throttle_file.touch()
        own = {"workers": self.most_workers, "env": {"THROTTLE_FILE": str(self._throttle_file)}}
        self.job = self.client.submit(self.spec | own, self._code / "train.py")["id"]

    def finish_quickly(self) -> None:
        self._throttle_file.unlink()
        with suppress(ClientError):  # it has finished
            self.client.scale(self.job, 1)  # so small a model is quickest alone

    def mount(self, available: bool) -> None:
        """Simulate a storage outage, or end one, by repointing the symlink to the jobs' files."""
        link = self._home / "storage" / "next"
        link.symlink_to(self._disk if available else self._disk / "nowhere")
        link.replace(link.with_name("jobs"))

    @property
    def storage(self) -> Path:
        return self._disk / self.job

    def controllers(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self._server.pid).children()
        return []

    def now(self) -> Json:
        return self.client.job(self.job)

    def events(self) -> list[Json]:
        return list(self.client.events(self.job))

    def until(self, what: str, condition: Callable[[Json], object]) -> Json:
        """The job, once it meets the condition or has succeeded."""

        def check() -> Json | None:
            job = self.now()
            if job["state"] in ("failed", "cancelled"):
                raise SoakFailure(f"The job {job['state']}: {job['reason']}")
            return job if job["state"] == "succeeded" or condition(job) else None

        return wait(what, check)
