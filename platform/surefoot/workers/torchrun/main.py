"""Runs a script that was written for torchrun, as one rank. This process never loads torch."""

import errno
import json
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from surefoot.gpus import UnusableGpu, is_hardware_error
from surefoot.interfaces import socket_settings
from surefoot.jobs.spec import CheckpointPolicy
from surefoot.protocol import messages as m
from surefoot.workers.torchrun.checkpoint_dir import CheckpointDir
from surefoot.workers.torchrun.child import Child, last_traceback
from surefoot.workers.worker import Worker

_POLL = 0.05
_LISTING_PATIENCE = 10.0  # seconds for the supervisor to store a listing, before pruning is put off
_MISSES_TO_WARN = 3
_STORE_SERVER = "surefoot.workers.torchrun.store_server"
_TRY_GPU = "from surefoot.training.devices import open_gpu; open_gpu()"


def serve_rank(worker: Worker) -> NoReturn:
    rank, orders = _Rank(worker), queue.SimpleQueue[m.Message]()
    for kind in (m.Prepare, m.Spawn, m.Terminate, m.Collect):
        worker.channel.handlers[kind] = orders.put
    worker.progress.activity = "parked"  # this thread's stack says nothing about the script
    if worker.needs_real_gpu:
        _require_gpu(worker)
    worker.channel.send(m.Ready())
    while True:
        if rank.child is None or not orders.empty():
            rank.obey(orders.get())
        else:
            rank.watch(rank.child)


class _Rank:
    def __init__(self, worker: Worker) -> None:
        self.child: Child | None = None
        self._worker, self._channel, self._spec = worker, worker.channel, worker.launch.spec
        self._folder = CheckpointDir(worker.launch)
        self._storing = threading.Lock()
        self._ended = threading.Event()
        self._port = socket.socket()
        self._storage_failing, self._misses = False, 0
        worker.before_exit.append(self._folder.release)

    def obey(self, order: m.Message) -> None:
        match order:
            case m.Prepare():
                self._prepare(order.generation)
            case m.Spawn():
                self._spawn(order)
            case m.Terminate() if self.child is not None:
                self.child.terminate(order.grace)
            case m.Collect():
                with self._storing:
                    self._channel.send(m.Collected(order.generation, self._publish(running=False)))

    def watch(self, child: Child) -> None:
        if (exit := child.poll(_POLL, self._worker.mask)) is None:
            return
        self.child, self._worker.heartbeat.more_usage = None, dict
        self._ended.set()
        self._worker.capture.flush()
        faulty = is_hardware_error(exit.error)
        exit = replace(exit, error=self._worker.explain(exit.error))
        self._channel.send(m.Failed(exit.error, exit.output, "node") if faulty else exit)

    def _prepare(self, generation: int) -> None:
        try:
            with self._storing:
                self._folder.prepare(generation, self._channel.latest(m.Published))
        except Exception as error:  # each kind of storage has errors of its own
            raise OSError(errno.EIO, f"The job's files cannot be fetched: {error}") from error
        self._port.close()
        address = self._worker.host.address
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._port = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        port = self._port.getsockname()[1]
        self._channel.send(m.Prepared(generation, address, port))

    def _spawn(self, order: m.Spawn) -> None:
        worker, spec = self._worker, self._spec
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"} | socket_settings(worker.host.address)
        fixed = {
            "ROLE_NAME": "default",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_ERROR_FILE": str(worker.folder / f"error-{order.generation}.json"),
            "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
            "SUREFOOT_CHECKPOINT_DIR": str(self._folder.path),
            "SUREFOOT_PARAMS": json.dumps(spec.params),
        }
        env = defaults | dict(os.environ) | fixed | order.env
        words = [
            word.replace("${local_rank}", env["LOCAL_RANK"]) for word in spec.command.for_python
        ]
        with self._port as port:
            if env["RANK"] == "0":  # it ends with the script, as all this worker's children do
                command = [sys.executable, "-P", "-m", _STORE_SERVER, str(port.fileno())]
                quiet = worker.own_env | {"TORCH_CPP_LOG_LEVEL": "ERROR"}  # it shares the job's log
                subprocess.Popen(command, pass_fds=[port.fileno()], env=quiet)
        self.child = Child(order.generation, words, env)
        worker.heartbeat.more_usage, worker.joining = self.child.usage, False
        self._ended = threading.Event()
        # The script's steps cannot be seen from here, so `every_steps` gets the usual timer.
        every = spec.checkpoint.every or (spec.checkpoint.every_steps and CheckpointPolicy().every)
        if env["RANK"] == "0" and every:
            timer = (self._ended, every)
            threading.Thread(target=self._keep_publishing, args=timer, daemon=True).start()

    def _keep_publishing(self, ended: threading.Event, every: float) -> None:
        while not ended.wait(every):
            with self._storing:
                if not ended.is_set():
                    self._publish(running=True)

    def _publish(self, running: bool) -> str | None:
        """Returns what went wrong, if anything did."""
        folder, before = self._folder, self._folder.published
        try:
            stored = folder.store(running=running)
        except Exception as error:
            problem = self._worker.mask(f"{type(error).__name__}: {error}")
            if not self._storage_failing:
                text = f"The script's files were not stored, and the last copy stays: {problem}."
                self._channel.event("storage_failed", text)
            self._storage_failing = True
            return problem
        self._misses = 0 if stored else self._misses + 1
        if self._misses == _MISSES_TO_WARN:
            text = "The script's files change too often to be copied. Have it save less often."
            self._channel.event("warning", text)
        if stored and self._storage_failing:
            self._storage_failing = False
            self._channel.event("storage_recovered", "The script's files are being stored again.")
        if folder.published is not before:
            self._channel.send(folder.published)
        deadline = time.monotonic() + _LISTING_PATIENCE
        with suppress(Exception):  # the next copy prunes again
            while not folder.prune() and time.monotonic() < deadline:
                time.sleep(_POLL)
        return None


def _require_gpu(worker: Worker) -> None:
    """Most scripts fall back to the CPU by themselves, and say nothing."""
    command = [sys.executable, "-P", "-c", _TRY_GPU]
    tried = subprocess.run(command, capture_output=True, text=True, env=worker.own_env)
    if tried.returncode:
        error = last_traceback(tried.stderr)[0].removeprefix("surefoot.gpus.UnusableGpu: ")
        raise UnusableGpu(error or f"torch ended with {tried.returncode} as it opened the GPU.")
