"""Sums micro-batch gradients across workers, with the same bits on any pool."""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from surefoot.training.comm.group import WorkerGroup
from surefoot.training.comm.transport import Pending
from surefoot.training.gradients import tree
from surefoot.training.gradients.arrivals import Arrivals
from surefoot.training.gradients.buckets import BucketSet
from surefoot.training.gradients.reducers import Reducer, Spans, Watch

Gradients = dict[str, Tensor]
Slices = list[tree.Piece[Tensor]]  # this worker's slice of one bucket, from each piece


class ExactReducer(Reducer):
    """Sums along the fixed tree. What spans workers is finished slice by slice, then gathered.

    If each worker's share is one subtree, a bucket leaves as soon as the last pass has filled it.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], sparse: Collection[str], group: WorkerGroup
    ):
        super().__init__(parameters, sparse, group)
        self._arrivals = Arrivals(self.layout, lambda *_: None, self._send)
        self._overlapping = False
        self._sent: list[tuple[Pending, Slices]] = []
        self._leaf: int | None = None  # the micro-batch in whose backward pass buckets leave
        self._sparse: Gradients = {}  # of that pass

    def begin(self, watch: Watch | None, shares: list[range]) -> None:
        self._sent = []  # first, as an abandoned transfer holds a set of buckets
        super().begin(watch, shares)
        self._partials = tree.Partials(tree.add_named)

    def _prepare(self, shares: list[range]) -> None:
        super()._prepare(shares)
        self._spans: Spans = [tree.spans(share) for share in shares]
        self._overlapping = self._over_network and all(len(own) <= 1 for own in self._spans)
        if self._overlapping:
            self._arrivals.begin()

    @property
    def incomplete(self) -> bool:
        """Added afterwards, a late gradient would give other bits than on another pool."""
        return self._overlapping and self._arrivals.late

    def add(self, number: int, loss: Tensor | None, last: bool) -> Gradients:
        self._sparse = {}
        if loss is not None and last and self._overlapping:
            self._group.confirm_call()
            self._leaf = number
            self._arrivals.backward(loss, sending=True)
        elif loss is not None:
            loss.backward()
        self._leaf = None
        self._partials.push(number, self._take_dense(self.parameters))
        unbucketed, self._sparse = self._sparse, {}
        return unbucketed

    def _take_dense(self, names: Iterable[str]) -> Gradients:
        dense = {}
        for name, gradient in self._take_gradients(names).items():
            if name not in self.layout.bucket_of or gradient.is_sparse:
                self._sparse[name] = gradient
                continue
            dense[name] = gradient
            self.used.add(name)
            if self._watch is not None:
                self._watch(name, gradient)
        return dense

    def _send(self, bucket: int) -> None:
        self.resumable = False
        names = self.layout.buckets[bucket].offsets
        pieces = [
            (first, leaves, {name: held.pop(name) for name in names if name in held})
            for first, leaves, held in self._partials.pieces
        ]
        if self._leaf is not None:
            pieces.append((self._leaf, 1, self._take_dense(names)))
        own = tree.total(pieces, tree.add_named) if pieces else {}
        if self._group.size == 2:  # one addition is left, which has the same result in either order
            _fill(self.buckets, [bucket], own)
            self._sent.append((self._group.transport.all_reduce(self.buckets.real(bucket)), []))
        else:
            self._sent.append(self._scatter(bucket, 0, own))

    def _reduce(self) -> None:
        group, buckets = self._group, range(len(self.layout.buckets))
        if self._overlapping:
            self._arrivals.send_rest()
        pieces, self._partials = self._partials.pieces, tree.Partials(tree.add_named)
        if group.size == 1:
            _fill(self.buckets, buckets, tree.total(pieces, tree.add_named))
        elif self._shared:
            while len(self._pool) < len(pieces):
                self._pool.append(BucketSet(self.layout, *self._made_for))
            for bucket_set, (_, _, gradients) in zip(self._pool, pieces, strict=False):
                _fill(bucket_set, buckets, gradients)
            self._sum_in_shared_memory(self._spans)
        elif self._overlapping:
            sent, self._sent, gathers = self._sent, [], []
            for bucket, (transfer, slices) in enumerate(sent):
                group.wait([transfer])
                gathers += [self._gather(bucket, slices)] if slices else []
            group.wait(gathers)
        else:
            for bucket in buckets:
                self._reduce_in_turns(bucket, [gradients for _, _, gradients in pieces])

    def _reduce_in_turns(self, bucket: int, own: list[Gradients]) -> None:
        """A worker sends one piece after another from the same bucket."""
        slices: Slices = []
        for turn in range(max(map(len, self._spans))):
            transfer, more = self._scatter(bucket, turn, own[turn] if turn < len(own) else {})
            self._group.wait([transfer])
            slices += more
        self._group.wait([self._gather(bucket, slices)])

    def _scatter(self, bucket: int, turn: int, own: Gradients) -> tuple[Pending, Slices]:
        group, spans, flat = self._group, self._spans, self.buckets.real(bucket)
        width = len(flat) // group.size
        sending = [turn < len(theirs) for theirs in spans]
        if sending[group.rank]:
            _fill(self.buckets, [bucket], own)
        received = flat.new_empty(sum(sending), width)
        transfer = group.transport.all_to_all(
            received.flatten(),
            flat if sending[group.rank] else flat[:0],
            [width * sends for sends in sending],
            [width * sending[group.rank]] * group.size,
        )
        theirs = (pieces[turn] for pieces in spans if turn < len(pieces))
        return transfer, [(*span, row) for span, row in zip(theirs, received, strict=True)]

    def _gather(self, bucket: int, slices: Slices) -> Pending:
        total = tree.total(sorted(slices, key=lambda piece: piece[0]), torch.Tensor.add_)
        return self._group.transport.all_gather(self.buckets.real(bucket), total)

    def close(self) -> None:
        super().close()
        self._sent = []
        self._arrivals.close()


def _fill(bucket_set: BucketSet, buckets: Iterable[int], gradients: Gradients) -> None:
    for number in buckets:
        for name in bucket_set.layout.buckets[number].offsets:
            if name in gradients:
                bucket_set.slot(name).copy_(gradients.pop(name))
            else:
                bucket_set.slot(name).zero_().neg_()  # x + -0.0 is x to the bit, even for a zero
