"""Downsampling a metric for a chart, without losing a spike."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from surefoot.store.metrics import Series

Axis = Literal["step", "time"]


@dataclass(frozen=True)
class Curve:
    count: int  # points before thinning
    points: Series  # real points, in the axis's order
    # Each bucket's mean step, time and value; None if nothing was left out. Smoothing needs these:
    # the points kept are extremes, and their average is not the series'.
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
