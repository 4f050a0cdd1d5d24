"""A supervisor's workers, as Ray actors that it owns and that die with it."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from surefoot.protocol import centre
from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch
from surefoot.supervision.actions import Cause
from surefoot.workers.packages import Versions
from surefoot.workers.requirements import NotInstalled
from surefoot_actors.environment import Environments
from surefoot_actors.worker import WorkerActor

_POLL_SECONDS = 30.0
_RECENT, _NEXT_BEAT = 5.0, 1.0  # seconds


@dataclass
class _Handle:
    actor: Any = None  # until its packages are installed
    posted: int = 0  # the number of its last batch
    posted_at: float = 0.0
    mail: list[m.Message] = field(default_factory=list)  # from number `first` on
    first: int = 0
    arrived: asyncio.Event = field(default_factory=asyncio.Event)
    watcher: asyncio.Task[None] | None = None


class RayFleet:
    def __init__(
        self,
        launch: Launch,
        exited: Callable[[str, Cause, str], None],
        cannot_start: Callable[[str, NotInstalled], None],
        installed: Callable[[Versions], None],
    ) -> None:
        self._launch = launch
        self._exited = exited
        self._cannot_start = cannot_start
        self._environments = Environments(launch, installed)
        self._handles: dict[str, _Handle] = {}

    def start(self, worker: str, node: str) -> None:
        self._handles[worker] = handle = _Handle()
        handle.watcher = asyncio.ensure_future(self._watch(worker, node))

    async def _run(self, worker: str, node: str) -> None:
        spec, environment = self._launch.spec, await self._environments.on(node)
        trains = not worker.startswith(centre.PREFIX)  # a server shares its workers' CPUs
        self._handles[worker].actor = actor = WorkerActor.options(  # type: ignore[attr-defined]
            num_cpus=(spec.resources.cpu or 1) * trains,
            num_gpus=(spec.resources.gpu or 0) * trains,
            runtime_env=environment,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        ).remote()
        call = actor.run.remote(self._launch, worker, ray.get_runtime_context().current_actor)
        while True:
            try:
                await call
                return
            except exceptions.ActorUnavailableError:
                if await self._has_just_fallen_silent(self._handles[worker]):
                    raise
                # This queues behind `run`, and fails as that would.
                call = actor.__ray_ready__.remote()

    @staticmethod
    async def _has_just_fallen_silent(handle: _Handle) -> bool:
        """A connection that breaks at once means a death. After a long silence, it timed out."""
        posted, silence = handle.posted, time.monotonic() - handle.posted_at
        await asyncio.sleep(_NEXT_BEAT)
        return not posted or (silence < _RECENT and handle.posted == posted)

    def send(self, worker: str, message: m.Message) -> None:
        if handle := self._handles.get(worker):
            handle.mail.append(message)
            handle.arrived.set()

    def kill(self, worker: str) -> None:
        if (handle := self._handles.get(worker)) and handle.actor is None:
            assert handle.watcher is not None
            # Deferred, since a task that is cancelled before it begins would report no exit.
            asyncio.get_running_loop().call_soon(handle.watcher.cancel)
        elif handle:
            self.send(worker, m.Leave())  # in case its node is frozen and wakes up
            # `ray.kill` waits for the cluster's answer.
            asyncio.get_running_loop().run_in_executor(None, ray.kill, handle.actor)

    def is_new(self, worker: str, number: int) -> bool:
        handle = self._handles.get(worker)
        if handle is None:
            return True
        fresh, handle.posted = number > handle.posted, max(number, handle.posted)
        handle.posted_at = time.monotonic()
        return fresh

    async def mail(self, worker: str, received: int) -> list[m.Message]:
        handle = self._handles.get(worker)
        if handle is None:
            return [m.Leave()]
        del handle.mail[: received - handle.first]
        handle.first = received
        if not handle.mail:
            handle.arrived.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(handle.arrived.wait(), _POLL_SECONDS)
        return list(handle.mail)

    async def _watch(self, worker: str, node: str) -> None:
        cause: Cause = "refused"
        why = "its packages were not installed."
        try:
            with suppress(asyncio.CancelledError):
                await self._run(worker, node)
        except NotInstalled as error:
            self._cannot_start(worker, error)
        except exceptions.RayError as error:
            cause, why = _explain(error)
        self.kill(worker)  # it may only be out of reach
        del self._handles[worker]
        self._exited(worker, cause, why)


def _explain(error: exceptions.RayError) -> tuple[Cause, str]:
    text = str(error)
    if isinstance(error, exceptions.OutOfMemoryError) or "running low on memory" in text:
        return "memory", "its node ran out of memory, and Ray ended it."
    if isinstance(error, exceptions.RayTaskError):
        return "crashed", f"it could not start.\n{text}"
    if isinstance(error, exceptions.ActorDiedError) and "Worker exit type" in text:
        return "crashed", "its process died, as from a signal, a crash or a lack of memory."
    return "node", "its node is gone, or out of reach."
