"""One run of a torchrun script, as a child process of its worker."""

import ctypes
import os
import re
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import psutil

from surefoot.protocol import messages as m

_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)  # added by torch.distributed
_PR_SET_CHILD_SUBREAPER = 36
_TAIL_BYTES, _TAIL_LINES = 1 << 17, 30
_RECENT = 20.0  # seconds; an older traceback is one that the script logged and went on from


class Child:
    """Stays in the worker's process group, which is swept however the worker ends."""

    def __init__(self, generation: int, arguments: Sequence[str], env: Mapping[str, str]) -> None:
        self.generation = generation
        # Daemons that the script leaves become this process's children.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._pipe, write_end = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=write_end,
            stderr=write_end,
        )
        os.close(write_end)
        self.pid, self.printed_at = self._process.pid, time.monotonic()
        self._stats = psutil.Process(self.pid)
        self._tail = b""
        self._traceback_at: float | None = None
        self._halted: tuple[float, bytes] | None = None  # when, and what it had printed by then
        self._deadline = float("inf")
        self._killed = False

    def usage(self) -> dict[str, float]:
        return {
            "cpu_percent": self._stats.cpu_percent(),
            "memory_bytes": self._stats.memory_info().rss,
        }

    def terminate(self, grace: float) -> None:
        """Only the script is sent SIGTERM, so that its loader processes serve it to the end."""
        self._deadline = min(self._deadline, time.monotonic() + grace)
        if self._halted is None and self._process.poll() is None:
            self._halted = time.time(), self._tail
            self._process.terminate()

    def poll(self, timeout: float, mask: Callable[[str], str]) -> m.Exited | None:
        """Pass on what it prints, waiting up to `timeout` for some."""
        self._relay(timeout)
        if self._process.poll() is None:
            if time.monotonic() >= self._deadline:
                self._killed = True
                self._process.kill()
            return None
        ended = time.time()
        _kill_leftovers()
        while self._relay(0) and time.time() - ended < 1:
            pass
        os.close(self._pipe)
        return self._account(ended, mask)

    def _relay(self, timeout: float) -> bool:
        if not select.select([self._pipe], [], [], timeout)[0]:
            return False
        data = os.read(self._pipe, 1 << 16)
        if not data:  # it has closed its output, and need not be exiting
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)
            return False
        self.printed_at = time.monotonic()
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        fresh = self._tail[1 - len(_TRACEBACK) :] + data
        if self._halted is None and _TRACEBACK.encode() in fresh:
            self._traceback_at = time.time()
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        return True

    def _account(self, ended: float, mask: Callable[[str], str]) -> m.Exited:
        status, raised = self._process.returncode, self._traceback_at
        ended, tail = self._halted or (ended, self._tail)
        text = mask(tail.decode(errors="replace"))
        lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")]
        text = _RANK_PREFIX.sub("", "\n".join(lines)).rstrip()
        error, output = last_traceback(text)
        recent = raised is not None and ended - raised < _RECENT
        if self._halted:
            explains = recent
        else:  # Python exits with 1 after an exception, unless a library crashes on the way out
            explains = status == 1 or (recent and status not in (0, -signal.SIGKILL))
        if not (error and explains):
            error, output, raised = "", "\n".join(text.split("\n")[-_TAIL_LINES:]), None
        halted = self._halted is not None
        return m.Exited(
            self.generation, status, halted, self._killed, raised or ended, error[:1000], output
        )


def _kill_leftovers() -> None:
    """They would hold on to devices and ports that the next run needs."""
    leftovers = psutil.Process().children(recursive=True)
    for process in leftovers:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(leftovers, timeout=2)


def last_traceback(text: str) -> tuple[str, str]:
    """The line that names the last exception in some output, and all from its traceback on."""
    start = last = text.rfind(_TRACEBACK)
    # Errors that Python only mentions as it shuts down are not what ended the script.
    while last > 0 and _line_before(text, last).startswith("Exception ignored"):
        start = last = text.rfind(_TRACEBACK, 0, last)
    if last < 0:
        return "", ""
    while _line_before(text, start).startswith(_CHAINED) and _TRACEBACK in text[:start]:
        start = text.rfind(_TRACEBACK, 0, start)
    lines = (line.removeprefix("  | ") for line in text[last:].split("\n")[1:])
    return next((line for line in lines if line[:1].strip()), ""), text[start:]


def _line_before(text: str, position: int) -> str:
    return text[:position].rstrip().rpartition("\n")[2]
