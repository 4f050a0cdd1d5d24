"""Rounds: all that workers do together happens in one, exactly once, on all workers or on none.

In a round each worker does its part of some work, which may use collectives, and then sends one
message to all others. A worker that has every message commits the round.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

Body = TypeVar("Body")


@dataclass(frozen=True)
class Call:
    """What a round is for. Workers compare this, all but `line`, before any collective."""

    what: str
    line: str = ""
    stream: tuple[str, int] = ("", 0)  # a streamed dataset's name, and this step's checksum
    # Above 0, it is no error if others make another call. The highest are then withdrawn.
    tentative: int = 0


class Withdrawn(Exception):
    """A tentative call that not every worker has made. Its round has not happened."""


@dataclass(frozen=True)
class RoundMessage(Generic[Body]):
    """What a worker sends to all others to commit a round."""

    body: Body  # None, or a dataclass whose fields JSON can hold; of one type in a round
    tensors: Any = None  # in any container that a checkpoint can hold; a GPU's stay on GPUs


def no_work() -> RoundMessage[None]:
    return RoundMessage(None)


class RunRound(Protocol):
    def __call__(
        self, call: Call, work: Callable[[], RoundMessage[Body]]
    ) -> list[RoundMessage[Body]]:
        """Everyone's message, by rank. After a failure `work` is run again, in a new group."""


class Script(Protocol):
    """Where this worker is in the script, beside the others."""

    in_round: bool  # and so perhaps inside `loss_fn` or an evaluation function

    def run_in_step(
        self, call: Call, work: Callable[[], RoundMessage[Body]]
    ) -> list[RoundMessage[Body]]:
        """A round among those who compute a `backward` together."""

    def apart(self) -> bool:
        """In a block under `run.is_leader`, or after one with no round since."""

    def rejoin(self) -> bool:
        """End that block. True, on all workers, if it takes a round to bring them together."""


def caller(depth: int = 2) -> str:
    """The line of the script that called into the library."""
    frame = sys._getframe(depth)
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def stream_differs(name: str) -> str:
    return (
        f"The stream {name} gives different samples on different workers. It must yield the same "
        "ones in the same order on each: sort file listings, and do not split it by process."
    )
