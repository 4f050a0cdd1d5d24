"""`run.output_dir`: a local folder on each worker, of which the leader's is published."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from surefoot.checkpoints.catalog import Artifact
from surefoot.protocol.messages import Published
from surefoot.storage import Storage

Signature = tuple[int, int, int]
_CLOCK_GRAIN = 50_000_000  # nanoseconds within which a second write may not move a file's time


class Outputs:
    def __init__(self, folder: Path, job: Storage, stamp: Callable[[], str]) -> None:
        self.published = Published("", {})
        self._folder = folder
        self._job = job
        self._stamp = stamp
        self._here: dict[str, tuple[Signature | None, Artifact]] = {}  # as last sent or fetched

    def learn(self, published: Published | None) -> None:
        if published is not None and published.stamp > self.published.stamp:
            self.published = published

    def publish(self) -> Published | None:
        """Store the files that changed. Returns the new listing, if it is a new one."""
        # A file that could not be fetched is not one that the script deleted.
        listing = {n: a for n, a in self.published.artifacts.items() if n not in self._here}
        for name, path in self._files():
            try:
                signature = _signature(path)
                known, artifact = self._here.get(name, (None, None))
                changed = known is None or signature != known
                if artifact is None or (changed and not _holds(path, artifact)):
                    artifact = self._upload(path)
            except FileNotFoundError:
                if path.exists():
                    raise
                continue
            self._here[name] = signature, artifact
            listing[name] = artifact
        self._here = {name: known for name, known in self._here.items() if name in listing}
        if listing == self.published.artifacts:
            return None
        self.published = Published(self._stamp(), listing)
        return self.published

    def fetch(self) -> None:
        """Bring the folder up to what was published."""
        artifacts = self.published.artifacts
        for name in self._here.keys() - artifacts.keys():
            (self._folder / name).unlink(missing_ok=True)
            del self._here[name]
        for name, artifact in artifacts.items():
            if name not in self._here or self._here[name][1] != artifact:
                path = self._folder / name
                path.parent.mkdir(parents=True, exist_ok=True)
                # Written in place, since the script may hold the file open.
                with self._job.open(artifact.location) as source, path.open("wb") as target:
                    shutil.copyfileobj(source, target)
                self._here[name] = _signature(path), artifact

    def _files(self) -> Iterator[tuple[str, Path]]:
        for folder, _, names in os.walk(self._folder):
            for path in (Path(folder, name) for name in names):
                if path.is_file():
                    name = path.relative_to(self._folder).as_posix()
                    yield name.encode(errors="replace").decode(), path

    def _upload(self, path: Path) -> Artifact:
        blob, digest, size = self._stamp(), hashlib.sha256(), 0
        with path.open("rb") as source, self._job.create(f"blobs/{blob}") as target:
            while chunk := source.read(8 << 20):
                digest.update(chunk)
                size += len(chunk)
                target.write(chunk)
        return Artifact(size=size, sha256=digest.hexdigest(), blob=blob)


def _signature(path: Path) -> Signature | None:
    """None for a file so fresh that it could change again unnoticed."""
    status = path.stat()
    fresh = time.time_ns() - status.st_ctime_ns < _CLOCK_GRAIN
    return None if fresh else (status.st_size, status.st_ctime_ns, status.st_ino)


def _holds(path: Path, artifact: Artifact) -> bool:
    with path.open("rb") as file:
        same_size = os.fstat(file.fileno()).st_size == artifact.size
        return same_size and hashlib.file_digest(file, "sha256").hexdigest() == artifact.sha256
