"""Collectives and point-to-point transfers that can be aborted at any moment.

CPU tensors travel over Gloo, GPU tensors over NCCL, and small gathers within a node through a
mailbox. No call here blocks on a peer without also watching `abort`, and a dead group is taken down
on a thread of its own, since that may block too.
"""

import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from surefoot import torch_private
from surefoot.training.comm import nccl
from surefoot.training.comm.mailbox import CAPACITY, Mailbox
from surefoot.training.errors import Interrupted

_RING_UP_TO = 4  # members, among whom Gloo's own gather takes hardly more hops than `_gather`


class Exchange(Protocol):
    """Passes a few small values between the members of a group that is not yet connected."""

    def __call__(self, mine: dict[str, bytes]) -> dict[str, bytes]:
        """Send these, and return what the others have sent since the last call."""


@dataclass(frozen=True)
class Pending:
    work: Any = None  # Gloo's, or a mailbox
    into: Tensor | None = None  # if `work` is a mailbox
    ending: Callable[[], Future[Any]] | None = None  # gives a future of its error, or of None
    error: str | None = None


class Transport:
    node = ""  # members that give the same name try to share memory

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size
        self.mailbox: Mailbox | None = None
        self._gloo: Any = None
        self._nccl: nccl.NcclGroup | None = None
        self._gathers = 0
        self._aborted = False
        self._changed = threading.Event()

    def connect(
        self,
        exchange: Exchange,
        host: str,
        gpu: torch.device | None,
        timeout: float,
        all_to_all: bool = False,
    ) -> None:
        """Each member's store is a private mirror, so none of them is a server that could die.

        `all_to_all` says that steps will use that, so NCCL should connect for it now.
        """
        store, shared = dist.HashStore(), set[str]()
        store.set_timeout(timedelta(seconds=timeout))
        connecting = set[Future[Any]]()
        if gpu is not None:
            nccl.configure(host, timeout)
            own = dist.PrefixStore("nccl", store)
            self._nccl = nccl.NcclGroup(own, self._rank, self._size, gpu, all_to_all)
            connecting.add(self._nccl.connected)
            if self._aborted:  # too early to find it
                self._nccl.abort()
        own = dist.PrefixStore("gloo", store)
        connecting.add(_on_a_thread(partial(self._open_gloo, own, host, timeout)))
        while connecting:
            done, connecting = futures.wait(connecting, 0.001, futures.FIRST_COMPLETED)
            for future in done:
                self._raise_error_of(future, "could not connect: ")
            self._check()
            mine = {key: store.get(key) for key in store.list_keys() if key not in shared}
            theirs = exchange(mine)
            shared.update(mine, theirs)
            for key, value in theirs.items():
                store.set(key, value)  # type: ignore[arg-type]

    def _open_gloo(self, store: dist.Store, host: str, timeout: float) -> None:
        timeouts = timedelta(seconds=timeout), nccl.NEVER
        self._gloo = torch_private.new_gloo_group(store, self._rank, self._size, host, *timeouts)
        if self._aborted:
            self._take_down()

    def all_reduce(self, tensor: Tensor) -> Pending:
        return self.start(tensor, lambda group: group.allreduce([tensor]))

    def all_gather(self, everyone: Tensor, mine: Tensor) -> Pending:
        mailbox, gloo, small = self.mailbox, self._gloo, mine.is_cpu and mine.nbytes <= CAPACITY
        if small and mailbox is not None:
            mailbox.post(mine.numpy().tobytes())
            return Pending(mailbox, into=everyone)
        if small and self._size > _RING_UP_TO and gloo is not None:
            self._gathers += 1
            tag = self._gathers % 2**30 + 1  # 0 is for `send_to`
            rows = everyone.numpy().reshape(self._size, -1)
            future = _on_a_thread(partial(_gather, gloo, tag, self._rank, mine.numpy(), rows))
            return Pending(ending=lambda: future)
        return self.start(mine, lambda group: torch_private.all_gather_into(group, everyone, mine))

    def all_to_all(self, into: Tensor, out: Tensor, gets: list[int], gives: list[int]) -> Pending:
        options = dist.AllToAllOptions()
        return self.start(into, lambda group: group.alltoall_base(into, out, gets, gives, options))

    def send_to_all(self, tensor: Tensor, source: int) -> Pending:
        return self.start(tensor, lambda group: group.broadcast(tensor, source))

    def send_to(self, tensor: Tensor, target: int) -> Pending:
        return self._between_two(tensor, lambda group: group.send([tensor], target, 0))

    def receive_from(self, tensor: Tensor, source: int) -> Pending:
        return self._between_two(tensor, lambda group: group.recv([tensor], source, 0))

    def _between_two(self, tensor: Tensor, call: nccl.Operation) -> Pending:
        pending = self.start(tensor, call)
        if pending.work is None:
            return pending
        # Gloo has no future for these, so a thread waits, and is left behind by an abort.
        future = _on_a_thread(partial(pending.work.wait, nccl.NEVER))
        return Pending(ending=lambda: future)

    def start(self, tensor: Tensor, call: nccl.Operation) -> Pending:
        """Never raises, as it is called from autograd's hooks: errors come out of `wait`."""
        gloo = self._gloo
        if self._aborted or gloo is None:
            return Pending(error="the group was aborted")
        if self._nccl is not None and not tensor.is_cpu:
            return Pending(ending=self._nccl.start(call, tensor.device))
        try:
            return Pending(call(gloo))
        except RuntimeError as error:
            return Pending(error=str(error))

    def wait(self, pending: Pending) -> None:
        """Returns once the data is here. Raises `Interrupted` on an error or an abort."""
        if pending.error is not None:
            raise Interrupted(pending.error)
        if pending.into is not None:
            pending.into.numpy().data.cast("B")[:] = pending.work.collect(self._check)
        elif pending.ending is not None:
            future = pending.ending()
            self._wait_until_done(future)
            self._check()  # an abort also ends it, and leaves garbage
            self._raise_error_of(future)
        else:
            try:
                if not pending.work.is_completed():
                    self._wait_until_done(pending.work.get_future())
                pending.work.wait()
            except RuntimeError as error:
                raise Interrupted(str(error)) from None

    def _wait_until_done(self, future: Any) -> None:
        changed = self._changed
        future.add_done_callback(lambda _: changed.set())
        while not future.done():
            self._check()
            changed.wait()
            changed.clear()

    @staticmethod
    def _raise_error_of(future: Future[Any], context: str = "") -> None:
        if (error := future.result()) is None:
            return
        # A new group would not cure an error of this worker's own GPU, or a wrong call.
        if isinstance(error, RuntimeError) and not isinstance(error, torch.AcceleratorError):
            raise Interrupted(f"{context}{error}")
        raise error

    def _check(self) -> None:
        if self._aborted:
            raise Interrupted("the group was aborted")

    def abort(self) -> None:
        """Returns at once, from any thread."""
        if not self._aborted:
            self._aborted = True
            self._changed.set()
            threading.Thread(target=self._take_down, name="surefoot-abort", daemon=True).start()
        if self._nccl is not None:
            self._nccl.abort()

    def wait_for_gpu_memory(self, timeout: float) -> None:
        """After `abort`: until NCCL has let go of its own, and of the unfinished transfers'."""
        if self._nccl is not None:
            self._nccl.join(timeout)

    def _take_down(self) -> None:
        self._gloo = self.mailbox = None


def _gather(gloo: Any, tag: int, rank: int, mine: np.ndarray, everyone: np.ndarray) -> None:
    """Bruck's all-gather, in log2(size) hops. Gloo's goes round a ring, one member at a time."""
    size, have = len(everyone), 1
    rows = np.empty_like(everyone)  # from this member's on
    rows[0] = mine.reshape(-1)
    while count := min(have, size - have):
        into, out = torch.from_numpy(rows[have : have + count]), torch.from_numpy(rows[:count])
        receiving = gloo.recv([into], (rank + have) % size, tag)
        sending = gloo.send([out], (rank - have) % size, tag)
        receiving.wait(nccl.NEVER)
        sending.wait(nccl.NEVER)
        have += count
    everyone[rank:], everyone[:rank] = rows[: size - rank], rows[size - rank :]


def _on_a_thread(job: Callable[[], object]) -> Future[Any]:
    """A future of its error, or of None."""
    future = Future[Any]()

    def run() -> None:
        try:
            job()
        except Exception as error:
            future.set_result(error.with_traceback(None))
        else:
            future.set_result(None)

    threading.Thread(target=run, name="surefoot-gloo", daemon=True).start()
    return future
