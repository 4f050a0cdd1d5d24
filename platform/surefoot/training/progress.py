"""What the script is doing, kept where a heartbeat can read it without a lock.

The session writes where the script is, and the worker group what it spends its time on.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from surefoot.protocol.messages import Activity, Cursor


@dataclass
class Progress:
    ticks: int = 0  # a worker whose count stands still is stuck
    rounds: int = 0
    generation: int = 0
    activity: Activity = "script"
    in_step: bool = False
    step: int | None = None
    total_steps: int | None = None
    micro_batches: int | None = None
    cursor: Cursor | None = None
    computed: int = 0  # micro-batches, each counted once however many `backward` calls it had
    computing: float = 0.0  # seconds spent on them
    _seconds: defaultdict[Activity, float] = field(default_factory=lambda: defaultdict(float))
    _since: float = field(default_factory=time.perf_counter)

    def tick(self) -> None:
        self.ticks += 1

    def set_in_step(self, in_step: bool) -> None:
        self.in_step, self._since = in_step, time.perf_counter()

    @contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        outer = self.activity
        self._switch(activity)
        try:
            yield
        finally:
            self._switch(outer)

    def _switch(self, activity: Activity) -> None:
        now = time.perf_counter()
        if self.in_step:
            self._seconds[self.activity] += now - self._since
        self.ticks += 1  # first, so that no heartbeat shows the new activity with the old count
        self.activity, self._since = activity, now

    def spent(self, *activities: Activity) -> float:
        """Seconds within loops, up to the last change of activity."""
        return sum(self._seconds[activity] for activity in activities)

    def elapsed(self) -> float:
        """Seconds within loops. Called from within one."""
        return sum(self._seconds.values()) + time.perf_counter() - self._since

    def seconds(self) -> dict[str, float]:
        """Time spent in loops. The script's own part of a step counts as compute."""
        spent = self._seconds.copy()
        return {
            "data": spent["data"],
            "compute": spent["compute"] + spent["script"],
            "waiting": spent["waiting"] + spent["parked"],
            "communication": spent["communication"],
        }
