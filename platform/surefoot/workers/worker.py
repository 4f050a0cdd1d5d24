"""What every worker does, from its first message to its exit, whatever kind of job it runs."""

import atexit
import errno
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from surefoot import gpus
from surefoot.jobs.arguments import params_in
from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch
from surefoot.storage import NotShared, StorageOutage
from surefoot.text import last_printed
from surefoot.training.params import unread
from surefoot.training.progress import Progress
from surefoot.workers import code, process, stacks
from surefoot.workers.capture import Capture
from surefoot.workers.heartbeat import Heartbeat
from surefoot.workers.script import describe_failure
from surefoot.workers.supervisor_channel import SupervisorChannel, Wire

if TYPE_CHECKING:
    from surefoot.training.comm.transport import Transport

_BEAT_EVERY = 0.5


@dataclass(frozen=True)
class Host:
    """What differs between a Ray actor and a plain process."""

    wire: Wire
    address: str
    gpu: str | None
    new_transport: Callable[[str, int, int], "Transport"]
    verifying: bool = False


class Worker:
    def __init__(self, launch: Launch, name: str, host: Host) -> None:
        self.launch = launch
        self.host = host
        self.folder = process.isolate()
        self.channel = SupervisorChannel(
            host.wire, name, min(_BEAT_EVERY, launch.spec.heartbeat_timeout / 4)
        )
        self.progress = Progress()
        self.mask = launch.masker()
        self.channel.mask = self.mask
        self.heartbeat = Heartbeat(self.progress, self.mask, launch.spec.step_timeout)
        self.capture = Capture(self.channel, self.mask)
        self._own_path = os.environ.get("PYTHONPATH", "")
        self.import_paths: list[str] = []
        self.explain: Callable[[str], str] = str  # adds the rule that left a missing file out
        self.joining = True  # until then, an error here says nothing about the job
        self.before_exit: list[Callable[[], object]] = []

    @property
    def needs_real_gpu(self) -> bool:
        return self.host.gpu is not None and not gpus.logical()

    def run(self, serve: Callable[["Worker"], None]) -> NoReturn:
        channel, spec = self.channel, self.launch.spec
        threads = str(spec.resources.threads)
        os.environ.update({"OMP_NUM_THREADS": threads, "PYTHONUNBUFFERED": "1"})
        os.environ.update(self.launch.worker_env | spec.env | self.launch.secrets)
        process.keep_freed_memory()
        if spec.shard is not None and spec.shard.level == "full":
            process.return_large_blocks()
        atexit._clear()  # those that the script registers are run; the host's are not ours to run
        self._leave_on_sigterm()
        channel.beat = self.heartbeat.beat
        channel.handlers[m.Leave] = lambda _: self._exit()
        channel.handlers[m.TakeStack] = self._take_stack
        stacks.allow_reading_children()
        logical = self.host.gpu is not None and gpus.logical()
        channel.send(m.Hello(os.getpid(), self.host.gpu, logical, socket.gethostname()))
        channel.start()
        try:
            serve(self)
        except BaseException as error:
            self._report(error)
        threading.Event().wait()  # for `Leave`
        raise AssertionError

    def _leave_on_sigterm(self) -> None:
        pid = os.getpid()

        def handle(*_: object) -> None:
            if os.getpid() != pid:  # a forked child keeps the handler
                os._exit(128 + signal.SIGTERM)
            threading.Thread(target=self.channel.send, args=[m.Notice()], daemon=True).start()

        signal.signal(signal.SIGTERM, handle)

    def enter(self, fetched: code.Code, folder: Path) -> None:
        """The folder where that code is unpacked."""
        self.explain = lambda error: fetched.left_out.explain(error, folder)
        self.import_paths = code.enter(self.launch.spec, folder)

    def report_unread(self, read: Iterable[str]) -> None:
        """At the script's end. A sweep would otherwise repeat one setting."""
        spec = self.launch.spec
        if names := unread(spec.params, [*read, *params_in(spec.command.arguments)]):
            text = (
                f"The script never read these params: {', '.join(names[:20])}. Read them from "
                f"run.params, or pass them in the entrypoint, as in ${{params.{names[0]}}}."
            )
            self.channel.event("params_unread", text, names=names)

    def _take_stack(self, order: m.TakeStack) -> None:
        def answer() -> None:
            torchrun = self.launch.spec.kind == "torchrun"
            own = "" if torchrun else f"Process {os.getpid()}:\n{self.heartbeat.stack()}"
            text = (
                own + stacks.stacks_of(stacks.python_children()) or "Its script is not running.\n"
            )
            self.channel.answer(order.request, "has given its stack.", stack=self.mask(text))

        threading.Thread(target=answer, daemon=True).start()

    @property
    def own_env(self) -> dict[str, str]:
        """For Surefoot's own programs, whose imports the job's modules must not shadow."""
        return os.environ | {"PYTHONPATH": self._own_path}

    def _report(self, error: BaseException) -> None:
        summary, traceback = describe_failure(error)
        self.capture.flush()
        printed = "".join(f"{line}\n" for line in self.capture.last_lines)
        if isinstance(error, MemoryError) or any(
            sign in summary for sign in ("OutOfMemoryError", "can't allocate memory")
        ):
            summary = f"Out of memory; lower micro_batch_size, or give each worker more. {summary}"
        faulty = (
            isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE)
        ) or gpus.is_hardware_error(summary)
        blame: m.Blame = "node" if faulty else "script"
        if isinstance(error, NotShared):
            blame, summary = "unshared", str(error)
        elif isinstance(error, StorageOutage):
            blame, summary = "storage", " ".join(str(error).split())
        elif isinstance(error, gpus.UnusableGpu):
            blame, summary, traceback = "gpu", str(error), ""
        print(traceback, end="")
        self.capture.flush()
        self.channel.flush()  # with a beat, which says how many steps were finished
        if isinstance(error, SystemExit) and isinstance(error.code, int):
            summary, traceback = summary + last_printed(printed), printed + traceback
        summary, traceback = self.mask(self.explain(summary)), self.mask(traceback)
        self.channel.send(m.Failed(summary, traceback, blame, self.joining))

    def _exit(self) -> NoReturn:
        try:
            for task in self.before_exit:
                task()
            self.capture.flush()
            self.channel.flush()
        finally:
            process.end()
