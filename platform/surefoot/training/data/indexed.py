"""Batches from a map-style dataset."""

from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
from torch.utils.data import TensorDataset

from surefoot.jobs.methods import MAX_FACTOR
from surefoot.training import devices
from surefoot.training.data.batching import Batch, Batching, Share, Source, start_loader
from surefoot.training.data.order import Shuffle
from surefoot.training.data.seeding import derive, reseed

Place = tuple[int, int, int]  # epoch, step within it, micro-batch


class _MicroBatches:
    """Loads the micro-batch at a place, in this process or in a loader process."""

    def __init__(self, batching: Batching, seed: int) -> None:
        self._batching = batching
        self._seed = seed
        self._length = batching.length or 0
        self.steps = batching.steps_per_epoch or 0
        self._shuffle: Shuffle | None = None
        self._epoch: int | None = None

    def rows(self, offset: int) -> list[range]:
        size = self._batching.batch_size
        return self._batching.cut(min(size, self._length - offset * size))

    def _indices(self, epoch: int, offset: int, number: int) -> list[int]:
        rows = self.rows(offset)[number]
        if self._batching.contiguous:
            return [row * self.steps + offset for row in rows]
        first = offset * self._batching.batch_size
        places = range(first + rows.start, first + rows.stop)
        if self._batching.mix:
            return self._batching.mix.indices(epoch, places, self._seed)
        if not self._batching.shuffle:
            return list(places)
        if self._shuffle is None or self._shuffle.epoch != epoch:
            self._shuffle = Shuffle(self._length, self._seed, epoch)
        return self._shuffle.take(places)

    def __getitem__(self, place: Place) -> Any:
        dataset, indices = self._batching.dataset, self._indices(*place)
        if type(dataset) is TensorDataset and self._batching.collate_fn is None:
            rows = torch.tensor(indices, device=devices.CPU)
            return [
                tensor.index_select(0, rows if tensor.is_cpu else devices.copy(rows, tensor.device))
                for tensor in dataset.tensors
            ]
        reseed(derive(self._seed, "data", *place))
        if read_many := getattr(dataset, "__getitems__", None):
            return self._batching.collate(read_many(indices))
        return self._batching.collate([dataset[index] for index in indices])


class _Schedule:
    """The places that this worker expects to need, from `start` on, as a DataLoader's sampler."""

    def __init__(self, reader: _MicroBatches, share: Share, stride: int) -> None:
        self.start: Place = (0, 0, 0)
        self.issued: deque[Place] = deque()
        self._reader = reader
        self._share = share
        self._stride = stride

    def __iter__(self) -> Iterator[Place]:
        self.issued.clear()
        for place in self._places():
            self.issued.append(place)
            yield place

    def _places(self) -> Iterator[Place]:
        yield self.start
        steps = self._reader.steps
        idle = 0
        for step in count(self.start[0] * steps + self.start[1], self._stride):
            epoch, offset = divmod(step, steps)
            numbers = self._share(offset, len(self._reader.rows(offset)))
            idle = 0 if numbers else idle + 1
            if idle > 2 * MAX_FACTOR:  # two whole steps have nothing for this worker
                return
            yield from (place for n in numbers if (place := (epoch, offset, n)) > self.start)


class IndexedSource(Source):
    def __init__(
        self, batching: Batching, seed: int, device: torch.device, share: Share, stride: int = 1
    ) -> None:
        """Loader processes read ahead: this worker's share of every `stride`-th step."""
        self._reader = _MicroBatches(batching, seed)
        self._schedule = _Schedule(self._reader, share, stride)
        self._batching = batching
        self._device = device
        self._ahead: Iterator[Any] = iter(())
        self._loader: Any = None
        self.restart_loaders()

    def restart_loaders(self) -> None:
        self.close()
        self._schedule.issued.clear()
        if processes := self._batching.loader_workers:
            self._loader = self._batching.loader(
                self._reader,
                processes,
                self._device,
                sampler=self._schedule,
                persistent_workers=True,
            )

    def batch(self, epoch: int, offset: int, in_loop: int = 0) -> Batch:
        return Batch(
            sizes=[len(rows) for rows in self._reader.rows(offset)],
            ends_epoch=offset == self._reader.steps - 1,
            load=lambda number: self._load((epoch, offset, number)),
        )

    def _load(self, place: Place) -> Any:
        if self._loader is None:
            return self._reader[place]
        issued = self._schedule.issued
        if place not in issued:  # the shares have changed
            self._schedule.start = place
            self._ahead = start_loader(self._loader)
        while issued.popleft() != place:
            next(self._ahead)
        return next(self._ahead)

    def close(self) -> None:
        self._loader, self._ahead = None, iter(())
