"""Sums micro-batch gradients across workers. Exact mode has its own way, in `exact_reducer.py`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain

from torch import Tensor

from surefoot.training.comm.group import AllReduces, WorkerGroup
from surefoot.training.gradients import tree
from surefoot.training.gradients.arrivals import Arrivals
from surefoot.training.gradients.buckets import BucketSet, Layout, sum_dtype
from surefoot.training.gradients.shared_sum import Neighbours, fold_slice

Spans = list[list[tuple[int, int]]]  # for each worker, the first leaf and size of its pieces
Watch = Callable[[str, Tensor], None]  # is shown each micro-batch's dense gradients


class Reducer(ABC):
    """Serves one set of trainable parameters, whose `.grad` must be empty while it works.

    Gradients that fit no bucket, sparse ones above all, are handed back, and travel in the round's
    messages.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], sparse: Collection[str], group: WorkerGroup
    ):
        self.parameters = parameters
        self.layout = Layout({name: p for name, p in parameters.items() if name not in sparse})
        self.used: set[str] = set()
        self._group = group
        self._watch: Watch | None = None
        self._pool: list[BucketSet] = []  # the first takes the sum
        self._in_use: list[BucketSet] = []
        self._made_for = (0, False)  # the group's size, and whether it shares memory
        self._committed = True
        self.resumable = False  # it holds this worker's own sum, and no transfer has touched that

    def begin(self, watch: Watch | None, shares: list[range]) -> None:
        self._watch, self.used = watch, set()
        self._prepare(shares)

    def resume(self, shares: list[range]) -> None:
        """Go on adding to the sum so far, in a new generation."""
        self._prepare(shares)

    def _prepare(self, shares: list[range]) -> None:
        group = self._group
        wanted = group.size, group.shares_memory and self.layout.shareable
        # A transfer that was abandoned may yet write to the buckets it was given.
        if not self._committed or self._made_for != wanted:
            self._pool, self._made_for = [], wanted
            self._neighbours = Neighbours(partial(self.layout.view_flats, group.size))
        # One that `.grad` still uses is kept, for two calls in a step take turns with two sets.
        free = [bucket_set for bucket_set in self._pool if not bucket_set.in_use]
        in_use = [bucket_set for bucket_set in self._pool if bucket_set not in free]
        self._pool, self._in_use = free or [BucketSet(self.layout, *wanted)], in_use[:1]
        self._committed, self.resumable = False, True

    @property
    def buckets(self) -> BucketSet:
        return self._pool[0]

    @property
    def _shared(self) -> bool:
        return self._made_for[1]

    @property
    def _over_network(self) -> bool:
        return self._group.size > 1 and not self._shared

    @property
    def incomplete(self) -> bool:
        """The sum lacks a gradient, so all workers must compute it again."""
        return False

    @abstractmethod
    def add(self, number: int, loss: Tensor | None, last: bool) -> dict[str, Tensor]:
        """Run one micro-batch's backward pass, if it has a loss, and return what no bucket took."""

    def reduce(self) -> None:
        """Leave the sum over all workers in `buckets`."""
        self._group.confirm_call()
        self.resumable = False
        self._reduce()

    @abstractmethod
    def _reduce(self) -> None: ...

    def scale(self, unbucketed: Mapping[str, Tensor], factor: float) -> None:
        if factor != 1:
            for tensor in (*self.buckets.flats, *unbucketed.values()):
                tensor.mul_(factor)

    def commit(
        self, used: set[str], unbucketed: Mapping[str, Tensor], hooked: Collection[str]
    ) -> list[tuple[Tensor, Tensor]]:
        """Add the committed sum to `.grad`. The `hooked` are returned with theirs instead."""
        held_back: dict[str, Tensor] = {}
        for name, gradient in chain(self._committed_sums(used), unbucketed.items()):
            parameter = self.parameters[name]
            gradient = gradient.to(parameter.device, parameter.dtype)
            if name in hooked:
                tree.add_named(held_back, {name: gradient})
            else:
                held = parameter.grad
                parameter.grad = gradient if held is None else tree.add_tensors(held, gradient)
        self._pool += self._in_use
        self._committed, self._watch = True, None
        return [(it, held_back[name]) for name, it in self.parameters.items() if name in held_back]

    def _committed_sums(self, used: set[str]) -> Iterator[tuple[str, Tensor]]:
        for number, bucket in enumerate(self.layout.buckets):
            for name in bucket.offsets.keys() & used:
                yield name, self.buckets.view(name)
            self.buckets.release(number)

    def close(self) -> None:
        self._pool = []

    def _sum_in_shared_memory(self, spans: Spans) -> None:
        """Each piece lies in a set of the pool. Once the round commits, all slices are done."""
        group, counts = self._group, [max(1, len(theirs)) for theirs in spans]
        own = self._pool[: counts[group.rank]]
        mine = [number for bucket_set in own for number in bucket_set.region.address]
        rows = group.gather(mine + [0] * (3 * max(counts) - len(mine)))
        with group.doing("communication"):
            others = [rank for rank in range(group.size) if rank != group.rank]
            addresses = [rows[r][3 * i : 3 * i + 3] for r in others for i in range(counts[r])]
            opened = iter(self._neighbours.open(list(addresses)))
            sets = [[next(opened) for _ in range(counts[rank])] for rank in others]
            sets.insert(group.rank, [bucket_set.flats for bucket_set in own])
            pieces = [
                (*span, flats)
                for theirs, held in zip(spans, sets, strict=True)
                for span, flats in zip(theirs, held, strict=False)
            ]
            fold_slice(pieces, [held[0] for held in sets], group.rank)

    def _take_gradients(self, names: Iterable[str]) -> dict[str, Tensor]:
        taken = {}
        for name in names:
            parameter = self.parameters[name]
            if (gradient := parameter.grad) is not None:
                gradient = gradient.detach().to(sum_dtype(gradient.dtype))
                taken[name] = gradient.coalesce() if gradient.is_sparse else gradient
                parameter.grad = None
        return taken


class OverlappedReducer(Reducer):
    """Adds each gradient to its bucket as it appears, and sends a bucket as soon as it is whole."""

    def __init__(
        self, parameters: Mapping[str, Tensor], sparse: Collection[str], group: WorkerGroup
    ):
        super().__init__(parameters, sparse, group)
        self._sent = AllReduces(group)
        self._arrivals = Arrivals(self.layout, self._take, self._send)

    def begin(self, watch: Watch | None, shares: list[range]) -> None:
        self._sent = AllReduces(self._group)  # first, as an abandoned one holds a set of buckets
        self._arrivals.begin()
        super().begin(watch, shares)

    def resume(self, shares: list[range]) -> None:
        so_far = self.buckets
        super().resume(shares)
        for name in self.used:
            self.buckets.slot(name).copy_(so_far.slot(name))

    def add(self, number: int, loss: Tensor | None, last: bool) -> dict[str, Tensor]:
        if loss is not None:
            if sending := last and self._over_network:
                self._group.confirm_call()
            self._arrivals.backward(loss, sending)
        return self._take_gradients(self.parameters) if last else {}

    def _take(self, name: str, gradient: Tensor) -> None:
        if self._watch is not None:
            self._watch(name, gradient)
        if name in self.used:
            self.buckets.slot(name).add_(gradient)
        else:
            self.buckets.slot(name).copy_(gradient)
            self.used.add(name)
        self.parameters[name].grad = None

    def _send(self, bucket: int) -> None:
        self.resumable = False
        self._clear_unused(self.layout.buckets[bucket].offsets)
        self._sent.start(self.buckets.real(bucket))

    def _clear_unused(self, names: Mapping[str, object]) -> None:
        for name in names.keys() - self.used:
            self.buckets.slot(name).zero_()

    def _reduce(self) -> None:
        if self._over_network:
            self._arrivals.send_rest()
            self._sent.finish()
        elif self._group.size > 1:
            self._clear_unused(self.layout.parameters)
            self._sum_in_shared_memory([[(rank, 1)] for rank in range(self._group.size)])

    def close(self) -> None:
        super().close()
        self._arrivals.close()
