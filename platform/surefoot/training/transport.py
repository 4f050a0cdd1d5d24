"""A group of workers whose transfers can be walked away from.

CPU tensors travel over Gloo, CUDA tensors over NCCL, and small gathers within a node through a
mailbox. No call here blocks on a peer without also watching `abort`, and a dead group is taken down
on a thread of its own, since that may block too.
"""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from surefoot.training.errors import Interrupted
from surefoot.training.mailbox import CAPACITY, Mailbox

# A peer may be slow for any length of time. Deadlines are the supervisor's, who sees all of them.
_NEVER = timedelta(days=14)
_NCCL_SETTINGS = {
    # Left alone, torch ends the process when a transfer fails.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
}


class Exchange(Protocol):
    """Passes a few small values between the members of a group that is not yet connected."""

    def __call__(self, mine: dict[str, bytes]) -> dict[str, bytes]:
        """Send these, and return what the others have sent since the last call."""


@dataclass(frozen=True)
class Pending:
    work: Any
    on_nccl: bool = False
    error: str | None = None
    into: Tensor | None = None  # if `work` is a mailbox


class Transport:
    node = ""  # members that give the same name try to share memory

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size
        self.mailbox: Mailbox | None = None
        self._gloo: Any = None
        self._nccl: Any = None
        self._aborted = False
        self._changed = threading.Event()

    def connect(
        self, exchange: Exchange, host: str, nccl_device: torch.device | None, timeout: float
    ) -> None:
        """Each member's store is a private mirror, so none of them is a server that could die."""
        store, shared = dist.HashStore(), set[str]()
        store.set_timeout(timedelta(seconds=timeout))
        errors: list[Exception] = []

        def build() -> None:
            try:
                self._gloo = self._open_gloo(dist.PrefixStore("gloo", store), host, timeout)
                if nccl_device is not None:
                    self._open_nccl(dist.PrefixStore("nccl", store), nccl_device)
            except Exception as error:
                errors.append(error)
            if self._aborted:
                self._take_down()

        builder = threading.Thread(target=build, name="surefoot-connect", daemon=True)
        builder.start()
        done = False
        while not done:
            builder.join(0.001)
            done = not builder.is_alive()
            self._check()
            mine = {key: store.get(key) for key in store.list_keys() if key not in shared}
            theirs = exchange(mine)
            shared.update(mine, theirs)
            for key, value in theirs.items():
                store.set(key, value)  # type: ignore[arg-type]
        if errors:
            raise Interrupted(f"could not connect: {errors[0]}")

    def _open_gloo(self, store: dist.Store, host: str, timeout: float) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host)]
        options._timeout = timedelta(seconds=timeout)
        options._threads = 2
        group = gloo(store, self._rank, self._size, options)
        group._set_default_timeout(_NEVER)
        return group

    def _open_nccl(self, store: dist.Store, device: torch.device) -> None:
        os.environ.update(_NCCL_SETTINGS)
        torch.cuda.set_device(device)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = _NEVER
        options.config.blocking = 0  # only such a communicator can be aborted while it connects
        self._nccl = dist.ProcessGroupNCCL(store, self._rank, self._size, options)
        self._nccl.eager_connect_single_device(device)
        # NCCL sets up its channels in the first transfer, which should not be a step's.
        self.wait(self.all_reduce(torch.zeros(1, device=device)))

    def all_reduce(self, tensor: Tensor) -> Pending:
        return self.start(tensor, lambda group: group.allreduce([tensor]))

    def all_gather(self, everyone: Tensor, mine: Tensor) -> Pending:
        mailbox = self.mailbox
        if mailbox is None or mine.is_cuda or mine.nbytes > CAPACITY:
            return self.start(mine, lambda group: group._allgather_base(everyone, mine))
        mailbox.post(mine.numpy().tobytes())
        return Pending(mailbox, into=everyone)

    def all_to_all(self, into: Tensor, out: Tensor, gets: list[int], gives: list[int]) -> Pending:
        options = dist.AllToAllOptions()
        return self.start(into, lambda group: group.alltoall_base(into, out, gets, gives, options))

    def send_to_all(self, tensor: Tensor, source: int) -> Pending:
        return self.start(tensor, lambda group: group.broadcast(tensor, source))

    def start(self, tensor: Tensor, call: Callable[[Any], Any]) -> Pending:
        """Never raises, as it is called from autograd's hooks: errors come out of `wait`."""
        nccl = self._nccl if tensor.is_cuda else None
        group = nccl or self._gloo
        if self._aborted or group is None:
            return Pending(None, error="the group was aborted")
        try:
            return Pending(call(group), on_nccl=nccl is not None)
        except RuntimeError as error:
            return Pending(None, error=str(error))

    def wait(self, pending: Pending) -> None:
        """Returns once the data is here. Raises `Interrupted` on an error or an abort."""
        if pending.error is not None:
            raise Interrupted(pending.error)
        if pending.into is not None:
            pending.into.numpy().data.cast("B")[:] = pending.work.collect(self._check)
            return
        try:
            if pending.on_nccl:
                # NCCL's future is done as soon as the kernel is queued, so the work is polled.
                while not pending.work.is_completed():
                    self._check()
                    self._changed.clear()
                    self._changed.wait(0.0001)
                self._check()  # an abort also completes the work, and leaves garbage
            elif not pending.work.is_completed():
                future, changed = pending.work.get_future(), self._changed
                future.add_done_callback(lambda _: changed.set())
                while not future.done():
                    self._check()
                    changed.wait()
                    changed.clear()
            pending.work.wait()
        except RuntimeError as error:
            raise Interrupted(str(error)) from None

    def _check(self) -> None:
        if self._aborted:
            raise Interrupted("the group was aborted")

    def abort(self) -> None:
        """Returns at once, from any thread."""
        if not self._aborted:
            self._aborted = True
            self._changed.set()
            threading.Thread(target=self._take_down, name="surefoot-abort", daemon=True).start()

    def _take_down(self) -> None:
        nccl, self._nccl = self._nccl, None
        if nccl is not None:
            nccl.abort()
        self._gloo = self.mailbox = None
