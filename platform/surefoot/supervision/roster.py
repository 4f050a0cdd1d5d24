"""A job's worker processes: which exist, where, and which are too many. Pure."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import Enum
from itertools import count

from surefoot.protocol import messages as m
from surefoot.protocol.reports import Orders, WorkerInfo, WorkerState
from surefoot.supervision.actions import JOBS_FAULT, Action, Cause, Emit, Kill, Send, Start

_KILL_GRACE = 5.0  # seconds to wait for news of a death, which a lost node never sends
_AVOID_FOR, _AVOID_AT_MOST = 30.0, 1800.0
_FAILURE_MEMORY = 3600.0
_CRASHES_TO_AVOID, _CRASH_MEMORY = 3, 600.0
_ONE_INCIDENT = 2.0  # losses on a node within this many seconds have one cause
_TIME_TO_MOVE = 2.0  # for the scheduler to hear of an avoided node, before it is used again
_LONGEST_BACKOFF = 600.0
LOGICAL_GPUS = "The job's GPUs are logical, with no device behind them, so it runs on the CPU."


class Status(Enum):
    STARTING = "starting"
    READY = "ready"
    MEMBER = "member"
    LEAVING = "leaving"
    KILLED = "killed"


_PRESENT = (Status.STARTING, Status.READY, Status.MEMBER)


@dataclass(eq=False)
class WorkerRecord:
    id: str
    node: str
    started: float = 0.0
    status: Status = Status.STARTING
    hello: m.Hello | None = None
    beat: m.Beat = field(default_factory=m.Beat)
    heard: float = 0.0
    progressed: float = 0.0  # when its beats last showed progress
    stack_changed: float = -math.inf  # when its stack last changed
    reported_stuck: bool = False  # in this stall
    admitted: bool = False
    noticed: bool = False  # it has asked to leave
    deadline: float = 0.0  # for its exit
    holding: m.Holding | None = None  # in a sharded job
    exit_code: int | None = None  # that its script has given to `os._exit`

    @property
    def present(self) -> bool:
        return self.status in _PRESENT

    @property
    def place(self) -> str:
        """Its node, by name and id."""
        host = self.hello.host if self.hello else ""
        return f"{host} ({self.node[:12]})" if host else self.node[:12]


@dataclass
class _Node:
    failures: list[float] = field(default_factory=list)
    avoided: int = 0  # times, since it last went `_FAILURE_MEMORY` without a failure
    avoid_until: float = 0.0
    failed_starts: int = 0  # in a row
    failed_start_at: float = -math.inf
    start_after: float = 0.0


class Roster:
    def __init__(self, attempt: int) -> None:
        self.workers: dict[str, WorkerRecord] = {}  # oldest first
        self.orders = Orders({})
        self.actions: list[Action] = []
        self.logical_gpus = False  # some worker has had one
        self._suffix = "" if attempt == 1 else f".{attempt}"
        self._numbers = count(1)
        self._nodes: defaultdict[str, _Node] = defaultdict(_Node)

    @property
    def wanted(self) -> int:
        return sum(self.orders.nodes.values())

    def having(self, *statuses: Status) -> list[WorkerRecord]:
        return [worker for worker in self.workers.values() if worker.status in statuses]

    def present(self) -> list[WorkerRecord]:
        return self.having(*_PRESENT)

    def order(self, orders: Orders) -> None:
        for node in sorted(orders.draining - self.orders.draining):
            if here := [worker.id for worker in self.present() if worker.node == node]:
                message = f"Node {node[:12]} is draining, so {', '.join(here)} will leave."
                self.emit("drain", message, here[0], node=node)
        self.orders = orders

    def send(self, worker: WorkerRecord, message: m.Message) -> None:
        self.actions.append(Send(worker.id, message))

    def emit(self, kind: str, message: str, worker: str | None = None, **data: object) -> None:
        self.actions.append(Emit(kind, message, worker, data))

    def under_notice(self, worker: WorkerRecord) -> bool:
        return worker.noticed or worker.node in self.orders.draining

    def excess(self) -> list[WorkerRecord]:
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
            if now >= self._nodes[node].start_after and node not in self.orders.draining:
                for _ in range(wanted - held[node]):
                    worker = WorkerRecord(f"w{next(self._numbers)}{self._suffix}", node, now)
                    self.workers[worker.id] = worker
                    self.actions.append(Start(worker.id, node))

    def greet(self, now: float, worker: WorkerRecord, hello: m.Hello) -> None:
        worker.hello, worker.heard, worker.progressed = hello, now, now
        gpu = f", {'logical ' * hello.logical}GPU {hello.gpu}"
        where = f"node {worker.node[:12]}" + ("" if hello.gpu is None else gpu)
        message = f"Worker {worker.id} started on {where}, as process {hello.pid}."
        self.emit("worker_started", message, worker.id, node=worker.node)
        if hello.logical and not self.logical_gpus:
            self.logical_gpus = True
            self.emit("warning", LOGICAL_GPUS, worker.id, node=worker.node)

    def admit(self, worker: WorkerRecord) -> None:
        worker.admitted = True
        self._nodes[worker.node].failed_starts = 0
        self.emit("worker_joined", f"Worker {worker.id} joined.", worker.id, node=worker.node)

    def dismiss(self, now: float, worker: WorkerRecord, cause: str, grace: float) -> None:
        """Ask a worker to exit, and kill it if it has not after `grace`."""
        if worker.hello is None:
            self.kill(now, worker)
            return
        worker.status, worker.deadline = Status.LEAVING, now + grace
        self.send(worker, m.Leave())
        why = {
            "shrink": "the job shrank",
            "drain": "it was given notice",
            "restart": "the job is going back to a checkpoint",
            "stop": "the job stopped",
            "finished": "the job finished",
        }[cause]
        message = f"Worker {worker.id} left, as {why}."
        self._emit_exit("worker_left", message, worker, cause)

    def _emit_exit(self, kind: str, message: str, worker: WorkerRecord, cause: str) -> None:
        spent = worker.beat.seconds
        self.emit(kind, message, worker.id, node=worker.node, cause=cause, spent=spent)

    def kill(self, now: float, worker: WorkerRecord) -> None:
        worker.status, worker.deadline = Status.KILLED, now + _KILL_GRACE
        self.actions.append(Kill(worker.id))

    def lose(self, now: float, worker: WorkerRecord, cause: Cause, why: str) -> None:
        message = f"Worker {worker.id} on node {worker.node[:12]} was lost: {why}"
        self._emit_exit("worker_lost", message, worker, cause)
        self.kill(now, worker)
        node = self._nodes[worker.node]
        since = now - max(node.failures, default=-math.inf)
        if since >= _FAILURE_MEMORY:
            node.avoided = 0
        if since >= _ONE_INCIDENT:
            node.failures = [*(then for then in node.failures if now - then < _CRASH_MEMORY), now]
        if cause not in (*JOBS_FAULT, "storage") or len(node.failures) >= _CRASHES_TO_AVOID:
            self.avoid(now, worker.node)
        # Workers that started together and failed together count once.
        if (not worker.admitted or cause == "refused") and worker.started >= node.failed_start_at:
            backoff = min(2 ** min(node.failed_starts, 10) - 1, _LONGEST_BACKOFF)
            node.failed_starts, node.failed_start_at = node.failed_starts + 1, now
            node.start_after = max(node.start_after, now + backoff)

    def avoid(self, now: float, name: str, growing: bool = True) -> None:
        """Ask that new workers go elsewhere, for twice as long as the last time."""
        node = self._nodes[name]
        if not growing:
            node.avoided = 0
        if now >= node.avoid_until:
            node.avoided += 1
            node.start_after = max(node.start_after, now + _TIME_TO_MOVE)
        node.avoid_until = now + min(_AVOID_FOR * 2 ** min(node.avoided - 1, 10), _AVOID_AT_MOST)

    def sweep(self, now: float, silence: float) -> None:
        for worker in self.having(Status.LEAVING, Status.KILLED):
            if worker.status is Status.LEAVING:
                if now >= min(worker.deadline, worker.heard + silence):
                    self.kill(now, worker)
            elif now >= worker.deadline:
                del self.workers[worker.id]

    def avoided(self, now: float) -> frozenset[str]:
        return frozenset(name for name, node in self._nodes.items() if now < node.avoid_until)

    def describe(self, leader: str | None) -> tuple[WorkerInfo, ...]:
        leaving = {worker.id for worker in self.excess()}

        def state(worker: WorkerRecord) -> WorkerState:
            if worker.status is Status.LEAVING or worker.id in leaving:
                return "leaving"
            return "training" if worker.admitted else "starting"

        # Each has compared itself with the others at another moment, perhaps with one that is gone.
        speeds = (worker.beat.usage.get("speed", 0) for worker in self.present())
        fastest = max(speeds, default=0) or 1

        def usage(worker: WorkerRecord) -> dict[str, float]:
            own = worker.beat.usage
            if (holding := worker.holding) is not None and holding.placed:
                own = own | {
                    "shards": holding.shards,
                    "shard_bytes": holding.bytes,
                    "short_shards": holding.short,
                }
            return own | {"speed": min(1, own["speed"] / fastest)} if "speed" in own else own

        return tuple(
            WorkerInfo(
                id=worker.id,
                node=worker.node,
                state=state(worker),
                pid=worker.hello.pid if worker.hello else None,
                gpu=worker.hello.gpu if worker.hello else None,
                leader=worker.id == leader,
                seconds=worker.beat.seconds,
                usage=usage(worker),
            )
            for worker in self.workers.values()
            if worker.status is not Status.KILLED
        )
