"""A real `surefoot server` on loopback, as a subprocess. This process never starts Ray."""

import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import httpx2
import psutil

from surefoot.client.client import Client, JobRef
from surefoot.linux import end_session
from surefoot_harness.ray_cluster import Env, RayCluster, alive, clean_env, free_port
from surefoot_harness.waiting import until

Json = dict[str, Any]


class Server:
    """`surefoot server --home HOME FLAGS`, on embedded Ray unless it is given a `cluster`.

    As a context manager it starts, waits until it is ready, and in the end leaves no process.
    """

    # Both are set by `start`.
    process: subprocess.Popen[bytes]
    client: Client

    def __init__(
        self,
        home: Path | str,
        *flags: object,
        cluster: RayCluster | None = None,
        env: Env | None = None,
    ) -> None:
        self.home, self.port, self.cluster = Path(home), free_port(), cluster
        self.url = f"http://127.0.0.1:{self.port}"
        joining = ["--ray-address", cluster.address] if cluster else []
        self.command = [sys.executable, "-m", "surefoot_api.cli", "server"]
        self.command += map(str, ["--home", home, "--port", self.port, *joining, *flags])
        self.env = {**(cluster.env if cluster else clean_env()), **(env or {})}
        self.home.parent.mkdir(parents=True, exist_ok=True)
        self._log = self.home.with_name(f"{self.home.name}.log")
        self._http = httpx2.Client(base_url=self.url, trust_env=False)

    def start(self, ready: bool = True) -> Self:
        """With `ready`, returns once a controller has looked at the cluster since this call."""
        began = time.time()
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                self.command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        until(
            lambda: self.process.poll() is not None or self._answers("/healthz"), describe=self.log
        )
        assert self.process.poll() is None, self.log()
        if not hasattr(self, "client"):
            self.client = Client(self.url, (self.home / "token").read_text().strip())
        if ready:
            until(
                lambda: self._answers("/readyz") and self._snapshot_time() > began,
                describe=self.log,
            )
        return self

    def stop(self, number: int = signal.SIGTERM) -> int:
        """Returns the exit status."""
        self.process.send_signal(number)
        return self.process.wait(120)

    def controller(self) -> psutil.Process:
        """Its process, whose id is also the session of every process of embedded Ray."""
        children = psutil.Process(self.process.pid).children
        return until(lambda: [child for child in children() if alive(child.pid)])[0]

    def log(self) -> str:
        return self._log.read_text()

    def until(self, job: JobRef, condition: Callable[[Json], object], timeout: float = 90) -> Json:
        """The job, once it meets the condition. Fails at once if it finishes without doing so."""

        def check() -> Json | None:
            found = self.client.job(job)
            met = condition(found)
            assert met or not found["finished_at"], self.describe(job)
            return found if met else None

        return until(check, timeout, lambda: self.describe(job))

    def describe(self, job: JobRef) -> str:
        found = self.client.job(job)
        events = [event["message"] for event in self.client.events(job)]
        lines = [f"{line['worker']}: {line['text']}" for line in self.client.logs(job, tail=20)]
        return "\n".join([str(found), *events, *lines, self.log()[-4000:]])

    def close(self) -> None:
        if hasattr(self, "process") and self.process.poll() is None:
            self.process.send_signal(signal.SIGSTOP)
            controllers = psutil.Process(self.process.pid).children()
            self.stop(signal.SIGKILL)
            for controller in controllers:
                end_session(controller.pid)
        scratch = self.home / "ray" / "scratch"
        if scratch.is_symlink():
            shutil.rmtree(scratch.readlink(), ignore_errors=True)
        if hasattr(self, "client"):
            self.client.close()
        self._http.close()

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answers(self, path: str) -> bool:
        with suppress(httpx2.TransportError):
            return self._http.get(path).status_code == 200
        return False

    def _snapshot_time(self) -> float:
        return datetime.fromisoformat(self.client.cluster()["time"]).timestamp()
