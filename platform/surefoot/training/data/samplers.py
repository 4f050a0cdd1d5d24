"""An epoch's order of samples, drawn from the script's own sampler.

It is drawn whole as the epoch begins, and is then part of the job's state. So it does not matter
what the sampler keeps to itself.
"""

import math
from array import array
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler

from surefoot.training.devices import CPU
from surefoot.training.errors import TrainingError

MOST_INDICES = 1 << 27

# "indices" is a tensor, or a list of other keys; "ends" has each batch's end within it; and
# "whole" is false if the sampler had more than the loop needs. If the sampler gives micro-batches,
# "cuts" has their ends, "per_step" to a batch. Checkpoints hold this.
Order = dict[str, Any]


@dataclass
class Sampling:
    sampler: Any
    gives_batches: bool
    generator: torch.Generator | None = None  # of its DataLoader
    micro_batches: int | None = None  # if set, its batches are micro-batches, so many to a step

    def __post_init__(self) -> None:
        if isinstance(self.sampler, Iterator) or not hasattr(self.sampler, "__iter__"):
            raise TrainingError(
                f"The sampler must start afresh in each epoch, which a {self.name} cannot. Pass a "
                "list, or an object with __iter__."
            )
        for part in self.parts:
            if isinstance(part, DistributedSampler) and part.num_replicas > 1:
                raise TrainingError(
                    f"This DistributedSampler gives one of {part.num_replicas} parts of the data. "
                    "Remove it: Surefoot shares each batch among the workers."
                )

    @property
    def name(self) -> str:
        return type(self.sampler).__name__

    @property
    def parts(self) -> list[Any]:
        inner = self.sampler.sampler if isinstance(self.sampler, BatchSampler) else None
        return [self.sampler] if inner is None else [self.sampler, inner]

    def length(self) -> int | None:
        try:
            if not isinstance(self.sampler, Sized):
                return None
            return math.ceil(len(self.sampler) / (self.micro_batches or 1))
        except (TypeError, NotImplementedError):  # as a BatchSampler over one without a length
            return None

    def draw(
        self, epoch: int, size: int, drop_last: bool, steps: int | None, tick: Callable[[], None]
    ) -> Order:
        """Of a sampler without a length, which may have no end, no more than `steps` batches."""
        for part in self.parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        if self.generator is not None:  # a DataLoader takes a seed for its processes first
            torch.empty((), dtype=torch.int64, device=CPU).random_(generator=self.generator)
        length = self.length()
        if length is not None and length * (size if self.gives_batches else 1) <= MOST_INDICES:
            steps = None
        elif length is not None and steps is None:
            raise self._too_long()
        batches = (
            self.sampler if self.gives_batches else BatchSampler(self.sampler, size, drop_last)
        )
        indices: Any = array("q")
        ends = array("q")
        with CPU:  # whatever default device the script has set
            for batch in islice(filter(len, batches), steps):
                if isinstance(indices, array) and not hasattr(batch[0], "__index__"):
                    indices = indices.tolist()
                indices.extend(batch)
                ends.append(len(indices))
                tick()
                if len(indices) > MOST_INDICES:
                    raise self._too_long()
        if not ends:
            raise TrainingError(f"The sampler ({self.name}) gives no batch in epoch {epoch}.")
        whole = steps is None or len(ends) < steps
        order = {"indices": _stored(indices), "ends": _stored(ends), "whole": whole}
        if each := self.micro_batches:
            of_steps = ends[each - 1 : -1 : each] + ends[-1:]
            order |= {"ends": _stored(of_steps), "cuts": _stored(ends), "per_step": each}
        return order

    def _too_long(self) -> TrainingError:
        return TrainingError(
            f"The sampler ({self.name}) gives more than {MOST_INDICES:,} samples in an epoch. Give "
            "the loop max_steps, or the sampler shorter epochs. shuffle=True has no such limit."
        )


def _stored(values: Any) -> Any:
    return torch.from_numpy(np.array(values, np.int64)) if isinstance(values, array) else values


def needs_drawing(order: Order | None, offset: int) -> bool:
    """A new job may make a loop longer than the order that was drawn for it."""
    return order is None or (not order["whole"] and offset + 1 >= len(order["ends"]))


def given_cut(order: Order, offset: int) -> list[range]:
    """The rows of each micro-batch, where the sampler has given those."""
    start, each = span(order, offset).start, order["per_step"]
    ends = (order["cuts"][offset * each : (offset + 1) * each] - start).tolist()
    return [range(*pair) for pair in pairwise([0, *ends])]


def span(order: Order, offset: int) -> range:
    """Where a batch lies among the indices."""
    return range(int(order["ends"][offset - 1]) if offset else 0, int(order["ends"][offset]))
