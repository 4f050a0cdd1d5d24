"""The job's shards: who holds each, and which tensors belong to it now.

All workers have the same table. It changes only where all run the same code, or as a round commits.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from surefoot import placement
from surefoot.jobs.methods import Shard as Settings
from surefoot.training.comm.group import WorkerGroup
from surefoot.training.errors import TrainingError
from surefoot.training.sharded_tensor import (
    Owner,
    ShardedTensor,
    ShardStorage,
    View,
    become,
    meta_of,
    private,
)
from surefoot.training.sharding import aliases

_FETCHES, _MOST_FETCHED = 32, 256 << 20  # in a pass over the model; bytes in one


@dataclass(eq=False)
class Shard:
    """One parameter's optimiser state. With `full`, its values and its gradient too."""

    number: int
    name: str
    holders: list[str]  # some may have been lost since
    size: int = 0  # bytes, with those of the tensors that it is expected to get
    storages: list[ShardStorage] = field(default_factory=list)
    values: ShardStorage | None = None
    parameter: Tensor = field(init=False)  # which a joiner finds as it loads the state


class Shards:
    def __init__(self, settings: Settings, group: WorkerGroup) -> None:
        self.full, self.copies = settings.level == "full", settings.copies
        self.group = group
        self.owner: Owner  # of their storages
        self.table: dict[int, Shard] = {}
        self.of: dict[Tensor, Shard] = {}  # by parameter
        self.optimizers: dict[str, Optimizer] = {}  # whose state is sharded
        self.numbered = 0  # shards and storages so far
        # With those that only the script still holds, such as a gradient from before a zeroing.
        self.storages = weakref.WeakValueDictionary[int, ShardStorage]()
        self.layer_of: dict[ShardStorage, tuple[ShardStorage, ...]] = {}
        self._ranks: tuple[object, dict[int, int]] = None, {}

    def add(self, name: str, parameter: Tensor) -> Shard:
        self.numbered += 1
        self.table[self.numbered] = self.of[parameter] = shard = Shard(self.numbered, name, [])
        shard.parameter = parameter
        return shard

    def remove(self, shard: Shard) -> None:
        del self.table[shard.number], self.of[shard.parameter]

    def register(self, shard: Shard, storage: ShardStorage, number: int | None = None) -> None:
        """It becomes the job's. Only holders keep its values."""
        if number is None:
            self.numbered = number = self.numbered + 1
        storage.owner, storage.number, storage.shard = self.owner, number, shard.number
        self.storages[number], storage.save = storage, None
        shard.storages.append(storage)
        if not self.holds(shard):
            storage.local = storage.load = None

    def new_tensor(self, shard: Shard, storage: ShardStorage) -> ShardedTensor:
        self.register(shard, storage)
        return ShardedTensor.of(storage)

    def holds(self, shard: Shard) -> bool:
        return self.group.worker in shard.holders

    def living(self, shard: Shard) -> list[str]:
        return [worker for worker in shard.holders if worker in self.group.members]

    @property
    def sizes(self) -> dict[int, int]:
        return {number: shard.size for number, shard in self.table.items()}

    @property
    def current(self) -> list[ShardStorage]:
        return [storage for shard in self.table.values() for storage in shard.storages]

    def senders(self) -> dict[int, int]:
        """By shard, the rank that sends it and sums its gradient. Called in a round's work."""
        group = self.group
        key = group.members, [tuple(shard.holders) for shard in self.table.values()]
        if self._ranks[0] != key or self._ranks[1].keys() != self.table.keys():
            holders = {number: self.living(shard) for number, shard in self.table.items()}
            if lost := [self.table[number] for number, living in holders.items() if not living]:
                group.report_lost(_why_lost(lost, self.copies))
            ranks = {worker: rank for rank, worker in enumerate(group.members)}
            chosen = placement.senders(self.sizes, holders)
            self._ranks = key, {number: ranks[worker] for number, worker in chosen.items()}
        return self._ranks[1]

    @aliases.searching_once()
    def take_stock(self) -> None:
        """Shard what the script has put in place of sharded tensors. All must be at one place."""
        before = dict(self.layer_of)
        for shard in self.table.values():
            shard.storages, parameter = [], shard.parameter
            if self.full:
                shard.values = self._adopt(shard, shard.name, parameter)
            if (gradient := parameter.grad) is not None and gradient.layout == torch.strided:
                if self.full:
                    self._adopt(shard, f"{shard.name}.grad", gradient)
                    parameter.grad = gradient
                elif isinstance(gradient, ShardedTensor):  # it is still in a checkpoint
                    parameter.grad = gradient.whole()
        for owner, optimizer in self.optimizers.items():
            for parameter, state in optimizer.state.items():
                if isinstance(parameter, Tensor) and (own := self.of.get(parameter)):
                    self._adopt_state(own, owner, state)
        values = [shard.values for shard in self.table.values() if shard.values]
        if before.keys() != set(values):
            self.layer_of = {it: layer for layer in _layers(values) for it in layer}

    def drop_old(self) -> None:
        """At a step boundary, after `take_stock`. A joiner would not get them."""
        for storage in set(self.storages.values()) - set(self.current):
            storage.dropped, storage.local, storage.load = True, None, None
            del self.storages[storage.number]

    def _adopt_state(self, shard: Shard, owner: str, state: Any) -> None:
        for key, value in entries(state):
            if is_dense(value):
                self._adopt(shard, f"{owner}'s {key} of {shard.name}", value)
            else:
                self._adopt_state(shard, owner, value)

    def _adopt(self, shard: Shard, name: str, tensor: Tensor) -> ShardStorage:
        """It stays the same object, as the script may hold it."""
        if isinstance(tensor, ShardedTensor):
            storage = self._storage_for(shard, name, tensor)
        else:
            storage = private(name, tensor)
        if not (isinstance(tensor, ShardedTensor) and tensor.shard_view.storage is storage):
            become(tensor, View(storage, storage.meta))
        if storage.owner is None:
            storage.name = name
            aliases.redirect(storage)
            self.register(shard, storage)
        return storage

    def _storage_for(self, shard: Shard, name: str, tensor: ShardedTensor) -> ShardStorage:
        view = tensor.shard_view
        (storage := view.storage).check()
        if storage.owner is None:
            if view.take is None:
                return storage
            return ShardStorage(name, meta_of(tensor), tensor.device, load=_loader(view))
        if storage.shard != shard.number or view.take is not None:
            raise TrainingError(
                f"{name} shares its memory with {storage.name}, and so cannot be sharded. Give it "
                "a copy with .clone(); or to tie two weights, use one Parameter for both."
            )
        if storage not in shard.storages:
            shard.storages.append(storage)
        return storage


def _loader(view: View) -> Callable[[], Tensor]:
    return lambda: private("", view.apply(view.storage.here()).clone()).here()


def is_dense(value: Any) -> bool:
    return type(value) in (Tensor, ShardedTensor) and value.layout == torch.strided


def entries(state: Any) -> Iterable[tuple[Any, Any]]:
    """Of an optimiser's state for one parameter, or of a container within that."""
    if isinstance(state, Mapping):
        return list(state.items())
    return list(enumerate(state)) if isinstance(state, list) else ()


def _layers(values: list[ShardStorage]) -> Iterator[tuple[ShardStorage, ...]]:
    """Neighbours that are fetched together. A module's own parameters are never parted."""
    wanted = min(sum(it.meta.nbytes for it in values) // _FETCHES, _MOST_FETCHED)
    layer, size = list[ShardStorage](), 0
    for storage in values:
        if layer and size >= wanted and _module(storage) != _module(layer[-1]):
            yield tuple(layer)
            layer, size = [], 0
        layer.append(storage)
        size += storage.meta.nbytes
    if layer:
        yield tuple(layer)


def _module(storage: ShardStorage) -> str:
    """The items of a `ParameterList` count as modules."""
    module, _, key = storage.name.rpartition(".")
    return storage.name if key.isdigit() else module


def _why_lost(lost: list[Shard], copies: int) -> str:
    workers = sorted({worker for shard in lost for worker in shard.holders})
    more = f" and of {len(lost) - 1} more shards" if lost[1:] else ""
    remedy = " With shard.copies at 2, one worker's loss would cost no step." * (copies == 1)
    return f"Every copy of {lost[0].name}{more} was lost with {', '.join(workers)}.{remedy}"
