"""Sums between CPU workers on one node, through memory that they share.

The memory has no name in any folder, so it needs no room in /dev/shm and cannot outlive a killed
worker. A neighbour opens it through /proc.
"""

import mmap
import os
import secrets
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from surefoot import linux
from surefoot.training.errors import Interrupted
from surefoot.training.gradients import tree

Address = Sequence[int]  # process id, file descriptor, token
_CHUNK = 1 << 16  # elements: a sum is handed out while it is still in the cache


def available() -> bool:
    return sys.platform == "linux" and os.environ.get("SUREFOOT_SHARED_MEMORY") != "0"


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


class Neighbours:
    """The buckets of the other workers, kept open from one sum to the next."""

    def __init__(self, carve: Callable[[mmap.mmap], list[Tensor]]) -> None:
        self._carve = carve
        self._recent: dict[int, list[Tensor]] = {}
        self._older: dict[int, list[Tensor]] = {}

    def open(self, addresses: list[Address]) -> list[list[Tensor]]:
        known, found = self._older | self._recent, {}
        for address in addresses:
            token = address[2]
            if token not in known:
                try:
                    known[token] = self._carve(open_region(address))
                except OSError:
                    raise Interrupted("a neighbour's memory is gone") from None
            found[token] = known[token]
        self._older, self._recent = self._recent, found
        return list(found.values())


def fold_slice(
    pieces: list[tree.Piece[list[Tensor]]], results: list[list[Tensor]], rank: int
) -> None:
    """Sum this worker's slice of every bucket, and write it into each worker's result.

    The sum is taken in place, in the first piece. Nobody else touches this slice meanwhile.
    """
    for number, flat in enumerate(results[0]):
        width = len(flat) // len(results)
        for start in range(rank * width, (rank + 1) * width, _CHUNK):
            cut = slice(start, min(start + _CHUNK, (rank + 1) * width))
            parts = ((first, leaves, flats[number][cut]) for first, leaves, flats in pieces)
            total = tree.total(parts, torch.Tensor.add_)
            for flats in results:
                if flats is not pieces[0][2]:
                    flats[number][cut] = total
