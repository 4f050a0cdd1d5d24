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
from surefoot.training.progress import Pulse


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
class Note:
    """One worker's word in a round."""

    facts: dict[str, Any] = field(default_factory=dict)  # plain JSON
    payload: Any = None  # anything that the codec takes


class Team:
    """A team of one. `ElasticTeam` is the same for many.

    All that workers do together is a *round*: each does its part of some work, and each gets
    everyone's notes. A round happens exactly once, on all workers or on none.
    """

    group: Transport  # there when `size` is above 1

    def __init__(self, pulse: Pulse) -> None:
        self.pulse = pulse
        self.rank = 0
        self.size = 1
        self.balance = Balance(1, enabled=False)
        self.together = False  # all members can open each other's memory
        self.compress = False  # sums travel as bfloat16

    def agree(self, call: Call, work: Callable[[], Note] = Note) -> list[Note]:
        """`work` is run again after a failure. What its last whole run left behind is valid."""
        notes = [work()]
        self.pulse.rounds += 1
        return notes

    def check(self) -> None:
        """Give up the work in hand if its group is gone."""

    def confirm(self) -> None:
        """Make sure that all are in the same round. Must come before the first use of `group`."""

    def wait(self, transfers: Sequence[Pending]) -> None:
        with self.pulse.doing("communication"):
            for transfer in transfers:
                self.group.wait(transfer)
                self.pulse.tick()

    def gather(self, numbers: Sequence[int]) -> list[list[int]]:
        """As many numbers from each worker. Whoever returns knows that all have called."""
        mine = torch.tensor(numbers, device=CPU)
        everyone = mine.new_empty(self.size, len(numbers))
        with self.pulse.doing("waiting"):
            self.group.wait(self.group.all_gather(everyone.flatten(), mine))
        return everyone.tolist()

    def shares(self, micro_batches: int) -> list[range]:
        return self.balance.shares(micro_batches)

    def share(self, micro_batches: int) -> range:
        return self.shares(micro_batches)[self.rank]


class Sums:
    """All-reduces that are on their way."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._started: list[tuple[Pending, Tensor, Tensor]] = []

    def __len__(self) -> int:
        return len(self._started)

    def start(self, flat: Tensor) -> None:
        sent = flat.bfloat16() if self._team.compress else flat
        self._started.append((self._team.group.all_reduce(sent), flat, sent))

    def finish(self) -> None:
        started, self._started = self._started, []
        for pending, flat, sent in started:
            self._team.wait([pending])
            if sent is not flat:
                flat.copy_(sent)
