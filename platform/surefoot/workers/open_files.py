"""Files that the script holds open for writing, such as a log."""

import fcntl
import gc
import io
import os
import weakref
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Any

_BUFFERING = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom


def _descriptors(inodes: Container[int]) -> Iterator[tuple[int, os.stat_result]]:
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with suppress(OSError):  # closed meanwhile
            status = os.fstat(descriptor)
            if status.st_ino in inodes and _mode(descriptor) != os.O_RDONLY:
                yield descriptor, status


def move_to_end(file: os.stat_result) -> None:
    """After its content was replaced, so that the script's next row follows the last."""
    for descriptor, status in _descriptors({file.st_ino}):
        if os.path.samestat(status, file):
            os.lseek(descriptor, 0, os.SEEK_END)


def open_to_read_and_write(inodes: Container[int]) -> set[int]:
    """As a database or a memory-mapped file is."""
    found = _descriptors(inodes)
    return {status.st_ino for descriptor, status in found if _mode(descriptor) == os.O_RDWR}


def _mode(descriptor: int) -> int:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE


def flush_all() -> None:
    for file in _file_objects():
        with suppress(ValueError, OSError):  # closed
            file.flush()


def _file_objects() -> list[Any]:
    return [it for it in gc.get_objects() if type(it) in _BUFFERING]


class Buffers:
    """Finding a descriptor's file object takes a look at every object, so it is remembered."""

    def __init__(self) -> None:
        self._objects: dict[tuple[int, int], list[weakref.ref[Any]]] = {}

    def flush(self, inodes: Container[int]) -> bool:
        """False if none of these files is open."""
        wanted = {(descriptor, status.st_ino) for descriptor, status in _descriptors(inodes)}
        self._objects = {
            key: held
            for key, held in self._objects.items()
            if key in wanted and all(map(_is_open, held))
        }
        if new := {key[0]: key for key in wanted - self._objects.keys()}:
            self._objects |= {key: [] for key in new.values()}
            for file in _file_objects():
                with suppress(ValueError, OSError, AttributeError, KeyError):
                    self._objects[new[file.fileno()]].append(weakref.ref(file))
        for held in self._objects.values():
            for file in filter(None, (reference() for reference in held)):
                with suppress(ValueError, OSError):
                    file.flush()
        return bool(wanted)


def _is_open(reference: "weakref.ref[Any]") -> bool:
    with suppress(ValueError):  # detached
        return (file := reference()) is not None and not file.closed
    return False
