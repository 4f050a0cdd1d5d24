"""Reads a stream from any place: by its `state_dict` if that proves right, or else from its start.

A state may leave something out, as Hugging Face's does with a shuffle buffer. So a bookmark has the
state from a few samples earlier, and a checksum of those.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from typing import Any

from surefoot.checkpoints.codec import UnsupportedState, pack, unpack
from surefoot.training.data.seeding import derive, reseed
from surefoot.training.nested import checksum

HUGGING_FACE_STREAMS = "datasets.iterable_dataset"  # the module of all their parts
_PROOF = 16  # samples
_BUDGET = 50  # a state is taken after this many times as long as the last one took

# The epoch; the batch before which the state was taken; that state, packed; the last batch that
# was read; and a checksum of all from the one to the other. Checkpoints hold this.
Bookmark = tuple[int, int, bytes, int, int]


def has_state(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def forget_loaded_state(thing: Any, depth: int = 3) -> None:
    """Hugging Face's streams would start from a loaded state again, at their next `__iter__`."""
    if any(cls.__module__ == HUGGING_FACE_STREAMS for cls in type(thing).__mro__):
        if has_state(thing):
            thing.load_state_dict({})
    elif depth:
        held = getattr(thing, "__dict__", thing)
        parts = held.values() if isinstance(held, dict) else held if type(held) is list else ()
        for part in islice(parts, 256):
            forget_loaded_state(part, depth - 1)


@dataclass
class _Mark:
    offset: int
    state: bytes
    samples: int = 0  # read since
    crc: int = 0


class StreamReader:
    """One epoch of a stream. `samples` is the batch at `offset`, and is empty past the end."""

    def __init__(
        self, dataset: Any, size: int, epoch: int, key: tuple[Any, ...], tick: Callable[[], None]
    ) -> None:
        self.samples: list[Any] = []
        self.crc = 0  # of those
        self.offset = -1
        self._dataset = dataset
        self._size = size
        self._epoch = epoch
        self._key = key
        self._tick = tick
        self._stream: Iterator[Any] = iter(())
        self._marks = deque[_Mark]()
        self._next_mark = 0.0
        self._loaded = False

    def open(self, bookmark: Bookmark | None, offset: int) -> None:
        """At that offset or before it."""
        if not (
            bookmark and bookmark[0] == self._epoch and bookmark[3] <= offset
        ) or not self._seek(bookmark):
            self._begin(0)
            self.advance()

    def _begin(self, offset: int) -> None:
        reseed(derive(*self._key))
        self._stream, self.offset = iter(self._dataset), offset - 1
        self._marks.clear()

    def _seek(self, bookmark: Bookmark) -> bool:
        _, first, state, last, crc = bookmark
        own, self._loaded = has_state(self._dataset), True
        attributes = dict(getattr(self._dataset, "__dict__", {}))
        before = deepcopy(self._dataset.state_dict()) if own else None
        with suppress(Exception):  # it may be another job's, whose stream had other fields
            if own:
                iter(self._dataset)  # torchdata's has begun one, to take that state from
                self._dataset.load_state_dict(unpack(state))
            self._begin(first)
            if not own:
                self._stream.load_state_dict(unpack(state))  # type: ignore[attr-defined]
            self._marks.append(mark := _Mark(first, state))
            while self.offset < last:
                self._read()
            if mark.crc == crc:
                return True
        self._stream = iter(())
        if own:
            self._dataset.load_state_dict(before)
            # That may be the place of an earlier reading, from which the next would now begin.
            getattr(self._dataset, "__dict__", {}).update(attributes)
        self.close()
        return False

    def advance(self) -> None:
        holder: Any = self._dataset if has_state(self._dataset) else self._stream
        if (
            self.offset >= 0
            and has_state(holder)
            and (began := time.monotonic()) >= self._next_mark
        ):
            with suppress(UnsupportedState):
                self._marks.append(_Mark(self.offset + 1, pack(holder.state_dict(), "its state")))
            self._next_mark = began + (time.monotonic() - began) * _BUDGET
        self._read()
        while len(self._marks) > 1 and self._marks[1].samples >= _PROOF:
            self._marks.popleft()

    def _read(self) -> None:
        self.offset += 1
        reseed(derive(*self._key, self.offset))
        self._tick()
        self.samples = list(islice(self._stream, self._size))
        self.crc = checksum(self.samples)
        for mark in self._marks:
            mark.samples, mark.crc = mark.samples + len(self.samples), checksum(self.crc, mark.crc)

    def bookmark(self) -> Bookmark | None:
        if not self._marks or (mark := self._marks[0]).samples < _PROOF:
            return None
        return self._epoch, mark.offset, mark.state, self.offset, mark.crc

    def close(self) -> None:
        if self._loaded:
            forget_loaded_state(self._dataset)
            self._loaded = False
