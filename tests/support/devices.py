"""Where the tests' jobs train, by pytest's `--device`."""

import fcntl
import os
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

from surefoot import gpus
from surefoot.local_runner.runner import LocalAttempt

chosen = "cpu"


def attempt(device):
    """A `Job`'s `begin`."""
    if device == "cuda":
        return partial(LocalAttempt, prepare=partial(_take_a_gpu, cuda_devices()))
    return partial(LocalAttempt, prepare=_install_fake if device == "fake" else None)


@cache
def cuda_devices():
    """As CUDA_VISIBLE_DEVICES names them. Another process asks, so that this one may fork."""
    code = "import torch; print(torch.cuda.device_count())"
    count = int(subprocess.check_output([sys.executable, "-c", code]))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (visible.split(",") if visible else [str(number) for number in range(count)])[:count]


def _install_fake():
    from tests.support import fake_gpu

    fake_gpu.install()


def _take_a_gpu(names):
    """One of its own, for as long as this process lives. If none is free, it shares the first."""
    os.environ["CUDA_VISIBLE_DEVICES"] = names[0]
    for name in names:
        lock = os.open(Path(tempfile.gettempdir(), f"surefoot-gpu-{name}"), os.O_CREAT)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
        else:
            os.environ["CUDA_VISIBLE_DEVICES"] = name
            del os.environ["NCCL_HOSTID"]
            return


def ray_node_env():
    """For a node of two GPUs, which may be one and the same."""
    if chosen == "cpu":
        return {gpus.LOGICAL: "1"}
    names = ",".join((cuda_devices() * 2)[:2] if chosen == "cuda" else "00")
    path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "CUDA_VISIBLE_DEVICES": names,
        "TEST_GPUS": names,
        "TEST_DEVICE": chosen,
        "RAY_preload_python_modules": "tests.support.in_ray_worker",
        "PYTHONPATH": os.pathsep.join(path),
    }
