"""Who computes which micro-batches. All workers see the same timings, and decide alike."""

import heapq
from collections import deque
from functools import lru_cache
from itertools import accumulate, pairwise
from statistics import median
from typing import NamedTuple

# A worker's seconds in its own script before a `backward`, and for each micro-batch.
Cost = tuple[float, float]


class Timing(NamedTuple):
    """Of one worker's `backward`."""

    script_seconds: float  # since the round before
    compute_seconds: float
    micro_batches: int


_WINDOW = 8  # calls between two changes of the shares
_WORTH_CHANGING = 0.9  # of the step's time: a change makes loader processes start over
_FORGIVE = 0.9  # an idle worker cannot be timed, so its cost shrinks until it is tried again


@lru_cache(maxsize=16)
def split(micro_batches: int, workers: int, costs: tuple[Cost, ...] = ()) -> list[range]:
    """A run of micro-batches for each worker, such that the last of them finishes soonest.

    Without costs the runs are even. The leader has other work, so its run is never the longer.
    """
    cuts = [micro_batches * rank // workers for rank in range(workers + 1)]
    if costs:
        counts = [0] * workers
        ends = [(before + each, rank) for rank, (before, each) in enumerate(costs)]
        heapq.heapify(ends)
        for _ in range(micro_batches):
            end, rank = ends[0]
            counts[rank] += 1
            heapq.heapreplace(ends, (end + costs[rank][1], rank))
        cuts = [0, *accumulate(counts)]
    return [range(start, stop) for start, stop in pairwise(cuts)]


class Balance:
    """Serves one generation."""

    def __init__(self, workers: int, enabled: bool, interleaved: bool = False) -> None:
        """If `interleaved`, workers take the micro-batches in turn, so that they end in order."""
        self._interleaved = interleaved
        self.costs: tuple[Cost, ...] = ()  # as last measured
        self._workers = workers
        self._enabled = enabled
        self._split_by: tuple[Cost, ...] = ()
        self._timings = deque[list[Timing]]()

    def shares(self, micro_batches: int) -> list[range]:
        if self._interleaved:
            return [range(rank, micro_batches, self._workers) for rank in range(self._workers)]
        return split(micro_batches, self._workers, self._split_by)

    def speed(self, rank: int) -> float:
        """From 0 to 1, against the fastest worker."""
        return min(each for _, each in self.costs) / self.costs[rank][1] if self.costs else 1.0

    def observe(self, timings: list[Timing]) -> None:
        self._timings.append(timings)
        if len(self._timings) < _WINDOW:
            return
        micro_batches = max(sum(timing.micro_batches for timing in call) for call in self._timings)
        self.costs = self._measure()
        self._timings.clear()
        if not self._enabled:
            return

        def seconds(split_by: tuple[Cost, ...]) -> float:
            shares = split(micro_batches, self._workers, split_by)
            return max(a + b * len(s) for (a, b), s in zip(self.costs, shares, strict=True))

        best = seconds(self.costs)
        if best >= _WORTH_CHANGING * seconds(()):
            self._split_by = ()
        elif best < _WORTH_CHANGING * seconds(self._split_by):
            self._split_by = self.costs

    def _measure(self) -> tuple[Cost, ...]:
        """Medians, so that one checkpoint or one long sample moves nothing."""
        columns = list(zip(*self._timings, strict=True))
        timed = [[max(spent / n, 1e-9) for _, spent, n in column if n] for column in columns]
        fastest = min(median(times) for times in timed if times)
        costs = []
        for rank, (column, times) in enumerate(zip(columns, timed, strict=True)):
            untried = max(fastest, self.costs[rank][1] * _FORGIVE) if self.costs else fastest
            costs.append(
                (median(t.script_seconds for t in column), median(times) if times else untried)
            )
        return tuple(costs)
