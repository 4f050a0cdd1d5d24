"""When a sharded tensor's values are fetched, how long they stay, and who may change them.

Where all workers run the same code, a read is a round, so no holder goes on to change what another
worker still lacks. Anywhere else nothing may change, and a worker asks for what it needs by itself.
"""

import os
import threading
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surefoot.torch_private import in_backward_pass
from surefoot.training.comm.rounds import Call, RoundMessage, RunRound, Script, Withdrawn, no_work
from surefoot.training.data.seeding import derive
from surefoot.training.errors import TrainingError
from surefoot.training.sharded_tensor import PerTensor, ShardedTensor, ShardStorage, held
from surefoot.training.sharding.exchange import Exchange
from surefoot.training.sharding.shards import Shards

Layer = tuple[ShardStorage, ...]
_TENTATIVE = 3  # above any other call's, so that it is the one to be withdrawn


class Access:
    def __init__(
        self, shards: Shards, exchange: Exchange, script: Script, run_round: RunRound
    ) -> None:
        self._shards, self._group, self._exchange = shards, shards.group, exchange
        self._script, self._run_round = script, run_round
        self._thread = os.getpid(), threading.get_ident()
        self._fetched: dict[Layer, dict[ShardStorage, Tensor]] = {}
        self._generation = 0  # in which those were asked for
        self._last: tuple[Layer, Layer] = (), ()  # the two that were used last
        self._next: dict[tuple[Layer, Layer], Layer] = {}  # what followed those the time before
        self._arriving: Layer = ()
        shards.owner = self

    @property
    def computing(self) -> bool:
        return self._script.in_round

    def release(self) -> None:
        self._fetched, self._last, self._arriving = {}, ((), ()), ()

    def forget_order(self) -> None:
        self._next = {}

    def read(self, storages: list[ShardStorage]) -> list[Tensor]:
        self._require_script_thread(storages[0])
        if self.computing:
            return [self._group.while_served(partial(self._read_in_pass, it)) for it in storages]
        found: dict[ShardStorage, Tensor] = {}

        def together() -> RoundMessage[None]:
            self._group.confirm_call()
            self._exchange.finish()
            self._exchange.start_sending([[it.number for it in storages]] * self._group.size, found)
            self._exchange.finish()
            return RoundMessage(None)

        if self._in_a_round(f"a read of {_names(storages)}", together) is None:
            self._group.while_served(partial(self._fetch, storages, found))
        return [found[it] if it.local is None else it.local for it in storages]

    def _in_a_round(self, what: str, work: Any) -> list[RoundMessage[None]] | None:
        """None unless all workers are at this place."""
        if not self._script.apart():
            with suppress(Withdrawn):
                return self._group.run_round(Call(what, tentative=_TENTATIVE), work)
        return None

    def _fetch(self, storages: list[ShardStorage], into: dict[ShardStorage, Tensor]) -> None:
        self._exchange.request(storages, into)
        self._exchange.finish()

    def _read_in_pass(self, storage: ShardStorage) -> Tensor:
        layer = self._shards.layer_of.get(storage, (storage,))
        if self._generation != self._group.generation:
            self.release()
            self._generation = self._group.generation
        if layer is not self._last[1] and self._group.size > 1:
            self._turn_to(layer)
        if storage.local is None and self._group.size == 1:
            self._shards.senders()  # which finds out if it has been lost
        return self._fetched[layer][storage] if storage.local is None else storage.local

    def _turn_to(self, layer: Layer) -> None:
        """The layer that followed it the last time is fetched while this one computes."""
        exchange, before = self._exchange, self._last[1]
        self._next[self._last], self._last = layer, (before, layer)
        following = self._next.get(self._last, ())
        kept = before, layer, following
        self._fetched = {it: values for it, values in self._fetched.items() if it in kept}
        if layer not in self._fetched:
            exchange.request(layer, self._fetched.setdefault(layer, {}))
            self._arriving = layer
        if following and following not in self._fetched:
            exchange.request(following, self._fetched.setdefault(following, {}))
            self._arriving = following
        if self._arriving == layer:
            exchange.finish()
            self._arriving = ()

    def before_write(self, storage: ShardStorage) -> None:
        self._require_script_thread(storage)
        if self.computing:
            raise TrainingError(
                f"{storage.name} is changed in loss_fn, an evaluation or run.once, but it is "
                "sharded, and its holders may not run that code. Change it in the step's body. "
                "If a module does so itself, as with max_norm, use shard: optimizer."
            )
        self.bring_together(f"a change to {storage.name}")
        self._exchange.count_write()

    def bring_together(self, what: str) -> None:
        """After `run.is_leader` the others are behind, and may still read what is to change."""
        if not self._script.rejoin():
            return
        try:
            self._run_round(Call(what, tentative=_TENTATIVE), no_work)
        except Withdrawn:
            raise TrainingError(
                f"Only some workers reach {what}, as under `if run.is_leader:`. The job is "
                "sharded, so all must. Move that line out of the block."
            ) from None

    def per_tensor(
        self, fn: PerTensor, tensors: list[ShardedTensor], what: str, by_script: bool
    ) -> list[Any]:
        def work() -> RoundMessage[None]:
            self._shards.senders()
            own = {n: values for n, it in enumerate(tensors) if (values := held(it)) is not None}
            with self._group.doing("compute"):
                results = fn(list(own.values())) if own else ()
            return RoundMessage(None, dict(zip(own, results, strict=True)))

        storages = [it.shard_view.storage for it in tensors]
        self._require_script_thread(storages[0])
        what, messages = f"{what} of {_names(storages)}", None
        if not self.computing:
            messages = (
                self._in_a_round(what, work) if by_script else self._run_round(Call(what), work)
            )
        if messages is None:
            return [fn([it.whole()])[0] for it in tensors]
        found: dict[int, Any] = {}
        for place, result in (it for message in messages for it in message.tensors.items()):
            if place not in found:
                found[place] = result.clone() if isinstance(result, Tensor) else result
            elif not by_script and found[place] != result:
                raise TrainingError(
                    f"{storages[place].name} differs between its holders. Every worker must "
                    "change the weights in the same way. Look for an untracked scheduler, or "
                    "something that depends on the process or the clock."
                )
        return [found[place] for place in range(len(tensors))]

    def largest(self, value: Tensor, what: str) -> Tensor:
        def work() -> RoundMessage[None]:
            self._shards.senders()
            return RoundMessage(None, value)

        messages = self._run_round(Call(what), work)
        return torch.stack([message.tensors for message in messages]).amax(0)

    def _require_script_thread(self, storage: ShardStorage) -> None:
        pid, thread = self._thread
        if os.getpid() != pid or not (threading.get_ident() == thread or in_backward_pass()):
            raise TrainingError(
                f"{storage.name} is sharded, so only the script's own thread can use it. Give "
                "another thread or a loader process a .clone() of it."
            )


def _names(storages: list[ShardStorage]) -> str:
    more = f" and {len(storages) - 1} more" if storages[1:] else ""
    return f"{storages[0].name}{more} ({derive(*(it.number for it in storages)) % 16**6:06x})"
