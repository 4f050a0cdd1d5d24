"""A training run that goes on until it is closed, and is watched through its log of steps."""

import json
import shutil
import signal
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple, Self

import psutil

_POLL, _PATIENCE = 0.05, 180.0


def signal_all(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class RunFailed(Exception):
    """The message ends with the run's own output."""


@dataclass(frozen=True)
class Plan:
    model: str
    workers: int  # at the start
    most_workers: int
    micro_batches: int
    cuda: bool
    checkpoint_every: int = 0  # steps
    kill_from: int = 0  # the first step after which a worker may be killed
    exact: bool = False
    one_batch: bool = False  # for each worker, in place of micro-batches
    # For DDP.
    communicate: bool = True
    least_memory: bool = False
    only_copy: bool = False  # in place of a checkpoint


class Step(NamedTuple):
    """One worker's account of one step. Times are `time.monotonic`, which all processes share."""

    pid: int
    index: int
    began: float
    ended: float
    loss: float
    part: float  # of the whole batch, that the step covered
    peak_bytes: int
    killed: bool  # the worker was, at `ended`


class Run(ABC):
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.steps: list[Step] = []
        self.folder = Path(tempfile.mkdtemp(prefix="sf-", dir="/tmp"))  # short, for Ray's sockets
        (self.folder / "plan.json").write_text(json.dumps(asdict(plan)))
        self._log, self._unfinished = (self.folder / "steps").open("a+"), ""

    def __enter__(self) -> Self:
        try:
            (self.folder / "submitted").write_text(str(time.monotonic()))
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._log.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def submitted(self) -> float:
        return float((self.folder / "submitted").read_text())

    def kill_one(self) -> None:
        """The next worker to finish a step is sent SIGKILL."""
        (self.folder / "kill").touch()

    def freeze(self) -> None:
        signal_all(self.processes(), signal.SIGSTOP)

    def thaw(self) -> None:
        signal_all(self.processes(), signal.SIGCONT)

    def until(self, condition: Callable[[], object]) -> None:
        """Fails once no step has come for a long time."""
        heard = time.monotonic()
        while not condition():
            time.sleep(_POLL)
            *lines, self._unfinished = (self._unfinished + self._log.read()).split("\n")
            if lines:
                self.steps += (Step(*json.loads(line)) for line in lines)
                heard = time.monotonic()
            elif (quiet := time.monotonic() - heard) > _PATIENCE or (quiet > 3 and self.ended()):
                raise RunFailed(f"No step came for {quiet:.0f} s.\n{self.output()[-3000:]}")
            self.tend()

    def reach(self, index: int) -> None:
        self.until(lambda: self.steps and self.steps[-1].index >= index)

    def go_on_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.until(lambda: self.steps[-1].ended >= end)

    def wait_until(self, moment: float) -> None:
        self.until(lambda: time.monotonic() >= moment + _POLL)

    def tend(self) -> None:  # noqa: B027
        """Called often, for what a system leaves to whoever launches it."""

    def resize(self, workers: int) -> None:
        raise NotImplementedError(f"{type(self).__name__} resizes only by starting again")

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...

    @abstractmethod
    def processes(self) -> list[psutil.Process]:
        """The workers, and whatever serves them."""

    @abstractmethod
    def ended(self) -> bool: ...

    @abstractmethod
    def output(self) -> str: ...
