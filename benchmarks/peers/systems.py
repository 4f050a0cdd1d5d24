"""How each system is started, resized and stopped."""

import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from benchmarks.peers.environments import python_of
from benchmarks.peers.runs import Plan, Run, signal_all
from surefoot.jobs.states import FINISHED
from surefoot.linux import session_members
from surefoot_actors.loopback import loopback_env
from surefoot_harness.ray_cluster import RayCluster, alive, clean_env, free_port
from surefoot_harness.server import Server
from surefoot_harness.waiting import until

SCRIPTS = Path(__file__).with_name("scripts")


def family(pid: int) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def processes_of(server: Server) -> list[psutil.Process]:
    nodes = [server.cluster.head, *server.cluster.nodes] if server.cluster else []
    of_ray = (process for node in nodes for process in node.processes())
    return [psutil.Process(server.process.pid), *session_members(server.controller().pid), *of_ray]


@contextmanager
def serving(plan: Plan, cluster: RayCluster | None = None) -> Iterator[Server]:
    """A warm server: one that has run a job."""
    pool = () if cluster else ("--cpus", plan.most_workers, "--gpus", plan.most_workers * plan.cuda)
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder, "home"), *pool, cluster=cluster) as server,
    ):
        with Surefoot(replace(plan, model="mlp-tiny"), server) as warming:
            warming.reach(0)
        yield server


@contextmanager
def frozen(server: Server) -> Iterator[None]:
    """So that the peers do not pay for Surefoot's idle server."""
    processes = processes_of(server)
    signal_all(processes, signal.SIGSTOP)
    try:
        yield
    finally:
        signal_all(processes, signal.SIGCONT)
    time.sleep(0.5)  # for its overdue timers


class Surefoot(Run):
    def __init__(self, plan: Plan, server: Server) -> None:
        super().__init__(plan)
        self.server, self._client = server, server.client
        self._job: dict[str, Any] | None = None

    def start(self) -> None:
        plan = self.plan
        spec = {
            "entrypoint": f"with_surefoot.py {self.folder}",
            "workers": plan.workers,
            "resources": {"cpu": 1, "gpu": int(plan.cuda)},
            "exact": plan.exact,
            "checkpoint": {"every_steps": plan.checkpoint_every or None, "keep": 2},
        }
        self._job = self._client.submit(spec, SCRIPTS)

    def resize(self, workers: int) -> None:
        self._client.scale(self._job, workers)

    def stop(self) -> None:
        if self._job is not None:
            if not self.ended():
                self._client.cancel(self._job)
            self._client.wait(self._job, timeout=120)
            self._client.delete(self._job)

    def processes(self) -> list[psutil.Process]:
        return processes_of(self.server)

    def ended(self) -> bool:
        return self._client.job(self._job)["state"] in FINISHED

    def output(self) -> str:
        return self.server.describe(self._job)


class Peer(Run):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._processes: list[subprocess.Popen[bytes]] = []

    def launch(self, *command: object, **env: str) -> subprocess.Popen[bytes]:
        with (self.folder / "output").open("a") as output:
            process = subprocess.Popen(
                list(map(str, command)),
                env={**clean_env(), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **env},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._processes.append(process)
        return process

    def stop(self) -> None:
        for process in self._processes:
            if process.poll() is None:
                # Stopped first, so that none starts another in the meantime.
                signal_all(family(process.pid), signal.SIGSTOP)
                signal_all(members := family(process.pid), signal.SIGKILL)
                process.wait()
                until(lambda members=members: not any(alive(member.pid) for member in members))

    def processes(self) -> list[psutil.Process]:
        return [member for process in self._processes for member in family(process.pid)]

    def ended(self) -> bool:
        return any(process.poll() is not None for process in self._processes)

    def output(self) -> str:
        return (self.folder / "output").read_text(errors="replace")


class Torchrun(Peer):
    def start(self) -> None:
        self.launch(
            *(sys.executable, "-m", "torch.distributed.run", "--standalone"),
            *("--local-addr=127.0.0.1", f"--nproc-per-node={self.plan.workers}"),
            *("--max-restarts=20", "--monitor-interval=0.05", SCRIPTS / "with_ddp.py", self.folder),
            # In a store that outlasts them, restarted ranks can read their forerunners' addresses.
            TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
        )


class RayTrain(Peer):
    def start(self) -> None:
        script, env = SCRIPTS / "with_ray_train.py", loopback_env(self.folder)
        self.launch(python_of("ray-train"), script, self.folder, **env, PYTHONPATH=str(SCRIPTS))


class Torchft(Peer):
    def start(self) -> None:
        self._python, self._lighthouse = python_of("torchft"), f"127.0.0.1:{free_port()}"
        self._replicas: list[subprocess.Popen[bytes]] = []
        self.launch(
            *(self._python.with_name("torchft_lighthouse"), f"--bind={self._lighthouse}"),
            *("--min_replicas=1", "--heartbeat_timeout_ms=500"),
            *("--quorum_tick_ms=10", "--join_timeout_ms=100"),
            RUST_LOG="warn",
        )
        self.resize(self.plan.workers)

    def resize(self, workers: int) -> None:
        while len(self._replicas) < workers:
            self._replicas.append(self._replica(len(self._replicas)))
        while len(self._replicas) > workers:
            self._replicas.pop().terminate()

    def tend(self) -> None:
        for number, replica in enumerate(self._replicas):
            if replica.poll() == -signal.SIGKILL:
                self._replicas[number] = self._replica(number)

    def ended(self) -> bool:
        return any(replica.poll() not in (None, -signal.SIGKILL) for replica in self._replicas)

    def _replica(self, number: int) -> subprocess.Popen[bytes]:
        command = self._python, SCRIPTS / "with_torchft.py", self.folder, number
        return self.launch(*command, TORCHFT_LIGHTHOUSE=f"http://{self._lighthouse}")


SYSTEMS: dict[str, tuple[type[Run], dict[str, bool]]] = {
    "surefoot": (Surefoot, {}),
    "surefoot-exact": (Surefoot, {"exact": True}),
    "surefoot-one-batch": (Surefoot, {"one_batch": True}),
    "surefoot-exact-one-batch": (Surefoot, {"one_batch": True, "exact": True}),
    "torchrun": (Torchrun, {}),  # DDP with the same micro-batches
    "ddp-one-batch": (Torchrun, {"one_batch": True}),
    "no-communication": (Torchrun, {"communicate": False}),
    "memory-copy": (Torchrun, {"only_copy": True}),
    "ray-train": (RayTrain, {}),
    "torchft": (Torchft, {}),
}


@contextmanager
def running(system: str, plan: Plan, server: Server | None) -> Iterator[Run]:
    """Without a `server`, Surefoot starts one for this run."""
    kind, changes = SYSTEMS[system]
    plan = replace(plan, **changes)
    if kind is Surefoot:
        with nullcontext(server) if server else serving(plan) as own, Surefoot(plan, own) as run:
            yield run
    else:
        with frozen(server) if server else nullcontext(), kind(plan) as run:
            yield run
