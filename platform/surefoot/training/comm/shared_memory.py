"""Memory that the workers of one node share.

The memory has no name in any folder, so it needs no room in /dev/shm and cannot outlive a killed
worker. A neighbour opens it through /proc.
"""

import mmap
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from surefoot import linux

Address = Sequence[int]  # process id, file descriptor, token


def available() -> bool:
    return os.environ.get("SUREFOOT_SHARED_MEMORY") != "0"


class Region:
    """Zeroed memory that neighbours can open for as long as this object lives."""

    def __init__(self, size: int) -> None:
        token = secrets.randbits(62)
        self._file = os.fdopen(linux.memfd_create(f"surefoot-{token}"), "r+b")
        self._file.truncate(size)
        self.memory = mmap.mmap(self._file.fileno(), size)
        self.address: Address = (os.getpid(), self._file.fileno(), token)


def path_to(pid: int, descriptor: int, name: str) -> Path:
    """Raises `OSError` if that process is gone, or is in another container."""
    path = Path(f"/proc/{pid}/fd/{descriptor}")
    if not str(path.readlink()).startswith(name):
        raise FileNotFoundError(f"{path} is not {name}")
    return path


def open_region(address: Address) -> mmap.mmap:
    pid, descriptor, token = address
    with path_to(pid, descriptor, f"/memfd:surefoot-{token} ").open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)
