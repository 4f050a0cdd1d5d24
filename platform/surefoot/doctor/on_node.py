"""The job that runs on each node. It prints what it finds, and publishes that as a file."""

import json
import platform
import shutil
import sys
import tempfile
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import surefoot
from surefoot import gpus
from surefoot.doctor.findings import PREFIX, REPORT
from surefoot.doctor.links import Peer, measure_links
from surefoot.training import devices

_SHM = "/dev/shm"


def main() -> None:
    run = surefoot.init()
    report: dict[str, Any] = {
        "versions": {"Python": platform.python_version()}
        | {name: _version(name) for name in ("surefoot", "torch", "ray")},
        "python": sys.executable,
        "driver": gpus.describe_driver() if gpus.present() else None,
        "gpu": None if run.device == devices.CPU else devices.name(run.device),
        "logical": gpus.logical(),
        "shm": _free_shm(),
    }
    peers = [Peer(**it) for it in run.params["nodes"]]
    report["links"] = measure_links(peers, run.params["index"], run.device, run.params["patience"])
    print(PREFIX + json.dumps(report))
    (run.output_dir / REPORT).write_text(json.dumps(report))


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "from source"


def _free_shm() -> int:
    try:
        tempfile.TemporaryFile(dir=_SHM).close()
    except OSError:
        return 0
    return shutil.disk_usage(Path(_SHM)).free
