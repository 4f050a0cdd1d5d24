"""Small gathers between the workers of one node, on the calling thread.

A step has three. Over Gloo each wakes three threads on every worker, and those compete with
training for its core. Here a worker writes into shared memory, and rings the others through pipes.
"""

import mmap
import os
import select
from collections.abc import Callable
from io import FileIO

from surefoot.training.comm.shared_memory import Address, Region, open_region, path_to
from surefoot.training.errors import Interrupted

CAPACITY = 256 << 10  # bytes from each worker
_LOOK_EVERY = 10  # milliseconds, at whether the wait has been called off

Offer = tuple[Address, list[tuple[int, int]]]  # the memory; a pipe's descriptor and inode by rank


class Mailbox:
    """Each `post` is followed by its `collect`.

    So nobody is more than one post ahead of another, and two slots taken in turn are enough.
    """

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._region = Region(2 * CAPACITY)
        # The reading ends stay open here too, or ringing a dead worker would raise SIGPIPE.
        self._pipes = [(FileIO(r), FileIO(w, "w")) for r, w in (os.pipe() for _ in range(size))]
        self._memories: list[mmap.mmap] = []
        self._bells: list[FileIO] = []
        self._slot = 0
        self._posted: slice | None = None

    @property
    def offer(self) -> Offer:
        ends = [reading.fileno() for reading, _ in self._pipes]
        return self._region.address, [(end, os.fstat(end).st_ino) for end in ends]

    def accept(self, offers: list[Offer]) -> bool:
        """False if some member is out of reach, as in another container."""
        try:
            for address, pipes in offers:
                descriptor, inode = pipes[self._rank]
                self._memories.append(open_region(address))
                path = path_to(address[0], descriptor, f"pipe:[{inode}]")
                self._bells.append(FileIO(os.open(path, os.O_RDONLY | os.O_NONBLOCK)))
        except OSError:
            return False
        return True

    def post(self, data: bytes) -> None:
        """All members post the same number of bytes."""
        assert self._posted is None
        self._slot = CAPACITY - self._slot
        self._posted = slice(self._slot, self._slot + len(data))
        self._region.memory[self._posted] = data
        for _, writing in self._pipes:
            writing.write(b"!")

    def collect(self, check: Callable[[], None]) -> bytes:
        """What each member has posted, in order of rank. `check` raises to end the wait."""
        assert self._posted is not None
        silent, poller = {bell.fileno() for bell in self._bells}, select.poll()
        for bell in silent:
            poller.register(bell, select.POLLIN)
        while silent:
            check()
            for bell, _ in poller.poll(_LOOK_EVERY):
                if not os.read(bell, 1):
                    raise Interrupted("a neighbour has gone")
                poller.unregister(bell)
                silent.remove(bell)
        posted, self._posted = self._posted, None
        return b"".join(memory[posted] for memory in self._memories)
