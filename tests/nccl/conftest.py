"""torch's real `ProcessGroupNCCL`, over stub.cpp. `make test-nccl` builds and loads that."""

import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from surefoot.training.comm.transport import Transport
from surefoot.training.errors import Interrupted
from surefoot_harness.waiting import until

if "libcuda" not in os.environ.get("LD_PRELOAD", ""):
    collect_ignore_glob = ["test_*.py"]


class Script(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_long)
        for name in (
            *("device_count_error", "launch_error"),
            *("init_state", "enqueue_state", "transfer_state"),
            *("hold_transfers", "hold_abort"),
            *("enqueues", "aborts_begun", "live_communicators", "uses_after_abort"),
            *("polls_in_vain", "stream_waited_for", "bytes_in_use_at_connect"),
        )
    )


class Ranks:
    """Members of groups, each on a thread."""

    def __init__(self):
        self.pool = ThreadPoolExecutor(16)
        self.made = []

    def begin_to_connect(self, size, **options):
        """The members, and a future for each."""
        members, keys, lock = [Transport(rank, size) for rank in range(size)], {}, threading.Lock()
        self.made += members

        def exchange(mine):
            with lock:
                keys.update(mine)
                return dict(keys)

        arguments = exchange, "127.0.0.1", torch.device("cuda", 0), 5
        return members, [self.pool.submit(m.connect, *arguments, **options) for m in members]

    def connect(self, size, **options):
        members, futures = self.begin_to_connect(size, **options)
        for future in futures:
            future.result(30)
        return members

    def each(self, members, act):
        futures = [self.pool.submit(act, rank, member) for rank, member in enumerate(members)]
        return [future.result(30) for future in futures]

    def outcome(self, act):
        """A future of the `Interrupted` that it raises, as text, or of its result."""

        def run():
            try:
                return act()
            except Interrupted as error:
                return str(error)

        return self.pool.submit(run)


@pytest.fixture
def stub(monkeypatch):
    # torch reads this once. Nothing that a test waits for may depend on it, unless it says so.
    monkeypatch.setenv("TORCH_NCCL_NONBLOCKING_TIMEOUT", "3")
    script = Script.in_dll(ctypes.CDLL(None), "script")
    ctypes.memset(ctypes.byref(script), 0, ctypes.sizeof(script))
    return script


@pytest.fixture
def ranks(stub):
    """Afterwards, aborting must leave no thread, communicator or memory, and misuse nothing."""
    before, ranks = torch.cuda.memory_allocated(), Ranks()
    yield ranks
    stub.hold_abort = 0
    while ranks.made:
        ranks.made.pop().abort()
    ranks.pool.shutdown()
    until(lambda: "surefoot-nccl" not in {thread.name for thread in threading.enumerate()}, 20)
    assert (stub.live_communicators, stub.uses_after_abort) == (0, 0)
    assert torch.cuda.memory_allocated() == before
