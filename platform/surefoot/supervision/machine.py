"""What the supervisor's state machines share: messages and the time go in, actions come out."""

from abc import ABC, abstractmethod

from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch, Orders
from surefoot.supervision.actions import Action, Cause, Outcome
from surefoot.supervision.deadlines import Deadlines
from surefoot.supervision.failure_policy import FailurePolicy
from surefoot.supervision.roster import Roster, Status, WorkerRecord

ABRUPT_GRACE = 3.0  # seconds for a worker to hand in its last lines when nothing else is owed


class Machine(ABC):
    """Reads no clock and does no I/O. Call `advance` after any input, and a few times a second."""

    def __init__(self, launch: Launch) -> None:
        self.spec = launch.spec
        self.roster = Roster(launch.attempt)
        self.deadlines = Deadlines(self.spec)
        self.failures = FailurePolicy()
        self.members: list[WorkerRecord] = []  # the first leads
        self.outcome: Outcome | None = None
        self.breakpoint: int | None = None

    def order(self, orders: Orders) -> None:
        self.roster.order(orders)

    def knows(self, name: str) -> bool:
        """Or that process is to leave."""
        return name in self.roster.workers

    def hear(self, now: float, name: str, message: m.Message) -> None:
        worker = self.roster.workers.get(name)
        if worker is None:
            return
        worker.heard = now
        if not worker.present:
            return
        if isinstance(message, m.Hello):
            self.roster.greet(now, worker, message)
        elif isinstance(message, m.Beat):
            self.deadlines.observe(now, worker, message)
        elif isinstance(message, m.Exiting):
            worker.exit_code = message.code
        elif isinstance(message, m.Notice) and not self.roster.under_notice(worker):
            worker.noticed = True
            text = f"Worker {name} was sent SIGTERM, and will leave."
            self.roster.emit("drain", text, name, node=worker.node)
        self._hear(now, worker, message)

    def exited(self, now: float, name: str, cause: Cause, why: str) -> None:
        if (worker := self.roster.workers.get(name)) is not None:
            if worker.present:
                if worker.exit_code is not None:
                    cause, why = "crashed", f"its script called os._exit({worker.exit_code})."
                elif cause in ("crashed", "memory") and (
                    held := worker.beat.usage.get("memory_bytes")
                ):
                    why = f"{why} It last held {held / 2**30:.1f} GiB."
                self._lose(now, worker, "node" if self.roster.under_notice(worker) else cause, why)
            del self.roster.workers[name]

    def advance(self, now: float) -> list[Action]:
        if self.outcome is None:
            self._advance(now)
        self.roster.sweep(now, self.deadlines.heartbeat_limit)
        actions, self.roster.actions = self.roster.actions, []
        return actions

    def end(self, now: float, outcome: Outcome, grace: float = ABRUPT_GRACE) -> None:
        if self.outcome is None:
            self.outcome, self.members, self.breakpoint = outcome, [], None
            cause = "finished" if outcome.phase == "succeeded" else "stop"
            for worker in self.roster.present():
                own = grace if worker.status is Status.MEMBER else ABRUPT_GRACE
                drained = cause == "stop" and self.roster.under_notice(worker)
                self.roster.dismiss(now, worker, "drain" if drained else cause, own)

    @property
    @abstractmethod
    def reason(self) -> str:
        """What a job that has not ended is doing."""

    @abstractmethod
    def _hear(self, now: float, worker: WorkerRecord, message: m.Message) -> None: ...

    @abstractmethod
    def _lose(self, now: float, worker: WorkerRecord, cause: Cause, why: str) -> None: ...

    @abstractmethod
    def _advance(self, now: float) -> None: ...
