"""Python runs this as a rank starts, since its worker puts this folder on the PYTHONPATH.

It lets the worker read the rank's stacks, and ask it for a profile. It imports little, and leaves
the path as the script would have had it.
"""

import ctypes
import importlib.util
import os
import signal
import sys
from importlib.machinery import PathFinder

_PR_SET_PTRACER = 0x59616D61


def _allow_tracing() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, int(os.environ["SUREFOOT_WORKER_PID"]), 0, 0, 0)


def _profile(*_: object) -> None:
    from surefoot.workers.torchrun import rank_profile

    rank_profile.begin()


def _run_next_sitecustomize() -> None:
    if (spec := PathFinder.find_spec(__name__)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _here, _, _rest = os.environ["PYTHONPATH"].partition(os.pathsep)
    sys.path.remove(_here)
    os.environ["PYTHONPATH"] = _rest
    if not _rest:
        del os.environ["PYTHONPATH"]
    _allow_tracing()
    os.register_at_fork(after_in_child=_allow_tracing)
    signal.signal(signal.SIGURG, _profile)
    signal.siginterrupt(signal.SIGURG, False)
    _run_next_sitecustomize()
