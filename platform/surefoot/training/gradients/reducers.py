"""Two ways to sum micro-batch gradients across workers: the fastest, and the exactly repeatable."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from functools import partial

import torch
from torch import Tensor

from surefoot.training.comm.group import AllReduces, WorkerGroup
from surefoot.training.gradients import tree
from surefoot.training.gradients.buckets import BucketSet, Layout, sum_dtype
from surefoot.training.gradients.hooks import OwnHook
from surefoot.training.gradients.shared_sum import Neighbours, fold_slice

Spans = list[list[tuple[int, int]]]  # for each worker, the first leaf and size of its pieces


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
        self._watch: Callable[[str, Tensor], None] | None = None
        self._pool: list[BucketSet] = []  # the first takes the sum
        self._in_use: list[BucketSet] = []
        self._made_for = (0, False)  # the group's size, and whether it shares memory
        self._committed = True
        self.resumable = False  # it holds this worker's own sum, and no transfer has touched that

    def begin(self, watch: Callable[[str, Tensor], None] | None) -> None:
        """`watch` is shown each micro-batch's dense gradients."""
        self._watch, self.used = watch, set()
        self._prepare()

    def resume(self) -> None:
        """Go on adding to the sum so far, in a new generation."""
        self._prepare()

    def _prepare(self) -> None:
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

    @abstractmethod
    def add(self, number: int, loss: Tensor | None, last: bool) -> dict[str, Tensor]:
        """Run one micro-batch's backward pass, if it has a loss, and return what no bucket took."""

    def reduce(self, shares: list[range]) -> None:
        """Leave the sum over all workers in `buckets`."""
        self._group.confirm_call()
        self.resumable = False
        self._reduce(shares)

    @abstractmethod
    def _reduce(self, shares: list[range]) -> None: ...

    def scale(self, unbucketed: Mapping[str, Tensor], factor: float) -> None:
        if factor != 1:
            for tensor in (*self.buckets.flats, *unbucketed.values()):
                tensor.mul_(factor)

    def commit(
        self, used: set[str], unbucketed: Mapping[str, Tensor], hooked: Collection[str]
    ) -> list[tuple[Tensor, Tensor]]:
        """Add the committed sum to `.grad`. The `hooked` are returned with theirs instead."""
        held_back: dict[str, Tensor] = {}

        def add(name: str, gradient: Tensor) -> None:
            parameter = self.parameters[name]
            gradient = gradient.to(parameter.device, parameter.dtype)
            if name in hooked:
                tree.add_named(held_back, {name: gradient})
            else:
                held = parameter.grad
                parameter.grad = gradient if held is None else tree.add_tensors(held, gradient)

        for number, bucket in enumerate(self.layout.buckets):
            for name in bucket.offsets.keys() & used:
                add(name, self.buckets.view(name))
            self.buckets.release(number)
        for name, gradient in unbucketed.items():
            add(name, gradient)
        self._pool += self._in_use
        self._committed, self._watch = True, None
        return [(it, held_back[name]) for name, it in self.parameters.items() if name in held_back]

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

    def _take_gradients(self) -> dict[str, Tensor]:
        taken = {}
        for name, parameter in self.parameters.items():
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
        self._active = False
        self._sent = AllReduces(group)
        self._awaited: list[set[str]] = []  # per bucket, during the last backward pass only
        self._repeating: set[str] = set()  # parameters that get a gradient twice in one pass
        self._in_hook = threading.Lock()  # autograd has a thread for each device
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(OwnHook(self._hook, name))
            for name, parameter in self.layout.parameters.items()
        ]

    def begin(self, watch: Callable[[str, Tensor], None] | None) -> None:
        self._sent = AllReduces(self._group)  # first, as an abandoned one holds a set of buckets
        super().begin(watch)

    def resume(self) -> None:
        so_far = self.buckets
        super().resume()
        for name in self.used:
            self.buckets.slot(name).copy_(so_far.slot(name))

    def add(self, number: int, loss: Tensor | None, last: bool) -> dict[str, Tensor]:
        if loss is not None:
            if last and self._group.size > 1 and not self._shared:
                self._group.confirm_call()
                self._awaited = [set(bucket.offsets) for bucket in self.layout.buckets]
            self._active = True
            try:
                loss.backward()
            finally:
                self._active, self._awaited = False, []
        return self._take_gradients() if last else {}

    def _hook(self, name: str, parameter: Tensor) -> None:
        with self._in_hook:
            self._on_gradient(name, parameter)

    def _on_gradient(self, name: str, parameter: Tensor) -> None:
        gradient = parameter.grad
        if not self._active or gradient is None or gradient.is_sparse:
            return
        bucket = self.layout.bucket_of[name]
        if bucket < len(self._sent):
            self._repeating.add(name)  # unbucketed this time; from now on its bucket waits
            return
        if self._watch is not None:
            self._watch(name, gradient)
        if name in self.used:
            self.buckets.slot(name).add_(gradient)
        else:
            self.buckets.slot(name).copy_(gradient)
            self.used.add(name)
        parameter.grad = None
        if self._awaited and name not in self._repeating:
            self._awaited[bucket].discard(name)
            while len(self._sent) < len(self._awaited) and not self._awaited[len(self._sent)]:
                self._send_next()

    def _send_next(self) -> None:
        self.resumable = False
        self._clear_unused(self.layout.buckets[len(self._sent)].offsets)
        self._sent.start(self.buckets.real(len(self._sent)))

    def _clear_unused(self, names: Mapping[str, object]) -> None:
        for name in names.keys() - self.used:
            self.buckets.slot(name).zero_()

    def _reduce(self, shares: list[range]) -> None:
        if self._group.size == 1:
            return
        if self._shared:
            self._clear_unused(self.layout.parameters)
            self._sum_in_shared_memory([[(rank, 1)] for rank in range(self._group.size)])
            return
        while len(self._sent) < len(self.layout.buckets):
            self._send_next()
        self._sent.finish()

    def close(self) -> None:
        super().close()
        for hook in self._hooks:
            hook.remove()


class ExactReducer(Reducer):
    """Sums along the fixed tree. What spans workers is finished slice by slice, then gathered."""

    def begin(self, watch: Callable[[str, Tensor], None] | None) -> None:
        super().begin(watch)
        self._partials = tree.Partials(tree.add_named)

    def add(self, number: int, loss: Tensor | None, last: bool) -> dict[str, Tensor]:
        if loss is not None:
            loss.backward()
        unbucketed = self._take_gradients()
        dense = [n for n, g in unbucketed.items() if n in self.layout.bucket_of and not g.is_sparse]
        self.used.update(dense)
        if self._watch is not None:
            for name in dense:
                self._watch(name, unbucketed[name])
        self._partials.push(number, {name: unbucketed.pop(name) for name in dense})
        return unbucketed

    def _reduce(self, shares: list[range]) -> None:
        group, pieces = self._group, self._partials.pieces
        self._partials = tree.Partials(tree.add_named)
        buckets = range(len(self.layout.buckets))
        spans = [tree.spans(share) for share in shares]
        if group.size == 1:
            _fill(self.buckets, buckets, tree.total(pieces, tree.add_named))
            return
        if self._shared:
            while len(self._pool) < len(pieces):
                self._pool.append(BucketSet(self.layout, *self._made_for))
            for bucket_set, (_, _, gradients) in zip(self._pool, pieces, strict=False):
                _fill(bucket_set, buckets, gradients)
            self._sum_in_shared_memory(spans)
            return
        if group.size == 2 and all(len(own) <= 1 for own in spans):
            # One addition is left, and that has the same result in either order.
            _fill(self.buckets, buckets, pieces.pop()[2] if pieces else {})
            group.wait(
                [group.transport.all_reduce(self.buckets.real(number)) for number in buckets]
            )
            return
        for number in buckets:
            self._reduce_in_slices(number, [value for _, _, value in pieces], spans)

    def _reduce_in_slices(self, number: int, own: list[dict[str, Tensor]], spans: Spans) -> None:
        group, flat = self._group, self.buckets.real(number)
        width = len(flat) // group.size
        slices: list[tree.Piece[Tensor]] = []
        for turn in range(max(map(len, spans))):
            senders = [rank for rank, theirs in enumerate(spans) if turn < len(theirs)]
            sending = turn < len(own)
            if sending:
                _fill(self.buckets, range(number, number + 1), own[turn])
            received = flat.new_empty(len(senders), width)
            transfer = group.transport.all_to_all(
                received.flatten(),
                flat if sending else flat[:0],
                [width * (rank in senders) for rank in range(group.size)],
                [width * sending] * group.size,
            )
            group.wait([transfer])
            slices += [
                (*spans[rank][turn], row) for rank, row in zip(senders, received, strict=True)
            ]
        slices.sort(key=lambda piece: piece[0])
        group.wait([group.transport.all_gather(flat, tree.total(slices, torch.Tensor.add_))])


def _fill(bucket_set: BucketSet, buckets: range, gradients: dict[str, Tensor]) -> None:
    for number in buckets:
        for name in bucket_set.layout.buckets[number].offsets:
            if name in gradients:
                bucket_set.slot(name).copy_(gradients.pop(name))
            else:
                bucket_set.slot(name).zero_().neg_()  # x + -0.0 is x to the bit, even for a zero
