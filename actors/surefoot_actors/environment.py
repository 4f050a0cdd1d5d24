"""The Ray runtime environment of a job's workers."""

import asyncio
import shlex
import sys
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from surefoot.jobs.reports import Launch
from surefoot.workers import packages, process
from surefoot.workers.capture import masker
from surefoot_actors import nursery

# Read as torch and its libraries load, which for a forked worker was before it had a job.
_READ_ON_IMPORT = (
    *("TORCH", "PYTORCH", "ATEN", "TRITON", "NPY", "PYTHON"),
    *("OMP", "GOMP", "KMP", "MKL", "OPENBLAS", "DNNL", "ONEDNN"),
)
# Read as the process starts.
_READ_ON_START = ("PYTHON", "LD_", "MALLOC_", "GLIBC_")


def worker_environment(launch: Launch, python: Path | None = None) -> dict[str, Any]:
    """`python` has the packages under `pip`, if there are any."""
    spec = launch.spec
    early = {name: value for name, value in spec.env.items() if name.startswith(_READ_ON_START)}
    environment: dict[str, Any] = {"env_vars": process.FIXED_HASHING | launch.worker_env | early}
    if python is not None:
        environment["py_executable"] = shlex.quote(str(python))
        environment["env_vars"]["PATH"] = f"{python.parent}:${{PATH}}"  # which Ray fills in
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


class Environments:
    """Installs a job's packages once on each node, however many workers start there."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._installs: dict[str, asyncio.Future[Path | packages.NotInstalled]] = {}

    async def on(self, node: str) -> dict[str, Any]:
        """Raises `NotInstalled`, or a Ray error. The next call then tries again."""
        if not self._launch.spec.pip:
            return worker_environment(self._launch)
        if node not in self._installs:
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            task = _install.options(scheduling_strategy=there).remote(self._launch)
            self._installs[node] = asyncio.ensure_future(task)
        try:
            python = await asyncio.shield(self._installs[node])
            if isinstance(python, packages.NotInstalled):
                raise python
        except Exception:
            self._installs.pop(node, None)
            raise
        return worker_environment(self._launch, python)


@ray.remote(num_cpus=0, max_calls=1, max_retries=0)
def _install(launch: Launch) -> Path | packages.NotInstalled:
    """Returns the error, since Ray would wrap a raised one in its own traceback."""
    scratch = process.isolate()  # so pip ends with this process, which ends with the supervisor
    root = Path(launch.cache_dir).expanduser().resolve() / "pip"
    env = {"TMPDIR": str(scratch), **launch.spec.env, **launch.secrets}
    try:
        return packages.install(root, launch.spec.pip, env)
    except (packages.NotInstalled, OSError) as error:
        return packages.NotInstalled(masker(launch.secrets.values())(str(error)))
