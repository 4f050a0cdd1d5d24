"""A job's supervisor as a Ray actor. It only carries messages, all on one event loop."""

import asyncio
import os
import traceback

import ray

from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch, Orders, Report
from surefoot.supervision.supervisor import Supervisor
from surefoot.workers.packages import Versions
from surefoot.workers.requirements import NotInstalled
from surefoot_actors.fleet import RayFleet


# Each worker keeps a call to `poll` open.
@ray.remote(num_cpus=0, max_concurrency=250_000, enable_task_events=False)  # type: ignore[call-overload]
class SupervisorActor:
    async def __init__(self, launch: Launch) -> None:  # type: ignore[misc]
        self._fleet = RayFleet(
            launch, lambda *exit: self._core.exited(*exit), self._cannot_start, self._installed
        )
        self._core: Supervisor = Supervisor(launch, self._fleet)
        self._ticker = asyncio.ensure_future(self._keep_ticking())

    async def sync(self, orders: Orders) -> Report:
        return self._core.sync(orders)

    async def post(self, worker: str, number: int, messages: list[m.Message]) -> None:
        if self._fleet.is_new(worker, number):
            self._core.hear(worker, messages)

    async def poll(self, worker: str, received: int) -> list[m.Message]:
        return await self._fleet.mail(worker, received)

    def _cannot_start(self, worker: str, error: NotInstalled) -> None:
        self._core.hear(worker, [m.Failed(error.summary, error.output, joining=True)])

    def _installed(self, versions: Versions) -> None:
        listed = ", ".join(f"{name} {version}" for name, version in versions.items())
        text = f"Every worker gets these packages: {listed}."
        self._core.machine.roster.emit("packages", text, versions=versions)

    async def _keep_ticking(self) -> None:
        try:
            while True:
                await asyncio.sleep(self._core.tick_every)
                self._core.tick()
        except Exception:
            # With no deadlines the job could hang. The controller starts a new supervisor.
            traceback.print_exc()
            os._exit(1)
