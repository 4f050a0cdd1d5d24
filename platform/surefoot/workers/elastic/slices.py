"""Which worker copies and writes which tensors of a checkpoint. All hold the same ones."""

from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.checkpoints.codec import memory_of
from surefoot.checkpoints.writing import ALONE_FROM
from surefoot.training.data.seeding import derive
from surefoot.training.state.tracked import Tracked

LEAST_BYTES = 16 << 20  # for each writer
_MOST_WRITERS = 16  # since the checkpoint is lost with any of them


@dataclass
class Offer:
    """What a worker tells the others before a checkpoint."""

    worker: str
    generation: int
    layout: int | None  # a hash of the tensors that it could write; None while it is busy
    name: str | None  # of the checkpoint, from the leader


def replicated(tracked: Tracked) -> dict[str, Tensor]:
    """The large tensors that each step changes, and that are alike on all workers, by name."""
    trained = {it: name for name, it in tracked.parameters.items() if it.requires_grad}
    found: dict[str, object] = {name: it for it, name in trained.items()}
    found |= {f"{name}.grad": it.grad for it, name in trained.items()}
    for owner, optimizer in tracked.optimizers.items():
        for parameter, held in getattr(optimizer, "state", {}).items():
            if parameter in trained and isinstance(held, dict):
                found |= {f"{owner} {key} {trained[parameter]}": it for key, it in held.items()}
    plain = {
        memory_of(it): (name, it.detach())
        for name, it in sorted(found.items())
        if isinstance(it, Tensor)
        and type(it) in (Tensor, torch.nn.Parameter)
        and it.layout == torch.strided
        and it.is_floating_point()
        and it.is_contiguous()
        and it.nbytes >= ALONE_FROM
    }
    return dict(plain.values())


def layout_of(tensors: dict[str, Tensor]) -> int:
    return derive(*((name, str(it.dtype), tuple(it.shape)) for name, it in tensors.items()))


def writers_of(tensors: list[Tensor], members: int) -> list[int]:
    """A rank for each tensor, such that all have about as much to write."""
    sizes = [tensor.nbytes for tensor in tensors]
    loads = [0] * max(1, min(members, sum(sizes) // LEAST_BYTES, _MOST_WRITERS))
    ranks = [0] * len(sizes)
    for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        ranks[number] = loads.index(min(loads))
        loads[ranks[number]] += sizes[number]
    return ranks
