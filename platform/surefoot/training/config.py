"""The settings that the library takes from a job's spec and from the worker that runs it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from surefoot.jobs.methods import Scaling, Shard, Sync
from surefoot.jobs.spec import JobSpec
from surefoot.training import devices


@dataclass(frozen=True)
class Config:
    job_id: str
    device: torch.device
    output_dir: Path
    cache_dir: Path
    params: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    exact: bool = False
    threads: int | None = None
    verifying: bool = False  # shorten epochs and evaluations, and trace the state
    scaling: Scaling | None = None
    sync: Sync = field(default_factory=Sync)
    shard: Shard | None = None
    memory_limit: int | None = None  # bytes on the device

    @staticmethod
    def settings_in(spec: JobSpec) -> dict[str, Any]:
        return {
            "params": dict(spec.params),
            "seed": spec.seed,
            "exact": spec.exact,
            "threads": spec.resources.threads,
            "scaling": spec.scaling,
            "sync": spec.sync,
            "shard": spec.shard,
            "memory_limit": spec.memory_limit,
        }

    def configure_torch(self) -> None:
        if self.threads is not None:
            torch.set_num_threads(self.threads)
        devices.select(self.device)
        if self.memory_limit is not None:
            devices.limit_memory(self.device, self.memory_limit)
        self.enforce_determinism()

    def enforce_determinism(self) -> None:
        """Again before each loop and evaluation, as many scripts turn on `cudnn.benchmark`."""
        if self.exact:
            devices.make_deterministic(self.device)
