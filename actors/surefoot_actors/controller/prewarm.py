"""Imports done ahead of the next job on embedded Ray, where they would be most of its wait."""

import importlib

import ray

from surefoot.jobs.spec import JobSpec, Resources
from surefoot.protocol.reports import Launch
from surefoot_actors.environment import worker_environment


@ray.remote(num_cpus=0)
def _load(module: str) -> None:
    importlib.import_module(module)


def warm_workers(cpus: float) -> None:
    """Start the process that workers of this size are forked from. It lasts as long as Ray."""
    spec = JobSpec(entrypoint="none.py", resources=Resources(cpu=cpus))
    environment = worker_environment(Launch("", 0, spec, "", ""))
    _load.options(runtime_env=environment).remote("torch")


def warm_supervisor() -> None:
    """Ray keeps the process idle while CPUs are free, and gives it to the next actor."""
    _load.remote("surefoot_actors.supervisor")
