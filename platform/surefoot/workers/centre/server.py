"""A process that holds some of the centre's tensors. It runs none of the job's code."""

import hmac
import queue
import socket
import threading
from contextlib import closing, suppress
from typing import Any

import torch

from surefoot.protocol import centre as c
from surefoot.training.asynchronous.store import Contents, Pushed, Store
from surefoot.workers.centre.wire import Connection
from surefoot.workers.worker import Worker

_ORDERS = c.Configure, c.Apply, c.Keep, c.Layout


class Server:
    def __init__(self, worker: Worker) -> None:
        self._channel, spec = worker.channel, worker.launch.spec
        self._store, self._timeout = Store(spec.sync), 3 * spec.heartbeat_timeout
        self._changed = threading.Condition()  # guards all below
        self._token, self._version, self._layout = b"", 0, 0
        self._staged: dict[str, Pushed] = {}
        self._kept: tuple[int, Contents] | None = None
        self._orders = queue.SimpleQueue[Any]()
        self._listener = socket.create_server((worker.host.address, 0))

    def run(self) -> None:
        """The supervisor's orders are carried out in their order."""
        torch.set_num_threads(1)  # more would spin between pushes, on the workers' cores
        self._channel.handlers |= dict.fromkeys(_ORDERS, self._orders.put)
        threading.Thread(target=self._accept, name="surefoot-centre", daemon=True).start()
        self._channel.send(c.Serving(self._listener.getsockname()))
        while True:
            if isinstance(order := self._orders.get(), c.Configure):
                self._configure(order)
                continue
            with self._changed:
                self._obey(order)
                self._changed.notify_all()

    def _obey(self, order: c.Apply | c.Keep | c.Layout) -> None:
        store = self._store
        if isinstance(order, c.Keep):
            self._kept = self._version, store.copy(order.tensors)
        elif isinstance(order, c.Layout):
            own = self._channel.worker
            store.contents = {n: it for n, it in store.contents.items() if own in order.holders[n]}
        elif order.version:
            worker, pushed = order.name.partition(" ")[0], self._staged.pop(order.name, {})
            store.apply(worker, pushed, order.version, order.staleness, order.workers)
            self._version = order.version
        else:
            self._staged = {n: it for n, it in self._staged.items() if not n.startswith(order.name)}

    def _configure(self, order: c.Configure) -> None:
        with self._changed:
            self._token, self._version, self._layout = order.token, order.version, order.number
            self._staged, self._kept = {}, None
            if order.fresh:
                self._store.contents = {}
            self._changed.notify_all()
        for address, names in order.sources.items():
            try:
                with closing(Connection.to(address, order.token, self._timeout)) as source:
                    source.send(["copy", order.number, order.version, names])
                    contents = source.receive()
            except OSError:
                contents = None
            if contents is None:
                self._channel.send(c.Configured(order.number, whole=False))
                return
            with self._changed:
                self._store.contents |= contents
        self._channel.send(c.Configured(order.number))

    def _accept(self) -> None:
        while True:
            connection = Connection(self._listener.accept()[0], None)
            threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: Connection) -> None:
        with closing(connection), suppress(OSError):
            token = connection.read(c.TOKEN_BYTES)
            with self._changed:
                self._changed.wait_for(lambda: self._token)
            while hmac.compare_digest(token, self._token):
                connection.send(self._reply(*connection.receive()))

    def _reply(self, what: str, layout: int, version: int, *more: Any) -> Any:
        """None if the layout is no longer the one that the request was made for."""
        with self._changed:
            self._changed.wait_for(lambda: (self._layout, self._version) >= (layout, version))
            if what == "kept":
                self._changed.wait_for(
                    lambda: self._layout > layout or (self._kept and self._kept[0] >= version)
                )
            if self._layout > layout:
                return None
            match what, more:
                case "stage", (name, pushed):
                    self._staged[name] = pushed
                case "fill", (contents,):
                    self._store.contents |= contents
                case "pull", (worker, names, since):
                    return self._store.pull(worker, names, since, version)
                case "copy" | "look", (names,):
                    return self._store.copy(names, with_replies=what == "copy")
                case "kept", _:
                    kept, self._kept = self._kept, None
                    return kept[1] if kept and kept[0] == version else None
            return True
