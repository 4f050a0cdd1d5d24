"""The workers that train together, as the training library sees them."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surefoot.training.comm.balance import Balance
from surefoot.training.comm.transport import Pending, Transport
from surefoot.training.devices import CPU
from surefoot.training.progress import Progress


@dataclass(frozen=True)
class Call:
    """A round that every worker must reach. All but `line` must be the same on each."""

    what: str
    line: str = ""
    stream: tuple[str, int] = ("", 0)  # a streamed dataset's name, and this step's checksum
    tentative: bool = False  # if the others are elsewhere, withdraw and leave them waiting


class Withdrawn(Exception):
    """A tentative call that not every worker has made."""


def caller(depth: int = 2) -> str:
    """The line of the script that called into the library."""
    frame = sys._getframe(depth)
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


@dataclass
class RoundMessage:
    """One worker's word in a round."""

    facts: dict[str, Any] = field(default_factory=dict)  # plain JSON
    payload: Any = None  # anything that the codec takes


class WorkerGroup:
    """A group of one. `ElasticGroup` is the same for many.

    All that workers do together is a *round*: each does its part of some work, and each gets
    everyone's notes. A round happens exactly once, on all workers or on none.
    """

    transport: Transport  # there when `size` is above 1

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.rank = 0
        self.size = 1
        self.balance = Balance(1, enabled=False)
        self.shares_memory = False  # all members can open each other's memory
        self.compress = False  # sums travel as bfloat16

    def run_round(
        self, call: Call, work: Callable[[], RoundMessage] = RoundMessage
    ) -> list[RoundMessage]:
        """`work` is run again after a failure. What its last whole run left behind is valid."""
        notes = [work()]
        self.progress.rounds += 1
        return notes

    def check(self) -> None:
        """Give up the work in hand if its group is gone."""

    def confirm(self) -> None:
        """Make sure that all are in the same round. Must come before the first use of `group`."""

    def wait(self, transfers: Sequence[Pending]) -> None:
        with self.progress.doing("communication"):
            for transfer in transfers:
                self.transport.wait(transfer)
                self.progress.tick()

    def gather(self, numbers: Sequence[int]) -> list[list[int]]:
        """As many numbers from each worker. Whoever returns knows that all have called."""
        mine = torch.tensor(numbers, device=CPU)
        everyone = mine.new_empty(self.size, len(numbers))
        with self.progress.doing("waiting"):
            self.transport.wait(self.transport.all_gather(everyone.flatten(), mine))
        return everyone.tolist()

    def shares(self, micro_batches: int) -> list[range]:
        return self.balance.shares(micro_batches)

    def share(self, micro_batches: int) -> range:
        return self.shares(micro_batches)[self.rank]


class AllReduces:
    """All-reduces that are on their way."""

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._started: list[tuple[Pending, Tensor, Tensor]] = []

    def __len__(self) -> int:
        return len(self._started)

    def start(self, flat: Tensor) -> None:
        sent = flat.bfloat16() if self._group.compress else flat
        self._started.append((self._group.transport.all_reduce(sent), flat, sent))

    def finish(self) -> None:
        started, self._started = self._started, []
        for pending, flat, sent in started:
            self._group.wait([pending])
            if sent is not flat:
                flat.copy_(sent)
