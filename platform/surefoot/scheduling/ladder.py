"""The sizes that are worth giving a job, and what each step up is worth.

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
USELESS = 1e6  # the drag of workers that add nothing


class Ladder:
    """Each rung has a shorter step than those below. The lowest is the job's `min`.

    Until a job's micro-batches are known, every size is a rung and scales perfectly.
    """

    def __init__(self, job: Job, size: int) -> None:
        self.fitted = job.timing is not None
        self.rungs: Sequence[int] = range(job.min, max(job.min, job.max) + 1)
        self._gains: list[float] = []  # of the step up from each rung
        self.even = not (job.timing or job.useful)
        if model := job.timing or (StepModel(job.useful) if job.useful else None):
            rungs: list[int] = []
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
                    rungs.append(workers)
                    times.append(fastest)
            self.rungs, self._gains = rungs, _gains(rungs, times)

    def floor(self, size: int) -> int:
        """The fewest workers that are as fast as so many."""
        return min(size, self.rungs[max(0, bisect_right(self.rungs, size) - 1)])

    def above(self, size: int) -> tuple[int, float]:
        """The next rung, and the drag of the step up to it.

        Drag is the workers' growth over the speed's, in logarithms: 1 for perfect scaling, and 2
        where twice the workers are √2 times as fast.
        """
        if self.even or size < self.rungs[0]:
            return size + 1, 1
        at = bisect_right(self.rungs, size)
        gain = self._gains[at - 1]
        return self.rungs[at], math.log(self.rungs[at] / size) / gain if gain else USELESS

    def below(self, size: int) -> tuple[int, float]:
        """What is left to a job that gives up a worker, and the drag of those it would lose."""
        if self.even or size <= self.rungs[0]:
            return size - 1, 1
        lower = self.floor(size - 1)
        return lower, self.above(lower)[1] if self.floor(size) == size else USELESS


def _gains(rungs: Sequence[int], seconds: Sequence[float]) -> list[float]:
    """The logarithm of each step's speed-up, evened out so that no worker adds more than the last.

    With 64 micro-batches, going from 8 workers to 10 adds little and from 10 to 11 much. Judged by
    itself, the first step would keep a job from ever reaching the second.
    """
    corners: list[int] = []

    def slope(low: int, high: int) -> float:
        return math.log(seconds[low] / seconds[high]) / (rungs[high] - rungs[low])

    for at in range(len(rungs)):
        while len(corners) > 1 and slope(*corners[-2:]) < slope(corners[-1], at):
            corners.pop()
        corners.append(at)
    return [
        slope(low, high) * (rungs[at + 1] - rungs[at])
        for low, high in pairwise(corners)
        for at in range(low, high)
    ]
