"""Free CPUs and GPUs on many nodes, as arrays, so that a question about all nodes is cheap."""

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import copy

import numpy as np
from numpy.typing import NDArray

from surefoot.scheduling.model import CPU, Amount, Shape

Counts = NDArray[np.int64]


class Pool:
    """Nodes are known by their position. An oversubscribed node's amounts are negative."""

    def __init__(self, amounts: Sequence[Amount], labels: Sequence[Mapping[str, str]]) -> None:
        self.cpu_units = np.array([round(a.cpus * CPU) for a in amounts], dtype=np.int64)
        self.gpus = np.array([math.floor(a.gpus) for a in amounts], dtype=np.int64)
        self._labels = labels
        self._matches: dict[tuple[tuple[str, str], ...], NDArray[np.bool_]] = {}

    def copy(self) -> "Pool":
        other = copy(self)
        other.cpu_units, other.gpus = self.cpu_units.copy(), self.gpus.copy()
        return other

    def matches(self, shape: Shape) -> NDArray[np.bool_]:
        """Which nodes have the labels that the shape asks for."""
        if shape.labels not in self._matches:
            wanted = dict(shape.labels).items()
            found = [wanted <= labels.items() for labels in self._labels]
            self._matches[shape.labels] = np.array(found, dtype=np.bool_)
        return self._matches[shape.labels]

    def room(self, shape: Shape, barred: frozenset[int] = frozenset()) -> Counts:
        """How many workers fit on each node."""
        room = self.cpu_units // shape.cpu_units
        if shape.gpus:
            np.minimum(room, self.gpus // shape.gpus, out=room)
        np.maximum(room, 0, out=room)
        if shape.per_node:
            np.minimum(room, 1, out=room)
        if shape.labels:
            room *= self.matches(shape)
        if barred:
            room[list(barred)] = 0
        return room

    def total(self, shape: Shape, barred: frozenset[int] = frozenset()) -> int:
        return int(self.room(shape, barred).sum())

    def room_on(self, shape: Shape, node: int) -> int:
        """Leaves labels to the caller."""
        room = self.cpu_units.item(node) // shape.cpu_units
        if shape.gpus:
            room = min(room, self.gpus.item(node) // shape.gpus)
        return max(min(room, 1) if shape.per_node else room, 0)

    def take(self, shape: Shape, node: int, workers: int) -> None:
        self.cpu_units[node] -= workers * shape.cpu_units
        self.gpus[node] -= workers * shape.gpus


def pack(room: Counts, workers: int) -> Iterator[tuple[int, int]]:
    """Spread up to `workers` over as few nodes as can be: (node, workers on it).

    The emptiest nodes are filled first. The rest goes where it fits most tightly, which leaves
    large gaps for large jobs and whole nodes for the autoscaler to remove.
    """
    nodes = np.flatnonzero(room)
    if not workers or not len(nodes):
        return
    sizes = room[nodes]
    if sizes.max() < workers:
        order = np.argsort(-sizes, kind="stable")
        nodes, sizes = nodes[order], sizes[order]
        whole = int(np.searchsorted(sizes.cumsum(), workers))
        yield from zip(nodes[:whole].tolist(), sizes[:whole].tolist(), strict=True)
        workers -= int(sizes[:whole].sum())
        nodes, sizes = nodes[whole:], sizes[whole:]
    if len(nodes):
        tightest = np.where(sizes >= workers, sizes, np.iinfo(np.int64).max).argmin()
        yield int(nodes[tightest]), workers
