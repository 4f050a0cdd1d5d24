"""The worker as a Ray actor: one per GPU, or per share of CPUs."""

import math
import time
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import ActorUnavailableError, GetTimeoutError, RayError

from surefoot.protocol import messages as m
from surefoot.protocol.reports import LEASE, Launch
from surefoot.workers import process
from surefoot.workers.main import run_worker
from surefoot.workers.worker import Host

if TYPE_CHECKING:
    from surefoot.training.comm.transport import Transport

_WAIT, _RETRY = 10.0, 0.2  # seconds


class _RayWire:
    """Calls are numbered, so one that is made again after a network fault counts once."""

    def __init__(self, supervisor: Any, worker: str) -> None:
        self._supervisor = supervisor
        self._worker = worker
        self._sent = 0
        self._received = 0

    def send(self, messages: list[m.Message]) -> None:
        self._sent += 1
        self._call(self._supervisor.post, self._sent, messages, patience=LEASE + _WAIT)

    def receive(self) -> list[m.Message]:
        messages = self._call(self._supervisor.poll, self._received)
        self._received += len(messages)
        return messages

    def _call(self, method: Any, *arguments: Any, patience: float = math.inf) -> Any:
        """`patience` is counted in waits, so that a pause of this process uses none of it."""
        call = method.remote(self._worker, *arguments)
        while patience > 0:
            try:
                return ray.get(call, timeout=_WAIT)
            except GetTimeoutError:
                patience -= _WAIT
            except ActorUnavailableError:
                time.sleep(_RETRY)
                call, patience = method.remote(self._worker, *arguments), patience - _RETRY
            except RayError:
                break
        return process.end()


def _new_transport(name: str, rank: int, size: int) -> "Transport":
    from surefoot_actors.collective import new_transport  # it loads torch

    return new_transport(name, rank, size)


@ray.remote(max_restarts=0, enable_task_events=False)  # type: ignore[call-overload]
class WorkerActor:
    def run(self, launch: Launch, name: str, supervisor: Any) -> None:
        """Never returns. Being the actor's only task, the script gets the main thread."""
        gpus = ",".join(map(str, ray.get_gpu_ids())) or None
        host = Host(
            _RayWire(supervisor, name), ray.util.get_node_ip_address(), gpus, _new_transport
        )
        run_worker(launch, name, host)
