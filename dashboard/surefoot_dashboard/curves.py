"""Downsampling a metric for a chart, without losing a spike."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from surefoot.store.metrics import Series

Axis = Literal["step", "time"]

_FEW = 30  # points, as from an evaluation each epoch, which are not smoothed
_SMOOTHED_OVER = 1000  # a longer series is smoothed as if it had so many points
_DRAWABLE = 1e200


@dataclass(frozen=True)
class Curve:
    count: int  # points before thinning
    points: Series  # real points, in the axis's order
    # Each bucket's mean step, time and value; None if nothing was left out. The points kept are
    # extremes, and say little of what is typical.
    means: dict[str, NDArray[np.float64]] | None


def window(series: Series, axis: Axis, start: float | None, end: float | None) -> Series:
    """The points in a range, and one more on each side so that the line reaches the edges."""
    if axis == "time" and (np.diff(series["time"]) < 0).any():  # as after a rollback
        series = series[np.argsort(series["time"], kind="stable")]
    x = series[axis]
    first = 0 if start is None else max(0, np.count_nonzero(x < start) - 1)
    last = len(x) if end is None else np.count_nonzero(x <= end) + 1
    return series[first:last]


def thin(series: Series, buckets: int) -> Curve:
    """Keeps the ends, and each bucket's lowest, highest and first non-finite point."""
    count = len(series)
    if count <= 2 * buckets:
        return Curve(count, series, None)
    size = -(-count // buckets)
    starts = np.arange(0, count, size)

    def rows(column: NDArray, padding: float) -> NDArray:
        return np.pad(column, (0, -count % size), constant_values=padding).reshape(-1, size)

    values = rows(series["value"], np.nan)
    finite = np.isfinite(values)
    lowest = np.where(finite, values, np.inf).argmin(axis=1)
    highest = np.where(finite, values, -np.inf).argmax(axis=1)
    broken = starts + (~finite).argmax(axis=1)
    filled = finite.sum(axis=1)
    kept = [[0, count - 1], starts + lowest, starts + highest, broken[filled < size]]
    chosen = np.unique(np.concatenate(kept))

    sizes = np.diff(starts, append=count)
    means = {x: np.add.reduceat(series[x], starts, dtype=float) / sizes for x in ("step", "time")}
    shares = np.where(finite, values, 0) / np.maximum(filled, 1)[:, None]  # a sum could overflow
    means["value"] = shares.sum(axis=1)
    means = {name: column[filled > 0] for name, column in means.items()}
    return Curve(count, series[chosen[chosen < count]], means)


def smooth(series: Series, weight: float, steps: NDArray[np.int64]) -> NDArray[np.float64] | None:
    """A debiased moving average of the whole series, at some of its steps."""
    if not weight or len(series) <= _FEW or not len(steps):
        return None
    decay = weight ** (1 / max(1, len(series) / _SMOOTHED_OVER))
    ends, order = np.unique(np.searchsorted(series["step"], steps) + 1, return_inverse=True)
    sizes, values = np.diff(ends, prepend=0), series["value"][: ends[-1]]
    usable = np.abs(values) < _DRAWABLE
    ages = np.repeat(ends - 1, sizes) - np.arange(ends[-1])
    weights = np.exp(np.log(decay) * ages) * usable
    sums = np.add.reduceat(weights * np.where(usable, values, 0), ends - sizes)
    totals = np.add.reduceat(weights, ends - sizes)
    for at in range(1, len(ends)):
        sums[at] += decay ** sizes[at] * sums[at - 1]
        totals[at] += decay ** sizes[at] * totals[at - 1]
    return np.divide(sums, totals, np.full(len(ends), np.nan), where=usable[ends - 1])[order]
