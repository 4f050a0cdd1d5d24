"""`opt.step()` on shards. Each holder runs the optimiser's own code on its own parameters.

So a healthy step sends no state. A round then tells the others what that state now looks like, and
with `shard: optimizer` gives them the new weights.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot import torch_private
from surefoot.training.comm.rounds import Call, RoundMessage, RunRound
from surefoot.training.errors import TrainingError
from surefoot.training.sharded_tensor import ShardedTensor, ShardStorage, held, in_layout, meta_of
from surefoot.training.sharding.access import Access
from surefoot.training.sharding.exchange import Exchange
from surefoot.training.sharding.shards import Shard, Shards, entries, is_dense
from surefoot.training.sharding.transfers import EVERYONE, Parcel, own_copy

_TENSOR = "\0tensor"  # begins a tensor's description


@dataclass
class _Step:
    """What is put aside while the optimiser runs."""

    state: Any
    groups: list[dict[str, Any]]
    shards: list[Shard]  # all of the optimiser's
    stand_ins: dict[Shard, Tensor] = field(default_factory=dict)  # plain parameters, if held here
    gradients: dict[Shard, tuple[Tensor | None, int]] = field(default_factory=dict)  # versions too
    depth: int = 1  # a subclass's step may call its parent's


class Stepping:
    """Of one optimiser, for as long as that lives."""

    def __init__(
        self,
        optimizer: Optimizer,
        shards: Shards,
        access: Access,
        exchange: Exchange,
        run_round: RunRound,
    ) -> None:
        self._shards, self._access, self._exchange = shards, access, exchange
        self._run_round = run_round
        self._step: _Step | None = None
        self._ids = (
            optimizer.register_step_pre_hook(self._before).id,
            optimizer.register_step_post_hook(self._after).id,
        )

    def before_step(self, optimizer: Optimizer) -> None:
        """Of the loop. The script's own hooks must see all parameters."""
        if self._step is not None:
            raise TrainingError(
                "opt.step() has raised an error, and the script has gone on. In a sharded job, "
                "that leaves the holders with different weights."
            )
        torch_private.put_step_hooks_innermost(optimizer, *self._ids)

    def _name(self, optimizer: Optimizer) -> str | None:
        return next((name for name, it in self._shards.optimizers.items() if it is optimizer), None)

    def _before(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._step is not None:
            self._step.depth += 1
            return None
        if (name := self._name(optimizer)) is None:
            return None
        if "closure" in kwargs and callable(kwargs["closure"]):
            kwargs = kwargs | {"closure": _run_now(name, kwargs["closure"])}
        elif args[1:] and callable(args[1]):
            args = args[0], _run_now(name, args[1]), *args[2:]
        if self._access.computing:
            raise TrainingError(f"In a sharded job, {name}.step() belongs in the step's body.")
        self._access.bring_together(f"{name}.step()")
        self._exchange.count_write()
        self._shards.take_stock()
        self._step = self._narrow(optimizer)
        return args, kwargs

    def _narrow(self, optimizer: Optimizer) -> _Step:
        """Show it plain tensors, and only those that this worker holds."""
        shards, groups = self._shards, optimizer.param_groups
        listed = [shards.of[it] for group in groups for it in group["params"] if it in shards.of]
        step = _Step(optimizer.state, [dict(group) for group in groups], listed)
        state = defaultdict[Any, Any](dict)
        state.update({key: it for key, it in step.state.items() if key not in shards.of})
        for shard in filter(shards.holds, listed):
            own = step.stand_ins[shard] = _plain(shard.parameter)
            step.gradients[shard] = (
                own.grad,
                0 if own.grad is None else torch_private.version(own.grad),
            )
            if shard.parameter in step.state:
                state[own] = _mapped(step.state[shard.parameter], held)
        for group in groups:
            seen = [
                step.stand_ins.get(shards.of[it]) if it in shards.of else it
                for it in group["params"]
            ]
            for key, items in (("params", seen), ("param_names", group.get("param_names"))):
                if items is not None:
                    group[key] = [
                        it for it, own in zip(items, seen, strict=True) if own is not None
                    ]
        optimizer.state = state
        return step

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        if (step := self._step) is None:
            return
        if (depth := step.depth - 1) > 0:
            step.depth = depth
            return
        self._step, state, optimizer.state = None, optimizer.state, step.state
        for group, before in zip(optimizer.param_groups, step.groups, strict=True):
            group.update({key: before[key] for key in ("params", "param_names") if key in before})
        own = {shard: state.pop(it, None) for shard, it in step.stand_ins.items()}
        step.state.update(state)
        self._share(optimizer, step, own)

    def _share(self, optimizer: Optimizer, step: _Step, states: dict[Shard, Any]) -> None:
        shards, name = self._shards, self._name(optimizer)

        def parts(shard: Shard, own: bool) -> dict[str, Any]:
            parameter = step.stand_ins[shard] if own else shard.parameter
            state = states[shard] if own else step.state.get(parameter)
            return {"state": state} | ({"grad": parameter.grad} if shards.full else {})

        news = {
            shard.number: described
            for shard in states
            if not _equal(
                described := _describe(parts(shard, True)), _describe(parts(shard, False))
            )
        }

        def work() -> RoundMessage[None]:
            shards.senders()
            if not shards.full:
                self._send_weights(
                    step, unscaled=getattr(optimizer, "grad_scale", None) is not None
                )
            return RoundMessage(None, news or None)

        messages = self._run_round(Call(f"{name}.step()"), work)
        changed = {n: it for message in messages[::-1] for n, it in (message.tensors or {}).items()}
        for shard in step.shards:
            if shard in states and shard.values is not None:
                shard.values.local = in_layout(step.stand_ins[shard].detach(), shard.values.meta)
            if shard.values is not None and (
                shard.parameter.requires_grad or shard.parameter.grad is not None
            ):
                shard.values.version += 1
            if shard in states or shard.number in changed:
                before, own = parts(shard, False), parts(shard, True) if shard in states else None
                described = changed.get(shard.number) or _describe(before)
                now = self._rebuilt(shard, f"{name}'s", described, before, own)
                if now["state"] is None:
                    step.state.pop(shard.parameter, None)
                else:
                    step.state[shard.parameter] = now["state"]
                if shards.full:
                    shard.parameter.grad = now["grad"]

    def _rebuilt(self, shard: Shard, name: str, described: Any, before: Any, own: Any) -> Any:
        """The state as the script sees it. What has kept its shape stays the same object."""
        if isinstance(described, tuple) and described[:1] == (_TENSOR,):
            if not (isinstance(before, ShardedTensor) and _describe(before) == described):
                _, dtype, shape, stride, device = described
                meta = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
                storage = ShardStorage(f"{name} of {shard.name}", meta, device)
                before = self._shards.new_tensor(shard, storage)
            storage = before.shard_view.storage
            storage.local = None if own is None else in_layout(own.detach(), storage.meta)
            storage.version += 1
            return before
        if not isinstance(described, dict | list):
            return described
        olds, owns = dict(entries(before)), dict(entries(own))
        items = {
            key: self._rebuilt(
                shard, name if key == "state" else f"{name} {key}", it, olds.get(key), owns.get(key)
            )
            for key, it in entries(described)
        }
        if isinstance(described, list):
            return list(items.values())
        if not isinstance(before, dict):
            return items
        before.clear()
        before.update(items)
        return before

    def _send_weights(self, step: _Step, unscaled: bool) -> None:
        """And the gradients that the optimiser has changed, as a fused one that unscales does."""
        shards, group = self._shards, self._shards.group
        if group.size == 1:
            return
        group.confirm_call()
        own = {
            shard.number: now is not None
            for shard, (before, version) in step.gradients.items()
            if (now := shard.parameter.grad) is not before
            or (now is not None and (unscaled or torch_private.version(now) != version))
        }
        rows = group.gather_bytes(json.dumps(list(own.items())).encode())
        gradients = {number: there for row in rows for number, there in json.loads(row)}
        senders, parcels = shards.senders(), []
        for shard in (it for it in step.shards if len(shards.living(it)) < group.size):
            parameter, source, holds = shard.parameter, senders[shard.number], shards.holds(shard)
            meta, gradient = meta_of(parameter), parameter.grad
            if parameter.requires_grad or gradient is not None or shard.number in gradients:
                put: Callable[..., object] = _nothing if holds else parameter.detach().copy_
                parcels.append(Parcel(source, EVERYONE, meta, parameter.detach, put))
            if gradients.get(shard.number) and (gradient is None or not gradient.is_sparse):
                put = _nothing if holds else partial(_set_gradient, parameter, meta)
                parcels.append(
                    Parcel(source, EVERYONE, meta, partial(getattr, parameter, "grad"), put)
                )
            elif gradients.get(shard.number) is False:
                parameter.grad = None
        self._exchange.transfers.broadcast_all(parcels)


def _nothing(_: Tensor) -> None:
    pass


def _set_gradient(parameter: Tensor, meta: Tensor, values: Tensor) -> None:
    if parameter.grad is None:
        parameter.grad = own_copy(values, meta, parameter.device)
    else:
        parameter.grad.copy_(values)


def _run_now(name: str, closure: Callable[[], Any]) -> Callable[[], Any]:
    """It needs all parameters, so it runs before the optimiser does."""
    with torch.enable_grad():
        losses = [closure()]

    def result() -> Any:
        if not losses:
            raise TrainingError(
                f"{name}.step() calls its closure more than once, which a sharded job cannot do. "
                "Use an optimiser that needs one gradient, or remove shard from the spec."
            )
        return losses.pop()

    return result


def _plain(parameter: Tensor) -> Tensor:
    if not isinstance(parameter, ShardedTensor):
        return parameter
    plain = nn.Parameter(parameter.shard_view.storage.here(), parameter.requires_grad)
    own = "shard_view", torch_private.IS_PARAMETER
    vars(plain).update({key: it for key, it in vars(parameter).items() if key not in own})
    plain.grad = None if parameter.grad is None else held(parameter.grad)
    return plain


def _mapped(value: Any, fn: Callable[[Tensor], Any]) -> Any:
    if is_dense(value):
        return fn(value)
    if isinstance(value, dict):
        return {key: _mapped(it, fn) for key, it in value.items()}
    return [_mapped(it, fn) for it in value] if isinstance(value, list) else value


def _describe(value: Any) -> Any:
    return _mapped(
        value, lambda it: (_TENSOR, it.dtype, tuple(it.shape), meta_of(it).stride(), it.device)
    )


def _equal(one: Any, other: Any) -> bool:
    """A tensor that is not dense, or that lies in a tuple, is sent to all workers at each step."""
    if type(one) is not type(other) or isinstance(one, Tensor):
        return False
    if isinstance(one, dict):
        return list(one) == list(other) and all(map(_equal, one.values(), other.values()))
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_equal, one, other))
    return (one == other) is True
