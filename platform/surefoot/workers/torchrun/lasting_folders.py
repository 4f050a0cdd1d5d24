"""A torchrun script's working folder and SUREFOOT_CHECKPOINT_DIR, and their published copy.

Where the storage is a folder, all nodes see it, and these folders lie within it. With an object
store each node has its own, which are filled from the published copy before each run.
"""

import fcntl
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil
from filelock import FileLock

from surefoot.checkpoints import catalog
from surefoot.checkpoints.catalog import WORKING, Artifact, Artifacts
from surefoot.linux import refresh_attributes
from surefoot.protocol.messages import Published
from surefoot.protocol.reports import Launch
from surefoot.storage import Storage
from surefoot.workers import synced_folder
from surefoot.workers.code import Code
from surefoot.workers.script_folders import LIMIT, WorkingFolder
from surefoot.workers.synced_folder import LOG_GROWTH, File, SyncedFolder

_QUIET = 0.5  # seconds without a change, after which the script is taken not to be saving
_PASSES = 5


class LastingFolders:
    def __init__(self, launch: Launch, code: Code, warn: Callable[[str], None]) -> None:
        self.published = Published("", {})
        self._job = Storage(launch.storage_url).job(launch.job_id)
        self._attempt, self._generation, self._serial = launch.attempt, 0, count()
        self._stored: Artifacts = {}  # uploaded, and perhaps not yet published
        self._own: Path | None = None
        if (root := self._job.local_path) is None:
            self._own = root = Path(launch.cache_dir).expanduser() / "torchrun" / launch.job_id
            root.parent.mkdir(parents=True, exist_ok=True)
            # Each of the job's workers on this node holds it, and so the last can tell that it is.
            self._users = os.open(f"{root}.users", os.O_CREAT | os.O_RDWR)
            fcntl.flock(self._users, fcntl.LOCK_SH)
        self._root = root = root.resolve()
        self.checkpoints = SyncedFolder(root / "torchrun")
        unpacked_at = _unpack_once(code, root / "working")
        self.working = WorkingFolder(root / "working" / "code", warn, unpacked_at)
        self.working.limit = LIMIT

    def written(self) -> dict[str, File]:
        """For any thread."""
        return self.checkpoints.scan() | self.working.written()

    def prepare(self, generation: int, published: Published | None) -> None:
        """`published` is this attempt's newest listing, which may not be in the storage yet."""
        self._generation, self._stored = generation, {}
        self.published = published or Published(
            "", catalog.as_published(catalog.list_artifacts(self._job))
        )
        self.checkpoints.path.mkdir(parents=True, exist_ok=True)
        self.working.listed = set(self.published.artifacts)
        if self._own is not None:
            marker, mark = self._own / "generation", f"{self._attempt:05}-{generation:08}"
            with FileLock(self._own / "lock"):
                if not marker.exists() or marker.read_text() < mark:
                    self._fetch()
                    marker.write_text(mark)

    def keep_showing_writes(self, pid: int, ended: threading.Event) -> None:
        """For a rank on another node than the one that publishes.

        NFS holds writes back until their file is closed or asked for its times. Until then, that
        node would see a file that nobody seems to be writing, and publish half of it.
        """
        while self._own is None and not ended.wait(_QUIET / 2):
            with suppress(psutil.Error):
                for process in (rank := psutil.Process(pid), *rank.children(recursive=True)):
                    for file in process.open_files():
                        if file.mode != "r" and Path(file.path).is_relative_to(self._root):
                            refresh_attributes(file.path)

    def release(self) -> None:
        if self._own is not None:
            with suppress(OSError):
                fcntl.flock(self._users, fcntl.LOCK_UN)
                fcntl.flock(self._users, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(self._own)

    def store(self, *, running: bool) -> bool:
        """Bring `published` up to the folders. False if a running script never left one alone.

        A copy made while the script is saving would hold half a checkpoint, so none is published.
        """
        listing, complete = dict(self.published.artifacts), True
        for folder in (self.checkpoints, self.working):
            if (copied := self._copy(folder, running)) is None:
                complete = False
            else:
                listing = {n: it for n, it in listing.items() if self._home(n) is not folder}
                listing |= copied
        if complete:
            self._stored = dict(listing)
        if listing != self.published.artifacts:
            self.published, self.working.listed = Published(self._stamp(), listing), set(listing)
        return complete

    def _home(self, name: str) -> SyncedFolder:
        return self.working if name.startswith(WORKING) else self.checkpoints

    def _copy(self, folder: SyncedFolder, running: bool) -> Artifacts | None:
        for _ in range(_PASSES):
            before = folder.scan_afresh()
            if running:
                time.sleep(_QUIET)
                if not _settled(before, folder.scan_afresh()):
                    continue
            artifacts = folder.store(before, self._store)
            if not running or _settled(before, folder.scan_afresh()):
                return artifacts
        return None

    def prune(self) -> bool:
        """Delete the bytes of replaced files. False while the storage still lists them."""
        needed = {artifact.blob for artifact in self.published.artifacts.values()}
        if {artifact.blob for artifact in catalog.list_artifacts(self._job).values()} != needed:
            return False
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
        folder = self._home(name)
        if artifact is None or not folder.holds(name, file, artifact):
            blob = self._stamp()
            with (
                folder.reading(name, file) as (source, hashed),
                self._job.create(f"blobs/{blob}") as target,
            ):
                stored = synced_folder.copy(synced_folder.chunks(source), target)
                hashed(stored.sha256)
            since = 0 if folder is self.working else -1
            artifact = Artifact(size=stored.size, sha256=stored.sha256, blob=blob, since=since)
        self._stored[name] = artifact
        return artifact

    def _fetch(self) -> None:
        """A script might take an empty folder, or a link, for a checkpoint. So those go too."""
        root, artifacts = self.checkpoints.path, dict(self.published.artifacts)
        working = {name: artifacts.pop(name) for name in [*artifacts] if name.startswith(WORKING)}
        unlisted = self.working.scan().keys() - working.keys()
        self.working.restore(working, self._read, remove=unlisted)
        for folder, folders, names in os.walk(root, topdown=False):
            for path in (Path(folder, name) for name in (*names, *folders)):
                if path.is_dir() and not path.is_symlink():
                    with suppress(OSError):  # unless it is empty
                        path.rmdir()
                elif path.is_symlink() or path.relative_to(root).as_posix() not in artifacts:
                    path.unlink()
        self.checkpoints.restore(artifacts, self._read)

    def _read(self, artifact: Artifact) -> Iterator[bytes]:
        with self._job.open(artifact.location) as source:
            yield from synced_folder.chunks(source)


def _unpack_once(code: Code, target: Path) -> int:
    """Returns when that was, by the file system's clock. Of several workers, the first wins."""
    if not target.exists():
        draft = target.with_name(f".{uuid.uuid4().hex}")
        try:
            code.unpack(draft / "code")
            (draft / "unpacked").touch()
            draft.rename(target)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            if not target.exists():
                raise
    return (target / "unpacked").stat().st_ctime_ns


def _settled(before: dict[str, File], after: dict[str, File]) -> bool:
    def appended_to(old: File, new: File) -> bool:
        return old.inode == new.inode and 0 < new.size - old.size < LOG_GROWTH

    return before.keys() == after.keys() and all(
        old == after[name] or appended_to(old, after[name]) for name, old in before.items()
    )
