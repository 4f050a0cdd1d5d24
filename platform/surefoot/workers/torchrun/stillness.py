"""Tells whether a rank sits still. Neither its CPU use nor one stack can: a GPU's host spins."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import psutil

from surefoot.workers import stacks

_MOVES = 3  # samples of one thread outside its usual stack; one that only polls shows fewer
_BYTES = 1 << 20  # read or written, as by a download
_LONGEST_SAMPLE = 10  # seconds


def watch(
    pid: int,
    timeout: float,
    heard_at: Callable[[], float],
    ended: threading.Event,
    tell: Callable[[str | None], None],
) -> None:
    """`tell` gets its stacks once it has sat still for `timeout`, and None if it then moves.

    It is sampled only after half that time without output.
    """
    moved_at, told = time.monotonic(), False
    seen, transferred = Counter[tuple[str, str]](), None

    def quiet() -> float:
        return time.monotonic() - max(moved_at, heard_at())

    while not ended.wait(max(timeout / 2 - quiet(), 0)):
        if quiet() >= timeout / 2:
            seconds = round(max(1, min(timeout / 8, _LONGEST_SAMPLE))) if seen else 1
            transferred = _transferred(pid) if transferred is None else transferred
            with suppress(OSError):
                seen += stacks.sample(pid, seconds)
            if not seen or _has_moved(seen) or _transferred(pid) - transferred > _BYTES:
                moved_at = time.monotonic()
        if quiet() < timeout / 2:
            seen, transferred = Counter(), None
        if told != (quiet() >= timeout):
            told = not told
            tell(stacks.stacks_of(stacks.python_children()) if told else None)


def _has_moved(seen: Counter[tuple[str, str]]) -> bool:
    usual, elsewhere = set[str](), Counter[str]()
    for (thread, _), count in seen.most_common():
        elsewhere[thread] += count * (thread in usual)
        usual.add(thread)
    return max(elsewhere.values()) >= _MOVES


def _transferred(pid: int) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in (rank := psutil.Process(pid), *rank.children(recursive=True)):
            counters = process.io_counters()
            total += counters.read_chars + counters.write_chars
    return total
