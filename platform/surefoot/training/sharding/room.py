"""How much memory a shard takes, and how much a worker has for shards."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from surefoot.training import devices
from surefoot.training.config import Config
from surefoot.training.gradients.buckets import sum_dtype
from surefoot.training.sharded_tensor import held
from surefoot.training.sharding.shards import Shards, entries
from surefoot.training.sharding.transfers import AT_ONCE

_USABLE = 0.95
_LAYERS = 8  # fetched, on their way, and their gradients


def sizes(
    parameters: Iterable[Tensor], optimizers: Iterable[Optimizer], full: bool
) -> dict[Tensor, int]:
    """Before an optimiser's first step, its state is guessed from its settings."""
    found = dict.fromkeys(parameters, 0)
    for parameter in found if full else ():
        gradient = parameter.numel() * sum_dtype(parameter.dtype).itemsize
        found[parameter] = parameter.nbytes + gradient * parameter.requires_grad
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            moments = (
                2 + bool(group.get("amsgrad")) if "betas" in group else bool(group.get("momentum"))
            )
            for parameter in (it for it in group["params"] if it in found):
                state = sum(it.nbytes for it in _tensors(optimizer.state.get(parameter)))
                found[parameter] += state or moments * parameter.nbytes * parameter.requires_grad
    return found


def _tensors(state: Any) -> Iterator[Tensor]:
    for _, value in entries(state):
        yield from [value] if isinstance(value, Tensor) else _tensors(value)


class Room:
    def __init__(self, config: Config, shards: Shards) -> None:
        self.rest = 0  # bytes: the most that this worker has needed besides its shards
        self._device, self._shards = config.device, shards
        limits = config.memory_limit, devices.total_bytes(config.device)
        self.capacity = min(filter(None, limits), default=math.inf)
        # On the CPU, a checkpoint's copy is in the same memory. One holder of a shard makes it.
        self._factor = 1 + (config.device == devices.CPU) / shards.copies

    @property
    def bytes(self) -> float:
        return (_USABLE * self.capacity - self.rest) / self._factor

    def estimate(self, new: list[Tensor]) -> None:
        """Before these parameters are sharded."""
        if math.isinf(self.capacity) or not new:
            return
        devices.return_freed_memory(self._device)
        used = devices.used_bytes(self._device) - self._held()
        if self._shards.full:
            used -= sum(it.nbytes for it in new if held(it) is not None)
            layer = max(max(it.nbytes for it in new), sum(it.nbytes for it in new) // 32)
            used += _LAYERS * layer
        else:
            used += sum(it.nbytes for it in new if it.requires_grad and it.grad is None)
        buffers = min(2 * AT_ONCE, sum(it.nbytes for it in new))
        self.rest = max(self.rest, used + buffers)

    def measure(self) -> None:
        """In a step or after one."""
        if not math.isinf(self.capacity):
            shards = self._shards
            own = sum(it.size for it in shards.table.values() if shards.holds(it))
            self.rest = max(self.rest, devices.used_bytes(self._device) - int(own * self._factor))

    def _held(self) -> int:
        return sum(it.meta.nbytes for it in self._shards.current if it.local is not None)
