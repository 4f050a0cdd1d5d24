"""Sharded tensors on torch's real CUDA allocator and `ProcessGroupNCCL`."""

from types import SimpleNamespace

import torch

from surefoot.jobs.methods import Shard
from surefoot.placement import Member
from surefoot.training.comm.group import WorkerGroup
from surefoot.training.progress import Progress
from surefoot.training.sharding import moves
from surefoot.training.sharding.access import Access
from surefoot.training.sharding.exchange import Exchange
from surefoot.training.sharding.shards import Shards
from surefoot.workers.elastic.network import gather_bytes

GPU = torch.device("cuda", 0)


def test_shards_move_to_their_holders_and_are_fetched_from_there(ranks, stub):
    def act(rank, transport):
        group = WorkerGroup(Progress())
        group.transport, group.rank, group.size = transport, rank, 3
        group.members, group.worker = ("a", "b", "c"), "abc"[rank]
        group.gather_bytes = lambda data: gather_bytes(transport, 3, data)
        shards = Shards(Shard(level="full", copies=1), group)
        exchange = Exchange(shards, GPU)
        Access(shards, exchange, SimpleNamespace(in_round=True), None)
        values = [
            torch.arange(4.0) + number if rank == 0 else torch.zeros(4) for number in range(3)
        ]
        weights = [torch.nn.Parameter(it.to(GPU)) for it in values]
        for number, weight in enumerate(weights):
            shard = shards.add(f"layer{number}.weight", weight)
            shard.holders, shard.size = ["a"], weight.nbytes
        shards.take_stock()
        (move := moves.Move(shards)).run(Member(group.worker, "node"), exchange.transfers)
        move.commit()
        held = sum(it.local is not None and it.local.is_cuda for it in shards.current)
        read = [weight[1:].tolist() for weight in weights[: rank + 1]]  # each reads other ones
        exchange.serve()
        for storage in shards.current:
            storage.local = None
        shards.owner.release()
        return held, read

    whole = [[1.0, 2.0, 3.0], [2.0, 3.0, 4.0], [3.0, 4.0, 5.0]]
    found = ranks.each(ranks.connect(3, all_to_all=True), act)
    assert found == [(1, whole[: rank + 1]) for rank in range(3)]
