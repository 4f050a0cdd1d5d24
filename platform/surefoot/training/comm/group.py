"""The workers that train together, as the training library sees them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NoReturn, TypeVar

import torch
from torch import Tensor

from surefoot.protocol.messages import Activity
from surefoot.training.comm.balance import Balance
from surefoot.training.comm.rounds import Body, Call, RoundMessage
from surefoot.training.comm.transport import Pending, Transport
from surefoot.training.devices import CPU
from surefoot.training.progress import Progress

Result = TypeVar("Result")


class WorkerGroup:
    """A group of one. `ElasticGroup` is the same for many, and changes its members."""

    can_grow = False
    transport: Transport  # there when `size` is above 1

    def __init__(self, progress: Progress) -> None:
        self.rank = 0
        self.size = 1
        self.generation = self.rounds = 0
        self.worker, self.node = "local", ""  # this one's
        self.members: tuple[str, ...] = (self.worker,)
        self.leaving = False  # this worker is to hand its shards over
        # In a sharded job: gives other members the shards that they ask for, until none does.
        self.serve: Callable[[], None] | None = None
        self.balance = Balance(1, enabled=False)
        self.shares_memory = False  # all members can open each other's memory
        self.compress = False  # sums travel as bfloat16
        self._progress = progress
        self._within: WorkerGroup | None = None
        self._computed: tuple[float, int] | None = None  # in this round: seconds, micro-batches

    def alone(self, keeping_share: bool = False) -> "WorkerGroup":
        """This worker as a group of its own. It takes all micro-batches, or only its share here."""
        alone = WorkerGroup(self._progress)
        alone._within = self if keeping_share else None
        return alone

    def run_round(
        self, call: Call, work: Callable[[], RoundMessage[Body]]
    ) -> list[RoundMessage[Body]]:
        messages = [work()]
        self.rounds += 1
        return messages

    def while_served(self, work: Callable[[], Result]) -> Result:
        """For transfers that the others join from within `serve`, in a round or outside one."""
        return work()

    def report_lost(self, why: str) -> NoReturn:
        """The members no longer hold the whole state between them."""
        raise AssertionError(why)

    def raise_if_outdated(self) -> None:
        """Abandon the round's work if the members have changed."""

    def confirm_call(self, more_to_serve: bool = False) -> None:
        """Make sure that all are in the same round. Must come before the round's first transfer.

        Until then, this worker serves shards. With `more_to_serve`, it does until the next call.
        """

    def doing(self, activity: Activity) -> AbstractContextManager[None]:
        """Account for this block's time, and show the supervisor that this worker is not stuck."""
        return self._progress.doing(activity)

    def tick(self) -> None:
        """Show the same from within a long block."""
        self._progress.tick()

    @contextmanager
    def computing(self, micro_batches: int, first_of_step: bool) -> Iterator[None]:
        """Times a `backward`'s micro-batches, by which later ones are shared out."""
        progress = self._progress
        started = progress.spent("data", "compute")
        yield
        seconds = progress.spent("data", "compute") - started
        progress.computing += seconds
        progress.computed += micro_batches * first_of_step
        self._computed = round(seconds, 6), micro_batches

    def wait(self, transfers: Sequence[Pending]) -> None:
        with self.doing("communication"):
            for transfer in transfers:
                self.transport.wait(transfer)
                self.tick()

    def gather(self, numbers: Sequence[int]) -> list[list[int]]:
        """As many numbers from each worker. Whoever returns knows that all have called."""
        mine = torch.tensor(numbers, device=CPU)
        everyone = mine.new_empty(self.size, len(numbers))
        with self.doing("waiting"):
            self.transport.wait(self.transport.all_gather(everyone.flatten(), mine))
        return everyone.tolist()

    def gather_bytes(self, data: bytes) -> list[bytes]:
        """The same, for any number of bytes."""
        return [data]

    def broadcast(self, data: bytes | None) -> bytes:
        """The first worker's bytes. The others pass None."""
        assert data is not None
        return data

    def shares(self, micro_batches: int) -> list[range]:
        if self._within is not None:
            return [self._within.share(micro_batches)]
        return self.balance.shares(micro_batches)

    def share(self, micro_batches: int) -> range:
        return self.shares(micro_batches)[self.rank]


class AllReduces:
    """All-reduces that are on their way."""

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._started: list[tuple[Pending, Tensor, Tensor]] = []

    def start(self, flat: Tensor) -> None:
        sent = flat.bfloat16() if self._group.compress else flat
        self._started.append((self._group.transport.all_reduce(sent), flat, sent))

    def finish(self) -> None:
        started, self._started = self._started, []
        for pending, flat, sent in started:
            self._group.wait([pending])
            if sent is not flat:
                flat.copy_(sent)
