"""The worker counts that speed a job up, and how much each increase gains.

Goodput is samples per second times what a sample teaches. A job's batch does not depend on its
workers, so only the first factor does, and a job's gain in goodput is its gain in speed.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

from surefoot.scheduling.model import Job
from surefoot.scheduling.steptime import StepModel

# Timings are noisy, so a change must win by a margin.
LEAVE_MARGIN = 1.10  # a job leaves a size once it is this much slower than a smaller one
RETURN_MARGIN = 1.05  # and goes back to one that it has measured if that is this much faster
HOLDER_MARGIN = 1.25  # it keeps workers unless they would add this much more elsewhere
USELESS = 1e6  # the inefficiency of workers that add nothing


class SpeedupCurve:
    """`sizes` are the useful worker counts: each has a shorter step than all smaller ones.

    The smallest is the job's `min`. Until a job's micro-batches are known, the curve is `linear`:
    every size is useful and scales perfectly.
    """

    def __init__(self, job: Job, size: int) -> None:
        self.fitted = job.timing is not None
        self.sizes: Sequence[int] = range(job.min, max(job.min, job.max) + 1)
        self._gains: list[float] = []  # of growing from each size to the next
        self.linear = not (job.timing or job.useful)
        if model := job.timing or (StepModel(job.useful) if job.useful else None):
            sizes: list[int] = []
            times: list[float] = []
            fastest = math.inf
            for workers in model.sizes(job.min, job.max):
                seconds, margin = model.seconds(workers), 1.0
                if workers == size:
                    margin = 1 / LEAVE_MARGIN
                elif workers > size and workers in model.measured:
                    margin = RETURN_MARGIN
                if seconds * margin < fastest:
                    fastest = min(fastest, seconds)
                    sizes.append(workers)
                    times.append(fastest)
            self.sizes, self._gains = sizes, _gains(sizes, times)

    def floor(self, size: int) -> int:
        """The fewest workers that are as fast as `size` workers."""
        return min(size, self.sizes[max(0, bisect_right(self.sizes, size) - 1)])

    def above(self, size: int) -> tuple[int, float]:
        """The next useful size, and the inefficiency of growing to it.

        Inefficiency is log(ratio of workers) / log(ratio of speeds): 1 for perfect scaling, and 2
        where twice the workers are √2 times as fast.
        """
        if self.linear or size < self.sizes[0]:
            return size + 1, 1
        at = bisect_right(self.sizes, size)
        gain = self._gains[at - 1]
        return self.sizes[at], math.log(self.sizes[at] / size) / gain if gain else USELESS

    def below(self, size: int) -> tuple[int, float]:
        """The next smaller useful size, and the inefficiency of the workers above it."""
        if self.linear or size <= self.sizes[0]:
            return size - 1, 1
        lower = self.floor(size - 1)
        return lower, self.above(lower)[1] if self.floor(size) == size else USELESS


def _gains(sizes: Sequence[int], seconds: Sequence[float]) -> list[float]:
    """The log speed-up from each size to the next, along the curve's concave hull.

    With 64 micro-batches, going from 8 workers to 10 adds little and from 10 to 11 much. Judged by
    itself, the first increase would keep a job from ever reaching the second.
    """
    hull: list[int] = []

    def slope(low: int, high: int) -> float:
        return math.log(seconds[low] / seconds[high]) / (sizes[high] - sizes[low])

    for at in range(len(sizes)):
        while len(hull) > 1 and slope(*hull[-2:]) < slope(hull[-1], at):
            hull.pop()
        hull.append(at)
    return [
        slope(low, high) * (sizes[at + 1] - sizes[at])
        for low, high in pairwise(hull)
        for at in range(low, high)
    ]
