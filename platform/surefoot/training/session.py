"""One run of a script: what `Run`, `Steps` and `Step` share, and the hooks that its host fills."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from surefoot import media
from surefoot.checkpoints.codec import Encoder
from surefoot.training import loop_usage
from surefoot.training.batch_scaling import BatchScaling
from surefoot.training.comm.group import WorkerGroup
from surefoot.training.comm.rounds import Body, Call, RoundMessage
from surefoot.training.config import Config
from surefoot.training.data.batching import Batch, Source
from surefoot.training.data.seeding import derive, reseed, reseeding
from surefoot.training.forward.modules import Modules
from surefoot.training.gradients.request import BackwardRequest
from surefoot.training.gradients.results import read_scalars
from surefoot.training.loop_usage import Instruction
from surefoot.training.once import Once
from surefoot.training.progress import Progress
from surefoot.training.state.journal import Journal, Recorded
from surefoot.training.state.training_state import TrainingState
from surefoot.training.strategies import strategy_for


@dataclass
class OpenLoop:
    line: str
    site: str = ""  # with the calls that led to that line
    iterator: Callable[[], object] = field(init=False)  # a weak reference to the script's
    drawn_at: Instruction = field(init=False)
    close: Callable[[], None] = field(init=False)
    enumerated: bool = False
    trained: bool = False
    modules: dict[str, Modules] = field(default_factory=dict)  # by `step.backward` in the script
    ended_by: Exception | None = None  # to raise if the script draws from it again

    def counters(self) -> list[Any]:
        iterator = self.iterator()
        return loop_usage.enumerations(iterator) if self.enumerated and iterator else []


class Session:
    """`LocalSession` extends this for a lone process, and `WorkerSession` for a worker."""

    def __init__(self, config: Config, group: WorkerGroup, progress: Progress) -> None:
        self.config = config
        self._warnings: set[str] = set()
        self.group = group
        self.progress = progress
        self.state = TrainingState(config.device)
        self.journal = Journal(self.state)
        self.strategy = strategy_for(config)(config, self.state, group, self.run_round, self)
        self.loop: OpenLoop | None = None  # the one whose body is running
        self.left_before = 0  # the step that the last loop was to end at, if the script left it
        self.in_round = False  # and so perhaps inside `loss_fn` or an evaluation function
        self.locks_held = 0  # by `run.cache`, for which another worker may be waiting
        self.deferred_error: Exception | None = None
        self.harmless: set[str] = set()  # variables that `loss_fn` or an evaluation only overwrites
        self.params_readers: set[str] = set()  # the files that have used `run.params`
        self._checked: dict[str, Any] | None = None
        self._enumerated: dict[tuple[str, Instruction], bool] = {}  # of the loops checked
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
        with self.sharing_out():
            return self.group.run_round(call, work)

    def run_in_step(
        self, call: Call, work: Callable[[], RoundMessage[Body]]
    ) -> list[RoundMessage[Body]]:
        if self.strategy.step_group is self.group:
            return self.run_round(call, work)
        with self.sharing_out():
            return [work()]

    @property
    def in_leased_step(self) -> bool:
        """Which no other worker runs."""
        return self.loop is not None and self.config.sync.asynchronous

    @contextmanager
    def sharing_out(self, reseed_own: bool = True) -> Iterator[None]:
        """Around the script's code that not every worker runs."""
        self.in_round = True
        try:
            with reseeding(self.state.variables.generators if reseed_own else ()):
                yield
        finally:
            self.in_round = False
            self.strategy.release()

    def run_once(self, call: Call, once: Once) -> None:
        with self.sharing_out(reseed_own=False):
            self.group.run_round(call, once.compute)

    def check_usage(self, loop: OpenLoop, made_at: Instruction) -> None:
        """For a loop that no plain `for` draws from. Looking is slow, so it is done once."""
        if (key := (loop.site, made_at)) not in self._enumerated:
            loop_usage.refuse_outer_counts(loop.iterator(), made_at, loop.line)
            self._enumerated[key] = bool(loop_usage.enumerations(loop.iterator()))
        loop.enumerated = self._enumerated[key]

    def in_script(self) -> bool:
        """Whether the script's own code runs now, and not its dataset's or `loss_fn`."""
        return self.progress.activity == "script"

    def set_loop(self, loop: OpenLoop | None) -> None:
        self.loop = loop
        self.progress.set_in_step(loop is not None)

    def report_position(self, steps_left: int | None, micro_batches: int | None) -> None:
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
            self.state.encode_tracked(Encoder())
            self._checked = self.state.tracked.objects

    def begin_call(self, call: str, line: str, stream: Source | None = None) -> Recorded | None:
        """A loop begins, or another call between loops. In a replay, returns what was recorded."""
        self.close_loop()
        self.state.position.call += 1
        if call == "steps":
            self.state.variables.begin_loop()
        return None

    def after_replayed_loop(self) -> None:
        self.state.given.end_loop()

    def record(self, entry: Callable[[], bytes]) -> None:
        """A call between loops has ended. `entry` makes its entry for the journal."""

    def cuts_short(self, loop: OpenLoop, ahead: int = 0) -> bool:
        """Whether the loop is to end here, or so many steps ahead, as under `surefoot verify`."""
        return False

    def before_backward(self, request: BackwardRequest) -> None:
        """The script's part of the step has come as far as this."""

    def before_step(self, opening: Call | None) -> None:
        """A step boundary. `opening` describes the loop, before its first step."""

    def after_step(self, batch: Batch, scaling: BatchScaling) -> None:
        """The step's body has ended. May run as a generator closes, so it must not wait."""

    def next_breakpoint(self) -> int | None:
        return None

    def wants_checkpoint_alone(self) -> bool:
        """Between leased steps."""
        return False

    def checkpoint_alone(self) -> None:
        """This worker's state is the job's just now."""

    def end_loop(self, loop: OpenLoop) -> None:
        """The last step's body has ended. Must not wait either."""

    def after_loop(self) -> None:
        """Do what `end_loop` had to put off. Called at the script's next use of the library."""
        error, self.deferred_error = self.deferred_error, None
        if error is not None:
            raise error
        if self.loop is None and self.progress.step is not None:
            self.progress.step = self.state.position.step

    def compare_replicas(self, call: Call) -> None:
        """Between loops, where the script may have changed the weights on some workers only."""

    def event(self, kind: str, text: str) -> None:
        print(text, file=sys.stderr)

    def warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self.event("warning", text)

    @property
    def leading(self) -> bool:
        """At this moment. Unlike `is_leader`, it waits for nobody."""
        return True

    @property
    def alone(self) -> bool:
        """No other worker is at this place in the script."""
        return True

    def is_leader(self, line: str) -> bool:
        return True

    def apart(self) -> bool:
        return False

    def rejoin(self) -> bool:
        return False

    def end_leaders_block(self) -> None:
        """Afterwards every worker has what the leader has written and set since `is_leader`."""

    def restore_files(self) -> None:
        """Undo the script's changes to the job's files since those were last copied."""

    def log_any(self, values: dict[str, Any]) -> None:
        numbers, shown = media.split(values)
        self.log(read_scalars(numbers))
        if shown:
            self.log_media(shown)

    def log(self, values: dict[str, float]) -> None:
        """Metrics of the present step."""

    def log_media(self, values: dict[str, Any]) -> None:
        """Its text, images and histograms."""
