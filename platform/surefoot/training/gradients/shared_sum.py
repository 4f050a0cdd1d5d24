"""Gradient sums between CPU workers on one node, through shared memory."""

import mmap
from collections.abc import Callable

import torch
from torch import Tensor

from surefoot.training.comm.shared_memory import Address, open_region
from surefoot.training.errors import Interrupted
from surefoot.training.gradients import tree

_CHUNK = 1 << 16  # elements: a sum is handed out while it is still in the cache


class Neighbours:
    """The buckets of the other workers, kept open from one sum to the next."""

    def __init__(self, view_flats: Callable[[mmap.mmap], list[Tensor]]) -> None:
        self._view_flats = view_flats
        self._recent: dict[int, list[Tensor]] = {}
        self._older: dict[int, list[Tensor]] = {}

    def open(self, addresses: list[Address]) -> list[list[Tensor]]:
        known, found = self._older | self._recent, {}
        for address in addresses:
            token = address[2]
            if token not in known:
                try:
                    known[token] = self._view_flats(open_region(address))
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
