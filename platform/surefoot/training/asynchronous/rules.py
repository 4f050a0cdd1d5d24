"""What a push does to one tensor of the centre. Each rule changes `centre` and `state` in place."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.jobs.methods import Sync

_EPSILON = 1e-10


@dataclass(frozen=True)
class Arrival:
    centre: Tensor
    state: dict[str, Tensor]  # the rule's own, for this tensor; checkpoints hold it
    pushed: Tensor  # which the rule may overwrite
    staleness: int
    workers: int
    rate: float = 0.0

    def slot(self, name: str) -> Tensor:
        if name not in self.state:
            self.state[name] = torch.zeros_like(self.centre)
        return self.state[name]


def async_sgd(sync: Sync, at: Arrival) -> None:
    """What is pushed is the replica at its last pull, minus the replica now."""
    at.centre.sub_(at.pushed, alpha=1 / max(1, at.staleness))


def async_diloco(sync: Sync, at: Arrival) -> None:
    """Delayed Nesterov, on the same: momentum moves once for each `workers` pushes."""
    waiting, momentum = at.slot("waiting").add_(at.pushed), at.slot("momentum")
    at.centre.sub_(at.pushed, alpha=sync.outer_lr / at.workers)
    if (
        pushes := at.state.setdefault("pushes", torch.zeros((), dtype=torch.int64)).add_(1)
    ) >= at.workers:
        momentum.mul_(sync.outer_momentum).add_(waiting, alpha=1 / at.workers)
        at.centre.sub_(momentum, alpha=sync.outer_lr * sync.outer_momentum)
        waiting.zero_()
        pushes.zero_()


def downpour(sync: Sync, at: Arrival) -> None:
    """Adagrad, on the sum of the replica's gradients."""
    squares = at.slot("squares").addcmul_(at.pushed, at.pushed.conj())
    at.centre.addcdiv_(at.pushed, squares.sqrt().add_(_EPSILON), value=-at.rate)


def async_easgd(sync: Sync, at: Arrival) -> Tensor:
    """The replica itself is pushed. It moves by minus what this returns."""
    pull = at.pushed.sub_(at.centre).mul_(sync.beta / at.workers)
    at.centre.add_(pull)
    return pull


# For tensors that no optimiser steps, by their rule from `run.merge`.


def mean(sync: Sync, at: Arrival) -> None:
    at.centre.lerp_(at.pushed, 1 / at.workers)


def total(sync: Sync, at: Arrival) -> None:
    at.centre.sub_(at.pushed)


def least(sync: Sync, at: Arrival) -> None:
    torch.minimum(at.centre, at.pushed, out=at.centre)


def most(sync: Sync, at: Arrival) -> None:
    torch.maximum(at.centre, at.pushed, out=at.centre)


def latest(sync: Sync, at: Arrival) -> None:
    at.centre.copy_(at.pushed)


RULES: dict[str, Callable[[Sync, Arrival], Tensor | None]] = {
    **{rule.__name__: rule for rule in (async_sgd, async_diloco, downpour, async_easgd)},
    "mean": mean,
    "sum": total,
    "min": least,
    "max": most,
    "first": latest,
}
DIFFERENCES = "async_sgd", "async_diloco", "sum"  # the rules that are pushed one
