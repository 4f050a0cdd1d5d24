"""A job's metrics and spec in the forms that other tools read."""

import re
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from surefoot.jobs.parsing import MAX_SPEC_BYTES, dump_spec
from surefoot.jobs.spec import JobSpec
from surefoot.store.metrics import Series

Named = Iterable[tuple[str, Series]]
Bytes = NDArray[np.uint8]  # one row for each record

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


def metrics_tfevents(found: Named, began: float) -> Iterator[bytes]:
    """TFRecords of `Event` messages.

    A series' records are all given one length, by padding the step's varint, so that numpy can lay
    out and checksum thousands at once. TensorBoard's own writer does one at a time, in Python.
    """
    yield _records(_beside(1, b"\x09", struct.pack("<d", began), _field(3, b"brain.Event:2")))
    for name, chunk in _chunks(found):
        summary = _field(5, _field(1, _field(1, name.encode()) + b"\x15\0\0\0\0"))
        shifted = chunk["step"].astype(np.uint64)[:, None] >> np.arange(0, 70, 7, dtype=np.uint64)
        step = shifted.astype(np.uint8) & np.uint8(0x7F)
        step[:, :-1] |= 0x80
        with np.errstate(over="ignore"):  # scalars are 32 bits wide there
            value = _raw(chunk["value"], "<f4")
        time = _raw(chunk["time"], "<f8")
        yield _records(_beside(len(chunk), b"\x09", time, b"\x10", step, summary[:-4], value))


def _chunks(found: Named) -> Named:
    for name, series in found:
        for start in range(0, len(series), _POINTS_PER_CHUNK):
            yield name, series[start : start + _POINTS_PER_CHUNK]


def _field(number: int, payload: bytes) -> bytes:
    """A length-delimited protobuf field of under 16 KiB."""
    high, low = divmod(len(payload), 128)
    return bytes([number << 3 | 2, *([low | 0x80, high] if high else [low])]) + payload


def _raw(column: NDArray, dtype: str) -> Bytes:
    return column.astype(dtype).view(np.uint8).reshape(len(column), -1)


def _beside(count: int, *parts: bytes | Bytes) -> Bytes:
    arrays = [np.frombuffer(p, np.uint8) if isinstance(p, bytes) else p for p in parts]
    return np.hstack([np.broadcast_to(array, (count, array.shape[-1])) for array in arrays])


def _records(events: Bytes) -> bytes:
    length = _beside(1, struct.pack("<Q", events.shape[1]))
    return _beside(len(events), length, _checksum(length), events, _checksum(events)).tobytes()


def _crc32c_table() -> NDArray[np.uint32]:
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = (table >> 1) ^ ((table & 1) * np.uint32(0x82F63B78))
    return table


_CRC32C = _crc32c_table()


def _checksum(rows: Bytes) -> Bytes:
    """Each row's CRC-32C, masked as TFRecord asks."""
    crc = np.full(len(rows), 0xFFFFFFFF, np.uint32)
    for column in rows.T:
        crc = _CRC32C[crc.astype(np.uint8) ^ column] ^ (crc >> 8)
    crc = ~crc
    return _raw(((crc >> 15) | (crc << 17)) + np.uint32(0xA282EAD8), "<u4")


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
