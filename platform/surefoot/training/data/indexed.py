"""Batches from a map-style dataset."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from surefoot.jobs.methods import MAX_FACTOR
from surefoot.training import devices
from surefoot.training.data import samplers
from surefoot.training.data.batching import Batch, Batching, Rows, Share, Source, start_loader
from surefoot.training.data.order import Shuffle
from surefoot.training.data.seeding import derive, reseed

Place = tuple[int, int, int]  # epoch, step within it, micro-batch


class _Indices:
    """Which samples lie at a place."""

    def __init__(self, batching: Batching, seed: int) -> None:
        self._batching = batching
        self._seed = seed
        self._length = batching.length or 0
        self._steps = batching.steps_per_epoch or 0
        self._shuffle: Shuffle | None = None

    @property
    def steps(self) -> int:
        """In this epoch."""
        order = self._batching.order
        return self._steps if order is None else len(order["ends"])

    @property
    def one_epoch(self) -> bool:
        """The next epoch's order is not known yet."""
        return self._batching.order is not None

    def _span(self, offset: int) -> range:
        if (order := self._batching.order) is not None:
            return samplers.span(order, offset)
        size = self._batching.batch_size
        return range(offset * size, min((offset + 1) * size, self._length))

    def rows(self, offset: int) -> list[range]:
        if (order := self._batching.order) is not None and "cuts" in order:
            return samplers.given_cut(order, offset)
        return self._batching.cut(len(self._span(offset)))

    def at(self, epoch: int, offset: int, number: int) -> list[Any]:
        batching, rows = self._batching, self.rows(offset)[number]
        if batching.contiguous:
            return [row * self.steps + offset for row in rows]
        places = self._span(offset)[rows.start : rows.stop]
        if batching.order is not None:
            drawn = batching.order["indices"][places.start : places.stop]
            return drawn.tolist() if isinstance(drawn, Tensor) else drawn
        if batching.mix:
            return batching.mix.indices(epoch, places, self._seed)
        if not batching.shuffle:
            return list(places)
        if self._shuffle is None or self._shuffle.epoch != epoch:
            self._shuffle = Shuffle(self._length, self._seed, epoch)
        return self._shuffle.take(places)


class _Reader:
    """Loads a micro-batch, in this process or in a loader process."""

    def __init__(self, batching: Batching, seed: int) -> None:
        self._batching = batching
        self._seed = seed

    def __getitem__(self, wanted: tuple[Place, list[Any]]) -> Any:
        (place, indices), dataset = wanted, self._batching.dataset
        if type(dataset) is TensorDataset and self._batching.collate_fn is None:
            rows = torch.tensor(indices, device=devices.CPU)
            return [
                tensor.index_select(0, rows if tensor.is_cpu else devices.copy(rows, tensor.device))
                for tensor in dataset.tensors
            ]
        reseed(derive(self._seed, "data", *place))
        return self._batching.collate(self._samples(indices))

    def _samples(self, indices: list[Any]) -> Any:
        dataset = self._batching.dataset
        if read_many := getattr(dataset, "__getitems__", None):
            return read_many(indices)
        return [dataset[index] for index in indices]

    def recut(self, indices: list[Any], seed: int) -> Any:
        """Each sample is augmented in the same way, whichever others it comes with."""
        found = []
        for index in indices:
            reseed(derive(self._seed, "probe", index))
            found.append(self._samples([index]))
        reseed(seed)
        listed = all(isinstance(it, list) and len(it) == 1 for it in found)
        return self._batching.collate([it[0] for it in found] if listed else self._samples(indices))


class _Schedule:
    """The places that this worker expects to need, from `start` on, as a DataLoader's sampler."""

    def __init__(self, indices: _Indices, share: Share, stride: int) -> None:
        self.start: Place = (0, 0, 0)
        self.issued: deque[Place] = deque()
        self._indices = indices
        self._share = share
        self._stride = stride

    def __iter__(self) -> Iterator[tuple[Place, list[Any]]]:
        self.issued.clear()
        for place in self._places():
            self.issued.append(place)
            yield place, self._indices.at(*place)

    def _places(self) -> Iterator[Place]:
        yield self.start
        steps = self._indices.steps
        idle = 0
        for step in count(self.start[0] * steps + self.start[1], self._stride):
            epoch, offset = divmod(step, steps)
            if self._indices.one_epoch and epoch > self.start[0]:
                return
            numbers = self._share(offset, len(self._indices.rows(offset)))
            idle = 0 if numbers else idle + 1
            if idle > 2 * MAX_FACTOR:  # two whole steps have nothing for this worker
                return
            yield from (place for n in numbers if (place := (epoch, offset, n)) > self.start)


class IndexedSource(Source):
    def __init__(
        self, batching: Batching, seed: int, device: torch.device, share: Share, stride: int = 1
    ) -> None:
        """Loader processes read ahead: this worker's share of every `stride`-th step."""
        self._indices = _Indices(batching, seed)
        self._reader = _Reader(batching, seed)
        self._schedule = _Schedule(self._indices, share, stride)
        self._batching = batching
        self._order = batching.order  # by which the loader processes have read ahead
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
        if self._order is not self._batching.order:
            self._order = self._batching.order
            self._schedule.issued.clear()
        return Batch(
            sizes=[len(rows) for rows in self._indices.rows(offset)],
            ends_epoch=offset == self._indices.steps - 1,
            load=lambda number: self._load((epoch, offset, number)),
            recut=partial(self._recut, epoch, offset),
        )

    def _recut(self, epoch: int, offset: int, rows: Rows, seed: int) -> Any:
        parts = (self._indices.at(epoch, offset, number)[it.start : it.stop] for number, it in rows)
        return self._reader.recut([index for part in parts for index in part], seed)

    def _load(self, place: Place) -> Any:
        if self._loader is None:
            return self._reader[place, self._indices.at(*place)]
        issued = self._schedule.issued
        if place not in issued:  # the shares have changed
            self._schedule.start = place
            self._ahead = start_loader(self._loader)
        while issued.popleft() != place:
            next(self._ahead)
        return next(self._ahead)

    def close(self) -> None:
        self._loader, self._ahead = None, iter(())
