"""One job with each worker on a host of its own. The supervisor is on the head.

Processes are forked in place of Ray's actors, so that a job starts in a second. All their messages
and tensors cross the hosts' links.
"""

import os
import socket
import tempfile
import time
import zipfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.asynchronous.work import MODELS, loss
from surefoot.checkpoints import catalog
from surefoot.jobs.spec import JobSpec
from surefoot.local_runner.fleet import Prepare, ProcessFleet
from surefoot.local_runner.runner import LocalAttempt, LocalRunner
from surefoot.protocol.reports import Launch
from surefoot.storage import Storage
from surefoot.training.asynchronous.store import Store
from surefoot.training.strategies.periodic import Periodic
from surefoot_harness.hosts import Host

_PUSHES_BETWEEN_LOOKS = {"async_sgd": 4, "downpour": 4, "async_easgd": 4}


@dataclass(frozen=True)
class Outcome:
    loss: float  # on the test data: the last that was seen
    seconds: float  # from the first step until then
    steps: int  # of the whole batch
    busy: float  # the least busy worker's share of that time in steps
    step_seconds: float  # over the second half


def _prepare(host: Host, slowness: float, folder: str) -> None:
    """Whoever holds the centre saves it as it changes, so that looking costs the job no meeting."""
    host.enter()
    os.environ["SLOWNESS"] = str(slowness)
    apply, average, syncs = Store.apply, Periodic._average, []

    def save(version: int, tensors: dict[str, torch.Tensor]) -> None:
        torch.save((time.monotonic(), tensors), path := Path(folder, f"{version}-{os.getpid()}"))
        path.rename(path.with_suffix(".centre"))

    def apply_and_save(store: Store, worker: str, pushed: Any, version: int, *more: int) -> None:
        apply(store, worker, pushed, version, *more)
        if version % _PUSHES_BETWEEN_LOOKS.get(store._sync.method, 2) == 0:
            save(version, {name: it["values"] for name, it in store.contents.items()})

    def average_and_save(strategy: Periodic, replica: Any) -> None:
        average(strategy, replica)
        if not strategy.group.rank:
            syncs.append(None)
            save(len(syncs), strategy._centre)

    Store.apply, Periodic._average = apply_and_save, average_and_save


def _connect(head: Host, host: Host) -> list[Connection]:
    with socket.create_server((head.address, 0)) as listener, ThreadPoolExecutor(1) as thread:
        thread.submit(host.enter)
        theirs = thread.submit(socket.create_connection, listener.getsockname()).result()
        ends = listener.accept()[0], theirs
    for end in ends:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return [Connection(end.detach()) for end in ends]


def train(head: Host, slowness: dict[Host, float], test: Any, goal: float, **spec: Any) -> Outcome:
    """Until the centre's test loss is at the goal, or the script's end."""
    torch.set_num_threads(1)
    hosts, model = {host.name: host for host in slowness}, MODELS[spec["params"]["model"]][0]()
    spec |= {"entrypoint": "train.py", "workers": len(hosts), "resources": {"cpu": 1, "gpu": 0}}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:

        class Fleet(ProcessFleet):
            def connect(self, node: str) -> tuple[Connection, Connection, str, Prepare]:
                host = hosts[node]
                prepare = partial(_prepare, host, slowness[host], folder)
                return *_connect(head, host), host.address, prepare

        class Attempt(LocalAttempt):
            fleet_class = Fleet

        def score(weights: dict[str, torch.Tensor]) -> float:
            model.load_state_dict({n.removeprefix("model."): it for n, it in weights.items()})
            with torch.no_grad():
                return loss(model, test).item()

        def watch() -> tuple[float, float] | None:
            versions = defaultdict[int, dict[str, torch.Tensor]](dict)
            while not ended:
                for path in sorted(Path(folder).glob("*.centre"), key=os.path.getmtime):
                    at, tensors = torch.load(path)
                    path.unlink()
                    versions[number := int(path.name.partition("-")[0])] |= tensors
                    whole = len(versions[number]) == len(model.state_dict())
                    if whole and goal and (value := score(versions.pop(number))) <= goal:
                        return value, at
                time.sleep(0.2)
            return None

        job, ended = Storage(folder).job("job"), False
        with job.create(catalog.CODE) as file, zipfile.ZipFile(file, "w") as code:
            for name in ("train.py", "work.py"):
                code.write(Path(__file__).with_name(name), name)
        env = {"SHARED_FOLDER": folder, "SUREFOOT_SHARED_MEMORY": "0"}
        launch = Launch("job", 1, JobSpec.model_validate(spec), folder, f"{folder}/cache", {}, env)
        watching = thread.submit(watch)
        try:
            with LocalRunner(launch, len(hosts), Attempt) as runner:
                runner.orders = replace(runner.orders, nodes=dict.fromkeys(hosts, 1))
                report = runner.until(lambda _: watching.done())
        finally:
            ended = True
        if report.phase == "failed":
            raise RuntimeError(report.error or report.reason)
        logs = [
            [tuple(map(float, line.split())) for line in path.read_text().splitlines()]
            for path in Path(folder).glob("busy-*")
        ]
        began, last = min(log[0][0] for log in logs), max(log[-1][1] for log in logs)
        value, at = watching.result() or (score(torch.load(Path(folder, "final.pt"))), last)
    counts = [sum(end <= at for _, end in log) for log in logs]
    busy = min(sum(b - a for a, b in log) / (log[-1][1] - began) for log in logs)
    half = logs[0][len(logs[0]) // 2 :]
    steps = sum(counts) // len(logs) if launch.spec.sync.asynchronous else max(counts)
    return Outcome(value, at - began, steps, busy, (half[-1][1] - half[0][0]) / len(half))
