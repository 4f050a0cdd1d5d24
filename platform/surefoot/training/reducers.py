"""Two ways to sum micro-batch gradients across workers: the fastest, and the exactly repeatable."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from surefoot.training import tree
from surefoot.training.buckets import Layout, Scratch, sum_dtype
from surefoot.training.team import Team
from surefoot.training.transport import Pending


class Reducer(ABC):
    """Serves one set of trainable parameters, whose `.grad` must be empty while it works.

    Gradients that fit no bucket, sparse ones above all, are handed back as "strays", and travel
    with the round's notes.
    """

    def __init__(self, parameters: Mapping[str, Tensor], sparse: Collection[str], team: Team):
        self.parameters = parameters
        self.layout = Layout({name: p for name, p in parameters.items() if name not in sparse})
        self.used: set[str] = set()
        self._team = team
        self._scratch: Scratch | None = None
        self._committed = True

    def begin(self) -> None:
        scratch = self._scratch
        # A transfer that was abandoned may yet write to the buckets it was given.
        if scratch and (not self._committed or scratch.lent or scratch.parts != self._team.size):
            self._scratch = scratch = None
        self._scratch = scratch or Scratch(self.layout, self._team.size)
        self._committed = False
        self.used = set()

    @property
    def scratch(self) -> Scratch:
        assert self._scratch is not None
        return self._scratch

    @abstractmethod
    def add(self, number: int, loss: Tensor | None, last: bool) -> dict[str, Tensor]:
        """Run one micro-batch's backward pass, if it has a loss, and return the strays."""

    @abstractmethod
    def reduce(self, shares: list[range]) -> None:
        """Leave the sum over all workers in `scratch`."""

    def commit(self, used: set[str], strays: Mapping[str, Tensor], factor: float) -> None:
        """Add the agreed sum, times `factor`, to `.grad`."""
        if factor != 1:
            for tensor in (*self.scratch.flats, *strays.values()):
                tensor.mul_(factor)
        for name, parameter in self.parameters.items():
            for gradient in (self.scratch.view(name) if name in used else None, strays.get(name)):
                if gradient is not None:
                    gradient = gradient.to(parameter.device, parameter.dtype)
                    held = parameter.grad
                    parameter.grad = gradient if held is None else tree.add_tensors(held, gradient)
        self._committed = True

    def close(self) -> None:
        self._scratch = None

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

    def __init__(self, parameters: Mapping[str, Tensor], sparse: Collection[str], team: Team):
        super().__init__(parameters, sparse, team)
        self._active = False
        self._sent: list[Pending] = []
        self._awaited: list[set[str]] = []  # per bucket, during the last backward pass only
        self._repeating: set[str] = set()  # parameters that get a gradient twice in one pass
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(
                lambda parameter, name=name: self._on_gradient(name, parameter)
            )
            for name, parameter in self.layout.parameters.items()
        ]

    def begin(self) -> None:
        super().begin()
        self._sent = []

    def add(self, number: int, loss: Tensor | None, last: bool) -> dict[str, Tensor]:
        if loss is not None:
            if last and self._team.size > 1:
                self._team.confirm()
                self._awaited = [set(bucket.offsets) for bucket in self.layout.buckets]
            self._active = True
            try:
                loss.backward()
            finally:
                self._active, self._awaited = False, []
        return self._take_gradients() if last else {}

    def _on_gradient(self, name: str, parameter: Tensor) -> None:
        gradient = parameter.grad
        if not self._active or gradient is None or gradient.is_sparse:
            return
        bucket = self.layout.bucket_of[name]
        if bucket < len(self._sent):
            self._repeating.add(name)  # a stray this time; from now on its bucket waits
            return
        if name in self.used:
            self.scratch.views[name].add_(gradient)
        else:
            self.scratch.views[name].copy_(gradient)
            self.used.add(name)
        parameter.grad = None
        if self._awaited and name not in self._repeating:
            self._awaited[bucket].discard(name)
            while len(self._sent) < len(self._awaited) and not self._awaited[len(self._sent)]:
                self._send_next()

    def _send_next(self) -> None:
        number = len(self._sent)
        for name in self.layout.buckets[number].offsets.keys() - self.used:
            self.scratch.views[name].zero_()
        self._sent.append(self._team.group.all_reduce(self.scratch.real(number)))

    def reduce(self, shares: list[range]) -> None:
        if self._team.size > 1:
            self._team.confirm()
            while len(self._sent) < len(self.layout.buckets):
                self._send_next()
            self._team.wait(self._sent)
            self._sent = []

    def close(self) -> None:
        super().close()
        for hook in self._hooks:
            hook.remove()


class ExactReducer(Reducer):
    """Sums along the fixed tree. What spans workers is finished slice by slice, then gathered."""

    def begin(self) -> None:
        super().begin()
        self._partials = tree.Partials(tree.add_named)

    def add(self, number: int, loss: Tensor | None, last: bool) -> dict[str, Tensor]:
        if loss is not None:
            loss.backward()
        strays = self._take_gradients()
        dense = [n for n, g in strays.items() if n in self.layout.bucket_of and not g.is_sparse]
        self.used.update(dense)
        self._partials.push(number, {name: strays.pop(name) for name in dense})
        return strays

    def reduce(self, shares: list[range]) -> None:
        team, pieces = self._team, self._partials.pieces
        self._partials = tree.Partials(tree.add_named)
        buckets = range(len(self.layout.buckets))
        spans = [tree.spans(share) for share in shares]
        if team.size == 1:
            self._fill(buckets, tree.total(pieces, tree.add_named))
            return
        team.confirm()
        if team.size == 2 and all(len(own) <= 1 for own in spans):
            # One addition is left, and that has the same result in either order.
            self._fill(buckets, pieces.pop()[2] if pieces else {})
            team.wait([team.group.all_reduce(self.scratch.real(number)) for number in buckets])
            return
        for number in buckets:
            self._reduce_in_slices(number, [value for _, _, value in pieces], spans)

    def _fill(self, buckets: range, gradients: dict[str, Tensor]) -> None:
        for number in buckets:
            for name in self.layout.buckets[number].offsets:
                view = self.scratch.views[name]
                if name in gradients:
                    view.copy_(gradients.pop(name))
                else:
                    view.zero_().neg_()  # x + -0.0 is x to the bit, even for a zero

    def _reduce_in_slices(
        self, number: int, own: list[dict[str, Tensor]], spans: list[list[tuple[int, int]]]
    ) -> None:
        team, flat = self._team, self.scratch.real(number)
        width = len(flat) // team.size
        slices: list[tree.Piece[Tensor]] = []
        for turn in range(max(map(len, spans))):
            senders = [rank for rank, theirs in enumerate(spans) if turn < len(theirs)]
            sending = turn < len(own)
            if sending:
                self._fill(range(number, number + 1), own[turn])
            received = flat.new_empty(len(senders), width)
            transfer = team.group.all_to_all(
                received.flatten(),
                flat if sending else flat[:0],
                [width * (rank in senders) for rank in range(team.size)],
                [width * sending] * team.size,
            )
            team.wait([transfer])
            slices += [
                (*spans[rank][turn], row) for rank, row in zip(senders, received, strict=True)
            ]
        slices.sort(key=lambda piece: piece[0])
        team.wait([team.group.all_gather(flat, tree.total(slices, torch.Tensor.add_))])
