"""What `os` lacks: a few system calls, and a session's processes."""

import ctypes
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1
_SYS_PIDFD_OPEN = 434  # on every architecture; glibc has a function for it only from 2.36
_AT_FDCWD, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS, _STATX_BYTES = -100, 0x2000, 0x7FF, 256


def memfd_create(name: str) -> int:
    """conda's builds of Python leave out this and the next."""
    return _checked(_LIBC.memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    return _checked(_LIBC.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def refresh_attributes(path: str) -> None:
    """NFS answers `stat` from a cache, for up to a minute. Errors are left for that to raise."""
    result = ctypes.create_string_buffer(_STATX_BYTES)
    _LIBC.statx(_AT_FDCWD, os.fsencode(path), _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS, result)


def own_memory() -> int:
    """This process's resident bytes, but for files, which the kernel can take back."""
    fields = Path("/proc/self/status").read_bytes().split()
    return sum(int(fields[fields.index(name) + 1]) for name in (b"RssAnon:", b"RssShmem:")) << 10


def trim_heap() -> None:
    _LIBC.malloc_trim(0)


def session_members(session: int) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def end_session(session: int) -> None:
    """Ray's processes end themselves, but the next ones must not start before they have."""
    deadline = time.monotonic() + 30
    while (members := session_members(session)) and time.monotonic() < deadline:
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result
