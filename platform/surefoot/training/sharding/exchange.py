"""How a worker gets a shard from its holder, and gives the holder a gradient.

Workers need not compute the same layers, nor any at all. Each exchange begins with a gather of what
all want and give, and ends in transfers that all make in the same order, as NCCL needs. A worker
that has nothing to compute waits in `confirm_call`, and takes part from there.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from surefoot.training.errors import TrainingError
from surefoot.training.sharded_tensor import ShardStorage
from surefoot.training.sharding.shards import Shards
from surefoot.training.sharding.transfers import EVERYONE, Parcel, Transfers


class Gradients(Protocol):
    """Those of the `backward` in progress."""

    def offer(self) -> Any:
        """What this worker has ready, as JSON can hold it. None if it has nothing."""

    def parcels(self, offers: list[Any]) -> list[Parcel]: ...

    def arrived(self) -> None:
        """All parcels so far have."""


class _Request(NamedTuple):
    changes: list[int]  # that this worker has made to shards, by which all must be at one place
    wanted: list[int] | None  # storages; None while it only serves
    gradients: Any


class Exchange:
    def __init__(self, shards: Shards, device: torch.device) -> None:
        self.transfers = Transfers(shards.group, device)
        self.gradients: Gradients | None = None
        self._shards, self._group = shards, shards.group
        self._writes = 0, 0  # after so many rounds, so many
        self.watch: Callable[[], None] | None = None  # is called in each exchange
        self._group.serve = self.serve

    def count_write(self) -> None:
        self._writes = self._group.rounds, self._write_count + 1

    @property
    def _write_count(self) -> int:
        return self._writes[1] if self._writes[0] == self._group.rounds else 0

    def serve(self) -> None:
        while self._exchange(None, {}):
            pass
        self.finish()

    def request(self, storages: Sequence[ShardStorage], into: dict[ShardStorage, Tensor]) -> None:
        """Those that this worker does not hold are there after `finish`, or the next request."""
        self._exchange([storage.number for storage in storages], into)

    def finish(self) -> None:
        self.transfers.finish()
        if self.gradients is not None:
            self.gradients.arrived()

    def _exchange(self, wanted: list[int] | None, into: dict[ShardStorage, Tensor]) -> bool:
        group, gradients = self._group, self.gradients
        offer = gradients.offer() if gradients and wanted is not None else None
        own = _Request([self._write_count, self._shards.numbered], wanted, offer)
        rows = group.gather_bytes(json.dumps(own).encode())
        requests = [_Request(*json.loads(row)) for row in rows]
        if all(request.wanted is None for request in requests):
            return False
        if any(request.changes != own.changes for request in requests):
            raise TrainingError(
                "Some workers use a sharded tensor where the others have gone on, or have changed "
                "it. Every worker must run the same code on the model and the optimiser. Put what "
                "only one is to read under `if run.is_leader:`."
            )
        if self.watch is not None:
            self.watch()
        self.finish()
        self.start_sending([request.wanted or () for request in requests], into)
        if gradients is not None and any(request.gradients for request in requests):
            self.transfers.send(gradients.parcels([request.gradients for request in requests]))
        return True

    def start_sending(
        self, wanted: Sequence[Sequence[int]], into: dict[ShardStorage, Tensor]
    ) -> None:
        """`wanted` is by rank. Others mostly want the same, so each is sent to all."""
        shards, group = self._shards, self._group
        senders, own, parcels = shards.senders(), set(wanted[group.rank]), {}
        for worker, numbers in zip(group.members, wanted, strict=True):
            for number in numbers:
                if (storage := shards.storages.get(number)) is None:
                    raise TrainingError(
                        f"{worker} uses a sharded tensor that the other workers have let go of, "
                        "such as a gradient from before a zeroing. Keep a .clone() of it."
                    )
                if number not in parcels and worker not in shards.table[storage.shard].holders:
                    put: Callable[[Tensor], None] = partial(_keep, into, storage, number in own)
                    source = senders[storage.shard]
                    parcels[number] = Parcel(source, EVERYONE, storage.meta, storage.here, put)
        self.transfers.broadcast(list(parcels.values()))


def _keep(
    into: dict[ShardStorage, Tensor], storage: ShardStorage, wanted: bool, values: Tensor
) -> None:
    if wanted and storage.local is None:
        into[storage] = values.to(storage.device)
