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
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import psutil

from surefoot.linux import end_session, session_members
from surefoot_actors.loopback import loopback_env
from surefoot_harness.hosts import Host, Hosts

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


def signal_session(session: int, number: int) -> None:
    for process in session_members(session):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class NodeProcess:
    """A raylet and every worker under it. It starts in the background; `id` waits for it."""

    def __init__(self, folder: Path, env: Env, host: Host | None, **options: Any) -> None:
        self.host = host
        folder.mkdir()
        self._log = folder / "node.log"
        options = {"folder": str(folder), "worker_home": str(Path.home()), **options}
        command = [sys.executable, "-P", "-m", "surefoot_harness.ray_node", json.dumps(options)]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                host.command(*command) if host else command,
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
    """A head without CPUs unless given some, and the nodes that are added. GPUs are logical.

    With `hosts`, each node has one of its own, and this thread must be on their head's network.
    """

    def __init__(self, env: Env | None = None, hosts: Hosts | None = None, **head: Any) -> None:
        self.hosts = hosts
        # Short, since a socket's whole name has about 100 bytes.
        self._scratch = Path(tempfile.mkdtemp(prefix="sf-", dir="/tmp"))
        private = loopback_env(self._scratch)
        if hosts is not None:  # they have no route by which Ray could call out
            del private["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
        no_idle_workers = {
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
        self.node_env = {**clean_env(), **private, **no_idle_workers, **(env or {})}
        # For a server or another driver.
        self.env = {**self.node_env, "HOME": str(Path.home())}
        port = free_port()
        self.address = f"{hosts.head.address if hosts else '127.0.0.1'}:{port}"
        self.nodes: list[NodeProcess] = []
        self._head_options = {"cpus": 0, "gpus": 0, "gcs_server_port": port, **head}
        if hosts is not None:
            self._head_options["serving"] = hosts.head.address, port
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
        host = None
        if self.hosts is not None:
            host = self.hosts.add() if "address" in options else self.hosts.head
        self._started.append(NodeProcess(folder, {**self.node_env, **(env or {})}, host, **options))
        return self._started[-1]
