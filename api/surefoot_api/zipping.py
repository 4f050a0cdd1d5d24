"""Stored files as one zip, sent while it is made."""

import hashlib
import io
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

from surefoot.checkpoints.catalog import InvalidCheckpoint, StoredFile
from surefoot.storage import Storage


class _Sink(io.RawIOBase):
    def __init__(self) -> None:
        self._written: list[bytes] = []

    def write(self, data: Any) -> int:
        self._written.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        written, self._written = self._written, []
        return b"".join(written)


def zipped(folder: Storage, files: Mapping[str, tuple[str, StoredFile]]) -> Iterator[bytes]:
    """`files` has each one's location by its name. A damaged one breaks the download off."""
    with zipfile.ZipFile(sink := _Sink(), "w") as archive:
        for name, (location, expected) in files.items():
            digest = hashlib.sha256()
            with folder.open(location) as file, archive.open(name, "w", force_zip64=True) as entry:
                while chunk := file.read(1 << 20):
                    digest.update(chunk)
                    entry.write(chunk)
                    yield sink.take()
            if digest.hexdigest() != expected.sha256:
                raise InvalidCheckpoint(f"{location} does not match its checksum")
    yield sink.take()
