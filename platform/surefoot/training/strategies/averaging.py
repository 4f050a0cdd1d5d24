"""What each periodic method does to one tensor at a synchronisation.

Workers sum differences from the centre, not weights: those are small enough to survive bfloat16,
and exactly zero where nothing has moved.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.jobs.methods import Sync


@dataclass(frozen=True)
class SyncPoint:
    """A method changes `replica` and `centre` in place, and may use up `drift`."""

    name: str
    replica: Tensor
    centre: Tensor
    drift: Tensor  # the mean of replica minus centre, over all workers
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
