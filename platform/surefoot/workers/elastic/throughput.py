"""The `sys/` series: what a step costs, from which the server predicts other pools."""

import math

from surefoot.training.batch_scaling import BatchScaling
from surefoot.training.gradients.noise import Noise
from surefoot.training.progress import Progress

_FIRST, _EVERY = 0.5, 2.0  # seconds of training
_READINGS = 3  # before the noise scale is shown


class ThroughputMeter:
    """Covers one stretch of steps within one generation."""

    def __init__(self, progress: Progress, warm: bool = False) -> None:
        self._progress = progress
        self._length = _EVERY if warm else _FIRST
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

    def count(self, samples: int) -> bool:
        """Add a step. True once the stretch is long enough."""
        self._steps += 1
        self._samples += samples
        return self._progress.elapsed() - self._start[0] >= self._length

    def read(self, workers: int, scaling: BatchScaling, noise: Noise) -> dict[str, float]:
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
        return series
