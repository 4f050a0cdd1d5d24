"""One run of a script. This class serves a lone process; a worker's session extends it."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from surefoot.jobs.methods import Scaling, Sync
from surefoot.jobs.spec import JobSpec
from surefoot.training import devices
from surefoot.training.batch_scaling import BatchScaling
from surefoot.training.comm.group import Call, RoundMessage, WorkerGroup
from surefoot.training.data.batching import Batch, Source
from surefoot.training.data.seeding import derive, reseed
from surefoot.training.gradients.assumptions import Assumptions
from surefoot.training.gradients.reducers import ExactReducer, OverlappedReducer, Reducer
from surefoot.training.state.journal import Journal
from surefoot.training.state.training_state import TrainingState
from surefoot.training.strategies.periodic import PeriodicReplicas, Replicas


@dataclass(frozen=True)
class Setup:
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

    @staticmethod
    def settings_in(spec: JobSpec) -> dict[str, Any]:
        return {
            "params": dict(spec.params),
            "seed": spec.seed,
            "exact": spec.exact,
            "threads": spec.resources.threads,
            "scaling": spec.scaling,
            "sync": spec.sync,
        }

    def configure_torch(self) -> None:
        if self.threads is not None:
            torch.set_num_threads(self.threads)
        devices.select(self.device)
        self.insist_on_exact()

    def insist_on_exact(self) -> None:
        """Again before each loop and evaluation, as many scripts turn on `cudnn.benchmark`."""
        if self.exact:
            devices.make_deterministic(self.device)


class Session:
    def __init__(self, setup: Setup, group: WorkerGroup) -> None:
        self.setup = setup
        self.group = group
        self.progress = group.progress
        self.state = TrainingState(setup.device)
        self.journal = Journal(self.state)
        self.assumptions = Assumptions()
        self.replicas = (
            PeriodicReplicas(self.state, group, setup.sync, self.run_round)
            if setup.sync.periodic
            else Replicas(self.state, group)
        )
        self.loop: Generator[Any, None, None] | None = None  # the one whose body is running
        self.busy = False  # inside `loss_fn` or an evaluation function
        self.postponed: Exception | None = None
        self._checked: dict[str, Any] | None = None
        self._reducers: dict[tuple[int, ...], Reducer] = {}

    def reseed(self, *where: object) -> None:
        """Put every worker's generators in the same state, whatever each has drawn so far."""
        reseed(derive(self.setup.seed, *where, self.state.position.step))

    def reducer(self) -> Reducer:
        """For the parameters that are trainable now. A few are kept, as a GAN alternates."""
        tracked = self.state.tracked
        trainable = {name: p for name, p in tracked.parameters.items() if p.requires_grad}
        key = tuple(map(id, trainable.values()))
        if key not in self._reducers:
            if len(self._reducers) == 3:
                self._reducers.pop(next(iter(self._reducers))).close()
            kind = ExactReducer if self.setup.exact else OverlappedReducer
            self._reducers[key] = kind(trainable, tracked.sparse, self.replicas.gradient_group)
        return self._reducers[key]

    def drop_reducers(self) -> None:
        while self._reducers:
            self._reducers.popitem()[1].close()

    def run_round(
        self, call: Call, work: Callable[[], RoundMessage] = RoundMessage
    ) -> list[RoundMessage]:
        self.busy = True
        try:
            return self.group.run_round(call, work)
        finally:
            self.busy = False

    def settle(self) -> None:
        """Finish what the script has left open, before its next numbered call."""
        if self.loop is not None:
            self.loop.close()
        self.after_loop()

    def check_state(self) -> None:
        """Refuse what cannot be saved now, and not hours later at the first checkpoint."""
        if self._checked != self.state.tracked.objects:
            self.state.capture(copy=False)
            self._checked = self.state.tracked.objects

    def enter(self, call: str, line: str, stream: Source | None = None) -> bytes | None:
        """Number a call. Returns its journal entry if it is finished and only being replayed."""
        self.settle()
        self.state.position.call += 1
        return None

    def record(self, entry: bytes) -> None:
        """The call in progress has this result."""

    def before_step(self, opening: Call | None) -> None:
        """A step boundary. `opening` describes the loop, before its first step."""

    def after_step(self, batch: Batch, scaling: BatchScaling) -> None:
        """The step's body has ended. May run as a generator closes, so it must not wait."""

    def end_loop(self, line: str) -> None:
        """The last step's body has ended. Must not wait either."""

    def after_loop(self) -> None:
        """Do what `end_loop` had to put off."""
        error, self.postponed = self.postponed, None
        if error is not None:
            raise error
        if self.loop is None and self.progress.step is not None:
            self.progress.step = self.state.position.step

    def is_leader(self, line: str) -> bool:
        return True

    def log(self, values: dict[str, float]) -> None:
        """Metrics of the present step."""
