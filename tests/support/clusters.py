"""Real Ray clusters and real servers on loopback, each node and server a process of its own.

The test's process never starts Ray. A driver of its own is a subprocess with `cluster.env`.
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
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import httpx2
import psutil

from surefoot import Client
from surefoot_actors.loopback import loopback_env


def until(condition, timeout=90, describe=lambda: ""):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {timeout} s: {describe()}"
        time.sleep(0.1)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def clean_env():
    """This process's environment, less whatever would aim a test at the user's own servers."""
    return {k: v for k, v in os.environ.items() if not k.startswith(("SUREFOOT_", "RAY_"))}


def session_members(session):
    found = []
    for process in psutil.process_iter():
        with suppress(OSError):
            if os.getsid(process.pid) == session and alive(process.pid):
                found.append(process)
    return found


def signal_session(session, number):
    for process in session_members(session):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def end_session(session):
    until(lambda: signal_session(session, signal.SIGKILL) or not session_members(session))


class RayNode:
    """A raylet and every worker under it. It starts in the background; `id` waits for it."""

    def __init__(self, folder, env, **options):
        folder.mkdir()
        self._log, self._facts = folder / "node.log", None
        script = Path(__file__).with_name("ray_node.py")
        options = json.dumps({"folder": str(folder), "worker_home": str(Path.home()), **options})
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, options],
                env=env,
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )

    @property
    def facts(self):
        while self._facts is None:
            line = self._process.stdout.readline()
            assert line, f"the node did not start:\n{self._log.read_text()}"
            if line.startswith(b"{"):
                self._facts = json.loads(line)
        return self._facts

    @property
    def id(self):
        return self.facts["id"]

    @property
    def ended(self):
        return not alive(self._process.pid)

    def processes(self):
        return session_members(self._process.pid)

    def drain(self):
        """What a spot notice or a pod's eviction does."""
        self._process.terminate()

    def freeze(self):
        signal_session(self._process.pid, signal.SIGSTOP)

    def wake(self):
        signal_session(self._process.pid, signal.SIGCONT)

    def kill(self):
        if self._process.returncode is None:
            end_session(self._process.pid)
            self._process.communicate()


class RayCluster:
    """A head without CPUs unless given some, and the nodes that are added. GPUs are logical."""

    def __init__(self, env=None, **head):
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
        self._head_options = {"cpus": 0, "gpus": 0, "gcs_server_port": port, **head}
        self._started, self.nodes = [], []
        self.start_head()

    def start_head(self):
        """Again after `head.kill()`: a new cluster at the same address."""
        options = dict(self._head_options)
        self.head = self._start(options.pop("node_env", None), **options)
        assert self.head.id

    def add_node(self, cpus=1, gpus=0, labels=None, env=None):
        node = self._start(env, address=self.address, cpus=cpus, gpus=gpus, labels=labels)
        self.nodes.append(node)
        return node

    def node(self, node_id):
        return next(node for node in [self.head, *self.nodes] if node.id == node_id)

    def close(self):
        for node in reversed(self._started):
            node.kill()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _start(self, env, **options):
        folder = self._scratch / str(len(self._started))
        self._started.append(RayNode(folder, {**self.node_env, **(env or {})}, **options))
        return self._started[-1]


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
