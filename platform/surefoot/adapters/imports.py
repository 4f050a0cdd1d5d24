"""Adapts each framework as the script imports it, since it may first set variables for it."""

import io
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from surefoot.adapters.job import Job
from surefoot.adapters.lightning import patch as lightning
from surefoot.adapters.transformers import patch as transformers
from surefoot.jobs.spec import JobSpec
from surefoot.training.errors import TrainingError
from surefoot.training.session import Session

_PATCHES: dict[str, Callable[[Any, Job], None]] = {
    "transformers.training_args": transformers.adapt_arguments,
    "transformers.trainer": transformers.adapt_trainer,
    "lightning.pytorch": lightning.adapt,
    "pytorch_lightning": lightning.adapt,
}


@contextmanager
def adapting(session: Session, spec: JobSpec) -> Iterator[None]:
    """Around the script. It does nothing for another kind of job."""
    if spec.kind != "trainer":
        yield
        return
    job = Job(session, spec.trainer.devices if spec.trainer else None)
    session.config.output_dir.mkdir(parents=True, exist_ok=True)
    sys.meta_path.insert(0, _Finder(job))
    for name in _PATCHES.keys() & sys.modules.keys():
        _PATCHES[name](sys.modules[name], job)
    sys.stdout = _LeadersOutput(sys.stdout, session)
    yield
    job.end_block()
    if not job.has_trainer:
        raise TrainingError(
            "The script made no transformers.Trainer and no Lightning Trainer, which kind: trainer "
            "is for. Use kind: torchrun, or port its loop to the library."
        )


class _Finder:
    def __init__(self, job: Job) -> None:
        self._job = job

    def find_spec(
        self, name: str, path: Sequence[str] | None, _target: ModuleType | None = None, /
    ) -> ModuleSpec | None:
        if name not in _PATCHES:
            return None
        others = (it for it in sys.meta_path if it is not self)
        found = next(filter(None, (it.find_spec(name, path) for it in others)), None)
        if found is not None and found.loader is not None:
            load = found.loader.exec_module

            def load_and_adapt(module: ModuleType) -> None:
                load(module)
                _PATCHES[name](module, self._job)

            vars(found.loader)["exec_module"] = load_and_adapt
        return found


class _LeadersOutput(io.TextIOWrapper):
    """The script was written for one process, so what all workers print is shown once."""

    def __init__(self, stream: Any, session: Session) -> None:
        super().__init__(stream.buffer, stream.encoding, stream.errors, line_buffering=True)
        self._session, self._replaced = session, stream  # which would close the buffer if freed

    def write(self, text: str) -> int:
        session = self._session
        shown = session.leading or session.in_round or not session.in_script()
        return super().write(text) if shown else len(text)
