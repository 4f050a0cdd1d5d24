"""Records that the controller has not stored yet."""

import time
from collections import deque
from itertools import islice

from surefoot.jobs.reports import Event, LogLine, MetricPoint, Record

_BATCH = 5000
# While the controller is away, logs give way long before metrics do. Events never do.
_ROOM = {LogLine: 200_000, MetricPoint: 2_000_000}


class Backlog:
    def __init__(self) -> None:
        self._records: deque[Record] = deque()
        self._acked = 0
        self._dropped = 0

    def add(self, record: Record) -> None:
        if isinstance(record, Event) or len(self._records) < _ROOM[type(record)]:
            self._records.append(record)
        else:
            self._dropped += 1

    def after(self, acked: int) -> tuple[tuple[Record, ...], bool]:
        """The next records, and whether more follow."""
        while self._acked < acked and self._records:
            self._records.popleft()
            self._acked += 1
        if self._dropped and len(self._records) < _BATCH:
            text = (
                f"{self._dropped} log lines and metrics were dropped: the server was away too long."
            )
            self._records.append(Event(time.time(), "warning", text))
            self._dropped = 0
        return tuple(islice(self._records, _BATCH)), len(self._records) > _BATCH

    def metrics(self) -> list[MetricPoint]:
        return [record for record in self._records if isinstance(record, MetricPoint)]
