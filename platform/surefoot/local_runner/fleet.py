"""Workers as child processes of this one."""

import multiprocessing
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NoReturn

from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch
from surefoot.supervision.supervisor import Supervisor
from surefoot.workers import process
from surefoot.workers.main import run_worker
from surefoot.workers.worker import Host

# Workers are forked from a process that has done the slow imports, and start in milliseconds.
_PRELOAD = ["surefoot.local_runner.fleet", "surefoot.workers.prewarm"]

Prepare = Callable[[], object]  # is pickled, and called first in each worker's process


class _PipeWire:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def send(self, messages: list[m.Message]) -> None:
        try:
            self._pipe.send(messages)
        except OSError:
            process.end()

    def receive(self) -> list[m.Message]:
        try:
            return [self._pipe.recv()]
        except (EOFError, OSError):
            process.end()


def _work(
    launch: Launch,
    name: str,
    verifying: bool,
    pipe: Connection,
    address: str,
    prepare: Prepare | None,
) -> NoReturn:
    from surefoot.training.comm.transport import Transport

    # All share the first GPU. NCCL allows that only to ranks that it takes for separate hosts.
    os.environ["NCCL_HOSTID"] = f"{launch.job_id}-{name}"
    if prepare is not None:
        prepare()
    # A script may start processes of its own, in the way it would under plain Python.
    multiprocessing.current_process().daemon = False
    multiprocessing.set_start_method(None, force=True)
    host = Host(
        _PipeWire(pipe),
        address,
        "0" if launch.spec.resources.gpu else None,
        lambda _, rank, size: Transport(rank, size),
        verifying=verifying,
    )
    os.register_at_fork(after_in_child=pipe.close)
    run_worker(launch, name, host)


class ProcessFleet:
    def __init__(
        self, launch: Launch, verifying: bool = False, prepare: Prepare | None = None
    ) -> None:
        self._launch = launch
        self._prepare = prepare
        self._verifying = verifying
        os.environ.update(process.FIXED_HASHING)
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(_PRELOAD)
        self._workers: dict[str, tuple[BaseProcess, Connection]] = {}
        self._mail: dict[str, Callable[[m.Message | None], None]] = {}

    def connect(self, node: str) -> tuple[Connection, Connection, str, Prepare | None]:
        """For a worker there: both ends of its pipe, its address, and what it calls first."""
        return *self._context.Pipe(), "127.0.0.1", self._prepare

    def start(self, worker: str, node: str) -> None:
        ours, theirs, address, prepare = self.connect(node)
        arguments = (self._launch, worker, self._verifying, theirs, address, prepare)
        child = self._context.Process(target=_work, args=arguments, daemon=True)
        child.start()
        theirs.close()
        mail = queue.SimpleQueue[m.Message | None]()
        self._workers[worker], self._mail[worker] = (child, ours), mail.put

        def deliver() -> None:  # a frozen worker's full pipe must not stop the supervisor
            with suppress(OSError):
                for message in iter(mail.get, None):
                    ours.send(message)

        threading.Thread(target=deliver, daemon=True).start()

    def send(self, worker: str, message: m.Message) -> None:
        if worker in self._mail:
            self._mail[worker](message)

    def kill(self, worker: str) -> None:
        if worker in self._workers:
            self._workers[worker][0].kill()

    def serve(self, supervisor: Supervisor, timeout: float) -> None:
        """Pass on the workers' messages, waiting up to `timeout` for the first."""
        names = {pipe: name for name, (_, pipe) in self._workers.items()}
        ready = wait(list(names), timeout)
        for pipe, name in names.items():
            if pipe not in ready:
                continue
            try:
                messages = pipe.recv()
            except (EOFError, OSError):
                child, _ = self._workers.pop(name)
                self._mail.pop(name)(None)
                child.join()
                supervisor.exited(name, "crashed", f"its process exited with {child.exitcode}.")
            else:
                supervisor.hear(name, messages)

    def close(self) -> None:
        for name, (child, _) in self._workers.items():
            self._mail[name](None)
            child.kill()
            child.join()
        self._workers.clear()
