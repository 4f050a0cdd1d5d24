"""A trace of a few steps by torch's profiler, taken at a user's request."""

import tempfile
from pathlib import Path
from shutil import move
from typing import Any

from surefoot import torch_private

FOLDER = "profiles"


def path_of(request: int, worker: str) -> str:
    """Among the job's artifacts. Perfetto and chrome://tracing open it."""
    return f"{FOLDER}/{request}/{worker}.json.gz"


class Profile:
    """To be used on the script's thread. Raises `RuntimeError` if a profiler is running."""

    def __init__(self, steps: int, target: Path) -> None:
        from torch.profiler import profile

        if torch_private.is_profiling():
            raise RuntimeError("the script's own profiler is running")
        self.steps, self._left, self._target = 0, steps, target
        self._profiler: Any = profile(record_shapes=True)
        self._profiler.start()

    def step(self) -> bool:
        """One has ended. True if that was the last."""
        self.steps += 1
        return self.steps >= self._left

    def save(self) -> None:
        self._profiler.stop()
        self._target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:  # or half of it could be published
            self._profiler.export_chrome_trace(whole := f"{folder}/{self._target.name}")
            move(whole, self._target)
