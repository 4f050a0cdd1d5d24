"""The job's centre, from a worker: the supervisor keeps the ledger, and servers the tensors."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from typing import Any, TypeVar

from surefoot.protocol import centre as c
from surefoot.protocol import ledger
from surefoot.protocol.centre import Open
from surefoot.protocol.ledger import Lease, Leased, Push, Standing
from surefoot.training.asynchronous.store import Contents, Pulled, Pushed
from surefoot.training.progress import Progress
from surefoot.workers.centre.wire import Connection
from surefoot.workers.supervisor_channel import SupervisorChannel

T = TypeVar("T")


class _Outdated(Exception):
    """A server is gone, or has moved on. There will be a new layout."""


class CentreClient:
    def __init__(self, channel: SupervisorChannel, progress: Progress, timeout: float) -> None:
        """`timeout` is how long a server may be silent before the supervisor is told."""
        self._channel, self._progress, self._timeout = channel, progress, timeout
        self._numbers = count()
        self._asked: dict[int, Future[Any]] = {}
        self._connections: dict[tuple[int, str], Connection] = {}  # by layout and server
        self._connecting = threading.Lock()
        self._pushes = ThreadPoolExecutor(1, "ThreadPoolExecutor-pushes")
        self._calls = ThreadPoolExecutor(c.MOST_SERVERS, "ThreadPoolExecutor-centre")
        channel.handlers[c.Answer] = lambda it: self._asked.pop(it.number).set_result(it.value)
        channel.handlers[c.Layout] = self._leave_older_layouts

    @property
    def meetings(self) -> int:
        return getattr(self._channel.latest(c.Meet), "number", 0)

    def result(self, future: Future[T]) -> T:
        """The supervisor judges the servers, so this worker must not look stuck meanwhile."""
        if not future.done():
            with self._progress.doing("communication"):
                while not futures.wait([future], 0.2).done:
                    self._progress.tick()
        return future.result()

    def _ask(self, what: Any) -> Future[Any]:
        self._asked[number := next(self._numbers)] = answer = Future[Any]()
        self._channel.send(c.Ask(number, what))
        return answer

    def open(self, opening: Open, model: Callable[[], Contents]) -> None:
        filled = -1
        while layout := self.result(self._ask(replace(opening, filled=filled))):
            filled = self.result(self._pushes.submit(self._fill, layout, model()))

    def _fill(self, layout: c.Layout, contents: Contents) -> int:
        try:
            self._call(layout, "fill", 0, {s: [it] for s, it in _to_all(layout, contents).items()})
        except _Outdated:
            self._layout_after(layout.number)
            return -1
        return layout.number

    def lease(self, asked: Lease) -> Future[Leased]:
        return self._ask(asked)

    def release(self, length: int | None, urgent: bool, stop: bool) -> int:
        return self.result(self._ask(c.Release(length, urgent, stop)))

    def push(self, push: Push, tensors: Pushed, since: int) -> Future[tuple[ledger.Pushed, Pulled]]:
        return self._pushes.submit(self._push, push, tensors, since)

    def _push(self, push: Push, tensors: Pushed, since: int) -> tuple[ledger.Pushed, Pulled]:
        worker = self._channel.worker

        def commit(layout: c.Layout) -> ledger.Pushed:
            name = f"{worker} {next(self._numbers)} "
            self._call(
                layout, "stage", 0, {s: [name, it] for s, it in _to_all(layout, tensors).items()}
            )
            if (pushed := self._ask(c.Commit(push, name, layout.number)).result()) is None:
                raise _Outdated
            return pushed

        pushed = self._on_the_newest_layout(commit)
        since = since if pushed.outcome == "accepted" else -1  # so that all of it is undone

        def pull(layout: c.Layout) -> Pulled:
            arguments = {it: [worker, names, since] for it, names in _from_one(layout).items()}
            return _joined(self._call(layout, "pull", pushed.standing.version, arguments))

        return pushed, self._on_the_newest_layout(pull)

    def look(self, keep: bool) -> tuple[Standing, Contents]:
        return self.result(self._pushes.submit(self._look, keep))

    def _look(self, keep: bool) -> tuple[Standing, Contents]:
        while True:
            standing, layout = self._ask(c.Look(keep)).result()
            arguments = {server: [names] for server, names in _from_one(layout).items()}
            try:
                what = "kept" if keep else "look"
                return standing, _joined(self._call(layout, what, standing.version, arguments))
            except _Outdated:
                self._layout_after(layout.number)

    def _on_the_newest_layout(self, work: Callable[[c.Layout], T]) -> T:
        layout = self._layout_after(0)
        while True:
            try:
                return work(layout)
            except _Outdated:
                layout = self._layout_after(layout.number)

    def _layout_after(self, number: int) -> c.Layout:
        self._channel.wait(lambda: getattr(self._channel.latest(c.Layout), "number", 0) > number)
        return self._channel.latest(c.Layout)

    def _leave_older_layouts(self, layout: c.Layout) -> None:
        with self._connecting:
            for key in [key for key in self._connections if key[0] < layout.number]:
                self._connections.pop(key).close()

    def _call(
        self, layout: c.Layout, what: str, version: int, arguments: Mapping[str, list[Any]]
    ) -> list[Any]:
        """On each of these servers at once. After a failure, it does not wait for the others."""

        def call(server: str) -> Any:
            try:
                connection = self._connection(layout, server)
                connection.send([what, layout.number, version, *arguments[server]])
                reply = connection.receive()
            except OSError:
                self._channel.send(c.Unreachable(server, layout.number))
                raise _Outdated from None
            if reply is None:
                raise _Outdated
            return reply

        return [
            it.result()
            for it in futures.as_completed(self._calls.submit(call, it) for it in arguments)
        ]

    def _connection(self, layout: c.Layout, server: str) -> Connection:
        if (known := self._connections.get((layout.number, server))) is not None:
            return known
        connection = Connection.to(layout.addresses[server], layout.token, self._timeout)
        with self._connecting:
            self._connections[layout.number, server] = connection
        self._leave_older_layouts(self._channel.latest(c.Layout))
        return connection


def _to_all(layout: c.Layout, tensors: Mapping[str, T]) -> dict[str, dict[str, T]]:
    parts = defaultdict[str, dict[str, T]](dict)
    for name, tensor in tensors.items():
        for server in layout.holders[name]:
            parts[server][name] = tensor
    return parts


def _from_one(layout: c.Layout) -> dict[str, list[str]]:
    names = defaultdict[str, list[str]](list)
    for name, holders in layout.holders.items():
        names[holders[0]].append(name)
    return names


def _joined(parts: Iterable[Mapping[str, T]]) -> dict[str, T]:
    return {name: it for part in parts for name, it in part.items()}
