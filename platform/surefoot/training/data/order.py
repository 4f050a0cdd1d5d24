"""The order of samples in an epoch, in constant memory."""

import numpy as np
from numpy.typing import NDArray

from surefoot.training.data.seeding import derive

_ROUNDS = 8
_BLOCK = 8192


class Shuffle:
    """A keyed permutation of `range(length)`: a Feistel network, walked until it lands in range.

    A checkpoint holds only a place in this order, so the order is part of the checkpoint format.
    """

    def __init__(self, length: int, seed: int, epoch: int) -> None:
        self.epoch = epoch
        self._length = length
        self._half = max(3, ((length - 1).bit_length() + 1) // 2)
        self._keys = [np.uint64(derive(seed, "order", epoch, turn)) for turn in range(_ROUNDS)]
        self._start = 0
        self._block: list[int] = []

    def take(self, places: range) -> list[int]:
        if places.start < self._start or places.stop > self._start + len(self._block):
            self._start = places.start
            stop = min(self._length, max(places.stop, places.start + _BLOCK))
            values = self._scramble(np.arange(places.start, stop, dtype=np.uint64))
            while (outside := values >= self._length).any():
                values[outside] = self._scramble(values[outside])
            self._block = values.tolist()
        return self._block[places.start - self._start : places.stop - self._start]

    def _scramble(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        half, mask = np.uint64(self._half), np.uint64((1 << self._half) - 1)
        left, right = values >> half, values & mask
        for key in self._keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        return (left << half) | right
