"""Copies of output files on a worker's own disk, which the script cannot change."""

import hashlib
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from surefoot.checkpoints.catalog import Artifact, Artifacts
from surefoot.storage import Storage
from surefoot.workers.elastic.stamps import Stamper
from surefoot.workers.synced_folder import CHUNK, LOG_GROWTH, File, chunks, copy_checked

_COMPARED = 256 << 10  # bytes at each end of a file, to tell that it was only appended to


@dataclass(eq=False)
class Blob:
    """The first `artifact.size` bytes at `path`, which is deleted with this object."""

    artifact: Artifact
    path: Path
    base: str | None = None  # the blob that this one appends to, and shares its file with
    stored: bool = False  # known to be in the job's storage
    hasher: Any = None  # of its bytes, on the worker that made it

    def read(self, start: int = 0) -> Iterator[bytes]:
        size = self.artifact.size
        with self.path.open("rb") as file:
            for at in range(start, size, CHUNK):
                yield os.pread(file.fileno(), min(CHUNK, size - at), at)


@dataclass(frozen=True)
class Listing:
    """The output files at one moment. Whoever holds it keeps their blobs on the disk."""

    stamp: str
    blobs: dict[str, Blob]

    @property
    def artifacts(self) -> Artifacts:
        return {name: blob.artifact for name, blob in self.blobs.items()}


class Blobs:
    def __init__(self, folder: Path, stamp: Stamper, tick: Callable[[], None]) -> None:
        self._folder = folder
        self._stamp = stamp
        self._tick = tick
        self._held = weakref.WeakValueDictionary[str, Blob]()
        self._files = 0

    def get(self, name: str | None) -> Blob | None:
        return self._held.get(name or "")

    def add(self, source: BinaryIO) -> Blob:
        return self._append(None, chunks(source))

    def add_appended(self, old: Blob, file: File) -> Blob | None:
        """For a log, at a cost that does not grow with it. None if the file does not look like one.

        Only its two ends are compared, so a change in the middle of a large file is missed.
        """
        size, growth = old.artifact.size, file.size - old.artifact.size
        if old.hasher is None or not 0 <= growth < LOG_GROWTH or not (growth or old.base):
            return None
        with Path(file.path).open("rb") as now, old.path.open("rb") as before:
            length = min(size, _COMPARED)
            for at in {0, size - length}:
                if os.pread(now.fileno(), length, at) != os.pread(before.fileno(), length, at):
                    return None
            now.seek(size)
            return self._append(old, chunks(now)) if growth else old

    def _append(self, base: Blob | None, data: Iterator[bytes]) -> Blob:
        hasher = base.hasher.copy() if base else hashlib.sha256()
        path, target = self._create(base)
        with target:
            for chunk in self._ticking(data):
                hasher.update(chunk)
                target.write(chunk)
            artifact = Artifact(size=target.tell(), sha256=hasher.hexdigest(), blob=self._stamp())
        return self._keep(Blob(artifact, path, base.artifact.blob if base else None, hasher=hasher))

    def receive(self, artifact: Artifact, base: Blob | None, data: Iterator[bytes]) -> Blob:
        """From a peer: all its bytes, or with `base` the rest."""
        path, target = self._create(base)
        try:
            with target:
                target.writelines(data)
        except BaseException:
            path.unlink()
            raise
        return self._keep(Blob(artifact, path, base.artifact.blob if base else None))

    def download(self, job: Storage, artifacts: Artifacts) -> dict[str, Blob]:
        """Those that are not here yet are read from the storage, and checked."""
        return {
            name: self.get(artifact.blob) or self._download(job, name, artifact)
            for name, artifact in artifacts.items()
        }

    def _download(self, job: Storage, name: str, artifact: Artifact) -> Blob:
        path, target = self._create(None)
        try:
            with target, job.open(artifact.location) as source:
                copy_checked(self._ticking(chunks(source)), target, name, artifact)
        except BaseException:
            path.unlink()
            raise
        return self._keep(Blob(artifact, path, stored=True))

    def _ticking(self, data: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in data:
            self._tick()
            yield chunk

    def _create(self, base: Blob | None) -> tuple[Path, BinaryIO]:
        """A file that is open at the end of `base`'s bytes."""
        self._files += 1
        self._folder.mkdir(exist_ok=True)
        path = self._folder / str(self._files)
        if base is None:
            return path, path.open("wb")
        path.hardlink_to(base.path)
        target = path.open("r+b")
        target.seek(base.artifact.size)
        return path, target

    def _keep(self, blob: Blob) -> Blob:
        self._held[blob.artifact.blob] = blob
        weakref.finalize(blob, _delete, blob.path, os.getpid()).atexit = False
        return blob


def _delete(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a loader process, which has a copy of the object
        path.unlink(missing_ok=True)
