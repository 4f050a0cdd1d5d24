"""What `surefoot.init()` returns: a script's view of its job."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from surefoot.checkpoints.codec import unpack
from surefoot.training.cache import cache_folder
from surefoot.training.comm.rounds import Call, caller
from surefoot.training.data.batching import Batching
from surefoot.training.data.datasets import Datasets
from surefoot.training.data.seeding import derive, reseed
from surefoot.training.errors import TrainingError
from surefoot.training.evaluation import Evaluation
from surefoot.training.gradients.results import read_scalars
from surefoot.training.leadership import StillLeader, may_be_kept
from surefoot.training.local import LocalSession, local_config
from surefoot.training.loop import Steps
from surefoot.training.once import Once, receive
from surefoot.training.session import Session
from surefoot.training.variables.kinds import Public

_VERIFY_EVALUATION_STEPS = 4

Collate = Callable[[list[Any]], Any]
Result = TypeVar("Result")

# Set by whatever runs the script on the user's behalf, since `init` takes no arguments.
_hosted: Session | None = None


@contextmanager
def hosting(session: Session) -> Iterator[None]:
    """Make `init` use this `Session`, and seed what the script draws before that call."""
    global _hosted
    _hosted = session
    reseed(derive(session.config.seed, "before init"))
    try:
        yield
    finally:
        _hosted = None


def init() -> "Run":
    """Seed torch, numpy and `random`, and return the run. Call it before building the model."""
    session = _hosted or LocalSession(local_config())
    session.config.configure_torch()
    reseed(session.config.seed)
    return Run(session)


class Run(Public):
    """Attributes:
    id: The job's id, or "local".
    params: The spec's `params`.
    device: Where the model belongs, and where batches arrive.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self.id: str = session.config.job_id
        self.params: dict[str, Any] = session.config.params
        self.device: torch.device = session.config.device

    @property
    def state(self) -> dict[Any, Any]:
        """The script's own values, which are saved and restored with the tracked objects."""
        return self._session.state.values

    @property
    def is_leader(self) -> bool:
        """True on one worker. The others wait here until its next call, to stand in if it dies."""
        if self._session.loop is None and may_be_kept(sys._getframe(1)):
            return cast(bool, StillLeader(self._session.is_leader))
        return self._session.is_leader(caller())

    @property
    def output_dir(self) -> Path:
        """What the leader writes here is kept with the job, and can be downloaded."""
        self._session.after_loop()
        self._session.config.output_dir.mkdir(parents=True, exist_ok=True)
        return self._session.config.output_dir

    def track(self, **objects: Any) -> None:
        """Name the objects that make up the state: anything with a `state_dict`."""
        session = self._session
        if session.loop is not None:
            raise TrainingError("Call run.track before a loop or between two, not inside one.")
        session.state.tracked = session.state.tracked.plus(objects)

    def steps(
        self,
        dataset: Any,
        *,
        batch_size: int | Mapping[str, int],
        micro_batch_size: int | Mapping[str, int],
        weights: Mapping[str, float] | None = None,
        epochs: int | None = None,
        max_steps: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        contiguous: bool = False,
        collate_fn: Collate | Mapping[str, Collate | None] | None = None,
        loader_workers: int = 0,
    ) -> Steps:
        """A loop over global batches, until `epochs` or `max_steps` is reached, or `break`.

        With a dict of datasets, a step has a batch of each; or with `weights`, one drawn from all.
        """
        datasets = Datasets(
            dataset,
            weights,
            batch_size=batch_size,
            micro_batch_size=micro_batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            contiguous=contiguous,
            collate_fn=collate_fn,
            loader_workers=loader_workers,
        )
        return Steps(self._session, datasets, epochs, max_steps, caller())

    def evaluate(
        self,
        dataset: Any,
        fn: Callable[..., Any],
        *,
        micro_batch_size: int,
        batch_size: int | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
        contiguous: bool = False,
        carry: bool = False,
        collate_fn: Collate | None = None,
        loader_workers: int = 0,
    ) -> dict[str, float]:
        """The weighted means of what `fn(batch)` returns over one pass, the same on every worker.

        `batch_size` matters with `contiguous`, where it is the number of rows read side by side.
        """
        session, line = self._session, caller()
        if session.in_round:
            raise TrainingError("run.evaluate cannot be called from loss_fn or an evaluation.")
        batching = Batching(
            dataset,
            micro_batch_size if batch_size is None else batch_size,
            micro_batch_size,
            shuffle,
            drop_last,
            contiguous,
            collate_fn,
            loader_workers,
        )
        between_loops, state = session.loop is None, session.state
        recorded = session.begin_call("evaluate", line) if between_loops else None
        repeat = session.repeat("evaluate")
        if recorded is not None:
            result = session.journal.replay(recorded, "evaluate", line)
        else:
            if between_loops:
                session.config.enforce_determinism()
                state.tracked = state.tracked.refreshed()
                state.variables.find_generators()
            evaluation = Evaluation(
                state=state,
                group=session.group,
                batching=batching,
                seed=session.config.seed,
                repeat=repeat,
                fn=fn,
                carry=carry,
                most_steps=_VERIFY_EVALUATION_STEPS if session.config.verifying else None,
            )
            call = Call(f"run.evaluate over {batching.describe()}", line)
            data = {"dataset": dataset, "collate_fn": collate_fn}
            with session.strategy.global_model(), state.variables.ignoring_changes(data):
                result = evaluation.means(session.run_round(call, evaluation.compute))
            if between_loops:
                session.record(lambda: session.journal.of_evaluation(result))
        where = "after evaluate", state.position.call
        session.reseed(*where, *session.repeat(*where))
        return result

    def once(self, fn: Callable[[], Result]) -> Result:
        """One worker calls `fn()`, and all get its result. A replay gets the recorded one."""
        session, state, line = self._session, self._session.state, caller()
        if session.in_round:
            raise TrainingError("run.once cannot be called from loss_fn, an evaluation or itself.")
        between_loops = session.loop is None
        recorded = session.begin_call("once", line) if between_loops else None
        where = "once", state.position.call, *(() if between_loops else session.repeat("once"))
        if recorded is not None:
            saved, own = session.journal.replay(recorded, "once", line)
            result = receive(saved, state.variables, own)
        else:
            session.config.enforce_determinism()
            seed = derive(session.config.seed, *where, state.position.step)
            once = Once(fn, state.variables, session.group, seed, line)
            with session.strategy.global_model():
                session.run_once(Call("run.once", line), once)
            (result,) = once.computed_here() or [
                receive(unpack(once.result, self.device), state.variables)
            ]
            if between_loops:
                session.record(lambda: session.journal.of_once(once.result))
        session.reseed("after", *where)
        return result

    def log(self, **values: Any) -> None:
        """Record numbers as metrics: of the present step, or between loops of the next one."""
        self._session.log(read_scalars(values))

    @contextmanager
    def cache(self, name: str) -> Iterator[Path]:
        """A lasting folder on this node, which one process at a time may be in.

        A block that raises, or whose worker dies, leaves nothing in it.
        """
        with cache_folder(self._session.config.cache_dir, name) as folder:
            self._session.locks_held += 1
            try:
                yield folder
            finally:
                self._session.locks_held -= 1
                # Only the worker that fills the folder does the work, and may draw numbers in it.
                self._session.reseed("after cache", name)
