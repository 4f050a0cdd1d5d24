"""One run of a script: what `Run`, `Steps` and `Step` share, and the hooks that its host fills."""

from collections import Counter
from collections.abc import Callable, Generator
from typing import Any

from surefoot.training.batch_scaling import BatchScaling
from surefoot.training.comm.group import WorkerGroup
from surefoot.training.comm.rounds import Body, Call, RoundMessage
from surefoot.training.config import Config
from surefoot.training.data.batching import Batch, Source
from surefoot.training.data.seeding import derive, reseed
from surefoot.training.progress import Progress
from surefoot.training.state.journal import Journal
from surefoot.training.state.training_state import TrainingState
from surefoot.training.strategies import strategy_for


class Session:
    """`LocalSession` extends this for a lone process, and `WorkerSession` for a worker."""

    def __init__(self, config: Config, group: WorkerGroup, progress: Progress) -> None:
        self.config = config
        self.group = group
        self.progress = progress
        self.state = TrainingState(config.device)
        self.journal = Journal(self.state)
        self.strategy = strategy_for(config)(config, self.state, group, self.run_round)
        self.loop: Generator[Any, None, None] | None = None  # the one whose body is running
        self.in_round = False  # and so perhaps inside `loss_fn` or an evaluation function
        self.locks_held = 0  # by `run.cache`, for which another worker may be waiting
        self.deferred_error: Exception | None = None
        self._checked: dict[str, Any] | None = None
        self._repeats = 0, Counter[object]()  # a step, and what has happened in it

    def reseed(self, *where: object) -> None:
        """Put every worker's generators in the same state, whatever each has drawn so far."""
        reseed(derive(self.config.seed, *where, self.state.position.step))

    def repeat(self, *what: object) -> tuple[int, ...]:
        """Counts it, and returns what to add to its seed: nothing the first time in a step."""
        if self._repeats[0] != self.state.position.step:
            self._repeats = self.state.position.step, Counter()
        earlier = self._repeats[1][what]
        self._repeats[1][what] += 1
        return (earlier,) if earlier else ()

    def run_round(
        self, call: Call, work: Callable[[], RoundMessage[Body]]
    ) -> list[RoundMessage[Body]]:
        self.in_round = True
        try:
            return self.group.run_round(call, work)
        finally:
            self.in_round = False

    def in_script(self) -> bool:
        """Whether the script's own code runs now, and not its dataset's or `loss_fn`."""
        return self.progress.activity == "script"

    def set_loop(self, loop: Generator[Any, None, None] | None) -> None:
        self.loop = loop
        self.progress.set_in_step(loop is not None)

    def report_position(self, steps_left: int | None, micro_batches: int) -> None:
        progress, step = self.progress, self.state.position.step
        progress.step, progress.micro_batches = step, micro_batches
        progress.total_steps = None if steps_left is None else step + max(steps_left, 0)

    def close_loop(self) -> None:
        """End a loop that the script has left open, and do what was put off at its end."""
        if self.loop is not None:
            self.loop.close()
        self.after_loop()

    def check_state(self) -> None:
        """Refuse what cannot be saved now, and not hours later at the first checkpoint."""
        if self._checked != self.state.tracked.objects:
            self.state.capture(copy=False)
            self._checked = self.state.tracked.objects

    def begin_call(self, call: str, line: str, stream: Source | None = None) -> bytes | None:
        """A loop begins, or an evaluation between loops. In a replay, returns its journal entry."""
        self.close_loop()
        self.state.position.call += 1
        return None

    def record(self, entry: bytes) -> None:
        """The call in progress has ended, with this journal entry."""

    def before_step(self, opening: Call | None) -> None:
        """A step boundary. `opening` describes the loop, before its first step."""

    def after_step(self, batch: Batch, scaling: BatchScaling) -> None:
        """The step's body has ended. May run as a generator closes, so it must not wait."""

    def end_loop(self, line: str) -> None:
        """The last step's body has ended. Must not wait either."""

    def after_loop(self) -> None:
        """Do what `end_loop` had to put off. Called at the script's next use of the library."""
        error, self.deferred_error = self.deferred_error, None
        if error is not None:
            raise error
        if self.loop is None and self.progress.step is not None:
            self.progress.step = self.state.position.step

    def is_leader(self, line: str) -> bool:
        return True

    def log(self, values: dict[str, float]) -> None:
        """Metrics of the present step."""
