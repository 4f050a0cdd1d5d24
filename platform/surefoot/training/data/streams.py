"""Batches from an iterable dataset.

Every worker reads the whole stream and keeps its own micro-batches, since splitting it among them
would make the order depend on their number.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from copy import deepcopy
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import IterableDataset

from surefoot.training import outputs
from surefoot.training.data.batching import Batch, Batching, Rows, Source, start_loader
from surefoot.training.data.seeding import derive, reseed
from surefoot.training.data.stream_state import Bookmark, StreamReader
from surefoot.training.errors import TrainingError
from surefoot.training.nested import checksum


class _Epoch(IterableDataset[Any]):
    """One epoch's steps from `first` on.

    Each is its sizes, whether it ends the epoch, a checksum, its micro-batches and a bookmark.
    """

    def __init__(
        self,
        batching: Batching,
        seed: int,
        epoch: int,
        first: int,
        bookmark: Bookmark | None,
        tick: Callable[[], None],
    ) -> None:
        self._batching = batching
        self._number = epoch
        self._key = (seed, "stream", epoch)
        self._reader = partial(
            StreamReader, batching.dataset, batching.batch_size, epoch, self._key, tick
        )
        self._first = first
        self._bookmark = bookmark

    def __iter__(self) -> Iterator[Any]:
        batching = self._batching
        least = batching.batch_size if batching.drop_last else 1
        if batching.sets_epoch and hasattr(batching.dataset, "set_epoch"):
            batching.dataset.set_epoch(self._number)
        with closing(self._reader()) as reader:
            reader.open(self._bookmark, self._first)
            while len(reader.samples) >= least:
                offset, samples, crc = reader.offset, reader.samples, reader.crc
                reader.advance()
                if offset >= self._first:
                    cuts = [samples[rows.start : rows.stop] for rows in batching.cut(len(samples))]
                    sizes, ends = [len(cut) for cut in cuts], len(reader.samples) < least
                    if batching.loader_workers:
                        cuts = [self.collate(offset, cuts, number) for number in range(len(cuts))]
                    yield sizes, ends, checksum(ends, crc), cuts, reader.bookmark()

    def collate(self, offset: int, cuts: list[Any], number: int) -> Any:
        reseed(derive(*self._key, offset, number))
        return self._batching.collate(cuts[number])

    def recut(self, cuts: list[Any], rows: Rows, seed: int) -> Any:
        reseed(seed)
        samples = [it for number, part in rows for it in cuts[number][part.start : part.stop]]
        return self._batching.collate(deepcopy(samples))


def _recut_collated(sizes: list[int], cuts: list[Any], rows: Rows, _seed: int) -> Any:
    """A loader process sends no single samples."""
    trees = [outputs.take_apart(cuts[number]) for number, _ in rows]
    for tree, (number, part) in zip(trees, rows, strict=True):
        outputs.keep_rows(tree, sizes[number], part)
    return outputs.build(outputs.join(trees, [len(part) for _, part in rows], "The batch"))


class StreamSource(Source):
    def __init__(
        self, batching: Batching, seed: int, device: torch.device, tick: Callable[[], None]
    ) -> None:
        """`tick` is called for each batch read, as reading up to a place may take long."""
        self._batching = batching
        self._open = partial(_Epoch, batching, seed, tick=tick)
        self._device = device
        self._epoch = self._open(0, 0, None)
        self._bookmark: Bookmark | None = None
        self._steps: Iterator[Any] = iter(())
        self._latest: tuple[int, int, Batch] | None = None

    def batch(self, epoch: int, offset: int, in_loop: int = 0) -> Batch:
        latest = self._latest
        if latest is not None and latest[:2] == (epoch, offset):
            return latest[2]
        if latest is not None and latest[0] == epoch and latest[1] < offset:
            skip = offset - latest[1] - 1
        else:
            skip, self._steps = 0, iter(())
            self._epoch = self._open(epoch, offset, self._bookmark)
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
        sizes, ends_epoch, crc, cuts, bookmark = found
        if self._batching.loader_workers:
            load, recut = cuts.__getitem__, partial(_recut_collated, sizes, cuts)
        else:
            load, recut = (
                partial(self._epoch.collate, offset, cuts),
                partial(self._epoch.recut, cuts),
            )
        bookmarks = {"": bookmark} if bookmark and not ends_epoch else {}
        self._latest = (
            epoch,
            offset,
            Batch(sizes, ends_epoch, load, recut, crc, bookmarks=bookmarks),
        )
        return self._latest[2]

    def seek(self, bookmarks: Mapping[str, Bookmark]) -> None:
        self._bookmark = bookmarks.get("")

    def restart_loaders(self) -> None:
        """Each epoch has a new one, and within an epoch a stream may not change."""

    def close(self) -> None:
        self._steps, self._latest = iter(()), None
