"""A script that runs by itself, with no server: one process and a progress bar."""

import sys
import time
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    TextColumn,
    TimeRemainingColumn,
)
from rich.progress import Progress as Bar

from surefoot.training import devices
from surefoot.training.batch_scaling import BatchScaling
from surefoot.training.comm.group import WorkerGroup
from surefoot.training.comm.rounds import Call
from surefoot.training.config import Config
from surefoot.training.data.batching import Batch
from surefoot.training.progress import Progress
from surefoot.training.session import OpenLoop, Session

_LINE_EVERY = 5.0  # seconds between lines, where there is no terminal to draw a bar on


def local_config(*, gpus: int | None = None, **settings: Any) -> Config:
    defaults: dict[str, Any] = {
        "job_id": "local",
        "device": devices.local_device(gpus),
        "output_dir": Path("outputs").resolve(),
        "cache_dir": Path.home() / ".cache" / "surefoot",
    }
    return Config(**(defaults | settings))


class LocalSession(Session):
    def __init__(self, config: Config) -> None:
        progress = Progress()
        super().__init__(config, WorkerGroup(progress), progress)
        self._latest: dict[str, float] = {}
        self._bar: Bar | None = None
        self._printed = time.monotonic()

    def before_step(self, opening: Call | None) -> None:
        if opening is not None and sys.stderr.isatty():
            self._bar = Bar(
                TextColumn("step"),
                MofNCompleteColumn(),
                BarColumn(),
                TimeRemainingColumn(),
                TextColumn("{task.description}", markup=False),
                console=Console(stderr=True),
                redirect_stdout=sys.stdout.isatty(),
            )
            self._bar.add_task(
                "", total=self.progress.total_steps, completed=self.state.position.step
            )
            self._bar.start()

    def after_step(self, batch: Batch, scaling: BatchScaling) -> None:
        if self._bar is not None:
            self._bar.update(
                self._bar.task_ids[0],
                completed=self.state.position.step,
                total=self.progress.total_steps,
                description=self._metrics(),
            )
        elif time.monotonic() - self._printed > _LINE_EVERY:
            self._print()

    def end_loop(self, loop: OpenLoop) -> None:
        if self._bar is None:
            self._print()
        else:
            self._bar.stop()
            self._bar = None

    def log(self, values: dict[str, float]) -> None:
        self._latest |= values
        if self.loop is None:
            self._print()

    def _metrics(self) -> str:
        return "  ".join(f"{name} {value:.4g}" for name, value in self._latest.items())

    def _print(self) -> None:
        self._printed = time.monotonic()
        total = "" if self.progress.total_steps is None else f"/{self.progress.total_steps}"
        print(f"step {self.state.position.step}{total}  {self._metrics()}", file=sys.stderr)
