"""The folder in SUREFOOT_CHECKPOINT_DIR, and its published copy among the job's artifacts.

Where the storage is a folder, all nodes see it, and this folder lies within it. With an object
store each node has one of its own, which is filled from the published copy before each run.
"""

import fcntl
import hashlib
import os
import shutil
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from surefoot.checkpoints import catalog
from surefoot.checkpoints.catalog import Artifact
from surefoot.protocol.messages import Published
from surefoot.protocol.reports import Launch
from surefoot.storage import Storage

_QUIET = 0.5  # seconds without a change, after which the script is taken not to be saving
_LOG_GROWTH = 1 << 20  # bytes: a file that has only grown by less is taken for a log
_PASSES = 5


class _Status(NamedTuple):
    size: int
    changed: int
    inode: int


class LastingFolder:
    def __init__(self, launch: Launch) -> None:
        self.published = Published("", {})
        self._job = Storage(launch.storage_url).job(launch.job_id)
        self._attempt, self._generation, self._serial = launch.attempt, 0, count()
        self._stored: dict[str, tuple[_Status, Artifact]] = {}
        self._own: Path | None = None
        if self._job.local_path is not None:
            self.path = self._job.local_path / "torchrun"
            return
        self._own = Path(launch.cache_dir).expanduser().resolve() / "torchrun" / launch.job_id
        self.path = self._own / "files"
        self._own.parent.mkdir(parents=True, exist_ok=True)
        # Each of the job's workers on this node holds it, and so the last can tell that it is.
        self._users = os.open(f"{self._own}.users", os.O_CREAT | os.O_RDWR)
        fcntl.flock(self._users, fcntl.LOCK_SH)

    def prepare(self, generation: int, published: Published | None) -> None:
        """`published` is this attempt's newest listing, which may not be in the storage yet."""
        self._generation, self._stored = generation, {}
        self.published = published or Published("", catalog.list_artifacts(self._job))
        self.path.mkdir(parents=True, exist_ok=True)
        if self._own is not None:
            marker, mark = self._own / "generation", f"{self._attempt:05}-{generation:08}"
            with FileLock(self._own / "lock"):
                if not marker.exists() or marker.read_text() < mark:
                    self._fetch()
                    marker.write_text(mark)

    def release(self) -> None:
        if self._own is not None:
            with suppress(OSError):
                fcntl.flock(self._users, fcntl.LOCK_UN)
                fcntl.flock(self._users, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(self._own)

    def store(self, *, running: bool) -> bool:
        """Bring `published` up to the folder. False if a running script never left it alone.

        A copy made while the script is saving would hold half a checkpoint, so none is published.
        """
        for _ in range(_PASSES):
            before = self._scan()
            if running:
                time.sleep(_QUIET)
                if not _settled(before, self._scan()):
                    continue
            listing = {name: self._store(name, status) for name, status in before.items()}
            if running and not _settled(before, self._scan()):
                continue
            artifacts = {name: artifact for name, artifact in listing.items() if artifact}
            self._stored = {name: self._stored[name] for name in artifacts}
            if artifacts != self.published.artifacts:
                self.published = Published(self._stamp(), artifacts)
            return True
        return False

    def prune(self) -> bool:
        """Delete the bytes of replaced files. False while the storage still lists them."""
        if catalog.list_artifacts(self._job) != self.published.artifacts:
            return False
        needed = {artifact.blob for artifact in self.published.artifacts.values()}
        needed |= {artifact.blob for _, artifact in self._stored.values()}
        newest = self._stamp()  # a later generation's are not for this one to judge
        for blob in self._job.names("blobs"):
            if blob < newest and blob not in needed:
                self._job.remove(f"blobs/{blob}")
        return True

    def _stamp(self) -> str:
        return f"{self._attempt:05}-{self._generation:08}-{next(self._serial):010}"

    def _scan(self) -> dict[str, _Status]:
        found = {}
        for folder, _, names in os.walk(self.path):
            for path in (Path(folder, name) for name in names):
                name = path.relative_to(self.path).as_posix()
                with suppress(FileNotFoundError, UnicodeError):  # just deleted, or not listable
                    if path.is_file() and name.encode():
                        status = path.stat()
                        found[name] = _Status(status.st_size, status.st_ctime_ns, status.st_ino)
        return found

    def _store(self, name: str, status: _Status) -> Artifact | None:
        known, artifact = self._stored.get(name, (None, self.published.artifacts.get(name)))
        path = self.path / name
        try:
            if artifact is None or (status != known and not _holds(path, artifact)):
                blob, digest, size = self._stamp(), hashlib.sha256(), 0
                with path.open("rb") as source, self._job.create(f"blobs/{blob}") as target:
                    while chunk := source.read(8 << 20):
                        digest.update(chunk)
                        size += len(chunk)
                        target.write(chunk)
                artifact = Artifact(size=size, sha256=digest.hexdigest(), blob=blob)
        except FileNotFoundError:
            if path.exists():
                raise
            return None
        self._stored[name] = status, artifact
        return artifact

    def _fetch(self) -> None:
        artifacts = self.published.artifacts
        for folder, folders, names in os.walk(self.path, topdown=False):
            for path in (Path(folder, name) for name in (*names, *folders)):
                if path.is_dir() and not path.is_symlink():
                    with suppress(OSError):  # if empty: a script might take it for a checkpoint
                        path.rmdir()
                    continue
                artifact = artifacts.get(path.relative_to(self.path).as_posix())
                if artifact is None or path.is_symlink() or not _holds(path, artifact):
                    path.unlink()
        for name, artifact in artifacts.items():
            if not (path := self.path / name).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                with self._job.open(artifact.location) as source, path.open("wb") as target:
                    shutil.copyfileobj(source, target)
                if not _holds(path, artifact):
                    raise OSError(f"the stored copy of {name} does not match its checksum")


def _settled(before: dict[str, _Status], after: dict[str, _Status]) -> bool:
    def appended_to(old: _Status, new: _Status) -> bool:
        return old.inode == new.inode and 0 < new.size - old.size < _LOG_GROWTH

    return before.keys() == after.keys() and all(
        old == after[name] or appended_to(old, after[name]) for name, old in before.items()
    )


def _holds(path: Path, artifact: Artifact) -> bool:
    with path.open("rb") as file:
        same_size = os.fstat(file.fileno()).st_size == artifact.size
        return same_size and hashlib.file_digest(file, "sha256").hexdigest() == artifact.sha256
