"""What a worker's heartbeat says."""

import copy
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

import psutil

from surefoot.protocol import messages as m
from surefoot.training.progress import Progress
from surefoot.workers import stacks

_STILL = 1.0  # seconds without a tick before the stack is looked at
_USAGE_EVERY = 2.0


class Heartbeat:
    """Made on the script's thread."""

    def __init__(self, progress: Progress, mask: Callable[[str], str], step_timeout: float) -> None:
        self.more_usage: Callable[[], dict[str, float]] = dict
        self._progress = progress
        self._mask = mask
        self._thread = threading.get_ident()
        self._ticks, self._since = -1, 0.0
        self._functions: list[tuple[str, str]] = []
        # Reading them is slow, so it waits until a stall is well on its way to being reported.
        self._loaders, self._loaders_at, self._loaders_every = (-1, ""), 0.0, step_timeout / 4
        self._usage: dict[str, float] = {}
        self._cursor: m.Cursor | None = None
        # Asking a GPU can block, and that must not stop the heartbeat.
        threading.Thread(target=self._keep_measuring, name="surefoot-usage", daemon=True).start()

    def beat(self) -> list[m.Message]:
        # Of one moment: a wait that has just begun, with old ticks, would look like a long one.
        progress, stack, moving = copy.copy(self._progress), "", False
        if progress.ticks != self._ticks:
            self._ticks, self._since, self._functions = progress.ticks, time.monotonic(), []
        elif time.monotonic() - self._since > _STILL and progress.activity != "parked":
            stack, moving = self._sample_stack()
            stack += self._stuck_loaders()
        beat = m.Beat(
            ticks=self._ticks,
            rounds=progress.rounds,
            generation=progress.generation,
            activity=progress.activity,
            in_step=progress.in_step,
            step=progress.step,
            total_steps=progress.total_steps,
            micro_batches=progress.micro_batches,
            stack=stack,
            moving=moving,
            seconds=progress.seconds(),
            usage=self._usage,
        )
        cursor, before = progress.cursor, self._cursor
        self._cursor = cursor
        return [beat, cursor] if cursor is not None and cursor != before else [beat]

    def stack(self) -> str:
        return "".join(self._frames().format())

    def _frames(self) -> traceback.StackSummary:
        frames = traceback.extract_stack(sys._current_frames()[self._thread])
        starts = [i for i, frame in enumerate(frames) if frame.name == "run_script"]
        frames[:] = frames[starts[0] + 1 :] if starts else frames
        return frames

    def _stuck_loaders(self) -> str:
        now, ticks = time.monotonic(), self._ticks

        def read() -> None:
            self._loaders = ticks, self._mask(stacks.busy_loaders())

        if now - max(self._since, self._loaders_at) >= self._loaders_every:
            self._loaders_at = now
            threading.Thread(target=read, daemon=True).start()
        return self._loaders[1] if self._loaders[0] == ticks else ""

    def _sample_stack(self) -> tuple[str, bool]:
        frames = self._frames()
        functions, before = [(frame.filename, frame.name) for frame in frames], self._functions
        self._functions = functions
        # A compiler may sit in one place for long, waiting for its own child processes.
        compiling = any(
            "/torch/_dynamo/convert_frame" in f or "/_inductor/" in f for f, _ in functions
        )
        return self._mask("".join(frames.format())), compiling or before not in ([], functions)

    def _keep_measuring(self) -> None:
        process = psutil.Process()
        while True:
            usage = {
                "cpu_percent": process.cpu_percent(),
                "memory_bytes": process.memory_info().rss,
            }
            with suppress(Exception):  # a figure for a chart is not worth a worker
                usage |= self.more_usage()
            self._usage = usage
            time.sleep(_USAGE_EVERY)
