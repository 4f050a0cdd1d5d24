"""A Ray cluster on loopback whose nodes can be killed, frozen and drained with real signals.

This process never starts Ray. A server or a driver is a subprocess with `cluster.env`.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import psutil

from surefoot_actors.loopback import loopback_env

Env = Mapping[str, str]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def clean_env() -> dict[str, str]:
    """This process's environment, less whatever would lead to the user's own servers."""
    return {k: v for k, v in os.environ.items() if not k.startswith(("SUREFOOT_", "RAY_"))}


def session_members(session: int) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(OSError):
            if os.getsid(process.pid) == session and alive(process.pid):
                found.append(process)
    return found


def signal_session(session: int, number: int) -> None:
    for process in session_members(session):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def end_session(session: int) -> None:
    while session_members(session):
        signal_session(session, signal.SIGKILL)
        time.sleep(0.05)


class NodeProcess:
    """A raylet and every worker under it. It starts in the background; `id` waits for it."""

    def __init__(self, folder: Path, env: Env, **options: Any) -> None:
        folder.mkdir()
        self._log = folder / "node.log"
        options = {"folder": str(folder), "worker_home": str(Path.home()), **options}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "surefoot_harness.ray_node", json.dumps(options)],
                env=env,
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )

    @cached_property
    def facts(self) -> dict[str, Any]:
        for line in self._process.stdout or ():
            if line.startswith(b"{"):
                return json.loads(line)
        raise RuntimeError(f"A Ray node did not start:\n{self._log.read_text()}")

    @property
    def id(self) -> str:
        return self.facts["id"]

    @property
    def ended(self) -> bool:
        return self._process.returncode is not None or not alive(self._process.pid)

    def processes(self) -> list[psutil.Process]:
        return session_members(self._process.pid)

    def drain(self) -> None:
        """What a spot notice or a pod's eviction does."""
        self._process.terminate()

    def freeze(self) -> None:
        signal_session(self._process.pid, signal.SIGSTOP)

    def wake(self) -> None:
        signal_session(self._process.pid, signal.SIGCONT)

    def kill(self) -> None:
        if self._process.returncode is None:
            self.freeze()  # a machine that fails gives no process the time to report another's end
            end_session(self._process.pid)
            self._process.communicate()


class RayCluster:
    """A head without CPUs unless given some, and the nodes that are added. GPUs are logical."""

    def __init__(self, env: Env | None = None, **head: Any) -> None:
        # Short, since a socket's whole name has about 100 bytes.
        self._scratch = Path(tempfile.mkdtemp(prefix="sf-", dir="/tmp"))
        private = loopback_env(self._scratch)
        no_idle_workers = {
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
        self.node_env = {**clean_env(), **private, **no_idle_workers, **(env or {})}
        # For a server or another driver.
        self.env = {**self.node_env, "HOME": str(Path.home())}
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        self.nodes: list[NodeProcess] = []
        self._head_options = {"cpus": 0, "gpus": 0, "gcs_server_port": port, **head}
        self._started: list[NodeProcess] = []
        self.start_head()

    def start_head(self) -> None:
        """Again after `head.kill()`: a new cluster at the same address."""
        options = dict(self._head_options)
        self.head = self._start(options.pop("node_env", None), **options)
        assert self.head.id

    def add_node(
        self,
        cpus: int = 1,
        gpus: int = 0,
        labels: Env | None = None,
        env: Env | None = None,
        **options: Any,
    ) -> NodeProcess:
        sizes = {"cpus": cpus, "gpus": gpus, "labels": labels}
        self.nodes.append(self._start(env, address=self.address, **sizes, **options))
        return self.nodes[-1]

    def node(self, node_id: str) -> NodeProcess:
        return next(node for node in [self.head, *self.nodes] if node.id == node_id)

    def close(self) -> None:
        for node in reversed(self._started):
            node.kill()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, env: Env | None, **options: Any) -> NodeProcess:
        folder = self._scratch / str(len(self._started))
        self._started.append(NodeProcess(folder, {**self.node_env, **(env or {})}, **options))
        return self._started[-1]
