"""How long a job's step takes on any number of workers, fitted to what it has measured.

    step(n) = serial + ceil(micro-batches / n) * micro + ring * 2(n - 1)/n + crowding * (n - 2)

An all-reduce moves 2(n - 1)/n of the gradient through each worker. `crowding` is whatever else
grows with the pool: latency, slower links, shared cores. A term that nothing has been seen of is
taken to be zero, so a job is expected to scale until it has been tried.
"""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

import numpy as np

RECENT = 31  # the samples of each worker count that are kept: about a minute's


class Sample(NamedTuple):
    """Means over a few seconds of training. Each field is the series of that name under sys/."""

    workers: float
    batch_size: float
    step_seconds: float
    micro_batch_seconds: float
    sync_seconds: float


SERIES = tuple(f"sys/{name}" for name in Sample._fields)


@dataclass(frozen=True)
class StepModel:
    micro_batches: int
    micro: float = 1
    serial: float = 0
    ring: float = 0
    crowding: float = 0
    measured: Mapping[int, float] = field(default_factory=dict)  # by workers, at today's batch

    def compute(self, workers: int) -> float:
        """A step waits for the worker with the most micro-batches."""
        return -(-self.micro_batches // workers) * self.micro

    def predicted(self, workers: int) -> float:
        ring, crowding = _terms(workers)
        return self.serial + self.compute(workers) + ring * self.ring + crowding * self.crowding

    def seconds(self, workers: int) -> float:
        return self.measured.get(workers) or self.predicted(workers)

    def sizes(self, least: int, most: int) -> list[int]:
        """`least`, then each count at which the busiest worker has fewer micro-batches."""
        found = [least]
        while (busiest := -(-self.micro_batches // found[-1])) > 1:
            if (workers := -(-self.micro_batches // (busiest - 1))) > most:
                break
            found.append(workers)
        return found


class Timings:
    """The latest samples at each worker count."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[Sample]] = {}
        self._added_at: dict[int, float] = {}
        self.batch_size = 0.0  # of the newest

    def add(self, sample: Sample, now: float = 0) -> None:
        """Drops an implausible sample, since a script can log these metric names too."""
        if not all(0 <= value < 1e15 for value in sample):
            return
        if min(sample.workers, sample.batch_size) < 1 or sample.step_seconds < 1e-9:
            return
        workers = round(sample.workers)
        recent = self._samples.setdefault(workers, deque(maxlen=RECENT))
        if recent and recent[-1].batch_size != sample.batch_size:
            recent.clear()
        recent.append(sample)
        self._added_at[workers], self.batch_size = now, sample.batch_size

    def forget(self, before: float) -> bool:
        """Drop old samples. Returns whether there were any."""
        old = [workers for workers, at in self._added_at.items() if at < before]
        for workers in old:
            del self._samples[workers], self._added_at[workers]
        return bool(old)

    def fit(self, micro_batches: int, *, least_samples: int = 1) -> StepModel | None:
        """From medians, so that an evaluation or a checkpoint here and there does not count."""
        typical = {
            workers: Sample(*map(median, zip(*recent, strict=True)))
            for workers, recent in self._samples.items()
            if len(recent) >= least_samples
        }
        return _fit(typical, micro_batches, self.batch_size) if typical else None


def _fit(typical: Mapping[int, Sample], micro_batches: int, batch_size: float) -> StepModel:
    def busiest(workers: int) -> int:
        # A batch that grows keeps the size of its micro-batches.
        then = max(1, round(micro_batches * typical[workers].batch_size / batch_size))
        return math.ceil(then / workers)

    fewest = min(typical)
    base = typical[fewest]
    micro = min(base.micro_batch_seconds, base.step_seconds / busiest(fewest))
    sync = base.sync_seconds if fewest > 1 else 0
    serial = max(0, base.step_seconds - busiest(fewest) * micro - sync)
    # What is left over counts as communication, since its own timer misses what overlaps.
    rest = {
        workers: max(0, sample.step_seconds - serial - busiest(workers) * micro)
        for workers, sample in typical.items()
        if workers > 1
    }
    measured = {n: s.step_seconds for n, s in typical.items() if s.batch_size == batch_size}
    ring, crowding = _least_squares(rest.keys(), rest.values())
    return StepModel(micro_batches, max(micro, 1e-9), serial, ring, crowding, measured)


def _terms(workers: int) -> tuple[float, float]:
    return 2 * (workers - 1) / workers, max(0, workers - 2)


def _least_squares(counts: Iterable[int], seconds: Iterable[float]) -> tuple[float, float]:
    """`ring` and `crowding`, neither below zero. One count cannot tell them apart."""
    terms, rest = np.array([_terms(n) for n in counts]), np.array(list(seconds), dtype=float)
    if not len(rest):
        return 0, 0
    ring, crowding = np.linalg.lstsq(terms, rest, rcond=None)[0].tolist()
    if len(rest) == 1 or crowding <= 0:
        return float(terms[:, 0] @ rest / (terms[:, 0] @ terms[:, 0])), 0
    if ring < 0:
        return 0, float(terms[:, 1] @ rest / (terms[:, 1] @ terms[:, 1]))
    return ring, crowding
