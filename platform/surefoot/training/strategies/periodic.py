"""Local SGD, DiLoCo and EASGD: each replica steps on its own data, and all synchronise at times.

The job's model is the *centre*, of which every worker keeps a copy. Workers sum their differences
from it, not their weights: those are small enough to survive bfloat16, and exactly zero where
nothing has moved.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from surefoot.jobs.methods import Sync
from surefoot.training import devices
from surefoot.training.comm.group import AllReduces, WorkerGroup
from surefoot.training.comm.rounds import Call, RoundMessage, Withdrawn
from surefoot.training.forward import changes
from surefoot.training.forward.assumptions import Assumptions
from surefoot.training.gradients.backward import (
    Backward,
    BackwardResult,
    rows_in,
)
from surefoot.training.gradients.buckets import BucketSet, Layout
from surefoot.training.gradients.reducer_cache import ReducerCache
from surefoot.training.gradients.request import BackwardRequest
from surefoot.training.gradients.results import training_means
from surefoot.training.nested import fingerprints
from surefoot.training.state.position import CarryKey
from surefoot.training.strategies.base import Strategy


@dataclass(frozen=True)
class SyncPoint:
    """One tensor at a synchronisation. A method changes `replica` and `centre` in place."""

    name: str
    replica: Tensor
    centre: Tensor
    drift: Tensor  # the mean of replica minus centre, over all workers; a method may overwrite it
    workers: int
    momenta: dict[str, Tensor]  # by name; saved with the job's state


def local_sgd(sync: Sync, at: SyncPoint) -> None:
    at.replica.copy_(at.centre.add_(at.drift))


def diloco(sync: Sync, at: SyncPoint) -> None:
    """Outer SGD with Nesterov momentum, whose gradient is minus the drift."""
    momentum = at.momenta.setdefault(at.name, torch.zeros_like(at.drift))
    momentum.mul_(sync.outer_momentum).add_(at.drift)
    step = at.drift.add_(momentum, alpha=sync.outer_momentum)
    at.replica.copy_(at.centre.add_(step, alpha=sync.outer_lr))


def easgd(sync: Sync, at: SyncPoint) -> None:
    """A replica moves by beta / workers, since a fixed rate would diverge as the pool grows."""
    at.replica.sub_(at.replica - at.centre, alpha=sync.beta / at.workers)
    at.centre.add_(at.drift, alpha=sync.beta)


METHODS: dict[str, Callable[[Sync, SyncPoint], None]] = {
    "local_sgd": local_sgd,
    "diloco": diloco,
    "easgd": easgd,
}


@dataclass
class _Changes:
    any_since_sync: bool
    trained: list[int]  # the weights, by number, that have changed at any time in this loop


@dataclass(eq=False)
class Periodic(Strategy):
    def __post_init__(self) -> None:
        self.step_group = self.group.alone(keeping_share=True)
        self._reducers = ReducerCache(self.group.alone(), self.config.exact)
        self._assumptions = Assumptions()
        self._centre: dict[str, Tensor] = {}  # empty between loops
        self._synced: dict[str, int] = {}  # this replica's fingerprints after the last sync
        self._trained: set[str] = set()  # all others, such as a frozen backbone, are not sent
        self._carried: set[CarryKey] = set()  # by this worker, since the last sync

    def backward(self, request: BackwardRequest) -> BackwardResult:
        """It waits for nobody, unless the batch is too short to give each worker a micro-batch."""
        request = replace(request, noise_steps=0)
        reducer = self._reducers.get(self.state.tracked)
        backward = Backward(request, self.state, self.step_group, reducer, self._assumptions)
        (own,) = self.script.run_in_step(backward.call, backward.compute)
        backward.check([own])
        result = backward.commit([own])
        self._carried |= backward.carries.keys()
        if len(request.batch.sizes) >= self.group.size:
            return result
        try:  # after a failure, workers may differ on their number until they next meet
            call = replace(backward.call, tentative=3)
            messages = self.run_round(call, lambda: RoundMessage(own.body))
        except Withdrawn:
            return result
        if result.weight:
            return result
        scalars = training_means(rows_in(message.body for message in messages))
        return replace(result, loss=result.loss.fill_(scalars["loss"]), scalars=scalars)

    def replicated_weights(self) -> Iterable[tuple[str, Tensor]]:
        return self._centre.items() or self.state.tracked.weights()

    @contextmanager
    def global_model(self) -> Iterator[None]:
        if self._centre:
            self._synchronise(Call("a synchronisation"))
        own = {name: tensor for name, tensor in self._replica().items() if name in self._trained}
        differs = devices.read((tensor != self._centre[name]).any() for name, tensor in own.items())
        apart = {name: own[name].clone() for name, does in zip(own, differs, strict=True) if does}
        self._load({name: self._centre[name] for name in apart})
        try:
            yield
        finally:
            self._load(apart)

    def begin_loop(self) -> None:
        self._reducers.clear()
        self._centre = {name: tensor.clone() for name, tensor in self._replica().items()}
        self._synced = self._fingerprints()
        self._trained = self.state.position.momenta.keys() & self._centre.keys()

    def before_step(self) -> None:
        position = self.state.position
        if position.loop_steps and position.step % self.config.sync.every == 0:
            self._synchronise(Call("a synchronisation"))

    def end_loop(self) -> None:
        self._reducers.clear()
        with suppress(Withdrawn):
            self._synchronise(Call("the loop's last synchronisation", tentative=1))
            self._load({name: self._centre[name] for name in self._trained})
        self._centre, self._trained = {}, set()

    def _replica(self) -> dict[str, Tensor]:
        weights = self.state.tracked.weights()
        return {name: t.detach() for name, t in weights if t.layout == torch.strided}

    def _fingerprints(self) -> dict[str, int]:
        replica = self._replica()
        return dict(zip(replica, fingerprints(replica.values()), strict=True))

    def _load(self, values: dict[str, Tensor]) -> None:
        replica = self._replica()
        for name, value in values.items():
            replica[name].copy_(value)

    def _synchronise(self, call: Call) -> None:
        """Does nothing if no replica has changed, or DiLoCo would take a step on momentum alone."""
        now, names = self._fingerprints(), list(self._centre)
        changed = {name for name in names if now[name] != self._synced[name]}
        trained = [i for i, name in enumerate(names) if name in changed or name in self._trained]
        carry = self.state.position.carry  # which the others need if the shares change
        carried = {key: carry[key] for key in self._carried & carry.keys()}
        messages = self.run_round(
            call, lambda: RoundMessage(_Changes(bool(changed), trained), carried or None)
        )
        self._carried = set()
        for message in messages:
            carry.update(message.tensors or {})
        if any(message.body.any_since_sync for message in messages):
            self._trained = {names[i] for message in messages for i in message.body.trained}
            self._average({n: t for n, t in self._replica().items() if n in self._trained})
            self._synced = self._fingerprints()

    def _average(self, replica: dict[str, Tensor]) -> None:
        slots, merge_rules = self.state.tracked.buffers, self.state.merge_rules
        rules = {n: merge_rules.between_replicas(slots.get(n), it) for n, it in replica.items()}
        floats = {name: tensor for name, tensor in replica.items() if rules[name] == "mean"}
        layout, group, sync = Layout(floats), self.group, self.config.sync
        drifts: BucketSet

        def work() -> RoundMessage[None]:
            nonlocal drifts
            drifts = BucketSet(layout)  # new for each try, as an abandoned sum may still write
            for name, tensor in floats.items():
                drifts.slot(name).copy_(tensor).sub_(self._centre[name])
            _all_reduce(group, drifts)
            others: changes.Changes = {
                (rule, "buffer", name): self._change(rule, name, replica[name])
                for name, rule in rules.items()
                if rule != "mean" and not (rule == "first" and group.rank)
            }
            return RoundMessage(None, others or None)

        messages = self.run_round(Call(f"the averaging of {layout.description}"), work)
        optimized, momenta = self.state.tracked.optimized, self.state.position.momenta
        for name, tensor in floats.items():
            # Running statistics, and averages of the weights, take no outer step.
            method = METHODS[sync.method] if name in optimized else local_sgd
            drift = drifts.slot(name).div_(len(messages))
            method(sync, SyncPoint(name, tensor, self._centre[name], drift, len(messages), momenta))
        merged = reduce(changes.add, (message.tensors or {} for message in messages))
        for rule, name, value in changes.of(merged, "buffer"):
            centre = self._centre[name]
            replica[name].copy_(centre.copy_(centre + value if rule == "sum" else value))

    def _change(self, rule: str, name: str, tensor: Tensor) -> Tensor:
        return changes.widened(tensor).sub_(self._centre[name]) if rule == "sum" else tensor.clone()


def _all_reduce(group: WorkerGroup, buckets: BucketSet) -> None:
    if group.size > 1:
        group.confirm_call()
        transfers = AllReduces(group)
        for number in range(len(buckets.layout.buckets)):
            transfers.start(buckets.real(number))
        transfers.finish()
