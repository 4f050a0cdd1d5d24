"""A worker's connection to its supervisor. Two threads serve it, so no step waits on it."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from surefoot.protocol import messages as m
from surefoot.protocol.reports import Event, MediaItem, MetricPoint, Record, Request

_RECORDS_EVERY = 0.1  # seconds, at the most often


class Wire(Protocol):
    """Both calls block. Neither returns if the supervisor is gone: the process ends."""

    def send(self, messages: list[m.Message]) -> None: ...

    def receive(self) -> list[m.Message]: ...


class SupervisorChannel:
    """Keeps the newest message of each kind, and calls the handler that was set for it."""

    def __init__(self, wire: Wire, worker: str, beat_every: float) -> None:
        self.worker = worker
        self.handlers: dict[type, Callable[[Any], None]] = {}
        self.beat: Callable[[], list[m.Message]] = lambda: [m.Beat()]
        self.mask: Callable[[str], str] = str
        self.entries: dict[int, m.Entry] = {}
        self._wire = wire
        self._beat_every = beat_every
        self._latest: dict[type, Any] = {}
        self._keys: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
        self._heard = threading.Condition()
        self._outbox: list[m.Message] = []
        self._records: list[Record] = []
        self._flushes: list[threading.Event] = []
        self._sending = threading.Condition()
        self._sent = 0.0
        self.delivered_step = -1  # the supervisor has this worker's metrics of all earlier steps

    def start(self) -> None:
        for serve in (self._keep_sending, self._keep_receiving):
            threading.Thread(target=serve, name="surefoot-supervisor", daemon=True).start()

    def send(self, *messages: m.Message) -> None:
        """Send at once, after all records so far and before a fresh beat."""
        with self._sending:
            self._outbox += messages
            self._sent = 0.0
            self._sending.notify()

    def record(self, *records: Record, soon: bool = False) -> None:
        masked = list(map(self._masked, records))
        with self._sending:
            self._records += masked
            if soon and time.monotonic() - self._sent > max(_RECORDS_EVERY, self._least_interval):
                self.send()

    def _masked(self, record: Record) -> Record:
        if isinstance(record, MediaItem) and record.kind == "text":
            return replace(record, data=self.mask(record.data.decode()).encode())
        return record

    def event(self, kind: str, message: str, step: int | None = None, **data: Any) -> None:
        self.record(Event(time.time(), kind, message, self.worker, step, data))

    def answer(self, request: Request, text: str, **data: Any) -> None:
        self.event(request.what, f"Worker {self.worker} {text}", request=request.number, **data)
        self.send()

    def flush(self, timeout: float | None = None) -> None:
        """Wait until the supervisor has everything."""
        done = threading.Event()
        with self._sending:
            self._flushes.append(done)
            self.send()
        done.wait(timeout)

    def latest(self, kind: type) -> Any:
        return self._latest.get(kind)

    def generation(self, kind: type) -> int:
        """The generation of the newest such message."""
        return getattr(self._latest.get(kind), "generation", 0)

    def wait(self, until: Callable[[], object]) -> None:
        with self._heard:
            self._heard.wait_for(until)

    def exchange(
        self, topic: str, peers: tuple[str, ...], mine: dict[str, bytes]
    ) -> dict[str, bytes]:
        if mine:
            self.send(m.Keys(topic, peers, mine))
        with self._heard:
            return self._keys.pop(topic, {})

    @property
    def _least_interval(self) -> float:
        return getattr(self._latest.get(m.Regroup), "beat_every", 0.0)

    def _keep_sending(self) -> None:
        while True:
            with self._sending:
                self._sending.wait_for(
                    lambda: not self._sent, max(self._beat_every, self._least_interval)
                )
                self._sent = time.monotonic()
                messages, self._outbox = self._outbox, []
                records, self._records = self._records, []
                flushes, self._flushes = self._flushes, []
            first: list[m.Message] = [m.Records(tuple(records))] if records else []
            self._wire.send([*first, *messages, *self.beat()])
            steps = (it.step for it in records if isinstance(it, MetricPoint | MediaItem))
            self.delivered_step = max((self.delivered_step, *steps))
            for done in flushes:
                done.set()

    def _keep_receiving(self) -> None:
        while True:
            for message in self._wire.receive():
                with self._heard:
                    if isinstance(message, m.KeyBatch):
                        self._keys[message.topic].update(message.items)
                    elif isinstance(message, m.Entry):
                        self.entries[message.call] = message
                    self._latest[type(message)] = message
                    self._heard.notify_all()
                if handler := self.handlers.get(type(message)):
                    handler(message)
