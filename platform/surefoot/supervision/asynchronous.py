"""An asynchronous job's state machine: `Membership`, with a ledger and the centre's servers."""

import math

from surefoot.protocol import centre as c
from surefoot.protocol import messages as m
from surefoot.protocol.ledger import Lease, Ledger, Pushed
from surefoot.protocol.reports import Launch
from surefoot.supervision.actions import Cause, Outcome, Record
from surefoot.supervision.machine import ABRUPT_GRACE
from surefoot.supervision.membership import Membership
from surefoot.supervision.roster import WorkerRecord
from surefoot.supervision.servers import Servers

_TO_REPLY = 1.0  # seconds for a server's death to show, after a worker has failed to reach it


class AsynchronousMembership(Membership):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self.servers = Servers(self.roster)
        self._open: c.Open | None = None  # the request that began the present loop
        self._ledger: Ledger | None = None  # once the centre holds that loop's model
        self._filler: WorkerRecord | None = None
        self._waiting_asks: list[tuple[WorkerRecord, c.Ask]] = []
        self._meetings = 0
        self._on_their_way: set[WorkerRecord] = set()  # to the next meeting
        self._complaints: dict[tuple[WorkerRecord, c.Unreachable], float] = {}
        self._warned: set[WorkerRecord] = set()

    def hear(self, now: float, name: str, message: m.Message) -> None:
        if server := self.servers.all.get(name):
            self.servers.hear(now, server, message)
        else:
            super().hear(now, name, message)

    def knows(self, name: str) -> bool:
        return name in self.servers.all or super().knows(name)

    def exited(self, now: float, name: str, cause: Cause, why: str) -> None:
        if server := self.servers.all.get(name):
            self.servers.lose(now, server, why)
        else:
            super().exited(now, name, cause, why)

    def end(self, now: float, outcome: Outcome, grace: float = ABRUPT_GRACE) -> None:
        super().end(now, outcome, grace)
        self.servers.end()

    def _hear(self, now: float, worker: WorkerRecord, message: m.Message) -> None:
        if isinstance(message, c.Ask):
            self._waiting_asks.append((worker, message))
            self._answer_all()
        elif isinstance(message, c.Unreachable):
            self._complaints.setdefault((worker, message), now)
        else:
            super()._hear(now, worker, message)

    def _send_members(self, message: m.Message) -> None:
        super()._send_members(message)
        if isinstance(message, m.Park):
            self._call_a_meeting()
        elif isinstance(message, m.Regroup) and self.servers.layout is not None:
            super()._send_members(self.servers.layout)

    def _call_a_meeting(self) -> None:
        self._meetings += 1
        for member in self.members:
            if member not in self._on_their_way:
                self.roster.send(member, c.Meet(self._meetings))

    def _lose(self, now: float, worker: WorkerRecord, cause: Cause, why: str) -> None:
        if self._ledger is not None:
            self._ledger.release(worker.id)
            self.servers.send_all(c.Apply(f"{worker.id} ", 0, 0, 0))
        super()._lose(now, worker, cause, why)

    def _start_over(self, now: float) -> None:
        super()._start_over(now)
        self._open = self._ledger = self._filler = None
        self.servers.begin({})

    def _advance(self, now: float) -> None:
        super()._advance(now)
        if self.outcome is not None:
            return
        servers, orders = self.servers, self.roster.orders
        heard = max((member.heard for member in self.members), default=-math.inf)
        servers.enforce_deadlines(now, heard, self.deadlines.heartbeat_limit)
        self._judge_complaints(now)
        if servers.lost and self._ledger is not None and not self._ledger.standing.finished:
            self.roster.emit(
                "shards_lost", f"{servers.lost} The job goes back to its newest checkpoint."
            )
            self.failures.interrupt(now)
            self._holder_lost = "crashed", servers.lost
            self._lose_state(now)
        if self.outcome is not None:
            return
        nodes = [member.node for member in self.members] or list(orders.nodes)
        servers.match(
            now,
            [it for it in dict.fromkeys(nodes) if it in orders.nodes and it not in orders.draining],
        )
        if self._open is not None and (layout := servers.arrange(self._version)):
            super()._send_members(layout)
        self._answer_all()

    @property
    def _version(self) -> int:
        assert self._open is not None
        return (self._ledger or self._open).standing.version

    def _judge_complaints(self, now: float) -> None:
        """Of a server that lives. It goes if another has its tensors, and otherwise the worker."""
        for (worker, complaint), at in list(self._complaints.items()):
            layout, server = self.servers.layout, self.servers.all.get(complaint.server)
            if not (layout and server and layout.number == complaint.layout and worker.present):
                del self._complaints[worker, complaint]
            elif server.heard - at >= _TO_REPLY and self.servers.is_last_holder(server):
                self._lose(now, worker, "unreachable", f"it could not reach {server.name}.")
            elif server.heard - at >= _TO_REPLY:
                self.servers.lose(now, server, f"{worker.id} could not reach it.")

    def _answer_all(self) -> None:
        waiting, self._waiting_asks = self._waiting_asks, []
        for worker, ask in waiting:
            if worker.present:
                if (answer := self._answer(worker, ask.what)) is _LATER:
                    self._waiting_asks.append((worker, ask))
                else:
                    self.roster.send(worker, c.Answer(ask.number, answer))

    def _answer(self, worker: WorkerRecord, what: object) -> object:
        if isinstance(what, c.Open):
            return self._opening(worker, what)
        ledger, layout = self._ledger, self.servers.layout
        assert ledger is not None
        if isinstance(what, Lease):
            self._on_their_way.discard(worker)
            return ledger.lease(worker.id, what, [member.id for member in self.members])
        if isinstance(what, c.Release):
            ledger.shorten(what.length)
            ledger.release(worker.id, what.stop)
            self._on_their_way.add(worker)
            if what.urgent:
                self._call_a_meeting()
            return self._meetings
        if isinstance(what, c.Commit):
            return (
                self._commit(worker, ledger, what)
                if layout and layout.number == what.layout
                else None
            )
        assert isinstance(what, c.Look)
        if layout is None:
            return _LATER
        for server in layout.addresses if what.keep else ():
            self.servers.send(
                server, c.Keep([n for n, it in layout.holders.items() if it[0] == server])
            )
        if not what.keep:
            self._on_their_way.clear()  # all have arrived
        return ledger.standing, layout

    def _opening(self, worker: WorkerRecord, asked: c.Open) -> object:
        if self._open is None or asked.call > self._open.call:
            self._open, self._ledger, self._filler = asked, None, None
            self.servers.begin(asked.sizes)
        if self._ledger is not None:
            return None
        layout = self.servers.layout
        if layout is None or (self._filler not in (None, worker) and self._filler in self.members):
            return _LATER
        self._filler = worker
        if asked.filled != layout.number:
            return layout
        self.servers.filled()
        self._ledger = Ledger(asked.standing)
        return None

    def _commit(self, worker: WorkerRecord, ledger: Ledger, commit: c.Commit) -> Pushed:
        assert self._open is not None
        workers, limit = len(self.members), self.spec.sync.most_stale(len(self.members))
        pushed = ledger.push(worker.id, commit.push, limit)
        version = pushed.standing.version * (pushed.outcome == "accepted")
        self.servers.send_all(c.Apply(commit.name, version, pushed.staleness, workers))
        self.failures.reach(step := self._open.first_step + pushed.standing.steps)
        self.roster.actions.append(Record("sys/staleness", max(step - 1, 0), pushed.staleness))
        if pushed.outcome == "too stale" and worker not in self._warned:
            self._warned.add(worker)
            text = (
                f"A push of {worker.id} was {pushed.staleness} updates old, past sync.staleness of "
                f"{limit}. It was thrown away, and its steps are leased again."
            )
            self.roster.emit("warning", text, worker.id)
        return pushed


_LATER = object()
