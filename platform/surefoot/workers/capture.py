"""All that a worker and its child processes print, as log lines."""

import codecs
import os
import re
import select
import sys
import threading
import time
from collections.abc import Callable, Iterable

from surefoot.jobs.reports import LogLine
from surefoot.workers.link import Link

LINE_LIMIT = 8192  # characters; a longer line is split
# A script that prints without end gets this many lines a second, after a first burst.
RATE, BURST = 500, 20_000


def masker(secrets: Iterable[str]) -> Callable[[str], str]:
    """Hides each secret, and each line of one that has several."""
    parts = {line.strip() for secret in secrets for line in secret.splitlines() if line.strip()}
    forms = {form for part in parts for form in (part, repr(part)[1:-1])}
    if not forms:
        return lambda text: text
    pattern = re.compile("|".join(map(re.escape, sorted(forms, key=len, reverse=True))))
    return lambda text: pattern.sub("***", text)


class Capture:
    """Takes over this process's standard output and error."""

    def __init__(self, link: Link, mask: Callable[[str], str]) -> None:
        self._link = link
        self._mask = mask
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._partial = ""
        self._allowance, self._refilled, self._dropped = float(BURST), time.monotonic(), 0
        self._reading = threading.Lock()
        self._pipe, write_end = os.pipe()
        os.set_blocking(self._pipe, False)
        for descriptor in (1, 2):
            os.dup2(write_end, descriptor)
        os.close(write_end)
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
            self._read()
            self._emit([self._partial] if self._partial else [], last=True)
            self._partial = ""

    def _keep_reading(self) -> None:
        while True:
            select.select([self._pipe], [], [])
            with self._reading:
                self._read()
            if self._dropped:  # let a full pipe slow the printer, and leave the CPU to others
                time.sleep(0.01)

    def _read(self) -> None:
        try:
            data = os.read(self._pipe, 1 << 20)
        except BlockingIOError:
            return
        *lines, rest = (self._partial + self._decoder.decode(data)).split("\n")
        # A progress bar redraws its line, and only the last drawing is kept.
        self._partial = rest[rest.rfind("\r", 0, -1) + 1 :]
        if len(self._partial) > 4 * LINE_LIMIT:  # the end is held back: a secret may start there
            masked = self._mask(self._partial)
            lines.append(masked[: -2 * LINE_LIMIT])
            self._partial = masked[-2 * LINE_LIMIT :]
        self._emit(lines)

    def _emit(self, lines: list[str], last: bool = False) -> None:
        now = time.monotonic()
        self._allowance = min(BURST, self._allowance + (now - self._refilled) * RATE)
        self._refilled = now
        texts = []
        if self._dropped and (last or self._allowance >= RATE):
            texts.append(f"[{self._dropped} lines dropped: more than {RATE} a second]")
            self._dropped = 0
        for line in lines:
            if self._dropped or self._allowance < 1:
                self._dropped += 1
                continue
            text = self._mask(line.rstrip("\r").rpartition("\r")[2])
            texts += [text[i : i + LINE_LIMIT] for i in range(0, len(text) or 1, LINE_LIMIT)]
            self._allowance -= 1 + len(text) // 200  # long lines count for more
        if texts:
            moment, worker = time.time(), self._link.worker
            self._link.record(*(LogLine(moment, worker, text) for text in texts), soon=True)
