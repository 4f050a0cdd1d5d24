"""Synchronous training in which each worker holds a part of the state, and each part has copies."""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot import placement, torch_private
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.placement import Member
from surefoot.protocol import messages as m
from surefoot.training import devices
from surefoot.training.comm.rounds import Call, RoundMessage, Withdrawn, no_work
from surefoot.training.errors import TrainingError
from surefoot.training.forward.assumptions import Assumptions
from surefoot.training.gradients.backward import Backward, BackwardResult, BackwardSummary
from surefoot.training.gradients.reducer_cache import ReducerCache
from surefoot.training.gradients.reducers import Reducer
from surefoot.training.gradients.request import BackwardRequest
from surefoot.training.nested import fingerprints
from surefoot.training.sharded_tensor import ShardedTensor, View, become
from surefoot.training.sharding import moves, on_disk, room
from surefoot.training.sharding.access import Access
from surefoot.training.sharding.exchange import Exchange
from surefoot.training.sharding.reducer import ShardedReducer
from surefoot.training.sharding.separability import require_separable
from surefoot.training.sharding.shards import Shards
from surefoot.training.sharding.stepping import Stepping
from surefoot.training.state import guards
from surefoot.training.state.tracked import Tracked, optimizers_within
from surefoot.training.strategies.base import Strategy

_MEASURED_STEPS = 3  # of a loop; from then on, its use of memory is looked at now and then


@dataclass
class _Opening:
    member: Member
    fingerprints: list[int]  # of the parameters that are about to be sharded


@dataclass(eq=False)
class Sharded(Strategy):
    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.config.shard is not None
        self.shards = shards = Shards(self.config.shard, self.group)
        self._exchange = Exchange(shards, self.config.device)
        self._access = Access(shards, self._exchange, self.script, self.run_round)
        self._room = room.Room(self.config, shards)
        self._reducers = ReducerCache(self.group, self.config.exact)
        self._assumptions = Assumptions(enabled=not shards.full)  # a sent gradient stays sent
        self._repeating: set[str] = set()
        self._separable = WeakSet[Optimizer]()
        self._steppings = WeakKeyDictionary[Optimizer, Stepping]()
        self._move: moves.Move | None = None
        self._least: int | None = 1
        self._placed = True
        if shards.full:
            torch_private.stop_compiling()

    def backward(self, request: BackwardRequest) -> BackwardResult:
        request = replace(request, noise_steps=0)
        backward = Backward(request, self.state, self.group, self._reducer(), self._assumptions)

        def work() -> RoundMessage[BackwardSummary]:
            if self.shards.full:
                self.group.confirm_call(more_to_serve=True)  # so that all can take gradients
                self.shards.take_stock()
            try:
                return backward.compute()
            finally:
                self._exchange.gradients = None

        messages = self.run_round(backward.call, work)
        if any(message.body.incomplete for message in messages):
            return self.backward(request)
        backward.check(messages)
        result = backward.commit(messages)
        self.shards.take_stock()
        return result

    def _reducer(self) -> Reducer:
        tracked = self.state.tracked
        if not self.shards.full:
            return self._reducers.get(tracked)
        trainable = {name: it for name, it in tracked.parameters.items() if it.requires_grad}
        return ShardedReducer(
            trainable,
            tracked.sparse,
            self.shards,
            self._exchange,
            self.config.exact,
            self._repeating,
        )

    def replicated_weights(self) -> Iterable[tuple[str, Tensor]]:
        return self.state.tracked.weights()  # a sharded one's fingerprint is compared among holders

    def global_model(self) -> AbstractContextManager[object]:
        return nullcontext()

    def release(self) -> None:
        self._access.release()

    def track(self, tracked: Tracked) -> None:
        for name, optimizer in _innermost(tracked).items():
            if optimizer not in self._separable:
                require_separable(name, optimizer)
                self._separable.add(optimizer)

    def begin_loop(self) -> None:
        self._reducers.clear()
        self._access.forget_order()

    def before_step(self) -> None:
        position = self.state.position
        if not position.loop_steps:
            self._open()
        if self.script.rejoin():
            self.run_round(Call("the next step"), no_work)
        for optimizer in self.shards.optimizers.values():
            self._steppings[optimizer].before_step(optimizer)
        self._take_stock()
        measured, self._exchange.watch = self._exchange.watch, None
        if position.loop_steps < _MEASURED_STEPS or guards.replica_check_due(position.step):
            self._exchange.watch = self._room.measure
        if measured and position.loop_steps:
            self._room.measure()
            self._update_sizes()
            self._count_workers(trained=True)

    def end_loop(self) -> None:
        self._reducers.clear()
        try:
            self.run_round(Call("the loop's end", tentative=1), no_work)
        except Withdrawn:
            raise TrainingError(
                "Some workers have left the loop, and others go on in it."
            ) from None
        self._take_stock()

    def _take_stock(self) -> None:
        self.shards.take_stock()
        self.shards.drop_old()

    def _open(self) -> None:
        """Every worker has the parameters that are new in this loop, so none needs to be sent."""
        shards, new = self.shards, self._new_parameters()
        self._room.estimate(list(new.values()))
        own = _Opening(self._member(), fingerprints(new.values()) if shards.full else [])
        messages = self.run_round(
            Call(f"the sharding of {len(new)} parameters"), lambda: RoundMessage(own)
        )
        guards.compare_replicas(
            new, (it.body.fingerprints for it in messages), self.state.position.step
        )
        members = [Member(*message.body.member) for message in messages]
        self._add_shards(new)
        before = {number: shard.holders for number, shard in shards.table.items()}
        least = placement.least_workers(shards.sizes, shards.copies, min(it.room for it in members))
        enough = least is not None and least <= len(members)
        self._placed = enough or not new or not self.group.can_grow
        holders = placement.place(shards.sizes, before, members, shards.copies, may_move=False)
        for shard in (shards.of[it] for it in new.values()):
            shard.holders = holders[shard.number] if self._placed else [members[0].worker]
        self._take_stock()
        if new and self._placed:
            moves.settle(shards)
            devices.return_freed_memory(self.config.device)
        self._count_workers(trained=not new)
        self._least = self._least if self._placed else least

    def _new_parameters(self) -> dict[str, Tensor]:
        new = {n: it for n, it in self.state.tracked.parameters.items() if it not in self.shards.of}
        for name, parameter in new.items() if self.shards.full else ():
            plain = type(parameter) in (Tensor, nn.Parameter, ShardedTensor)
            if not plain or parameter.layout != torch.strided or parameter.is_complex():
                raise TrainingError(
                    f"{name} is not a plain, dense and real tensor, which shard: full needs. Use "
                    "shard: optimizer."
                )
        return new

    def _add_shards(self, new: dict[str, Tensor]) -> None:
        shards, tracked = self.shards, self.state.tracked
        names = {parameter: name for name, parameter in tracked.parameters.items()}
        for shard in [it for it in shards.table.values() if it.parameter not in names]:
            if isinstance(old := shard.parameter, ShardedTensor):  # the script may still use it
                old.grad = None
                storage = on_disk.on_disk(
                    shard.name, old.whole(), old.device, self.config.cache_dir
                )
                old.shard_view.storage.successor = storage
                become(old, View(storage, storage.meta))
            shards.remove(shard)
        for name, parameter in new.items():
            shards.add(name, parameter)
        for shard in shards.table.values():
            shard.name = names[shard.parameter]
        self._hook_optimizers()
        self._update_sizes()

    def _hook_optimizers(self) -> None:
        self.track(self.state.tracked)
        self.shards.optimizers = _innermost(self.state.tracked)
        for optimizer in self.shards.optimizers.values():
            if optimizer not in self._steppings:
                parts = self.shards, self._access, self._exchange, self.run_round
                self._steppings[optimizer] = Stepping(optimizer, *parts)
            self._steppings[optimizer].before_step(optimizer)

    def _update_sizes(self) -> None:
        shards = self.shards
        for parameter, size in room.sizes(
            shards.of, shards.optimizers.values(), shards.full
        ).items():
            shards.of[parameter].size = size

    def _member(self) -> Member:
        return Member(self.group.worker, self.group.node, self._room.bytes, self.group.leaving)

    def _count_workers(self, trained: bool) -> None:
        """Those who have trained with all copies are enough, whatever the estimate says."""
        shards = self.shards
        self._least = placement.least_workers(shards.sizes, shards.copies, self._room.bytes)
        if trained and (self._least is None or not self._short()):
            self._least = min(self._least or sys.maxsize, self.group.size)

    def _short(self) -> int:
        shards, wanted = self.shards, min(self.shards.copies, self.group.size)
        return sum(len(shards.living(it)) < wanted for it in shards.table.values())

    def holding(self) -> m.Holding:
        shards = self.shards
        own = [shard for shard in shards.table.values() if shards.holds(shard)]
        return m.Holding(
            shards=len(own),
            bytes=sum(shard.size for shard in own),
            total_shards=len(shards.table),
            total_bytes=sum(shards.sizes.values()),
            short=sum(len(shards.living(it)) < shards.copies for it in shards.table.values()),
            least=self._least,
            room=int(min(self._room.bytes, sys.maxsize)),
            placed=self._placed,
        )

    # As the members change.

    def found(self) -> None:
        new = self._new_parameters()
        self._room.estimate(list(new.values()))
        self._add_shards(new)
        for shard in self.shards.table.values():
            shard.holders = [self.group.worker]
        self._take_stock()
        self._count_workers(trained=False)
        self._placed = not new

    def export_for_joiners(self) -> Snapshot:
        return moves.with_table(self.export_state(copy=False), self.shards, self._room.rest)

    def receive(self, snapshot: Snapshot) -> None:
        moves.take_table(snapshot.parts[moves.TABLE], self.shards, self.config.device)
        self._room.rest = snapshot.parts[moves.TABLE]["rest"]

    def start_moves(self) -> None:
        self._move = moves.Move(self.shards)
        with self.group.doing("communication"):
            self._move.run(self._member(), self._exchange.transfers)

    def commit_moves(self) -> int:
        assert self._move is not None
        move, self._move, self._placed = self._move, None, True
        move.commit()
        devices.return_freed_memory(self.config.device)
        self._count_workers(trained=True)
        return move.moved

    def load_state(self, snapshot: Snapshot) -> None:
        if moves.TABLE not in snapshot.parts:  # a checkpoint, which the founder then shards
            super().load_state(snapshot)
            return
        super().load_state(moves.attach(snapshot, self.shards, self.state.tracked))
        self._hook_optimizers()
        self._take_stock()


def _innermost(tracked: Tracked) -> dict[str, Optimizer]:
    """One that wraps another runs as the script's own code does, on whole tensors."""
    return {
        name: it
        for name, it in tracked.optimizers.items()
        if torch_private.has_step_hooks(it) and not any(optimizers_within(name, it))
    }
