"""Lasting files, in a local folder or an object store."""

import io
import os
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import get_protocol

STORAGE_SILENCE = 60  # seconds that one write may take before a job warns of it
_PART = 50 << 20  # bytes in one request to an object store
_READERS = 8
# Cloudflare R2 refuses parts of several sizes, and s3fs does not retry what it reads concurrently.
_S3 = {"default_block_size": _PART, "fixed_upload_size": True, "max_concurrency": 1}


class NotShared(ValueError):
    def __init__(self, node: str, url: str) -> None:
        super().__init__(
            f"{node} cannot see the job's files at {url}. All nodes must share the server's "
            "storage: mount that folder on each, or use --storage s3://..."
        )


class StorageOutage(OSError):
    def __init__(self, error: Exception) -> None:
        super().__init__(f"The storage cannot be read: {error}")


class Storage:
    """A folder of files that appear whole or not at all. Paths are relative, with slashes."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        options = _S3 if get_protocol(self.url) in ("s3", "s3a") else {}
        # Other processes write here too, so a remembered listing would be wrong.
        self._fs, self._root = fsspec.url_to_fs(self.url, use_listings_cache=False, **options)

    def within(self, path: str) -> "Storage":
        return Storage(f"{self.url}/{path}")

    def job(self, job_id: str) -> "Storage":
        return self.within(f"jobs/{job_id}")

    @property
    def local_path(self) -> Path | None:
        return Path(self._root) if isinstance(self._fs, LocalFileSystem) else None

    def exists(self, path: str) -> bool:
        """Raises if the storage cannot say, where fsspec's `exists` would answer no."""
        try:
            self._fs.info(f"{self._root}/{path}")
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def names(self, path: str) -> list[str]:
        """What a folder holds; nothing if there is no such folder."""
        try:
            entries = self._fs.ls(f"{self._root}/{path}", detail=False)
        except FileNotFoundError:
            return []
        return sorted(entry.rstrip("/").rpartition("/")[2] for entry in entries)

    def open(self, path: str) -> BinaryIO:
        return self._fs.open(f"{self._root}/{path}", "rb")

    def read(self, path: str) -> bytes:
        name = f"{self._root}/{path}"
        if self.local_path is not None or (size := self._fs.size(name)) <= _PART:
            return self._fs.cat_file(name)

        def part(start: int) -> bytes:
            return self._fs.cat_file(name, start=start, end=min(start + _PART, size))

        with ThreadPoolExecutor(_READERS) as pool:
            return b"".join(pool.map(part, range(0, size, _PART)))

    def version(self, path: str) -> str:
        """It differs once the file has been written again."""
        return self._fs.ukey(f"{self._root}/{path}")

    @contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        """Write a file that takes its name only if the block ends well."""
        if self.local_path is None:
            upload = self._fs.open(f"{self._root}/{path}", "wb", autocommit=False)
            try:
                with upload:
                    yield cast(BinaryIO, _InPieces(upload))
                upload.commit()
            except BaseException:
                with suppress(Exception):
                    upload.discard()
                raise
        else:
            with _durably(self.local_path / path) as file:
                yield file

    def write(self, path: str, data: bytes) -> None:
        with self.create(path) as file:
            file.write(data)

    def copy_to(self, path: str, target: "Storage", target_path: str) -> None:
        with self.open(path) as source, target.create(target_path) as file:
            shutil.copyfileobj(source, file)

    def remove(self, path: str = "") -> None:
        """Delete a file or a folder, if it is there."""
        target = f"{self._root}/{path}".rstrip("/")
        with suppress(FileNotFoundError):
            if self.local_path is not None:
                self._fs.rm(target, recursive=True)
                return
            # An object store's `rm` would read "[1]" or "*" in a name as a pattern.
            for file in self._fs.find(target):
                self._fs.rm_file(file)


class _InPieces(io.RawIOBase):
    """An upload copies all that it is given at once, and twice."""

    def __init__(self, upload: BinaryIO) -> None:
        self._upload = upload

    def write(self, data: Any) -> int:
        view, piece = memoryview(data), _PART // 10
        for at in range(0, view.nbytes, piece):
            self._upload.write(view.cast("B")[at : at + piece])
        return view.nbytes


def _make_folder(folder: Path) -> int:
    """Returns the mode for what is made in it: private in a private one, and else by the umask."""
    try:
        return 0o777 if folder.stat().st_mode & 0o077 else 0o700
    except FileNotFoundError:
        mode = _make_folder(folder.parent)
        folder.mkdir(mode, exist_ok=True)
        return mode


@contextmanager
def _durably(target: Path) -> Iterator[BinaryIO]:
    mode = _make_folder(target.parent) & 0o666
    draft = target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
