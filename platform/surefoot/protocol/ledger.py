"""Which of an asynchronous loop's steps are done, and who has leased the others. Pure.

A step is done once a push that holds it has been accepted. So each counts once, whoever is lost.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Literal

Spans = list[list[int]]  # of steps: each a start and a stop, in order and apart


@dataclass(frozen=True)
class Standing:
    version: int = 0  # pushes accepted
    done: Spans = field(default_factory=list)
    schedules: dict[str, int] = field(default_factory=dict)  # how often each has been stepped
    length: int | None = None  # of the loop, as far as is known
    stopped: bool = False  # by a `break`

    @property
    def steps(self) -> int:
        return sum(stop - start for start, stop in self.done)

    @property
    def finished(self) -> bool:
        return self.stopped or (self.length is not None and self.steps >= self.length)


@dataclass(frozen=True)
class Lease:
    """Asks for steps."""

    wanted: int
    seconds: float | None  # that this worker takes for one
    length: int | None  # of the loop, if this worker has found that out
    most: int | None  # steps done or leased, before all are to meet


@dataclass(frozen=True)
class Leased:
    steps: list[int]
    fastest: float | None  # seconds for a step


@dataclass(frozen=True)
class Push:
    steps: list[int]
    seen: float  # the pushes whose effect those steps have had, on average
    schedules: dict[str, int]  # how often they have stepped each
    orders: dict[int, int]  # by epoch, a checksum of what a sampler has drawn


@dataclass(frozen=True)
class Pushed:
    outcome: Literal["accepted", "too stale", "other samples"]
    staleness: int
    standing: Standing


class Ledger:
    def __init__(self, standing: Standing) -> None:
        self.standing = standing
        self._leased: dict[str, set[int]] = {}
        self._seconds: dict[str, float] = {}
        self._orders: dict[int, int] = {}

    def lease(self, worker: str, asked: Lease, members: Sequence[str]) -> Leased:
        """The lowest free steps. Near the end there are fewer, so that all finish together."""
        self.shorten(asked.length)
        if asked.seconds is not None:
            self._seconds[worker] = max(asked.seconds, 1e-9)
        standing, own = self.standing, self._seconds.get(worker, 1.0)
        taken = set[int]().union(*self._leased.values())
        ends = [it for it in (standing.length, asked.most) if it is not None]
        wanted = 0 if standing.stopped else asked.wanted
        if ends:
            left = min(ends) - standing.steps - len(taken)
            share = 1 / sum(own / self._seconds.get(it, own) for it in {worker, *members})
            wanted = max(0, min(wanted, left, math.ceil(left * (share / 2 if share < 1 else 1))))
        steps = list(islice((it for it in self._not_done() if it not in taken), wanted))
        self._leased.setdefault(worker, set()).update(steps)
        return Leased(
            steps, min((self._seconds[it] for it in members if it in self._seconds), default=None)
        )

    def _not_done(self) -> Iterator[int]:
        start, length = 0, self.standing.length
        for first, stop in self.standing.done:
            yield from range(start, first)
            start = stop
        yield from count(start) if length is None else range(start, length)

    def shorten(self, length: int | None) -> None:
        known = self.standing.length
        if length is not None and (known is None or length < known):
            self.standing = replace(self.standing, length=length)
            for steps in self._leased.values():
                steps -= {step for step in steps if step >= length}

    def push(self, worker: str, push: Push, most_stale: int) -> Pushed:
        """The steps of one that is not accepted are free again."""
        standing, leased = self.standing, self._leased[worker]
        assert leased >= set(push.steps), "a step is pushed twice, or was never leased"
        leased -= set(push.steps)
        staleness = max(0, round(standing.version - push.seen))
        if any(self._orders.setdefault(epoch, it) != it for epoch, it in push.orders.items()):
            return Pushed("other samples", staleness, standing)
        if staleness > most_stale:
            return Pushed("too stale", staleness, standing)
        schedules = Counter(standing.schedules)
        schedules.update(push.schedules)
        done = merged([*standing.done, *([step, step + 1] for step in push.steps)])
        self.standing = replace(
            standing, version=standing.version + 1, done=done, schedules=dict(schedules)
        )
        return Pushed("accepted", staleness, self.standing)

    def release(self, worker: str, stop: bool = False) -> None:
        """Whatever it has not pushed is free again."""
        self._leased.pop(worker, None)
        if stop:
            self.standing = replace(self.standing, stopped=True)


def merged(spans: Iterable[list[int]]) -> Spans:
    found: Spans = []
    for start, stop in sorted(spans):
        if found and found[-1][1] == start:
            found[-1][1] = stop
        else:
            found.append([start, stop])
    return found
