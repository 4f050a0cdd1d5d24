"""A worker's process: a folder of its own, and nothing left behind however it ends."""

import ctypes
import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

# Or `list(set(text))` would number a vocabulary differently on each worker.
FIXED_HASHING = {"PYTHONHASHSEED": "0"}

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # of glibc's `mallopt`

exit_now = os._exit  # a script gets another in its place

# Waits for the worker's end of a pipe to close, which SIGKILL does too.
_SWEEPER = 'trap "" TERM INT; read -r _; kill -s KILL -- "-$1" 2>/dev/null; rm -rf -- "$2"'


def isolate() -> Path:
    """Returns a scratch folder. It goes with this process, and so do all child processes."""
    folder = Path(tempfile.mkdtemp(prefix="surefoot-worker-")).resolve()
    if os.getpgid(0) != os.getpid():
        os.setpgid(0, 0)
    read_end, write_end = os.pipe()
    # Started in the background of a shell that exits, it is no child of ours for Ray to end first.
    subprocess.run(
        ["sh", "-c", f"exec 3<&0; ({_SWEEPER}) <&3 &", "sweeper", str(os.getpid()), str(folder)],
        stdin=read_end,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
        check=True,
    )
    os.close(read_end)
    os.register_at_fork(after_in_child=os.fdopen(write_end, "wb").close)
    return folder


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. It would map each step's tensors afresh, page by page."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, 32 << 20)  # the most that it accepts
    libc.mallopt(_TRIM_THRESHOLD, 512 << 20)


def return_large_blocks() -> None:
    """For a sharded job. Kept for later, its buffers of all sizes would leave a heap of holes."""
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 20)


def end() -> NoReturn:
    """Exit at once, so that no `finally` in the script goes on with a half-trained model."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.send_signal(signal.SIGKILL)
    exit_now(0)
