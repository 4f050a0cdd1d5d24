"""A job's worker processes: which exist, where, and which are too many. Pure."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import Enum
from itertools import count

from surefoot.jobs.reports import Orders, WorkerInfo, WorkerState
from surefoot.supervision import messages as m
from surefoot.supervision.actions import Action, Cause, Kill, Send, Start, Tell

_KILL_GRACE = 5.0  # seconds to wait for word of a death, which a lost node never sends
_AVOID_FOR, _AVOID_AT_MOST = 30.0, 1800.0
_FAILURE_MEMORY = 600.0
_CRASHES_TO_AVOID = 3


class Status(Enum):
    STARTING = "starting"
    READY = "ready"
    MEMBER = "member"
    LEAVING = "leaving"
    KILLED = "killed"


_PRESENT = (Status.STARTING, Status.READY, Status.MEMBER)


@dataclass(eq=False)
class Worker:
    id: str
    node: str
    status: Status = Status.STARTING
    hello: m.Hello | None = None
    beat: m.Beat = field(default_factory=m.Beat)
    heard: float = 0.0
    ticked: float = 0.0  # when its beats last showed progress
    stirred: float = 0.0  # when its stack last changed
    named: bool = False  # as stuck, in this stall
    admitted: bool = False
    noticed: bool = False  # it has asked to leave
    deadline: float = 0.0  # for its exit

    @property
    def present(self) -> bool:
        return self.status in _PRESENT


class Roster:
    def __init__(self, attempt: int) -> None:
        self.workers: dict[str, Worker] = {}  # oldest first
        self.orders = Orders({})
        self.actions: list[Action] = []
        self._suffix = "" if attempt == 1 else f".{attempt}"
        self._numbers = count(1)
        self._failures: defaultdict[str, list[float]] = defaultdict(list)
        self._avoid_until: dict[str, float] = {}
        self._false_starts: Counter[str] = Counter()
        self._start_after: dict[str, float] = {}

    @property
    def wanted(self) -> int:
        return sum(self.orders.nodes.values())

    def having(self, *statuses: Status) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.status in statuses]

    def present(self) -> list[Worker]:
        return self.having(*_PRESENT)

    def order(self, orders: Orders) -> None:
        for node in sorted(orders.draining - self.orders.draining):
            if here := [worker.id for worker in self.present() if worker.node == node]:
                message = f"Node {node[:12]} is draining, so {', '.join(here)} will leave."
                self.tell("drain", message, here[0], node=node)
        self.orders = orders

    def send(self, worker: Worker, message: m.Message) -> None:
        self.actions.append(Send(worker.id, message))

    def tell(self, kind: str, message: str, worker: str | None = None, **data: object) -> None:
        self.actions.append(Tell(kind, message, worker, data))

    def under_notice(self, worker: Worker) -> bool:
        return worker.noticed or worker.node in self.orders.draining

    def excess(self) -> list[Worker]:
        """Those who should go. A node keeps its members before others, and then its oldest."""
        room, excess = Counter(self.orders.nodes), []
        for worker in sorted(self.present(), key=lambda w: w.status is not Status.MEMBER):
            if room[worker.node] > 0 and not self.under_notice(worker):
                room[worker.node] -= 1
            else:
                excess.append(worker)
        return excess

    def fill(self, now: float) -> None:
        """Start the workers that the orders still lack."""
        held = Counter(worker.node for worker in self.present() if not worker.noticed)
        for node, wanted in self.orders.nodes.items():
            if now >= self._start_after.get(node, 0) and node not in self.orders.draining:
                for _ in range(wanted - held[node]):
                    worker = Worker(f"w{next(self._numbers)}{self._suffix}", node)
                    self.workers[worker.id] = worker
                    self.actions.append(Start(worker.id, node))

    def greet(self, now: float, worker: Worker, hello: m.Hello) -> None:
        worker.hello, worker.heard, worker.ticked = hello, now, now
        where = f"node {worker.node[:12]}" + ("" if hello.gpu is None else f", GPU {hello.gpu}")
        message = f"Worker {worker.id} started on {where}, as process {hello.pid}."
        self.tell("worker_started", message, worker.id, node=worker.node)

    def admit(self, worker: Worker) -> None:
        worker.admitted = True
        self._false_starts.pop(worker.node, None)
        self.tell("worker_joined", f"Worker {worker.id} joined.", worker.id, node=worker.node)

    def dismiss(self, now: float, worker: Worker, cause: str, grace: float) -> None:
        """Ask a worker to exit, and kill it if it has not after `grace`."""
        if worker.hello is None:
            self.kill(now, worker)
            return
        worker.status, worker.deadline = Status.LEAVING, now + grace
        self.send(worker, m.Leave())
        why = {
            "shrink": "the job shrank",
            "drain": "it was given notice",
            "stop": "the job stopped",
            "finished": "the job finished",
        }[cause]
        message = f"Worker {worker.id} left, as {why}."
        self.tell("worker_left", message, worker.id, node=worker.node, cause=cause)

    def kill(self, now: float, worker: Worker) -> None:
        worker.status, worker.deadline = Status.KILLED, now + _KILL_GRACE
        self.actions.append(Kill(worker.id))

    def lose(self, now: float, worker: Worker, cause: Cause, why: str) -> None:
        message = f"Worker {worker.id} on node {worker.node[:12]} was lost: {why}"
        self.tell("worker_lost", message, worker.id, node=worker.node, cause=cause)
        self.kill(now, worker)
        node = worker.node
        recent = [then for then in self._failures[node] if now - then < _FAILURE_MEMORY]
        self._failures[node] = [*recent, now]
        if cause not in ("crashed", "memory", "stuck") or len(recent) + 1 >= _CRASHES_TO_AVOID:
            self._avoid_until[node] = now + min(
                _AVOID_FOR * 2 ** min(len(recent), 9), _AVOID_AT_MOST
            )
        if not worker.admitted or cause == "refused":
            self._false_starts[node] += 1
            self._start_after[node] = now + 2 ** min(self._false_starts[node] - 1, 8) - 1

    def sweep(self, now: float) -> None:
        for worker in self.having(Status.LEAVING, Status.KILLED):
            if now >= worker.deadline and worker.status is Status.LEAVING:
                self.kill(now, worker)
            elif now >= worker.deadline:
                del self.workers[worker.id]

    def avoided(self, now: float) -> frozenset[str]:
        return frozenset(node for node, until in self._avoid_until.items() if now < until)

    def describe(self, leader: str | None) -> tuple[WorkerInfo, ...]:
        leaving = {worker.id for worker in self.excess()}

        def state(worker: Worker) -> WorkerState:
            if worker.status is Status.LEAVING or worker.id in leaving:
                return "leaving"
            return "training" if worker.admitted else "starting"

        return tuple(
            WorkerInfo(
                id=worker.id,
                node=worker.node,
                state=state(worker),
                pid=worker.hello.pid if worker.hello else None,
                gpu=worker.hello.gpu if worker.hello else None,
                leader=worker.id == leader,
                seconds=worker.beat.seconds,
                usage=worker.beat.usage,
            )
            for worker in self.workers.values()
            if worker.status is not Status.KILLED
        )
