"""The servers that hold an asynchronous job's centre, and which of them hold which tensors. Pure.

While they change, no push is accepted. New holders copy from old ones at one version, and a new
layout then fences out whatever was staged on the old.
"""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from surefoot import placement
from surefoot.protocol import centre as c
from surefoot.protocol import messages as m
from surefoot.supervision.actions import Kill, Send, Start
from surefoot.supervision.roster import Roster

_COPIES = 2
_TIME_TO_START, _LONGEST_BACKOFF, _FORGIVEN_AFTER = 300.0, 300.0, 600.0  # seconds


@dataclass(eq=False)
class Server:
    name: str
    node: str
    heard: float
    pid: int = 0
    address: tuple[str, int] | None = None
    leaving: bool = False


class Servers:
    def __init__(self, roster: Roster) -> None:
        self.all: dict[str, Server] = {}
        self.layout: c.Layout | None = None  # None while it changes
        self.lost = ""  # why the tensors are no longer all held, if so
        self._roster = roster
        self._names, self._layouts = count(1), count(1)
        self._token = secrets.token_bytes(c.TOKEN_BYTES)
        self._sizes: dict[str, int] = {}
        self._holders: dict[str, list[str]] = {}  # that have the values. Empty until they are sent.
        self._next: c.Layout | None = None
        self._awaited: set[str] = set()
        self._failures: dict[str, tuple[int, float]] = {}  # by node: how many, and when last

    def begin(self, sizes: dict[str, int]) -> None:
        """For a new loop's tensors. With none, the servers hold nothing that counts."""
        self._sizes, self._holders, self.lost = sizes, {}, ""
        self.layout = self._next = None

    def filled(self) -> None:
        assert self.layout is not None
        self._holders = self.layout.holders

    def send_all(self, message: m.Message) -> None:
        for server in self._serving():
            self.send(server.name, message)

    def send(self, name: str, message: m.Message) -> None:
        self._roster.actions.append(Send(name, message))

    def _serving(self) -> list[Server]:
        return [server for server in self.all.values() if server.address]

    def hear(self, now: float, server: Server, message: m.Message) -> None:
        server.heard = now
        match message:
            case m.Hello():
                server.pid = message.pid
            case c.Serving():
                server.address, self.layout, self._next = message.address, None, None
                text = (
                    f"{_title(server)} started on node {server.node[:12]}, as process {server.pid}."
                )
                self._emit("centre_started", text, server, pid=server.pid)
            case c.Configured() if self._next and message.number == self._next.number:
                self._awaited.discard(server.name)
                if not message.whole and not self.is_last_holder(server):
                    self.lose(now, server, "it could not copy from the other servers.")
                elif not message.whole:
                    self._next = None
            case m.Failed():
                self.lose(now, server, message.summary)

    def is_last_holder(self, server: Server) -> bool:
        living = ([it for it in holders if it in self.all] for holders in self._holders.values())
        return [server.name] in living

    def lose(self, now: float, server: Server, why: str) -> None:
        if self.is_last_holder(server):
            self.lost = f"Every copy of a part of the centre was lost, the last with {server.name}."
        failures, at = self._failures.get(server.node, (0, now))
        self._failures[server.node] = 1 + failures * (now - at < _FORGIVEN_AFTER), now
        self._emit(
            "centre_lost", f"{_title(server)} on node {server.node[:12]} was lost: {why}", server
        )
        self._remove(server)
        if server.address:
            self.layout = self._next = None

    def _remove(self, server: Server) -> None:
        del self.all[server.name]
        self._roster.actions.append(Kill(server.name))

    def end(self) -> None:
        for server in list(self.all.values()):
            self._remove(server)

    def _emit(self, kind: str, text: str, server: Server, **data: object) -> None:
        self._roster.emit(kind, text, None, server=server.name, node=server.node, **data)

    def enforce_deadlines(self, now: float, members_heard: float, limit: float) -> None:
        """Silence counts only while workers are heard, or a cut-off head would lose them all."""
        for server in list(self.all.values()):
            if members_heard - server.heard >= (limit if server.address else _TIME_TO_START):
                self.lose(now, server, f"it sent no heartbeat for {now - server.heard:.0f} s.")

    def match(self, now: float, nodes: Sequence[str]) -> None:
        """One on each of these nodes, and at least two."""
        kept = {server.node for server in self.all.values()}
        usable = [node for node in nodes if node in kept or now >= self._usable_from(node)]
        wanted = sorted(usable, key=lambda node: node not in kept)[: c.MOST_SERVERS]
        wanted *= _COPIES if len(wanted) == 1 else 1
        if not wanted:
            return
        spare = []
        for server in self.all.values():
            if server.node in wanted and not server.leaving:
                wanted.remove(server.node)
            else:
                spare.append(server)
        for node in (it for it in wanted if now >= self._usable_from(it)):
            name = f"{c.PREFIX}{next(self._names)}"
            self.all[name] = Server(name, node, now)
            self._roster.actions.append(Start(name, node))
        staying = [it for it in self._serving() if it not in spare]
        for server in (it for it in spare if not it.leaving):
            if not server.address:
                self._remove(server)
            elif len(staying) >= _COPIES:
                server.leaving, self.layout, self._next = True, None, None

    def _usable_from(self, node: str) -> float:
        failures, at = self._failures.get(node, (0, -math.inf))
        return at + min(2 ** min(failures, 10) - 2, _LONGEST_BACKOFF)

    def arrange(self, version: int) -> c.Layout | None:
        """Returns a new layout as it takes effect."""
        if self.layout is not None or self.lost or not self._serving():
            return None
        if self._next is None:
            self._configure(version)
        if self._awaited or self._next is None:
            return None
        self.layout = layout = self._next
        self._holders = self._holders and layout.holders
        self.send_all(layout)
        for server in [
            it for it in self.all.values() if it.leaving and it.name not in layout.addresses
        ]:
            self._emit("centre_left", f"{_title(server)} left node {server.node[:12]}.", server)
            self._remove(server)
        return layout

    def _configure(self, version: int) -> None:
        serving, names = {it.name: it for it in self._serving()}, list(self._sizes)
        sizes = dict(enumerate(self._sizes.values()))
        before = {
            n: [it for it in self._holders.get(name, ()) if it in serving]
            for n, name in enumerate(names)
        }
        members = [
            placement.Member(it.name, it.node, leaving=it.leaving) for it in serving.values()
        ]
        placed = placement.place(sizes, before, members, _COPIES)
        first = placement.senders(sizes, placed)
        holders = {
            names[n]: sorted(it, key=lambda name: name != first[n]) for n, it in placed.items()
        }
        staying = [it for it in serving.values() if not it.leaving] or list(serving.values())
        addresses = {it.name: it.address for it in staying if it.address}
        self._next = c.Layout(next(self._layouts), holders, addresses, self._token)
        self._awaited = set(serving)
        for name in serving:
            sources: dict[tuple[str, int], list[str]] = {}
            for number, theirs in placed.items():
                if name in theirs and before[number] and name not in before[number]:
                    address = serving[before[number][0]].address
                    assert address is not None
                    sources.setdefault(address, []).append(names[number])
            self.send(
                name,
                c.Configure(self._next.number, version, not self._holders, sources, self._token),
            )


def _title(server: Server) -> str:
    return f"The centre's server {server.name}"
