"""Nodes that cannot reach each other, and the checks that find out when they can again. Pure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from surefoot.protocol import messages as m
from surefoot.supervision.roster import Roster, WorkerRecord

_CHECK_EVERY = 5.0
_WAIT_FOR = 60.0  # seconds, after which a worker gives up its place, in case another node has one


@dataclass
class _Check:
    number: int
    worker: WorkerRecord
    peers: list[WorkerRecord]
    sent: float


@dataclass
class Partitions:
    """A worker on such a node starts and waits. It joins once it has reached the members."""

    roster: Roster
    timeout: float
    _apart: set[frozenset[str]] = field(default_factory=set)  # pairs of nodes
    _check: _Check | None = None
    _checked: dict[str, float] = field(default_factory=dict)  # by node, when it last failed one
    _numbers: "count[int]" = field(default_factory=lambda: count(-1, -1))  # unlike a generation's

    def note(
        self,
        dropped: Sequence[WorkerRecord],
        kept: Sequence[WorkerRecord],
        reached: Mapping[str, frozenset[str]],
    ) -> None:
        """After a check of all members' links. One that has not answered shows nothing."""
        for worker in (it for it in dropped if it.id in reached):
            for peer in (it for it in kept if it.id in reached):
                linked = peer.id in reached[worker.id] and worker.id in reached[peer.id]
                if not linked and (pair := _pair(worker, peer)) not in self._apart:
                    self._apart.add(pair)
                    text = (
                        f"{_between(worker, peer)} cannot reach each other. The job trains on "
                        f"{peer.place}, and tries the link again in the background."
                    )
                    self.roster.emit("partition", text, worker.id, nodes=sorted(pair))

    def may_join(
        self, ready: Sequence[WorkerRecord], members: Sequence[WorkerRecord]
    ) -> list[WorkerRecord]:
        if not self._apart:
            return list(ready)
        nodes, chosen = {member.node for member in members}, []
        for worker in ready:
            if not any(frozenset((worker.node, node)) in self._apart for node in nodes):
                chosen.append(worker)
                nodes.add(worker.node)
        return chosen

    def advance(
        self, now: float, ready: Sequence[WorkerRecord], members: Sequence[WorkerRecord]
    ) -> None:
        if self._check is not None and now - self._check.sent >= self.timeout:
            self._failed(now, self._check)
        if self._check is not None or not self._apart:
            return
        joining = self.may_join(ready, members)
        waiting = [it for it in ready if it not in joining]
        worker = min(waiting, key=lambda it: self._checked.get(it.node, -math.inf), default=None)
        if worker is None or now - self._checked.get(worker.node, -math.inf) < _CHECK_EVERY:
            return
        peers = {it.node: it for it in (*joining, *members) if _pair(worker, it) in self._apart}
        self._check = check = _Check(next(self._numbers), worker, list(peers.values()), now)
        self.roster.send(worker, m.CheckLinks(check.number, tuple(it.id for it in check.peers)))
        for peer in check.peers:
            self.roster.send(peer, m.CheckLinks(check.number, (worker.id,)))

    def hear(self, now: float, worker: WorkerRecord, answer: m.Reached) -> None:
        check = self._check
        if check is None or (answer.check, worker) != (check.number, check.worker):
            return
        for peer in (it for it in check.peers if it.id in answer.peers):
            self._apart.discard(pair := _pair(worker, peer))
            text = f"{_between(worker, peer)} reach each other again."
            self.roster.emit("partition_healed", text, worker.id, nodes=sorted(pair))
        if len(answer.peers) < len(check.peers):
            self._failed(now, check)
        self._check = None

    def _failed(self, now: float, check: _Check) -> None:
        self._check, self._checked[check.worker.node] = None, now
        if now - check.worker.started >= _WAIT_FOR:
            self.roster.avoid(now, check.worker.node, growing=False)


def _pair(one: WorkerRecord, other: WorkerRecord) -> frozenset[str]:
    return frozenset((one.node, other.node))


def _between(one: WorkerRecord, other: WorkerRecord) -> str:
    if one.node == other.node:
        return f"Workers on node {one.place}"
    return f"Nodes {one.place} and {other.place}"
