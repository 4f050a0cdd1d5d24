"""A job's metrics and spec in the forms that other tools read."""

import io
import json
import re
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import yaml

from surefoot.jobs.parsing import MAX_SPEC_BYTES, dump_spec
from surefoot.jobs.spec import JobSpec
from surefoot.protocol.reports import MediaItem
from surefoot.store.metrics import Series

Named = Iterable[tuple[str, Series]]

_POINTS_PER_CHUNK = 20_000


def metrics_csv(found: Named) -> Iterator[bytes]:
    yield b"name,step,time,value\r\n"
    for name, chunk in _chunks(found):
        cell = _text_cell(name)
        rows = chunk[["step", "value", "time"]].tolist()
        yield "".join(f"{cell},{s},{t:.6f},{v!r}\r\n" for s, v, t in rows).encode()


def _text_cell(text: str) -> str:
    # A spreadsheet runs a cell that starts like a formula, quoted or not. One that is set to
    # split on semicolons or tabs also starts a cell after each of those, and after a line break.
    defused = re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])", r"\1'", text)
    return '"' + defused.replace('"', '""') + '"'


def metrics_tfevents(found: Named, media: Iterable[MediaItem], began: float) -> Iterator[bytes]:
    """A TensorBoard event file, in chunks."""
    # Imported here, so that the server and the command line start without it.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    def records(events: Iterable[Event]) -> bytes:
        writer = RecordWriter(buffer := io.BytesIO())
        for event in events:
            writer.write(event.SerializeToString())
        return buffer.getvalue()

    yield records([Event(wall_time=began, file_version="brain.Event:2")])
    for name, chunk in _chunks(found):
        yield records(
            Event(wall_time=t, step=s, summary={"value": [{"tag": name, "simple_value": v}]})
            for s, v, t in chunk[["step", "value", "time"]].tolist()
        )
    for item in media:
        value = {"tag": item.name, **_summary_of(item)}
        yield records([Event(wall_time=item.time, step=item.step, summary={"value": [value]})])


def _summary_of(item: MediaItem) -> dict[str, Any]:
    if item.kind == "text":
        tensor = {"dtype": "DT_STRING", "string_val": [item.data]}
        return {"tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
    if item.kind == "image":
        width, height = struct.unpack_from(">II", item.data, 16)  # of a PNG's header
        return {"image": {"width": width, "height": height, "encoded_image_string": item.data}}
    found = json.loads(item.data)
    edges, counts = found["edges"], found["counts"]
    sums = {"num": sum(counts), "sum": found["sum"], "sum_squares": found["sum_of_squares"]}
    buckets = {"bucket_limit": edges[1:], "bucket": counts}
    return {"histo": {"min": edges[0], "max": edges[-1], **sums, **buckets}}


def _chunks(found: Named) -> Named:
    for name, series in found:
        for start in range(0, len(series), _POINTS_PER_CHUNK):
            yield name, series[start : start + _POINTS_PER_CHUNK]


class _SpecDumper(yaml.SafeDumper):
    def represent_data(self, data: Any) -> yaml.Node:
        # A spec reads 1e-3 as a number where PyYAML sees text, so PyYAML would leave it unquoted.
        if isinstance(data, str) and not re.fullmatch(r"[A-Za-z][\w ./=-]*", data):
            return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')
        return super().represent_data(data)


def spec_yaml(spec: JobSpec) -> str:
    """Text that parses back to the same spec, without the sections that are empty."""
    data = {k: v for k, v in spec.model_dump(mode="json").items() if v not in (None, {}, [])}
    text = yaml.dump(data, Dumper=_SpecDumper, sort_keys=False, allow_unicode=True, width=10**6)
    return text if len(text.encode()) <= MAX_SPEC_BYTES else dump_spec(spec)  # which is terser
