"""The scalars in the TensorBoard files that a script writes, read as those grow."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from surefoot.protocol.reports import MetricPoint
from surefoot.workers.synced_folder import File

_HEAD, _TAIL = 12, 4  # bytes around a record: its length and two checksums
_LARGEST = 1 << 20  # a larger record is an image or a graph
_NOT_CHARTED = ("hp_metric",)  # a placeholder of Lightning's


@dataclass
class EventFiles:
    """Of one run of the script. What the files held before has been reported."""

    read: dict[str, int]  # bytes, by path
    _folders: dict[str, Path] = field(default_factory=dict)  # by tag, the first to have it

    @staticmethod
    def sizes(files: Mapping[str, File]) -> dict[str, int]:
        return {it.path: it.size for it in files.values() if "tfevents" in Path(it.path).name}

    def new_points(self, files: Mapping[str, File]) -> Iterator[MetricPoint]:
        for path, size in sorted(self.sizes(files).items()):
            if size > self.read.get(path, 0):
                for record in self._records(path, size):
                    yield from self._points(record, Path(path).parent)

    def _records(self, path: str, size: int) -> Iterator[bytes]:
        with Path(path).open("rb") as file:
            while file.seek(at := self.read.get(path, 0)) + _HEAD <= size:
                (length,) = struct.unpack("<Q4x", file.read(_HEAD))
                if (end := at + _HEAD + length + _TAIL) > size:
                    return
                self.read[path] = end
                if length <= _LARGEST:
                    yield file.read(length)

    def _points(self, record: bytes, folder: Path) -> Iterator[MetricPoint]:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.util.tensor_util import make_ndarray

        event = Event.FromString(record)
        for value in event.summary.value if event.step >= 0 else ():
            if value.HasField("simple_value"):
                number = value.simple_value
            elif value.metadata.plugin_data.plugin_name == "scalars":
                number = float(make_ndarray(value.tensor))
            else:
                continue
            first = self._folders.setdefault(value.tag, folder) == folder
            name = value.tag if first else f"{folder.name}/{value.tag}"
            if value.tag not in _NOT_CHARTED:
                yield MetricPoint(event.wall_time, name, event.step, number)
