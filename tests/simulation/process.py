"""A real `Worker` inside the simulation. Only what touches the operating system is replaced."""

import os
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from fsspec import register_implementation
from fsspec.implementations.memory import MemoryFileSystem

from surefoot.training.state import guards
from surefoot.training.variables import kinds, namespaces
from surefoot.workers import main, worker
from surefoot.workers.elastic import main as elastic
from surefoot.workers.elastic import spot_checks
from surefoot.workers.heartbeat import Heartbeat
from tests.simulation import script
from tests.simulation.network import SimulatedTransport
from tests.simulation.scheduler import Ended, Process


class WorkerProcess(Process):
    """It is also the worker's wire to the supervisor."""

    def __init__(self, world, name, node):
        super().__init__(name)
        self.world, self.node = world, node
        self.inbox, self.transports = world.queue.Queue(), []
        self.channel = self.session = None
        self.stuck = self.blocks = False
        self.slow_until = 0.0
        self.harmed = False  # a fault has given the supervisor a reason to evict it
        shard = world.launch.spec.shard
        world.scheduler.spawn(self._run, self, real=bool(shard and shard.level == "full"))

    def _run(self):
        world = self.world
        world.scheduler.sleep(world.random.uniform(0, 1))
        host = worker.Host(self, self.node, None, partial(SimulatedTransport, world, self))
        running = _Worker(world.launch, self.name, host)
        self.channel = running.channel
        running.run(main.serve)

    def send(self, messages):
        world = self.world
        news = [type(it).__name__ for it in messages[:-1] if type(it).__name__ != "Records"]
        if news:
            world.point(self, f"sends {news[0]}")
        world.scheduler.sleep(world.delay())
        world.hear(self, messages)

    def receive(self):
        message = self.inbox.get()
        self.world.scheduler.sleep(self.world.delay() / 4)
        return [message]

    def pause(self, what, run):
        self.session, scheduler = run._session, self.world.scheduler
        self.world.point(self, what)
        if what == "computes":
            self.world.computed_at.append(scheduler.now)
            if self.stuck:
                scheduler.wait()
        scheduler.sleep(max(self.world.random.uniform(0.01, 0.2), self.slow_until - scheduler.now))

    @property
    def rounds(self):
        """-1 unless it holds the job's state."""
        return self.session.group.rounds if self.session else -1


class _Worker(worker.Worker):
    def enter(self, fetched, folder):
        pass

    def _report(self, error):
        if isinstance(error, Ended | AssertionError):
            raise error
        super()._report(error)


class _Heartbeat(Heartbeat):
    def _sample_stack(self):
        return "train.py:1", False

    def _stuck_loaders(self):
        return ""

    def _keep_measuring(self):
        pass


class SimulatedStore(MemoryFileSystem):
    """An object store in which each call asks the world first, and so may be slow, hang or fail."""

    protocol, store, pseudo_dirs, access = "simulated", {}, [""], None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("simulated://"))

    def _open(self, path, mode="rb", *more, **options):
        type(self).access(mode)
        return super()._open(path, mode, *more, **options)

    def cat_file(self, path, *more, **options):
        type(self).access("rb")
        return super().cat_file(path, *more, **options)


register_implementation("simulated", SimulatedStore, clobber=True)


@contextmanager
def simulating(world, stand_ins):
    scheduler, threads = world.scheduler, torch.get_num_threads()

    def nothing(*_, **__):
        pass

    def isolate():
        (folder := world.folder / scheduler.process.name).mkdir()
        return folder

    def end():
        world.end_process(scheduler.process)
        scheduler.wait()

    at_exit = SimpleNamespace(_clear=nothing, _run_exitfuncs=nothing)
    replaced = {
        (worker, "process"): SimpleNamespace(
            isolate=isolate, keep_freed_memory=nothing, return_large_blocks=nothing, end=end
        ),
        (worker, "os"): SimpleNamespace(environ={}, getpid=os.getpid),
        (worker, "signal"): SimpleNamespace(signal=nothing, SIGTERM=None),
        (worker, "atexit"): at_exit,
        (worker, "print"): nothing,
        (worker, "Capture"): lambda *_: SimpleNamespace(flush=nothing, last_lines=()),
        (worker, "stacks"): SimpleNamespace(allow_reading_children=nothing),
        (worker, "Heartbeat"): _Heartbeat,
        (elastic, "atexit"): at_exit,
        (elastic, "complete_writes"): nothing,
        (spot_checks, "mute_output"): nothing,
        # It is the process's: workers that set it in turns would leave torch.compile off for good.
        (torch.compiler, "set_stance"): nullcontext,
        # The simulated workers share all modules, and only the script's variables are their own.
        (namespaces, "_own_modules"): lambda _: [],
        (namespaces, "_in_project"): lambda file: file == script.__file__,
        (namespaces, "in_library"): lambda frame: frame.f_code.co_filename != script.__file__,
        # The check for untracked optimisers would see other workers'.
        (guards, "register_optimizer_step_pre_hook"): lambda _: SimpleNamespace(remove=nothing),
        (kinds, "_LEFT_ALONE"): (*kinds._LEFT_ALONE, "tests.simulation.process."),
        (elastic, "run_script"): lambda *_: script.train(scheduler.process.pause),
        (SimulatedStore, "access"): world.access_storage,
    }
    for name, module in list(sys.modules.items()):
        if name.startswith(("surefoot.workers.", "surefoot.supervision.", "surefoot.training.")):
            replaced |= {(module, it): new for it, new in stand_ins.items() if hasattr(module, it)}
    with ExitStack() as stack:
        for (holder, name), new in replaced.items():
            stack.enter_context(patch.object(holder, name, new, create=True))
        stack.callback(torch.set_num_threads, threads)
        stack.callback(SimulatedStore.store.clear)
        stack.callback(scheduler.close)
        yield
