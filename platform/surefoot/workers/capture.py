"""All that a worker and its child processes print, as log lines."""

import codecs
import fcntl
import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from surefoot.protocol.reports import LogLine
from surefoot.workers.supervisor_channel import SupervisorChannel

LINE_LIMIT = 8192  # characters; a longer line is split
LONGEST_LINE = 1 << 20  # and the rest of one is cut
# A script that prints without end gets this many lines a second, after a first burst.
RATE, BURST = 500, 20_000
TAIL = 100  # the end of a flood is kept too, since it may say why the script ended
_PIPE_BYTES, _READ_BYTES = 1 << 20, 1 << 16


def _cost(line: str) -> int:
    """Long lines count for more."""
    return 1 + len(line) // 200


def _shortened(line: str) -> str:
    cut = len(line) - LINE_LIMIT
    return f"{line[:LINE_LIMIT]} [{cut} more characters were cut]" if cut > 0 else line


def mute_output() -> None:
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


class Capture:
    """Takes over this process's standard output and error."""

    def __init__(self, channel: SupervisorChannel, mask: Callable[[str], str]) -> None:
        self._channel = channel
        self._mask = mask
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._partial = ""
        self._passed = 0  # characters of that line which came before it
        self._allowance, self._refilled, self._dropped = float(BURST), time.monotonic(), 0
        self._reading = threading.Lock()
        self.last_lines: deque[str] = deque(maxlen=30)
        self._tail: deque[str] = deque(maxlen=TAIL)
        # The write end stays open, so that a script which closes its own leaves no endless EOF.
        self._pipe, write_end = os.pipe()
        # Native code that filled the pipe while it held the interpreter would wait for ever.
        with suppress(OSError):  # the kernel may refuse it
            fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        os.set_blocking(self._pipe, False)
        for descriptor in (1, 2):
            os.dup2(write_end, descriptor)
        sys.stdout, sys.stderr = (
            open(fd, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
            for fd in (1, 2)
        )
        threading.Thread(target=self._keep_reading, name="surefoot-logs", daemon=True).start()

    def flush(self) -> None:
        """Pass on all that has been printed, a last unfinished line too."""
        for stream in (sys.stdout, sys.stderr):
            if not stream.closed:
                stream.flush()
        with self._reading:
            self._read(_PIPE_BYTES)
            self._emit(self._end_line(self._partial) if self._partial else [])
            self._partial = ""
            self._record(self._after_dropping())

    def _keep_reading(self) -> None:
        while True:
            select.select([self._pipe], [], [], 1.0 if self._dropped else None)
            with self._reading:
                self._read(_READ_BYTES)
            if self._dropped:  # let a full pipe slow the printer, and leave the CPU to others
                time.sleep(0.01)

    def _read(self, most: int) -> None:
        try:
            data = os.read(self._pipe, most)
        except BlockingIOError:
            data = b""
        *lines, rest = (self._partial + self._decoder.decode(data)).split("\n")
        if lines:
            lines[:1] = self._end_line(lines[0])
        # A progress bar redraws its line, and only the last drawing is kept.
        self._partial = rest[rest.rfind("\r", 0, -1) + 1 :]
        if len(self._partial) > 4 * LINE_LIMIT:  # the end is held back: a secret may start there
            masked = self._mask(self._partial)
            lines += self._within_limit(masked[: -2 * LINE_LIMIT])
            self._partial = masked[-2 * LINE_LIMIT :]
        self._emit(lines)

    def _within_limit(self, part: str) -> list[str]:
        room, self._passed = LONGEST_LINE - self._passed, self._passed + len(part)
        return [part[:room]] if room > 0 else []

    def _end_line(self, end: str) -> list[str]:
        if not self._passed:
            return [end]
        kept = self._within_limit(self._mask(end))
        cut, self._passed = self._passed - LONGEST_LINE, 0
        notice = f"[{cut} more characters were cut: a line may have {LONGEST_LINE}]"
        return [*kept, notice] if cut > 0 else kept

    def _emit(self, lines: list[str]) -> None:
        now = time.monotonic()
        self._allowance = min(BURST, self._allowance + (now - self._refilled) * RATE)
        self._refilled = now
        texts = self._after_dropping() if self._allowance >= RATE else []
        for number, line in enumerate(lines):
            if self._dropped or self._allowance < 1:
                self._dropped += len(lines) - number
                self._tail.extend(lines[max(number, len(lines) - TAIL) :])
                break
            text = self._shown(line)
            texts += [text[i : i + LINE_LIMIT] for i in range(0, len(text) or 1, LINE_LIMIT)]
            self._allowance -= _cost(text)
        self._record(texts)

    def _shown(self, line: str) -> str:
        return self._mask(line.rstrip("\r").rpartition("\r")[2])

    def _after_dropping(self) -> list[str]:
        dropped, self._dropped = self._dropped - len(self._tail), 0
        tail = [_shortened(self._shown(line)) for line in self._tail]
        self._tail.clear()
        self._allowance -= sum(map(_cost, tail))
        return [f"[{dropped} lines dropped: more than {RATE} a second]"] * bool(dropped) + tail

    def _record(self, texts: list[str]) -> None:
        if texts:
            self.last_lines.extend(texts)
            moment, worker = time.time(), self._channel.worker
            self._channel.record(*(LogLine(moment, worker, text) for text in texts), soon=True)
