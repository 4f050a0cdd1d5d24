"""Sums each gradient on one holder of its parameter, as micro-batches give it."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from surefoot.training.gradients import tree
from surefoot.training.gradients.buckets import sum_dtype
from surefoot.training.gradients.hooks import OwnHook
from surefoot.training.gradients.reducers import Reducer, Watch
from surefoot.training.sharded_tensor import ShardStorage, in_layout, meta_of
from surefoot.training.sharding.exchange import Exchange
from surefoot.training.sharding.shards import Shards
from surefoot.training.sharding.transfers import Parcel


def _add(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    return right if left is None else left if right is None else left.add_(right)


class _TreeSum:
    """Along exact mode's tree. Micro-batches end about in order, so few parts are open at once."""

    def __init__(self) -> None:
        self._partials = tree.Partials(_add)
        self._given: set[int] = set()

    def add(self, number: int, gradient: Tensor, own: bool) -> None:
        self._given.add(number)
        self._partials.push(number, gradient.to(sum_dtype(gradient.dtype), copy=not own))

    def end(self, number: int) -> None:
        if number not in self._given:
            self._partials.push(number, None)

    def total(self) -> Tensor | None:
        return tree.total(self._partials.pieces, _add)


class _RunningSum:
    def __init__(self) -> None:
        self._sum: Tensor | None = None

    def add(self, number: int, gradient: Tensor, own: bool) -> None:
        if self._sum is None:
            self._sum = gradient.to(sum_dtype(gradient.dtype), copy=not own)
        else:
            self._sum.add_(gradient)

    def end(self, number: int) -> None:
        pass

    def total(self) -> Tensor | None:
        return self._sum


class ShardedReducer(Reducer):
    """A gradient leaves its worker soon after it appears. The other holders get its sum."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        sparse: Collection[str],
        shards: Shards,
        exchange: Exchange,
        exact: bool,
        repeating: set[str],
    ) -> None:
        """`repeating` is kept for the next one: the parameters that get two gradients in a pass."""
        super().__init__(parameters, sparse, shards.group)
        self._shards, self._exchange, self._exact = shards, exchange, exact
        self._repeating = repeating
        self._names = list(self.layout.parameters)
        self._places = {name: place for place, name in enumerate(self._names)}
        self._metas = {name: meta_of(it) for name, it in self.layout.parameters.items()}
        largest = max(
            (sum(it.meta.nbytes for it in layer) for layer in shards.layer_of.values()), default=0
        )
        self._most_waiting = largest
        self._sums: dict[str, Tensor] = {}

    def begin(self, watch: Watch | None, shares: list[range]) -> None:
        senders, kind = self._shards.senders(), _TreeSum if self._exact else _RunningSum
        self._summers = {
            name: senders[self._shards.of[it].number] for name, it in self.layout.parameters.items()
        }
        self._open = {name: kind() for name, it in self._summers.items() if it == self._group.rank}
        self.used, self._given, self._sums, self._late = set(), set[str](), {}, False
        self._waiting: list[tuple[int, str, Tensor]] = []
        self._offered: deque[Tensor] = deque()
        self._ended: list[int] = []  # this worker's micro-batches that the others know nothing of
        self._ending: list[int] = []  # anyone's, whose last gradients are on their way
        self._exchange.finish()
        self._exchange.gradients = self

    @property
    def incomplete(self) -> bool:
        return self._late

    def add(self, number: int, loss: Tensor | None, last: bool) -> dict[str, Tensor]:
        self._taken: set[str] = set()
        with ExitStack() as hooks:
            for name, parameter in self.layout.parameters.items():
                if name not in self._repeating:
                    hook = OwnHook(self._take, number, name)
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            if loss is not None:
                loss.backward()
        for name, parameter in self.layout.parameters.items():  # those that no hook has taken
            self._take(number, name, parameter)
        self._ended.append(number)
        self._exchange.request((), {})
        return self._take_gradients(self.parameters)

    def _take(self, number: int, name: str, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is None or gradient.is_sparse:
            return
        parameter.grad = None
        if self._exact and name in self._taken:  # added to the first, it would round otherwise
            self._repeating.add(name)
            self._late = True
            return
        self._taken.add(name)
        self.used.add(name)
        self._waiting.append((number, name, in_layout(gradient.detach(), self._metas[name])))
        if sum(it.nbytes for _, _, it in self._waiting) > 2 * self._most_waiting:
            self._exchange.request((), {})

    def offer(self) -> Any:
        waiting, ended, self._waiting, self._ended = self._waiting, self._ended, [], []
        self._offered = deque(gradient for _, _, gradient in waiting)
        listed = [(number, self._places[name]) for number, name, _ in waiting]
        return [listed, ended] if listed or ended else None

    def parcels(self, offers: list[Any]) -> list[Parcel]:
        parcels, rank = [], self._group.rank
        for source, (listed, ended) in ((n, it) for n, it in enumerate(offers) if it):
            self._ending += ended
            for number, place in listed:
                self._given.add(name := self._names[place])
                gradient = [self._offered.popleft()] if source == rank else []
                put = partial(self._add, name, number, source == rank)
                parcels.append(
                    Parcel(source, self._summers[name], self._metas[name], gradient.pop, put)
                )
        return parcels

    def _add(self, name: str, number: int, own: bool, gradient: Tensor) -> None:
        self._open[name].add(number, gradient.to(self.parameters[name].device), own)

    def arrived(self) -> None:
        ending, self._ending = self._ending, []
        for number in ending:
            for open_sum in self._open.values():
                open_sum.end(number)

    def _reduce(self) -> None:
        shards, members, parcels = self._shards, self._group.members, []
        self._exchange.finish()
        self._exchange.gradients = None
        for name in (name for name in self._names if name in self._given):
            if name in self._open and (total := self._open.pop(name).total()) is not None:
                self._sums[name] = total
            meta = self._metas[name].to(sum_dtype(self._metas[name].dtype))
            source, get = self._summers[name], partial(self._sums.__getitem__, name)
            others = {members.index(it) for it in shards.living(shards.of[self.parameters[name]])}
            put = partial(self._keep, name)
            parcels += [Parcel(source, it, meta, get, put) for it in sorted(others - {source})]
        self._exchange.transfers.send(parcels)
        self._exchange.finish()

    def _keep(self, name: str, total: Tensor) -> None:
        self._sums[name] = total.to(self.parameters[name].device, copy=True)

    def scale(self, unbucketed: Mapping[str, Tensor], factor: float) -> None:
        if factor != 1:
            for tensor in (*self._sums.values(), *unbucketed.values()):
                tensor.mul_(factor)

    def _committed_sums(self, used: set[str]) -> Iterator[tuple[str, Tensor]]:
        for name in (name for name in self._names if name in used):
            parameter, total = self.parameters[name], self._sums.pop(name, None)
            shard, local = (
                self._shards.of[parameter],
                None if total is None else total.to(parameter.dtype),
            )
            storage = ShardStorage(f"{shard.name}.grad", self._metas[name], parameter.device, local)
            yield name, self._shards.new_tensor(shard, storage)
