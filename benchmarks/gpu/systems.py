"""Runs train.py under each system, with a worker on each of the given GPUs."""

import os
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from surefoot.checkpoints import catalog
from surefoot.interfaces import socket_settings
from surefoot.jobs.spec import JobSpec
from surefoot.local_runner.runner import LocalAttempt, LocalRunner
from surefoot.protocol.reports import Launch
from surefoot.storage import Storage

HERE = Path(__file__).parent


def run_ddp(model: str, gpus: Sequence[str], folder: Path) -> None:
    """A GPU named "" is a CPU."""
    command = [sys.executable, HERE / "train.py", "ddp", model, str(len(gpus)), folder]
    common = {**socket_settings("127.0.0.1"), **os.environ, "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(command, env=common | {"RANK": str(rank), "CUDA_VISIBLE_DEVICES": gpu})
        for rank, gpu in enumerate(gpus)
    ]
    try:
        if any(rank.wait() for rank in ranks):
            raise SystemExit("DDP failed.")
    finally:
        for rank in ranks:
            rank.kill()


def run_surefoot(model: str, gpus: Sequence[str], folder: Path, exact: bool = False) -> None:
    job = Storage(str(folder)).job("job")
    with job.create(catalog.CODE) as file, zipfile.ZipFile(file, "w") as code:
        for name in ("train.py", "models.py"):
            code.write(HERE / name, name)
    spec = JobSpec.model_validate(
        {
            "entrypoint": f"train.py surefoot {model} {len(gpus)} {folder}",
            "workers": len(gpus),
            "resources": {"cpu": 1, "gpu": int(any(gpus))},
            "exact": exact,
        }
    )
    launch = Launch("job", 1, spec, str(folder), str(folder / "cache"), {}, {})
    begin = partial(LocalAttempt, prepare=partial(_take_a_gpu, gpus, folder))
    with LocalRunner(launch, len(gpus), begin) as runner:
        if (report := runner.finish()).phase != "succeeded":
            raise SystemExit(f"Surefoot failed: {report.error or report.reason}")


def _take_a_gpu(gpus: Sequence[str], folder: Path) -> None:
    del os.environ["NCCL_HOSTID"]  # each has its own, so NCCL may go from one to the other directly
    for number, gpu in enumerate(gpus):
        try:
            (folder / f"gpu{number}").touch(exist_ok=False)
        except FileExistsError:
            continue
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        return
