"""The folder in SUREFOOT_CHECKPOINT_DIR, and its published copy among the job's artifacts.

Where the storage is a folder, all nodes see it, and this folder lies within it. With an object
store each node has one of its own, which is filled from the published copy before each run.
"""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from filelock import FileLock

from surefoot.checkpoints import catalog
from surefoot.checkpoints.catalog import Artifact, Artifacts
from surefoot.protocol.messages import Published
from surefoot.protocol.reports import Launch
from surefoot.storage import Storage
from surefoot.workers import synced_folder
from surefoot.workers.synced_folder import LOG_GROWTH, File, SyncedFolder

_QUIET = 0.5  # seconds without a change, after which the script is taken not to be saving
_PASSES = 5


class CheckpointDir:
    def __init__(self, launch: Launch) -> None:
        self.published = Published("", {})
        self._job = Storage(launch.storage_url).job(launch.job_id)
        self._attempt, self._generation, self._serial = launch.attempt, 0, count()
        self._stored: Artifacts = {}  # uploaded, and perhaps not yet published
        self._own: Path | None = None
        if self._job.local_path is not None:
            self._folder = SyncedFolder(self._job.local_path / "torchrun")
            return
        self._own = Path(launch.cache_dir).expanduser().resolve() / "torchrun" / launch.job_id
        self._folder = SyncedFolder(self._own / "files")
        self._own.parent.mkdir(parents=True, exist_ok=True)
        # Each of the job's workers on this node holds it, and so the last can tell that it is.
        self._users = os.open(f"{self._own}.users", os.O_CREAT | os.O_RDWR)
        fcntl.flock(self._users, fcntl.LOCK_SH)

    @property
    def path(self) -> Path:
        return self._folder.path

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
            before = self._folder.scan()
            if running:
                time.sleep(_QUIET)
                if not _settled(before, self._folder.scan()):
                    continue
            artifacts = self._folder.store(before, self._store)
            if running and not _settled(before, self._folder.scan()):
                continue
            self._stored = dict(artifacts)
            if artifacts != self.published.artifacts:
                self.published = Published(self._stamp(), artifacts)
            return True
        return False

    def prune(self) -> bool:
        """Delete the bytes of replaced files. False while the storage still lists them."""
        if catalog.list_artifacts(self._job) != self.published.artifacts:
            return False
        needed = {artifact.blob for artifact in self.published.artifacts.values()}
        needed |= {artifact.blob for artifact in self._stored.values()}
        newest = self._stamp()  # a later generation's are not for this one to judge
        for blob in self._job.names("blobs"):
            if blob < newest and blob not in needed:
                self._job.remove(f"blobs/{blob}")
        return True

    def _stamp(self) -> str:
        return f"{self._attempt:05}-{self._generation:08}-{next(self._serial):010}"

    def _store(self, name: str, file: File) -> Artifact:
        artifact = self._stored.get(name, self.published.artifacts.get(name))
        if artifact is None or not self._folder.holds(name, file, artifact):
            blob = self._stamp()
            with (
                self._folder.reading(name, file) as (source, hashed),
                self._job.create(f"blobs/{blob}") as target,
            ):
                stored = synced_folder.copy(synced_folder.chunks(source), target)
                hashed(stored.sha256)
            artifact = Artifact(size=stored.size, sha256=stored.sha256, blob=blob)
        self._stored[name] = artifact
        return artifact

    def _fetch(self) -> None:
        """A script might take an empty folder, or a link, for a checkpoint. So those go too."""
        artifacts = self.published.artifacts
        for folder, folders, names in os.walk(self.path, topdown=False):
            for path in (Path(folder, name) for name in (*names, *folders)):
                if path.is_dir() and not path.is_symlink():
                    with suppress(OSError):  # unless it is empty
                        path.rmdir()
                elif path.is_symlink() or path.relative_to(self.path).as_posix() not in artifacts:
                    path.unlink()
        self._folder.restore(artifacts, self._read)

    def _read(self, artifact: Artifact) -> Iterator[bytes]:
        with self._job.open(artifact.location) as source:
            yield from synced_folder.chunks(source)


def _settled(before: dict[str, File], after: dict[str, File]) -> bool:
    def appended_to(old: File, new: File) -> bool:
        return old.inode == new.inode and 0 < new.size - old.size < LOG_GROWTH

    return before.keys() == after.keys() and all(
        old == after[name] or appended_to(old, after[name]) for name, old in before.items()
    )
