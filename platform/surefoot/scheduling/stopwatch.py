"""A running job's step-time model, kept up to date for the scheduler."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from surefoot.scheduling.steptime import SERIES, Sample, StepModel, Timings

LEAST_SAMPLES = 5  # of a worker count, before it counts as measured
# A size may have been slow only for a while. So its timings are forgotten, and it may be tried
# again, after this many seconds of training; and after twice as many each time.
FIRST_MEMORY = 600
LONGEST_MEMORY = 86_400


class Stopwatch:
    """Collects one job's step timings, and refits its `StepModel` when a new one arrives."""

    def __init__(self) -> None:
        self._timings = Timings()
        self._memory: float = FIRST_MEMORY
        self._step: int | None = None
        self._model: StepModel | None = None

    def follow(
        self, latest: Mapping[str, Sequence[Any]], micro_batches: int | None, now: float
    ) -> StepModel | None:
        """`latest` holds the last `[step, value]` of each of the job's metrics."""
        points = [latest.get(name, (None, math.nan)) for name in SERIES]
        step = points[0][0]
        if is_new := step != self._step and all(at == step for at, _ in points):
            self._step = step
            self._timings.add(Sample(*(float(value) for _, value in points)), now)
            if self._timings.forget(now - self._memory):
                self._memory = min(2 * self._memory, LONGEST_MEMORY)
        if not micro_batches:
            return None
        if is_new or self._model is None or self._model.micro_batches != micro_batches:
            self._model = self._timings.fit(micro_batches, least_samples=LEAST_SAMPLES)
        return self._model
