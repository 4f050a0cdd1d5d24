"""Which workers hold which shards. Pure, so every worker comes to the same answer."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Holders = dict[int, list[str]]  # by shard


class Member(NamedTuple):
    worker: str
    node: str
    room: float = math.inf  # bytes that it has for shards
    leaving: bool = False


def place(
    sizes: Mapping[int, int],
    before: Mapping[int, Sequence[str]],
    members: Sequence[Member],
    copies: int,
    may_move: bool = True,
) -> Holders:
    """Each shard gets one holder whatever its size, and more where they have room.

    A copy stays where it is, unless its worker leaves, its node has another, or a worker that has
    none takes its share.
    """
    pool = _Pool(sizes, [it for it in members if not it.leaving] or members)
    largest_first = sorted(sizes, key=lambda shard: -sizes[shard])
    for shard in largest_first:
        for worker in [it for it in before.get(shard, ()) if it in pool.members][:copies]:
            pool.add(shard, worker)
    idle = [worker for worker, shards in pool.held.items() if not shards]
    open_to_change = [it for it in largest_first if may_move or not pool.holders[it]]
    for copy in range(copies):
        for shard in (it for it in open_to_change if len(pool.holders[it]) == copy):
            candidates = [it for it in pool.members if it not in pool.holders[shard]]
            if fitting := [it for it in candidates if pool.fits(shard, it)] or candidates * (
                not copy
            ):
                pool.add(shard, min(fitting, key=lambda it: pool.preference(shard, it)))
    if may_move:
        for shard in largest_first:
            pool.spread_over_nodes(shard)
        while pool.give_to_one_of(idle):
            pass
    return pool.holders


class _Pool:
    def __init__(self, sizes: Mapping[int, int], members: Sequence[Member]) -> None:
        self.sizes = sizes
        self.members = {it.worker: it for it in members}
        self.holders: Holders = {shard: [] for shard in sizes}
        self.held: dict[str, set[int]] = {worker: set() for worker in self.members}
        self.loads = Counter[str]()

    def add(self, shard: int, worker: str) -> None:
        self.holders[shard].append(worker)
        self.held[worker].add(shard)
        self.loads[worker] += self.sizes[shard]

    def move(self, shard: int, source: str, target: str) -> None:
        self.holders[shard].remove(source)
        self.held[source].remove(shard)
        self.loads[source] -= self.sizes[shard]
        self.add(shard, target)

    def fits(self, shard: int, worker: str) -> bool:
        return self.loads[worker] + self.sizes[shard] <= self.members[worker].room

    def _on_node_of(self, worker: str, shard: int, without: str = "") -> bool:
        others = (it for it in self.holders[shard] if it != without)
        return any(self.members[it].node == self.members[worker].node for it in others)

    def preference(self, shard: int, worker: str) -> tuple[bool, int]:
        return self._on_node_of(worker, shard), self.loads[worker]

    def spread_over_nodes(self, shard: int) -> None:
        for source in sorted(self.holders[shard], key=lambda it: -self.loads[it]):
            if self._on_node_of(source, shard, without=source):
                apart = (it for it in self.members if not self._on_node_of(it, shard))
                if fitting := [it for it in apart if self.fits(shard, it)]:
                    self.move(shard, source, min(fitting, key=lambda it: self.loads[it]))

    def give_to_one_of(self, takers: list[str]) -> bool:
        """From a fuller worker, the largest shard that does not turn the difference round."""
        for source in sorted(self.members, key=lambda it: -self.loads[it]):
            too_full = self.loads[source] > self.members[source].room
            for target in sorted(takers, key=lambda it: self.loads[it]):
                gap = self.loads[source] - self.loads[target]
                if gap <= 0:
                    break
                movable = [
                    shard
                    for shard in self.held[source] - self.held[target]
                    if 0 < self.sizes[shard] < gap
                    and self.fits(shard, target)
                    and (
                        too_full
                        or self._on_node_of(source, shard, without=source)
                        or not self._on_node_of(target, shard, without=source)
                    )
                ]
                if movable:
                    best = min(movable, key=lambda it: (abs(2 * self.sizes[it] - gap), it))
                    self.move(best, source, target)
                    return True
        return False


def least_workers(sizes: Mapping[int, int], copies: int, room: float) -> int | None:
    """That have room for all copies, or for the whole on each. None if no number has."""
    total = sum(sizes.values())
    if total <= room:
        return 1
    if max(sizes.values(), default=0) > room or room <= 0:
        return None
    workers = max(copies + 1, math.ceil(total * copies / room))
    while True:
        members = [Member(str(number), str(number), room) for number in range(workers)]
        holders = place(sizes, {}, members, copies, may_move=False)
        if all(len(it) == copies for it in holders.values()):
            loads = Counter[str]()
            for shard, workers_of_it in holders.items():
                loads.update(dict.fromkeys(workers_of_it, sizes[shard]))
            if max(loads.values()) <= room:
                return workers
        workers += 1


def senders(sizes: Mapping[int, int], holders: Mapping[int, Sequence[str]]) -> dict[int, str]:
    """For each shard, one of its holders, such that all have about as much to do."""
    loads, chosen = Counter[str](), {}
    for shard in sorted(sizes, key=lambda shard: -sizes[shard]):
        chosen[shard] = min(holders[shard], key=lambda worker: loads[worker])
        loads[chosen[shard]] += sizes[shard]
    return chosen
