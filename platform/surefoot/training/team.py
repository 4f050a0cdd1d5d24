"""The workers that train together, as the training library sees them."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from surefoot.training.pulse import Pulse
from surefoot.training.transport import Pending, Transport


@dataclass(frozen=True)
class Call:
    """A round that every worker must reach. All but `line` must be the same on each."""

    what: str
    line: str = ""
    stream: tuple[str, int] = ("", 0)  # a streamed dataset's name, and this step's checksum


def caller(depth: int = 2) -> str:
    """The line of the script that called into the library."""
    frame = sys._getframe(depth)
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


@dataclass
class Note:
    """One worker's word in a round."""

    facts: dict[str, Any] = field(default_factory=dict)  # plain JSON
    payload: Any = None  # anything that the codec takes


def deal(micro_batches: int, workers: int) -> list[range]:
    """Even runs of micro-batches. The leader has other chores, so its run is never the longer."""
    cuts = [micro_batches * rank // workers for rank in range(workers + 1)]
    return [range(start, stop) for start, stop in pairwise(cuts)]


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

    def shares(self, micro_batches: int) -> list[range]:
        return deal(micro_batches, self.size)

    def share(self, micro_batches: int) -> range:
        return self.shares(micro_batches)[self.rank]
