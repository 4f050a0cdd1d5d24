"""The Ray runtime environment of a job's workers."""

import asyncio
import json
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from surefoot.checkpoints import catalog
from surefoot.protocol.reports import Launch
from surefoot.storage import NotShared, Storage
from surefoot.workers import packages, process
from surefoot.workers.code import Code
from surefoot.workers.requirements import NotInstalled
from surefoot_actors import forkserver

# Prefixes of variables that are read when torch is imported. A forked worker has imported it
# already, so a job that sets one of them gets a fresh process.
_READ_ON_IMPORT = (
    *("TORCH", "PYTORCH", "ATEN", "TRITON", "NPY", "PYTHON"),
    *("OMP", "GOMP", "KMP", "MKL", "OPENBLAS", "DNNL", "ONEDNN"),
)
# Prefixes of variables that are read when the process starts.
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
        spec.kind != "torchrun"
        and not early
        and not any(name.startswith(_READ_ON_IMPORT) for name in spec.env)
    ):
        # Nodes of one cluster run one image, so these paths hold on each.
        command = [sys.executable, "-P", forkserver.__file__, str(spec.resources.threads)]
        environment["py_executable"] = shlex.join(command)
    return environment


class Environments:
    """Installs a job's packages once on each node, however many workers start there.

    The first node to finish pins their versions, for this attempt and all later ones.
    """

    def __init__(self, launch: Launch, settled: Callable[[packages.Versions], None]) -> None:
        self._launch = launch
        self._report_versions: Callable[[packages.Versions], None] | None = settled
        self._first = asyncio.Lock()
        self._installs: dict[str, asyncio.Future[packages.Installed]] = {}

    async def on(self, node: str) -> dict[str, Any]:
        """Raises `NotInstalled`, or a Ray error. The next call then tries again."""
        if not self._launch.spec.pip:
            return worker_environment(self._launch)
        if node not in self._installs:
            self._installs[node] = asyncio.ensure_future(self._install_in_turn(node))
        try:
            installed = await asyncio.shield(self._installs[node])
        except Exception:
            self._installs.pop(node, None)
            raise
        return worker_environment(self._launch, installed.python)

    async def _install_in_turn(self, node: str) -> packages.Installed:
        async with self._first:
            if self._report_versions is not None:
                installed = await self._install_on(node)
                self._report_versions(installed.versions)
                self._report_versions = None
                return installed
        return await self._install_on(node)

    async def _install_on(self, node: str) -> packages.Installed:
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        result = await _install.options(scheduling_strategy=there).remote(self._launch)
        if isinstance(result, NotInstalled):
            raise result
        return result


@ray.remote(num_cpus=0, max_calls=1, max_retries=0)
def _install(launch: Launch) -> packages.Installed | NotInstalled:
    """Returns the error, since Ray would wrap a raised one in its own traceback."""
    scratch = process.isolate()  # so pip ends with this process, which ends with the supervisor
    root = Path(launch.cache_dir).expanduser().resolve() / "pip"
    env = {"TMPDIR": str(scratch), **launch.spec.env, **launch.secrets}
    job, mask = Storage(launch.storage_url).job(launch.job_id), launch.masker()
    try:
        code = Code.fetch(launch)
        versions = json.loads(job.read(catalog.PACKAGES)) if job.exists(catalog.PACKAGES) else None
        installed = packages.install(root, launch.spec.pip, env, code, versions)
        if versions is None:
            job.write(catalog.PACKAGES, json.dumps(installed.versions).encode())
        return installed
    except NotInstalled as error:
        return NotInstalled(mask(error.cause), mask(error.output))
    except (OSError, NotShared) as error:
        return NotInstalled(mask(str(error)))
