"""An NCCL process group that can be left at any moment.

One thread makes every call on it, from connecting to aborting, for three reasons. NCCL must not be
aborted during another call. A connect or an enqueue can wait on a lost peer until torch's timeout.
And `is_completed` keeps the interpreter locked while it waits for an abort to end.
"""

import math
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from surefoot import torch_private
from surefoot.interfaces import socket_settings
from surefoot.training import devices

# A peer may be slow for any length of time. Deadlines are the supervisor's, who sees all of them.
NEVER = timedelta(days=14)
_POLL = 0.0001  # seconds
_LEAST_TIMEOUT = 60  # seconds, which a large group may need to connect
_SETTINGS = {
    # With this torch starts no watchdog. After an error that would end the process, or sleep for a
    # minute over each unfinished transfer and keep its tensors.
    "TORCH_NCCL_BLOCKING_WAIT": "1",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    # Only the watchdog tidies or reads the flight recorder.
    "TORCH_FR_BUFFER_SIZE": "0",
    "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0",
}

Operation = Callable[[Any], Any]  # takes a process group, and returns its work


def configure(host: str, timeout: float) -> None:
    """torch and NCCL read most of these only once in a process."""
    defaults = socket_settings(host) | {
        "NCCL_RUNTIME_CONNECT": "0",  # or each algorithm would connect within some later step
        "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(math.ceil(max(timeout, _LEAST_TIMEOUT))),
    }
    for name, value in (defaults | dict(os.environ) | _SETTINGS).items():
        if os.environ.get(name) != value:
            os.environ[name] = value


class NcclGroup:
    """No method but `join` blocks. Each future's result is None, or what has gone wrong."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, device: torch.device, all_to_all: bool
    ) -> None:
        """With `all_to_all`, each pair of members connects now. That takes memory."""
        self._group: Any = None
        self._error: BaseException | None = None
        self._aborted = threading.Event()
        # A call holds its tensors, which torch must not use again while NCCL may write to them.
        self._running: dict[int, tuple[Operation, Any]] = {}
        self._started = 0
        self._jobs = queue.SimpleQueue[tuple[Callable[[], None], Future[Any]] | None]()
        self.connected = self._submit(partial(self._connect, store, rank, size, device, all_to_all))
        self._thread = threading.Thread(target=self._serve, name="surefoot-nccl", daemon=True)
        self._thread.start()

    def start(self, call: Operation, device: torch.device) -> Callable[[], Future[Any]]:
        """Returns a function that begins to watch for the transfer's end.

        Nothing watches before that: a poll would hang, and the abort with it, if the script had
        meanwhile made a CUDA call that waits for the transfer.
        """
        self._started = number = self._started + 1
        self._submit(partial(self._enqueue, number, call, devices.this_stream(device)))
        return partial(self._submit, partial(self._finish, number))

    def abort(self) -> None:
        self._aborted.set()
        self._jobs.put(None)

    def join(self, timeout: float) -> None:
        """After `abort`: wait until the group's memory is free, unless it never connected."""
        if self.connected.done():
            self._thread.join(timeout)

    def _submit(self, job: Callable[[], None]) -> Future[Any]:
        future = Future[Any]()
        self._jobs.put((job, future))
        return future

    def _serve(self) -> None:
        while self._serve_one():
            pass
        if self._group is not None:
            self._group.abort()  # which returns once its kernels have ended
        self._group = None
        self._running.clear()

    def _serve_one(self) -> bool:
        if (item := self._jobs.get()) is None:
            return False
        job, future = item
        if self._error is None and not self._aborted.is_set():
            try:
                job()
            except Exception as error:
                self._error = error.with_traceback(None)  # its frames hold tensors
        future.set_result(self._error)
        return True

    def _connect(
        self, store: dist.Store, rank: int, size: int, device: torch.device, all_to_all: bool
    ) -> None:
        devices.select(device)
        devices.release_cached_memory()  # NCCL allocates outside torch's cache
        options = torch_private.nccl_options(NEVER)
        options.config.blocking = 0  # or a wait for a lost peer would have no timeout at all
        self._group = dist.ProcessGroupNCCL(store, rank, size, options)
        self._group.eager_connect_single_device(device)
        (out, into), ones = torch.zeros(2, size, device=device), [1] * size
        warm_up: list[Operation] = [lambda group: group.allreduce([out])]
        if all_to_all:
            each = dist.AllToAllOptions()
            warm_up.append(lambda group: group.alltoall_base(into, out, ones, ones, each))
        for call in warm_up:
            if not self._aborted.is_set():
                self._enqueue(0, call, devices.this_stream(device))
                self._finish(0)

    def _enqueue(self, number: int, call: Operation, stream: Callable[[], Any]) -> None:
        self._running[number] = call, None  # one that raises may have launched all the same
        with stream():
            self._running[number] = call, call(self._group)

    def _finish(self, number: int) -> None:
        work = self._running[number][1]
        # Its future is done as soon as the kernel is queued, so the work is polled.
        while not work.is_completed():
            if self._aborted.wait(_POLL):
                return
        work.wait()  # raises the transfer's error
        del self._running[number]
