"""What is known of a sweep's trials."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from surefoot.jobs.search import Search

MAX_CURVE = 256

# A job's state; or "stopped", for one that the sweep stopped early.
TrialState = Literal[
    "queued", "starting", "running", "paused", "succeeded", "failed", "cancelled", "stopped"
]
ENDED = ("succeeded", "failed", "cancelled", "stopped")
Curve = tuple[tuple[int, float], ...]  # the metric by step


@dataclass(frozen=True)
class Trial:
    """A copy of what matters of its job, which may be deleted while the sweep still needs it."""

    number: int
    job_id: str | None
    params: dict[str, Any]
    state: TrialState = "queued"
    reason: str = ""
    step: int = 0
    total_steps: int | None = None
    gpu_seconds: float = 0
    value: float | None = None  # the metric's last
    curve: Curve = ()
    points_seen: int = 0  # the job's `metric_count` that `curve` is up to date with
    stopped_for: str | None = None  # why the sweep stopped it early
    interrupted: bool = False  # it was cancelled with the sweep, and is resumed with it

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    @property
    def score(self) -> float | None:
        return self.value if self.value is not None and math.isfinite(self.value) else None


def extended(curve: Curve, points: Iterable[tuple[int, float]]) -> Curve:
    """With new points, which replace those of the same step, thinned evenly by step."""
    merged = sorted({**dict(curve), **dict(points)}.items())
    steps = np.array([step for step, _ in merged], dtype=np.int64)
    kept = np.arange(len(merged))
    while len(kept) > MAX_CURVE:
        steps //= 2
        kept = np.flatnonzero(np.diff(steps, append=steps[-1] + 1))
    return tuple(merged[at] for at in kept)


def best_of(search: Search, trials: Sequence[Trial]) -> Trial | None:
    """Of those that succeeded; until one has, of those that have not failed."""
    sign = 1 if search.goal == "minimize" else -1
    ranked = [
        (trial.state != "succeeded", sign * trial.score, trial.number, trial)
        for trial in trials
        if trial.score is not None and trial.state != "failed"
    ]
    return min(ranked)[-1] if ranked else None
