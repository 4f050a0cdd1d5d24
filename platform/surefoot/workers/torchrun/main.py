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
from functools import partial
from pathlib import Path
from typing import NoReturn

from surefoot.gpus import UnusableGpu, is_hardware_error
from surefoot.interfaces import socket_settings
from surefoot.jobs.arguments import CHECKPOINT_DIR, expand
from surefoot.jobs.spec import CheckpointPolicy
from surefoot.protocol import messages as m
from surefoot.storage import StorageOutage
from surefoot.workers.code import Code
from surefoot.workers.torchrun import stillness
from surefoot.workers.torchrun.child import Child, last_traceback
from surefoot.workers.torchrun.lasting_folders import LastingFolders
from surefoot.workers.torchrun.reporting import Reporter
from surefoot.workers.worker import Worker

_POLL = 0.05
_LISTING_PATIENCE = 10.0  # seconds for the supervisor to store a listing, before pruning is put off
_MISSES_TO_WARN = 3
_STORE_SERVER = "surefoot.workers.torchrun.store_server"
_SITE = str(Path(__file__).with_name("site"))
_TRY_GPU = "from surefoot.training.devices import open_gpu; open_gpu()"


def serve_rank(worker: Worker, code: Code) -> NoReturn:
    rank, orders = _Rank(worker, code), queue.SimpleQueue[m.Message]()
    for kind in (m.Prepare, m.Spawn, m.Terminate, m.Collect, m.TakeProfile, m.Profiled):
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
    def __init__(self, worker: Worker, code: Code) -> None:
        self.child: Child | None = None
        self._worker, self._channel, self._spec = worker, worker.channel, worker.launch.spec
        try:
            self._folders = LastingFolders(
                worker.launch, code, partial(self._channel.event, "warning")
            )
        except OSError as error:
            raise OSError(errno.EIO, f"The job's code cannot be unpacked: {error}") from error
        worker.enter(code, self._folders.working.path)
        self._reads_all_params = code.mentions("SUREFOOT_PARAMS")
        self._reporter: Reporter | None = None
        self._first = False  # it is rank 0
        self._storing = threading.Lock()
        self._ended = threading.Event()
        self._port = socket.socket()
        self._storage_failing, self._misses = False, 0
        worker.before_exit.append(self._folders.release)

    def obey(self, order: m.Message) -> None:
        match order:
            case m.Prepare():
                self._prepare(order.generation)
            case m.Spawn():
                self._spawn(order)
            case m.Terminate() if self.child is not None:
                self.child.terminate(order.grace)
            case m.TakeProfile() if self.child is not None and self._reporter is not None:
                self._reporter.ask_for_profile(order.request, self.child.pid)
            case m.TakeProfile():
                self._channel.answer(
                    order.request, "takes no profile, as its script is not running."
                )
            case m.Profiled():
                threading.Thread(target=self._keep_profile, args=[order], daemon=True).start()
            case m.Collect():
                with self._storing:
                    self._channel.send(m.Collected(order.generation, self._publish(running=False)))

    def watch(self, child: Child) -> None:
        if (exit := child.poll(_POLL, self._worker.mask)) is None:
            return
        self.child, self._worker.heartbeat.more_usage = None, dict
        self._ended.set()
        self._worker.capture.flush()
        assert self._reporter is not None
        self._reporter.finish()
        if self._first and not (exit.status or exit.halted or self._reads_all_params):
            self._worker.report_unread(self._reporter.params_read)
        faulty = is_hardware_error(exit.error)
        exit = replace(exit, error=self._worker.explain(exit.error))
        self._channel.send(m.Failed(exit.error, exit.output, "node") if faulty else exit)

    def _prepare(self, generation: int) -> None:
        try:
            with self._storing:
                self._folders.prepare(generation, self._channel.latest(m.Published))
        except Exception as error:  # each kind of storage has errors of its own
            raise StorageOutage(error) from error
        self._port.close()
        address = self._worker.host.address
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._port = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        port = self._port.getsockname()[1]
        self._channel.send(m.Prepared(generation, address, port))

    def _spawn(self, order: m.Spawn) -> None:
        worker, spec = self._worker, self._spec
        self._reporter = reporter = Reporter(worker, order, self._folders)
        self._first, checkpoints = order.env["RANK"] == "0", str(self._folders.checkpoints.path)
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"} | socket_settings(worker.host.address)
        fixed = {
            "ROLE_NAME": "default",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_ERROR_FILE": str(worker.folder / f"error-{order.generation}.json"),
            "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
            CHECKPOINT_DIR: checkpoints,
            "SUREFOOT_CACHE_DIR": str(Path(worker.launch.cache_dir).expanduser()),
            "SUREFOOT_WORKER_PID": str(os.getpid()),
            m.RANK_FOLDER: str(reporter.folder),
            "PYTHONPATH": os.pathsep.join(filter(None, [_SITE, os.environ.get("PYTHONPATH")])),
            "SUREFOOT_PARAMS": json.dumps(spec.params),
        }
        env = defaults | dict(os.environ) | fixed | order.env
        words = [
            expand(word.replace("${local_rank}", env["LOCAL_RANK"]), spec.params, checkpoints)
            for word in spec.command.for_python
        ]
        with self._port as port:
            if self._first:  # it ends with the script, as all this worker's children do
                command = [sys.executable, "-P", "-m", _STORE_SERVER, str(port.fileno())]
                quiet = worker.own_env | {"TORCH_CPP_LOG_LEVEL": "ERROR"}  # it shares the job's log
                subprocess.Popen(command, pass_fds=[port.fileno()], env=quiet)
        self.child = child = Child(order.generation, words, env)
        worker.heartbeat.more_usage, worker.joining = self.child.usage, False
        self._ended = threading.Event()

        def tell(stacks: str | None) -> None:
            self._channel.send(m.Still(order.generation, stacks and worker.mask(stacks)))

        def heard_at() -> float:
            return max(child.printed_at, reporter.logged_at)

        watched = child.pid, spec.step_timeout, heard_at, self._ended, tell
        threading.Thread(target=stillness.watch, args=watched, daemon=True).start()
        # The script's steps cannot be seen from here, so `every_steps` gets the usual timer.
        every = spec.checkpoint.every or (spec.checkpoint.every_steps and CheckpointPolicy().every)
        if self._first and every:
            timer = (self._ended, every)
            threading.Thread(target=self._keep_publishing, args=timer, daemon=True).start()
        if every and order.env["GROUP_RANK"] != "0":
            show = partial(self._folders.keep_showing_writes, child.pid, self._ended)
            threading.Thread(target=show, daemon=True).start()

    def _keep_publishing(self, ended: threading.Event, every: float) -> None:
        while not ended.wait(every):
            with self._storing:
                if not ended.is_set():
                    self._publish(running=True)

    def _keep_profile(self, profile: m.Profiled) -> None:
        with self._storing:
            path = self._folders.working.path / profile.path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(profile.data)
            self._publish(running=True)

    def _publish(self, running: bool) -> str | None:
        """Returns what went wrong, if anything did."""
        folder, before = self._folders, self._folders.published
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
