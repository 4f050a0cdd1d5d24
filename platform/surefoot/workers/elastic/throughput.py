"""The `sys/` series: what a step costs, from which the server predicts other pools."""

import math

from surefoot.training.batch_scaling import BatchScaling
from surefoot.training.progress import Progress
from surefoot.training.state.noise_scale import NoiseScale

_FIRST, _EVERY = 0.5, 2.0  # seconds of training
_READINGS = 3  # before the noise scale is shown


class ThroughputMeter:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.restart()

    def restart(self, seconds: float = _FIRST) -> None:
        """Begin a new interval, as when the workers have changed."""
        self._length = seconds
        self._steps = self._samples = 0
        self._start = self._totals()

    def _totals(self) -> list[float]:
        progress = self._progress
        return [
            progress.elapsed(),
            progress.spent("communication"),
            progress.computing,
            progress.computed,
        ]

    def add_steps(
        self, steps: int, samples: int, workers: int, scaling: BatchScaling, noise: NoiseScale
    ) -> dict[str, float]:
        """The series' values if these steps end an interval, and else none."""
        self._steps += steps
        self._samples += steps * samples
        if not steps or self._progress.elapsed() - self._start[0] < self._length:
            return {}
        seconds, syncing, computing, computed = (
            now - then for now, then in zip(self._totals(), self._start, strict=True)
        )
        series = {
            "sys/samples_per_second": self._samples / seconds,
            "sys/workers": workers,
            "sys/step_seconds": seconds / self._steps,
            "sys/sync_seconds": syncing / self._steps,
            "sys/batch_size": scaling.batching.batch_size * scaling.factor,
            "sys/gain": scaling.gain,
        }
        if computed:
            series["sys/micro_batch_seconds"] = computing / computed
        if noise.readings >= _READINGS and math.isfinite(noise.scale):
            series["sys/noise_scale"] = noise.scale
        self.restart(_EVERY)
        return series
