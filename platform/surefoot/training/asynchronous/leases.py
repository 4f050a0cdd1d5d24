"""The steps that this worker has leased. It asks for more before they run out."""

import math
from collections import deque
from concurrent.futures import Future
from time import monotonic

from surefoot.jobs.methods import Sync
from surefoot.protocol.ledger import Lease, Leased
from surefoot.training.asynchronous.centre import Centre

_FIRST, _LEAST = 2, 8  # steps: until this worker's pace is known; and afterwards
_SMOOTHING = 0.3


class Leases:
    def __init__(self, centre: Centre, sync: Sync) -> None:
        self.length: int | None = None  # of the loop, if this worker has read up to its end
        self.most: int | None = None
        self._centre, self._sync = centre, sync
        self._steps = deque[int]()
        self._asked: Future[Leased] | None = None
        self._exhausted = False
        self._seconds: float | None = None  # for a step
        self._fastest: float | None = None
        self._latency = 0.0

    @property
    def between_pushes(self) -> int:
        """Steps. With `async_diloco`, all workers push about as often as the fastest."""
        every = self._sync.every
        if self._sync.method != "async_diloco" or not (self._seconds and self._fastest):
            return every
        speed = self._fastest / self._seconds
        return every if speed > 0.8 else max(1, math.floor(every * speed))

    def note(self, seconds: float) -> None:
        """That a step has taken."""
        before = seconds if self._seconds is None else min(self._seconds, 4 * seconds)
        self._seconds = before + _SMOOTHING * (min(seconds, 4 * before) - before)

    def next(self) -> int | None:
        """None if the job has no step left to lease."""
        if self._asked is not None and self._asked.done():
            self._receive()
        if not self._steps:
            self._ask()
            self._receive()
        if not self._steps:
            return None
        step = self._steps.popleft()
        if not self._exhausted and len(self._steps) * (self._seconds or 0) <= 2 * self._latency:
            self._ask()
        return step

    def _ask(self) -> None:
        if self._asked is not None:
            return
        wanted, started = _FIRST, monotonic()
        if self._seconds is not None:
            wanted = max(_LEAST, self.between_pushes)

        def note_latency(_: object) -> None:
            self._latency = monotonic() - started

        self._asked = self._centre.lease(Lease(wanted, self._seconds, self.length, self.most))
        self._asked.add_done_callback(note_latency)

    def _receive(self) -> None:
        assert self._asked is not None
        leased, self._asked = self._centre.result(self._asked), None
        self._steps.extend(leased.steps)
        self._exhausted, self._fastest = not leased.steps, leased.fastest

    def clear(self) -> None:
        """Before they are released."""
        if self._asked is not None:
            self._receive()
        self._steps.clear()
        self._exhausted = False
