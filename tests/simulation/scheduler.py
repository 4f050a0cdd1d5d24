"""Threads and a clock for the simulation: greenlets that take turns in a seeded order."""

import heapq
import queue
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace

import greenlet
import torch


@dataclass(eq=False)
class Process:
    name: str
    dead: bool = False
    frozen_until: float = 0.0


class Ended(Exception):
    """Unwinds a thread once the simulation is over."""


class RealThread:
    """In a greenlet's place, for one that waits within torch's dispatcher or its backward pass.

    Those keep their state for each real thread. It runs only while the scheduler waits for it.
    """

    current = threading.local()

    def __init__(self, target):
        self._target, self._started, self._ended = target, False, False
        self._in, self._out = queue.SimpleQueue(), queue.SimpleQueue()

    def __bool__(self):
        return self._started and not self._ended

    def _run(self):
        self.current.thread, error = self, None
        try:
            self._target()
        except BaseException as raised:
            error = raised
        self._ended = True
        self._out.put(error)

    def switch(self, error=None):
        if self._started:
            self._in.put(error)
        else:
            self._started = True
            threading.Thread(target=self._run, daemon=True).start()
        if raised := self._out.get():
            raise raised

    throw = switch

    def pause(self):
        self._out.put(None)
        if error := self._in.get():
            raise error


def getcurrent():
    return vars(RealThread.current).get("thread") or greenlet.getcurrent()


class Scheduler:
    """A thread runs until it waits. Time passes only while all of them wait."""

    def __init__(self, random):
        self.now = 0.0
        self._random = random
        self._main = getcurrent()
        self._threads, self._ready, self._timers = [], [], []
        self._numbers = count()
        self._closed = False

    @property
    def process(self):
        return getcurrent().process

    def spawn(self, target, process, real=False):
        thread = RealThread(target) if real else greenlet.greenlet(lambda *_: target(), self._main)
        thread.process, thread.ticket = process, None
        self._threads.append(thread)
        self._ready.append(thread)

    def after(self, seconds, callback):
        heapq.heappush(self._timers, (self.now + seconds, next(self._numbers), callback))

    def wait(self, waiters=None, timeout=None):
        """Until what this adds to `waiters` is called, or `timeout` has passed."""
        if self._closed:
            raise Ended
        thread = getcurrent()
        thread.ticket = ticket = object()

        def wake():
            if thread.ticket is ticket:
                thread.ticket = None
                self._ready.append(thread)

        if waiters is not None:
            waiters.append(wake)
        if timeout is not None:
            self.after(max(timeout, 1e-6), wake)
        if isinstance(thread, RealThread):
            return thread.pause()
        grad_enabled = torch.is_grad_enabled()  # torch keeps this per real thread
        torch.set_grad_enabled(True)
        self._main.switch()
        torch.set_grad_enabled(grad_enabled)
        return None

    def sleep(self, seconds):
        self.wait(timeout=seconds)

    def run(self, done):
        while not done():
            if not self._ready:
                self.now, _, callback = heapq.heappop(self._timers)
                callback()
                continue
            thread = self._ready.pop(self._random.randrange(len(self._ready)))
            if (frozen := thread.process.frozen_until - self.now) > 0:
                self.after(frozen + 1e-6, lambda thread=thread: self._ready.append(thread))
            elif not thread.process.dead:
                thread.switch()

    def close(self):
        self._closed = True
        for thread in self._threads:
            if thread:
                with suppress(Ended):
                    thread.throw(Ended)
        torch.set_grad_enabled(True)


def modules(scheduler):
    """What stands in for the standard library's `threading`, `queue` and `time`."""

    class Condition:
        """Needs no lock, as nothing else runs until this thread waits."""

        def __init__(self):
            self._waiters = []

        def __enter__(self):
            pass

        def __exit__(self, *_):
            pass

        def notify_all(self):
            waiters, self._waiters = self._waiters, []
            for wake in waiters:
                wake()

        notify = notify_all

        def wait_for(self, predicate, timeout=None):
            deadline = None if timeout is None else scheduler.now + timeout
            while not (result := predicate()) and (deadline is None or scheduler.now < deadline):
                scheduler.wait(self._waiters, deadline and deadline - scheduler.now)
            return result

    class Event(Condition):
        _set = False

        def set(self):
            self._set = True
            self.notify_all()

        def clear(self):
            self._set = False

        def wait(self, timeout=None):
            return self.wait_for(lambda: self._set, timeout)

    class Lock(Condition):
        _held = False

        def __enter__(self):
            self.wait_for(lambda: not self._held)
            self._held = True

        def __exit__(self, *_):
            self._held = False
            self.notify_all()

    class Thread:
        def __init__(self, target, args=(), **_):
            self._target, self._args, self._ended = target, args, Event()

        def start(self):
            scheduler.spawn(self._run, scheduler.process)

        def _run(self):
            self._target(*self._args)
            self._ended.set()

        def join(self, timeout=None):
            self._ended.wait(timeout)

    class Timer(Thread):
        def __init__(self, seconds, target, args):
            cancelled = Event()
            self.cancel = cancelled.set
            super().__init__(lambda: cancelled.wait(seconds) or target(*args))

    class Queue(Condition):
        def __init__(self):
            super().__init__()
            self._items, self.unfinished_tasks = deque(), 0

        def put(self, item):
            self._items.append(item)
            self.unfinished_tasks += 1
            self.notify_all()

        def get(self, timeout=None):
            if not self.wait_for(lambda: self._items, timeout):
                raise queue.Empty
            return self._items.popleft()

        def empty(self):
            return not self._items

        def task_done(self):
            self.unfinished_tasks -= 1

    def now():
        return 1000 + scheduler.now

    return {
        "threading": SimpleNamespace(
            Condition=Condition,
            Event=Event,
            Lock=Lock,
            Thread=Thread,
            Timer=Timer,
            current_thread=getcurrent,
            get_ident=getcurrent,
        ),
        "queue": SimpleNamespace(Queue=Queue, SimpleQueue=Queue, Empty=queue.Empty),
        # `time_ns` is only ever compared with the times of real files.
        "time": SimpleNamespace(
            monotonic=now, perf_counter=now, time=now, sleep=scheduler.sleep, time_ns=time.time_ns
        ),
    }
