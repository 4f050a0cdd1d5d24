"""The seam for all that differs between ways of training one model on many workers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from torch import Tensor

from surefoot.checkpoints.codec import Spares
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.protocol.messages import Holding
from surefoot.training.comm.group import WorkerGroup
from surefoot.training.comm.rounds import RunRound, Script
from surefoot.training.config import Config
from surefoot.training.gradients.backward import BackwardResult
from surefoot.training.gradients.request import BackwardRequest
from surefoot.training.state.tracked import Tracked
from surefoot.training.state.training_state import TrainingState


@dataclass(eq=False)
class Strategy(ABC):
    """One for each run of a script.

    Workers may communicate only inside the work that they give to `run_round`. That work is run
    again after a failure, so it must change nothing that the script can see.
    """

    config: Config
    state: TrainingState
    group: WorkerGroup
    run_round: RunRound
    script: Script

    def __post_init__(self) -> None:
        self.step_group = self.group  # those who compute a `backward` together

    @abstractmethod
    def backward(self, request: BackwardRequest) -> BackwardResult:
        """Compute this worker's micro-batches, and add what its optimiser needs to `.grad`.

        It lets pass what `Backward.check` raises, and is then called again.
        """

    @abstractmethod
    def replicated_weights(self) -> Iterable[tuple[str, Tensor]]:
        """The weights that every worker holds, and that are checked to be equal on all."""

    @abstractmethod
    def global_model(self) -> AbstractContextManager[object]:
        """Within this, the tracked objects hold the job's one model. All workers enter together."""

    def export_state(self, *, copy: bool, spares: Spares | None = None) -> Snapshot:
        """For a checkpoint or a joiner. Called inside `global_model`, or after `end_loop`."""
        return self.state.capture(copy=copy, spares=spares)

    def load_state(self, snapshot: Snapshot) -> None:
        """Take what `export_state` gave, before `begin_loop`."""
        self.state.restore(snapshot)

    def track(self, tracked: Tracked) -> None:
        """The script has called `run.track`."""

    def release(self) -> None:
        """Code that not every worker runs has ended, and what was kept for it can go."""

    # As the members change. Where each holds the whole state, there is little to do.

    def found(self) -> None:
        """This worker is the job's first, and has loaded whatever it starts from."""

    def export_for_joiners(self) -> Snapshot:
        return self.export_state(copy=False)

    def receive(self, snapshot: Snapshot) -> None:
        """On a joiner, at once. It is loaded only when the script has got that far."""

    def start_moves(self) -> None:
        """On all members, in the round of the change. It may be called again."""

    def commit_moves(self) -> int:
        """Returns how many bytes have moved."""
        return 0

    def holding(self) -> Holding | None:
        return None

    @abstractmethod
    def begin_loop(self) -> None:
        """A loop begins, or this worker joins one. It must not run a round."""

    @abstractmethod
    def before_step(self) -> None: ...

    @abstractmethod
    def end_loop(self) -> None:
        """The loop has ended, perhaps by an exception. So any round here must be tentative."""
