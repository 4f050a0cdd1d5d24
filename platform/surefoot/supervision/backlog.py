"""Records that the controller has not stored yet."""

import time
from collections import Counter, deque
from itertools import accumulate, islice, takewhile

from surefoot.protocol.reports import Event, LogLine, MediaItem, MetricPoint, Record

BATCH = 5000
# Points count for less: storing them costs by the name, so a batch should span many steps.
_POINT = 0.1
# Each kind has its own room, so that a flood of lines pushes out no metric. Events always fit.
LOG_BYTES, METRIC_POINTS, MEDIA_BYTES = 64 << 20, 2_000_000, 64 << 20
_ROOM: dict[type, int] = {LogLine: LOG_BYTES, MetricPoint: METRIC_POINTS, MediaItem: MEDIA_BYTES}
_NAMES: dict[type, str] = {
    LogLine: "log lines",
    MetricPoint: "metric points",
    MediaItem: "logged images, texts and histograms",
}
_LINE_OVERHEAD = 256  # about what Python takes to hold a line


class Backlog:
    def __init__(self) -> None:
        self._records: deque[Record] = deque()
        self._acked = 0
        self._held: Counter[type] = Counter()
        self._dropped: Counter[type] = Counter()

    def add(self, record: Record) -> None:
        kind = type(record)
        if kind in _ROOM and (kind in self._dropped or self._held[kind] >= _ROOM[kind]):
            self._dropped[kind] += 1
        else:
            self._records.append(record)
            self._held[kind] += _size(record)

    def after(self, acked: int) -> tuple[tuple[Record, ...], bool]:
        """The next records, and whether more follow."""
        while self._acked < acked and self._records:
            record = self._records.popleft()
            self._held[type(record)] -= _size(record)
            self._acked += 1
        for kind in [kind for kind in self._dropped if self._held[kind] <= _ROOM[kind] // 2]:
            what = f"{self._dropped.pop(kind)} {_NAMES[kind]} were dropped"
            why = "they came faster than the server stored them, or it was away too long"
            self.add(Event(time.time(), "warning", f"{what}: {why}."))
        sizes = accumulate(_POINT if type(it) is MetricPoint else 1 for it in self._records)
        count = sum(1 for _ in takewhile(lambda size: size <= BATCH, sizes))
        return tuple(islice(self._records, count)), len(self._records) > count

    def metrics(self) -> list[MetricPoint]:
        return [record for record in self._records if isinstance(record, MetricPoint)]


def _size(record: Record) -> int:
    if isinstance(record, MediaItem):
        return len(record.data) + _LINE_OVERHEAD
    return len(record.text) + _LINE_OVERHEAD if isinstance(record, LogLine) else 1
