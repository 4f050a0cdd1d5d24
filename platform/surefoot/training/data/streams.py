"""Batches from an iterable dataset.

Every worker reads the whole stream and keeps its own micro-batches, since splitting it among them
would make the order depend on their number. A place is reached by reading up to it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import IterableDataset

from surefoot.training.data.batching import Batch, Batching, Source, start_loader
from surefoot.training.data.seeding import derive, reseed
from surefoot.training.errors import TrainingError
from surefoot.training.nested import checksum


class _Epoch(IterableDataset[Any]):
    """One epoch's steps from `first` on, each as (sizes, ends_epoch, checksum, micro-batches)."""

    def __init__(
        self, batching: Batching, seed: int, epoch: int, first: int, tick: Callable[[], None]
    ) -> None:
        self._batching = batching
        self._key = (seed, "stream", epoch)
        self._epoch = epoch
        self._first = first
        self._tick = tick

    def __iter__(self) -> Iterator[Any]:
        batching = self._batching
        if hasattr(batching.dataset, "set_epoch"):
            batching.dataset.set_epoch(self._epoch)
        reseed(derive(*self._key))
        stream = iter(batching.dataset)
        samples = self._pull(stream, 0)
        for offset in count():
            if not samples:
                return
            following = self._pull(stream, offset + 1)
            if offset >= self._first:
                cuts = [samples[rows.start : rows.stop] for rows in batching.cut(len(samples))]
                sizes, crc = [len(cut) for cut in cuts], checksum([samples, not following])
                if batching.loader_workers:
                    cuts = [self.collate(offset, cuts, number) for number in range(len(cuts))]
                yield sizes, not following, crc, cuts
            samples = following

    def _pull(self, stream: Iterator[Any], offset: int) -> list[Any]:
        reseed(derive(*self._key, offset))
        self._tick()
        size = self._batching.batch_size
        samples = list(islice(stream, size))
        return [] if self._batching.drop_last and len(samples) < size else samples

    def collate(self, offset: int, cuts: list[Any], number: int) -> Any:
        reseed(derive(*self._key, offset, number))
        return self._batching.collate(cuts[number])


class StreamSource(Source):
    def __init__(
        self, batching: Batching, seed: int, device: torch.device, tick: Callable[[], None]
    ) -> None:
        """`tick` is called for each batch read, as reading up to a place may take long."""
        self._batching = batching
        self._open = partial(_Epoch, batching, seed, tick=tick)
        self._device = device
        self._epoch = self._open(0, 0)
        self._steps: Iterator[Any] = iter(())
        self._latest: tuple[int, int, Batch] | None = None

    def batch(self, epoch: int, offset: int, in_loop: int = 0) -> Batch:
        latest = self._latest
        if latest is not None and latest[:2] == (epoch, offset):
            return latest[2]
        if latest is not None and latest[0] == epoch and latest[1] < offset:
            skip = offset - latest[1] - 1
        else:
            skip = 0
            self._epoch = self._open(epoch, offset)
            # One process at most: with more, datasets split themselves and the order changes.
            if self._batching.loader_workers:
                self._steps = start_loader(self._batching.loader(self._epoch, 1, self._device))
            else:
                self._steps = iter(self._epoch)
        found = next(islice(self._steps, skip, None), None)
        if found is None:
            raise TrainingError(
                f"The stream {type(self._batching.dataset).__name__} has no batch {offset} in "
                f"epoch {epoch}. Its __iter__ must start afresh each time, and give every worker "
                "the same samples."
            )
        sizes, ends_epoch, crc, cuts = found
        collated = self._batching.loader_workers
        load = cuts.__getitem__ if collated else partial(self._epoch.collate, offset, cuts)
        self._latest = epoch, offset, Batch(sizes, ends_epoch, load, crc)
        return self._latest[2]

    def restart_loaders(self) -> None:
        """Each epoch has a new one, and within an epoch a stream may not change."""

    def close(self) -> None:
        self._steps, self._latest = iter(()), None
