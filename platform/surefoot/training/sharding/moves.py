"""As the members change: joiners get the table of shards, and shards move to their new holders."""

import json
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surefoot import placement
from surefoot.checkpoints.codec import CPU, in_memory_order
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.placement import Holders, Member
from surefoot.training.errors import TrainingError
from surefoot.training.sharded_tensor import ShardedTensor, ShardStorage, View, become, private
from surefoot.training.sharding import aliases
from surefoot.training.sharding.shards import Shard, Shards, is_dense
from surefoot.training.sharding.transfers import Parcel, Transfers, own_copy
from surefoot.training.state import optimizers
from surefoot.training.state.tracked import Tracked

TABLE = "shards"  # the part of a snapshot, for a joiner


def with_table(snapshot: Snapshot, shards: Shards, rest: int) -> Snapshot:
    """Sharded tensors are named in it, and not sent."""
    numbered = enumerate(snapshot.tensors)
    places = {n: it.shared_key() for n, it in numbered if isinstance(it, ShardedTensor)}
    table = {
        "numbered": shards.numbered,
        "rest": rest,
        "places": list(places.items()),
        "gradients": {it.name: _key(it.parameter.grad) for it in shards.table.values()},
        "shards": [
            [it.number, it.name, it.holders, it.size, _key(it.parameter)]
            for it in shards.table.values()
        ],
        "storages": [
            [
                it.number,
                it.shard,
                it.name,
                str(it.meta.dtype),
                it.meta.shape,
                it.meta.stride(),
                it.device != CPU,
            ]
            for it in shards.current
        ],
    }
    tensors = [
        torch.empty(0, device=CPU) if n in places else it for n, it in enumerate(snapshot.tensors)
    ]
    return Snapshot(snapshot.parts | {TABLE: table}, tensors)


def _key(tensor: Tensor | None) -> int | None:
    return tensor.shared_key() if isinstance(tensor, ShardedTensor) else None


def take_table(table: dict[str, Any], shards: Shards, device: torch.device) -> None:
    """On a joiner, whose script may not have made its model yet."""
    shards.numbered = table["numbered"]
    shards.table = {row[0]: Shard(*row[:4]) for row in table["shards"]}
    for number, shard, name, dtype, shape, stride, on_gpu in table["storages"]:
        meta = torch.empty_strided(shape, stride, dtype=getattr(torch, dtype[6:]), device="meta")
        shards.register(
            shards.table[shard], ShardStorage(name, meta, device if on_gpu else CPU), number
        )
    for number, *_, values in table["shards"]:
        shards.table[number].values = values and shards.storages[values]


def attach(snapshot: Snapshot, shards: Shards, tracked: Tracked) -> Snapshot:
    """The joiner's own parameters become the job's. Returns the snapshot, ready to be loaded."""
    parameters = tracked.parameters
    optimizers.require_same("The parameters", [it.name for it in shards.table.values()], parameters)
    with aliases.searching_once():
        for shard in shards.table.values():
            shard.parameter = parameter = parameters[shard.name]
            shards.of[parameter] = shard
            if shard.values is not None:
                _replace(parameter, shard.values)
                number, gradient = snapshot.parts[TABLE]["gradients"][shard.name], parameter.grad
                if kept := number is not None and is_dense(gradient):  # the script may hold it
                    _replace(gradient, shards.storages[number])
                parameter.grad = gradient if kept else None
    tensors = list(snapshot.tensors)
    for place, number in snapshot.parts[TABLE]["places"]:
        tensors[place] = in_memory_order(ShardedTensor.of(shards.storages[number]))
    return replace(snapshot, tensors=tensors)


def _replace(parameter: Any, values: ShardStorage) -> None:
    if (parameter.shape, parameter.dtype) != (values.meta.shape, values.meta.dtype):
        raise TrainingError(
            f"{values.name} is {parameter.dtype} of shape {list(parameter.shape)}, but "
            f"{values.meta.dtype} of shape {list(values.meta.shape)} in the job."
        )
    if isinstance(parameter, ShardedTensor):
        own = parameter.shard_view.storage
    else:
        own = private(values.name, parameter)
    become(parameter, View(values, values.meta))
    aliases.redirect(own)
    own.successor, own.local, own.load, own.save = values, None, None, None


@dataclass
class Move:
    """Nothing changes before `commit`, so it may be made again with other members."""

    shards: Shards
    holders: Holders = field(default_factory=dict)
    members: list[Member] = field(default_factory=list)
    moved: int = 0  # bytes, by all
    _arrived: dict[ShardStorage, Tensor] = field(default_factory=dict)

    def run(self, own: Member, transfers: Transfers) -> None:
        shards, group = self.shards, self.shards.group
        rows = group.gather_bytes(json.dumps(own).encode())
        self.members = [Member(*json.loads(row)) for row in rows]
        senders, parcels = shards.senders(), []
        before = {number: shards.living(shard) for number, shard in shards.table.items()}
        self.holders = placement.place(shards.sizes, before, self.members, shards.copies)
        for number, shard in shards.table.items():
            for worker in (it for it in self.holders[number] if it not in before[number]):
                ends = senders[number], group.members.index(worker)
                parcels += [
                    Parcel(*ends, it.meta, it.here, partial(self._keep, it))
                    for it in shard.storages
                ]
        self.moved = sum(it.meta.nbytes for it in parcels)
        transfers.finish()
        transfers.send(parcels)
        transfers.finish()

    def _keep(self, storage: ShardStorage, values: Tensor) -> None:
        self._arrived[storage] = own_copy(values, storage.meta, storage.device)

    def commit(self) -> None:
        for number, shard in self.shards.table.items():
            shard.holders = self.holders[number]
        for storage, values in self._arrived.items():
            storage.local = values
        settle(self.shards)


def settle(shards: Shards) -> None:
    """Afterwards this worker has in memory what it holds, and nothing else."""
    for holding in (False, True):
        for shard in (it for it in shards.table.values() if shards.holds(it) == holding):
            for storage in shard.storages:
                storage.local, storage.load = storage.here() if holding else None, None
                shards.group.tick()
