"""The `sys/` series: what a step costs, from which the server predicts other pools."""

import math

from surefoot.training.batch_scaling import Pace
from surefoot.training.gradients.noise import Noise
from surefoot.training.progress import Pulse

_FIRST, _EVERY = 0.5, 2.0  # seconds of training
_READINGS = 3  # before the noise scale is shown


class Gauge:
    """Covers one stretch of steps within one generation."""

    def __init__(self, pulse: Pulse, warm: bool = False) -> None:
        self._pulse = pulse
        self._length = _EVERY if warm else _FIRST
        self._steps = self._samples = 0
        self._start = self._totals()

    def _totals(self) -> list[float]:
        pulse = self._pulse
        return [pulse.elapsed(), pulse.spent("communication"), pulse.computing, pulse.computed]

    def count(self, samples: int) -> bool:
        """Add a step. True once the stretch is long enough."""
        self._steps += 1
        self._samples += samples
        return self._pulse.elapsed() - self._start[0] >= self._length

    def read(self, workers: int, pace: Pace, noise: Noise) -> dict[str, float]:
        seconds, syncing, computing, computed = (
            now - then for now, then in zip(self._totals(), self._start, strict=True)
        )
        series = {
            "sys/samples_per_second": self._samples / seconds,
            "sys/workers": workers,
            "sys/step_seconds": seconds / self._steps,
            "sys/sync_seconds": syncing / self._steps,
            "sys/batch_size": pace.batching.batch_size * pace.factor,
            "sys/gain": pace.gain,
        }
        if computed:
            series["sys/micro_batch_seconds"] = computing / computed
        if noise.readings >= _READINGS and math.isfinite(noise.scale):
            series["sys/noise_scale"] = noise.scale
        return series
