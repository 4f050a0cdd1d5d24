"""Keeps work that can wait to a small part of the time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_SHARE = 0.05
_BURST = 2.0  # seconds of work that may be done at once, after a long rest


class TimeBudget:
    def __init__(self) -> None:
        self._free_at = time.monotonic() - _BURST / _SHARE

    @property
    def delay(self) -> float:
        """Seconds until more work may begin."""
        return max(0.0, self._free_at - time.monotonic())

    @contextmanager
    def spending(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        now = time.monotonic()
        self._free_at = max(self._free_at, now - _BURST / _SHARE) + (now - started) / _SHARE
