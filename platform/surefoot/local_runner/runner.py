"""Drives one job's supervisor in the controller's place, with changes at chosen steps."""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol, Self

from surefoot.local_runner.fleet import Prepare, ProcessFleet
from surefoot.protocol.reports import Launch, Orders, Record, Report, Stop, WorkerInfo
from surefoot.supervision.supervisor import TICK, Supervisor

FINAL = ("stopped", "succeeded", "failed")


class Attempt(Protocol):
    node: str

    def sync(self, orders: Orders) -> Report:
        """May wait a moment for something to happen."""

    def close(self) -> None: ...


class LocalAttempt:
    node = "local"
    fleet_class = ProcessFleet

    def __init__(
        self, launch: Launch, verifying: bool = False, prepare: Prepare | None = None
    ) -> None:
        self._fleet = self.fleet_class(launch, verifying, prepare)
        self.supervisor = Supervisor(launch, self._fleet)

    def sync(self, orders: Orders) -> Report:
        self._fleet.serve(self.supervisor, TICK / 5)
        return self.supervisor.sync(orders)

    def close(self) -> None:
        self._fleet.close()
        self.supervisor.close()


class LocalRunner:
    """Nothing moves except inside `until`. It can stop only at the launch's breakpoints."""

    def __init__(
        self,
        launch: Launch,
        workers: int,
        begin: Callable[[Launch], Attempt] = LocalAttempt,
        patience: float | None = None,
    ) -> None:
        self.launch = launch
        self.records: list[Record] = []
        self.report = Report("starting", "")
        self.attempt = begin(launch)
        self.orders = Orders({self.attempt.node: workers})
        self._begin = begin
        self._patience = patience

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.attempt.close()

    def until(self, condition: Callable[[Report], object]) -> Report:
        """Run until the condition holds or the attempt is over."""
        started = time.monotonic()
        while True:
            self.report = report = self.attempt.sync(self.orders)
            self.records += report.records
            self.orders = replace(self.orders, acked=self.orders.acked + len(report.records))
            if report.phase in FINAL or condition(report):
                return report
            if not all(worker.pid for worker in report.workers):
                # The supervisor has its own limit for that. A node's first worker must wait for
                # torch to load, which takes minutes on a very busy machine.
                started = time.monotonic()
            if self._patience is not None and time.monotonic() - started > self._patience:
                raise TimeoutError(f"Still waiting at step {report.step}: {report.reason}")

    def run_to(self, step: int, unless: Callable[[Report], bool] = lambda _: False) -> Report:
        self.orders = replace(self.orders, released=step - 1)

        def there(report: Report) -> bool:
            return report.breakpoint == step and all(worker.pid for worker in report.workers)

        return self.until(lambda report: there(report) or unless(report))

    def finish(self) -> Report:
        self.orders = replace(self.orders, released=max(self.launch.breakpoints, default=0))
        return self.until(lambda report: False)

    def resize(self, workers: int) -> None:
        """At a breakpoint, this takes effect before the next step."""
        self.orders = replace(self.orders, nodes={self.attempt.node: workers})

    def kill(self, *workers: WorkerInfo) -> None:
        for worker in workers:
            assert worker.pid is not None
            os.kill(worker.pid, signal.SIGKILL)
        names = {worker.id for worker in workers}
        self.until(lambda report: not names & {worker.id for worker in report.workers})

    def stop(self, how: Stop = "checkpoint") -> Report:
        self.orders = replace(self.orders, stop=how)
        return self.until(lambda report: False)

    def resume(self, workers: int) -> None:
        """Begin the next attempt, from the newest checkpoint."""
        self.attempt.close()
        step = self.launch.step if self.report.step is None else self.report.step
        self.launch = replace(self.launch, attempt=self.launch.attempt + 1, step=step)
        self.attempt = self._begin(self.launch)
        self.orders = Orders({self.attempt.node: workers}, released=self.orders.released)
