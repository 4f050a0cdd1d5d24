"""The Ray runtime environment of a job's workers."""

import shlex
import sys
from typing import Any

from surefoot.jobs.reports import Launch
from surefoot.workers.process import FIXED_HASHING
from surefoot_actors import nursery

_PIP_SECONDS = 3600
# Read as torch and its libraries load, which for a forked worker was before it had a job.
_READ_ON_IMPORT = (
    *("TORCH", "PYTORCH", "ATEN", "TRITON", "NPY", "PYTHON"),
    *("OMP", "GOMP", "KMP", "MKL", "OPENBLAS", "DNNL", "ONEDNN"),
)
# Read as the process starts.
_READ_ON_START = ("PYTHON", "LD_", "MALLOC_", "GLIBC_")


def worker_environment(launch: Launch) -> dict[str, Any]:
    spec = launch.spec
    early = {name: value for name, value in spec.env.items() if name.startswith(_READ_ON_START)}
    environment: dict[str, Any] = {"env_vars": FIXED_HASHING | launch.worker_env | early}
    if spec.pip:
        environment["pip"] = list(spec.pip)
        environment["config"] = {"setup_timeout_seconds": _PIP_SECONDS}
    elif (
        sys.platform == "linux"
        and spec.kind == "surefoot"
        and not early
        and not any(name.startswith(_READ_ON_IMPORT) for name in spec.env)
    ):
        # Nodes of one cluster run one image, so these paths hold on each.
        command = [sys.executable, "-P", nursery.__file__, str(spec.resources.threads)]
        environment["py_executable"] = shlex.join(command)
    return environment
