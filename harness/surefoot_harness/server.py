"""Real Ray clusters and real servers on loopback, each node and server a process of its own.

The test's process never starts Ray. A driver of its own is a subprocess with `cluster.env`.
"""

import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import httpx2
import psutil

from surefoot import Client
from surefoot_harness.ray_cluster import (  # noqa: F401  (tests import these from here)
    NodeProcess,
    RayCluster,
    alive,
    clean_env,
    end_session,
    free_port,
    session_members,
    signal_session,
)
from tests.support.waiting import until


class Server:
    """`surefoot server --home HOME FLAGS`, on embedded Ray unless it is given a `cluster`.

    As a context manager it starts, waits until it is ready, and in the end leaves no process.
    """

    def __init__(self, home, *flags, cluster=None, env=None):
        self.home, self.port = Path(home), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        joining = ["--ray-address", cluster.address] if cluster else []
        self.command = [sys.executable, "-m", "surefoot_api.cli", "server"]
        self.command += map(str, ["--home", home, "--port", self.port, *joining, *flags])
        self.env = {**(cluster.env if cluster else clean_env()), **(env or {})}
        self.home.parent.mkdir(parents=True, exist_ok=True)
        self._log = self.home.with_name(f"{self.home.name}.log")
        self._http = httpx2.Client(base_url=self.url, trust_env=False)
        self.process = self.client = None

    def start(self, ready=True):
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
        self.client = self.client or Client(self.url, (self.home / "token").read_text().strip())
        if ready:
            until(lambda: self._answers("/readyz") and self._looked_at() > began, describe=self.log)
        return self

    def stop(self, number=signal.SIGTERM):
        """Returns the exit status."""
        self.process.send_signal(number)
        return self.process.wait(120)

    def controller(self):
        """Its process, whose id is also the session of every process of embedded Ray."""
        children = psutil.Process(self.process.pid).children
        return until(lambda: [child for child in children() if alive(child.pid)])[0]

    def log(self):
        return self._log.read_text()

    def until(self, job, condition, timeout=90):
        """The job, once it meets the condition. Fails at once if it finishes without doing so."""

        def check():
            found = self.client.job(job)
            met = condition(found)
            assert met or not found["finished_at"], self.describe(job)
            return met and found

        return until(check, timeout, lambda: self.describe(job))

    def describe(self, job):
        found = self.client.job(job)
        events = [event["message"] for event in self.client.events(job)]
        lines = [f"{line['worker']}: {line['text']}" for line in self.client.logs(job, tail=20)]
        return "\n".join([str(found), *events, *lines, self.log()[-4000:]])

    def close(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGSTOP)
            controllers = psutil.Process(self.process.pid).children()
            self.stop(signal.SIGKILL)
            for controller in controllers:
                end_session(controller.pid)
        scratch = self.home / "ray" / "scratch"
        if scratch.is_symlink():
            shutil.rmtree(scratch.readlink(), ignore_errors=True)
        if self.client:
            self.client.close()
        self._http.close()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    def _answers(self, path):
        with suppress(httpx2.TransportError):
            return self._http.get(path).status_code == 200
        return False

    def _looked_at(self):
        return datetime.fromisoformat(self.client.cluster()["time"]).timestamp()
