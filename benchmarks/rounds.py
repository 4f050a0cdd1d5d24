"""What a step and a regrouping cost one worker of a large job, besides its gradient's sum.

    python -m benchmarks.rounds [WORKERS ...]

The library, the group and the transport are the real ones. Only Gloo is stood in for: each peer
answers at once, with what this worker has sent. So a time is this worker's own, and each hop adds
one latency of the network. The model is tiny, and each worker has one micro-batch.
"""

import argparse
import os
import statistics
import threading
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch

import surefoot
from surefoot.jobs.spec import JobSpec
from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch
from surefoot.training.comm.transport import Pending, Transport
from surefoot.training.config import Config
from surefoot.training.progress import Progress
from surefoot.training.run import hosting
from surefoot.training.session import Session
from surefoot.workers.elastic.group import ElasticGroup
from surefoot.workers.elastic.network import Network
from surefoot.workers.supervisor_channel import SupervisorChannel

STEPS = 30


class Cost(NamedTuple):
    seconds: float
    hops: float
    received: float  # bytes


class Echo:
    """In Gloo's place."""

    def __init__(self) -> None:
        self.hops = self.received = 0

    def reading(self) -> Cost:
        return Cost(time.perf_counter(), self.hops, self.received)

    def recv(self, tensors: list[torch.Tensor], *_: int) -> "Echo":
        self._into = tensors[0]
        return self

    def send(self, tensors: list[torch.Tensor], *_: int) -> "Echo":
        self._into.copy_(tensors[0])
        self.hops, self.received = self.hops + 1, self.received + self._into.nbytes
        return self

    def wait(self, *_: object) -> None:
        pass

    def is_completed(self) -> bool:
        return True


class EchoTransport(Transport):
    def __init__(self, echo: Echo, size: int) -> None:
        super().__init__(0, size)
        self._gloo = echo

    def connect(self, *_: Any) -> None:
        pass

    def all_reduce(self, tensor: torch.Tensor) -> Pending:
        return Pending(self._gloo)


class Orders:
    """In the supervisor's place, it calls these members together."""

    def __init__(self, members: tuple[str, ...]) -> None:
        self._mail: list[m.Message] = [m.Regroup(1, members), m.Connect(1)]

    def send(self, messages: list[m.Message]) -> None:
        pass

    def receive(self) -> list[m.Message]:
        mail, self._mail = self._mail, []
        if not mail:
            threading.Event().wait()
        return mail


def between(before: Cost, after: Cost) -> Cost:
    return Cost(*(now - then for now, then in zip(after, before, strict=True)))


def measure(workers: int) -> tuple[Cost, Cost]:
    """A healthy step's cost, and a regrouping's."""
    spec, echo, progress = JobSpec(entrypoint="train.py"), Echo(), Progress()
    channel = SupervisorChannel(Orders(tuple(f"w{n}" for n in range(workers))), "w0", 3600)
    channel.start()
    network = Network(channel, lambda *_: EchoTransport(echo, workers), "", None, 60, False)
    group = ElasticGroup(progress, network, Launch("it", 1, spec, "", "", {}, {}, ()), True)
    before = echo.reading()
    group.change_members(lambda: None, lambda *_: None)
    regrouping, readings = between(before, echo.reading()), []
    places = {"device": torch.device("cpu"), "output_dir": Path(), "cache_dir": Path()}
    with hosting(
        Session(Config(job_id="it", **places, **Config.settings_in(spec)), group, progress)
    ):
        run, model = surefoot.init(), torch.nn.Linear(4, 1)
        run.track(model=model)
        data = torch.randn(workers * STEPS, 4)
        for step in run.steps(data, batch_size=workers, micro_batch_size=1, epochs=1):
            step.backward(lambda batch: model(batch).square().mean(), per_micro_batch=True)
            readings.append(echo.reading())
    steps = (between(*pair) for pair in pairwise(readings))
    return Cost(*map(statistics.median, zip(*steps, strict=True))), regrouping


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "workers", nargs="*", type=int, default=[8, 64, 256, 1024], help="5 or more"
    )
    os.environ["SUREFOOT_SHARED_MEMORY"] = "0"
    for workers in parser.parse_args().workers:
        for name, cost in zip(("step", "regrouping"), measure(workers), strict=True):
            print(
                f"{workers:>5} workers, a {name:<11}{1e3 * cost.seconds:7.1f} ms"
                f"{cost.hops:5.0f} hops{cost.received / 1e3:7.0f} kB"
            )


if __name__ == "__main__":
    main()
