"""The gradient noise scale, from how much a step's micro-batches disagree.

With L the weighted mean of the micro-batches' squared gradient norms, and T the squared norm of
their mean, n micro-batches give unbiased estimates of the true gradient's squared norm,
(nT - L) / (n - 1), and of the batch's variance, (L - T) / (n - 1).
"""

import math
from dataclasses import dataclass

_DECAY = 0.999  # per unscaled step


@dataclass(frozen=True)
class NoiseScale:
    """Moving averages. Each is short of its true value by the same factor, which cancels out."""

    square: float = 0.0
    variance: float = 0.0  # of one sample's gradient
    readings: int = 0

    def after(
        self, mean: float, total: float, count: int, samples: int, steps: int
    ) -> "NoiseScale":
        """`mean` is L, `total` is T, and the reading stands for `steps` unscaled steps."""
        if not math.isfinite(mean + total):  # an overflow, which a GradScaler will skip
            return self
        keep = _DECAY**steps
        return NoiseScale(
            keep * self.square + (1 - keep) * (count * total - mean) / (count - 1),
            keep * self.variance + (1 - keep) * (mean - total) / (count - 1) * samples,
            self.readings + 1,
        )

    @property
    def scale(self) -> float:
        """The batch size, in samples, at which noise and signal are equal."""
        if self.variance <= 0:
            return 0.0
        return self.variance / self.square if self.square > 0 else math.inf

    def gain(self, batch_size: int, factor: int) -> float:
        """How many steps of `batch_size` one step of `factor` times that is worth."""
        ratio = self.scale / batch_size
        return factor if ratio == math.inf else (ratio + 1) / (ratio / factor + 1)
