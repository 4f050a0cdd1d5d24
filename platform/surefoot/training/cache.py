"""`run.cache`: a folder on a node, in which only a block that ends well leaves anything.

The script goes on using the folder's path, so it cannot be filled under another name and renamed.
Instead a listing from before the block stays beside it for as long as the block has not ended well.
"""

import ctypes
import json
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock

from surefoot.storage import Storage
from surefoot.training.errors import TrainingError

Listing = dict[str, list[int]]


@contextmanager
def cache_folder(root: Path, name: str) -> Iterator[Path]:
    if not name.strip("."):
        raise TrainingError(f"{name!r} cannot name a cache.")
    leaf, unfinished = quote(name, safe=""), Storage(str(root / "unfinished"))
    folder, mark = root / "folders" / leaf, f"{leaf}.json"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(root / f"{leaf}.lock"):
        if unfinished.exists(mark):
            _undo(folder, json.loads(unfinished.read(mark)))
        before = _listing(folder)
        unfinished.write(mark, json.dumps(before).encode())
        try:
            yield folder
        except BaseException:
            _undo(folder, before)
            raise
        if _listing(folder) != before:
            _flush(folder)
        (root / "unfinished" / mark).unlink()


def _listing(folder: Path) -> Listing:
    """A folder or an empty file, such as a lock, counts as unchanged for as long as it is there."""
    found, start = {}, len(str(folder)) + 1
    for parent, folders, files in os.walk(folder):
        for path in (f"{parent}/{name}" for name in (*folders, *files)):
            status = os.lstat(path)
            has_data = status.st_size and not stat.S_ISDIR(status.st_mode)
            found[path[start:]] = [status.st_size, status.st_mtime_ns] if has_data else []
    return found


def _undo(folder: Path, before: Listing) -> None:
    """What was changed cannot be had back, and the rest may depend on it, so then all goes."""
    now = _listing(folder)
    intact = all(now.get(name) == status for name, status in before.items())
    for name in sorted(now.keys() - (before.keys() if intact else set()), reverse=True):
        path = folder / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    folder.mkdir(exist_ok=True)


def _flush(folder: Path) -> None:
    """Or a machine that loses power could keep the files' names without their data."""
    descriptor = os.open(folder, os.O_RDONLY)
    ctypes.CDLL(None).syncfs(descriptor)
    os.close(descriptor)
