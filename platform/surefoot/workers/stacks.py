"""The Python stacks of other processes, read from outside by py-spy."""

import ctypes
import json
import os
import shutil
import subprocess
import sysconfig
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import psutil

_MOST_PROCESSES, _MOST_FRAMES = 32, 100
_LOADER = "_worker_loop"  # what a loader process of torch's runs
_RATE = 50  # samples a second
_PATIENCE = 10.0
_PR_SET_PTRACER = 0x59616D61
_OWN_PROGRAMS = ("surefoot.workers.torchrun.store_server", "multiprocessing.resource_tracker")


def allow_reading_children() -> None:
    """Most kernels let py-spy read only a process that has named one of py-spy's ancestors."""
    prctl, pid = ctypes.CDLL(None).prctl, os.getpid()
    os.register_at_fork(after_in_child=lambda: prctl(_PR_SET_PTRACER, pid, 0, 0, 0))


def _py_spy(*arguments: object, seconds: float = 0) -> str:
    """Raises `OSError`."""
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"
    command = [program, *map(str, arguments), "--nonblocking", "--full-filenames"]
    try:
        ran = subprocess.run(command, capture_output=True, timeout=seconds + _PATIENCE)
    except subprocess.TimeoutExpired:
        raise OSError("py-spy did not answer") from None
    if ran.returncode:
        raise OSError(ran.stderr.decode(errors="replace").strip().partition("\n")[0])
    return ran.stdout.decode(errors="replace")


def python_children() -> list[psutil.Process]:
    """Such as a rank, and loader processes."""
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            words = " ".join(child.cmdline())
            if "python" in Path(child.exe()).name and not any(it in words for it in _OWN_PROGRAMS):
                found.append(child)
    return sorted(found, key=lambda it: it.pid)[:_MOST_PROCESSES]


def main_stack(pid: int) -> str:
    """As a traceback shows it."""
    for _ in range(3):  # a process that runs on can change under the reader
        try:
            threads = json.loads(_py_spy("dump", "--pid", pid, "--json"))
        except OSError as error:
            problem = error
            continue
        main = next((it for it in threads if it["thread_name"] == "MainThread"), None)
        frames = (main or threads[-1])["frames"][:_MOST_FRAMES] if threads else []
        names = [it["name"] for it in frames]
        if _LOADER in names:  # the frames above are those of the process that it was forked from
            del frames[names.index(_LOADER) + 1 :]
        lines = (
            f'  File "{it["filename"]}", line {it["line"]}, in {it["name"]}\n' for it in frames
        )
        return "".join(reversed(list(lines)))
    return f"  Its stack cannot be read: {problem}\n"


def stacks_of(processes: Iterable[psutil.Process]) -> str:
    return "".join(f"Process {it.pid}:\n{main_stack(it.pid)}" for it in processes)


def busy_loaders() -> str:
    """The stacks of those that are not waiting for their next batch."""
    found = ((it.pid, main_stack(it.pid)) for it in python_children())
    return "".join(
        f"Loader process {pid}:\n{stack}"
        for pid, stack in found
        if f"in {_LOADER}\n" in stack and "multiprocessing/queues.py" not in stack
    )


def sample(pid: int, seconds: int) -> Counter[tuple[str, str]]:
    """How often each thread of that process and its children was seen with each stack."""
    seen = Counter[tuple[str, str]]()
    with NamedTemporaryFile("r", errors="replace") as output:
        how = ["--format", "raw", "--rate", _RATE, "--idle", "--threads", "--subprocesses"]
        _py_spy("record", "--pid", pid, "-o", output.name, "-d", seconds, *how, seconds=seconds)
        for line in output:
            stack, _, count = line.rpartition(" ")
            process, _, rest = stack.rpartition(";thread (")
            thread, _, frames = rest.partition(";")
            seen[f"{process} {thread}", frames] += int(count) if count.strip().isdecimal() else 0
    return seen
