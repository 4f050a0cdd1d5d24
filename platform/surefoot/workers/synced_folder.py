"""A folder that a script writes, kept in step with a listing of artifacts."""

import errno
import hashlib
import os
import stat
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from surefoot.checkpoints.catalog import Artifact, Artifacts, StoredFile
from surefoot.linux import refresh_attributes
from surefoot.text import valid_unicode
from surefoot.workers.open_files import move_to_end

CHUNK = 8 << 20  # bytes
LOG_GROWTH = 1 << 20  # bytes: a file that has only grown by less may be a log
_CLOCK_GRAIN = 50_000_000  # nanoseconds within which a second write may not move a file's time


class File(NamedTuple):
    """As a scan found it. Two are equal if nothing has written to the file in between."""

    path: str
    size: int
    changed: int  # in nanoseconds since the epoch
    inode: int


class DamagedCopy(OSError):
    def __init__(self, name: str) -> None:
        super().__init__(f"the stored copy of {name} does not match its checksum")


def chunks(source: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: source.read(CHUNK), b"")


def copy(data: Iterator[bytes], target: BinaryIO) -> StoredFile:
    digest, size = hashlib.sha256(), 0
    for chunk in data:
        digest.update(chunk)
        size += len(chunk)
        target.write(chunk)
    return StoredFile(size=size, sha256=digest.hexdigest())


def copy_checked(data: Iterator[bytes], target: BinaryIO, name: str, artifact: Artifact) -> None:
    if copy(data, target).sha256 != artifact.sha256:
        raise DamagedCopy(name)


class SyncedFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._hashed: dict[str, tuple[File, str]] = {}  # so that no unchanged file is read twice
        self._whole = True

    def scan(self) -> dict[str, File]:
        """By name, as a listing has it."""
        return self._walk()

    def scan_afresh(self) -> dict[str, File]:
        """For a folder that other nodes write to as well."""
        for file in self._walk().values():
            refresh_attributes(file.path)
        return self.scan()

    def _walk(self) -> dict[str, File]:
        return files_in(self.path)

    def path_of(self, name: str) -> Path:
        return self.path / name

    def store(
        self, files: dict[str, File], store: Callable[[str, File], Artifact]
    ) -> dict[str, Artifact]:
        """The listing of a scan. `store` gives each file's artifact, old or new."""
        if not self._whole:  # what `restore` did not finish must not pass for the script's work
            raise OSError(f"{self.path} was not restored in full")
        listing = {}
        for name, file in files.items():
            try:
                listing[name] = store(name, file)
            except FileNotFoundError:
                if Path(file.path).exists():
                    raise
        self._hashed = {name: it for name, it in self._hashed.items() if name in listing}
        return listing

    def holds(self, name: str, file: File, artifact: StoredFile) -> bool:
        if file.size != artifact.size:
            return False
        known, digest = self._hashed.get(name, (None, ""))
        if file != known:
            began = time.time_ns()
            with Path(file.path).open("rb") as source:
                digest = hashlib.file_digest(source, "sha256").hexdigest()
            self._remember(name, file, digest, began)
        return digest == artifact.sha256

    @contextmanager
    def reading(self, name: str, file: File) -> Iterator[tuple[BinaryIO, Callable[[str], None]]]:
        """The open file, and a function to call with its SHA-256."""
        began = time.time_ns()
        with Path(file.path).open("rb") as source:
            yield source, lambda digest: self._remember(name, file, digest, began)

    def _remember(self, name: str, file: File, digest: str, read_at: int) -> None:
        if read_at - file.changed >= _CLOCK_GRAIN:  # or it could change again unnoticed
            self._hashed[name] = file, digest

    def restore(
        self,
        artifacts: Artifacts,
        read: Callable[[Artifact], Iterator[bytes]],
        remove: Collection[str] = (),
    ) -> None:
        """Make it hold these files, and none of those in `remove`."""
        self._whole, files = False, self.scan()
        for name in files.keys() & set(remove):
            Path(files[name].path).unlink()
        if remove:
            self._remove_empty_folders(
                {n[:at] for n in remove for at, it in enumerate(n) if it == "/"}
            )
        for name, artifact in artifacts.items():
            if name not in files or not self.holds(name, files[name], artifact):
                path = Path(files[name].path) if name in files else self.path_of(name)
                path.parent.mkdir(parents=True, exist_ok=True)
                if path.is_symlink():  # or this would write to the file that it points to
                    path.unlink()
                with path.open("wb") as target:  # in place, since the script may hold it open
                    copy_checked(read(artifact), target, name, artifact)
                move_to_end(path.stat())
        self._whole = True

    def _remove_empty_folders(self, folders: set[str]) -> None:
        for folder in sorted(folders - {"."}, reverse=True):
            with suppress(OSError):
                self.path_of(folder).rmdir()


def files_in(root: Path, wanted: Callable[[str], bool] = bool) -> dict[str, File]:
    """`wanted` is asked for each file's and each folder's own name."""
    found, start = {}, len(str(root)) + 1
    for folder, folders, names in os.walk(root):
        folders[:] = filter(wanted, folders)
        for path in (f"{folder}/{name}" for name in filter(wanted, names)):
            if (file := _file_at(path)) is not None:
                found[valid_unicode(path[start:])] = file
    return found


def _file_at(path: str) -> File | None:
    try:
        status = os.stat(path)  # noqa: PTH116  (a Path would take most of a scan's time)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):  # deleted, or a broken link
            return None
        raise
    regular = stat.S_ISREG(status.st_mode)
    return File(path, status.st_size, status.st_ctime_ns, status.st_ino) if regular else None
