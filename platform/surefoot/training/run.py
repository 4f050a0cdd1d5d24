"""What `surefoot.init()` returns: a script's view of its job."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from filelock import FileLock

from surefoot.training.comm.rounds import Call, caller
from surefoot.training.data.batching import Batching
from surefoot.training.data.seeding import reseed
from surefoot.training.errors import TrainingError
from surefoot.training.evaluation import Evaluation
from surefoot.training.gradients.results import read_scalars
from surefoot.training.local import LocalSession, local_config
from surefoot.training.loop import Steps
from surefoot.training.session import Session

_VERIFY_EVALUATION_STEPS = 4

# Set by whatever runs the script on the user's behalf, since `init` takes no arguments.
_hosted: Session | None = None


@contextmanager
def hosting(session: Session) -> Iterator[None]:
    """Make `init` hand out this session."""
    global _hosted
    _hosted = session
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


class Run:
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
        batch_size: int,
        micro_batch_size: int,
        epochs: int | None = None,
        max_steps: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        contiguous: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        loader_workers: int = 0,
    ) -> Steps:
        """A loop over global batches, until `epochs` or `max_steps` is reached, or `break`."""
        batching = Batching(
            dataset,
            batch_size,
            micro_batch_size,
            shuffle,
            drop_last,
            contiguous,
            collate_fn,
            loader_workers,
        )
        return Steps(self._session, batching, epochs, max_steps, caller())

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
        collate_fn: Callable[[list[Any]], Any] | None = None,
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
        entry = session.begin_call("evaluate", line) if between_loops else None
        repeat = session.repeat("evaluate")
        if entry is not None:
            result = session.journal.replay(entry, "evaluate", line)
        else:
            if between_loops:
                session.config.enforce_determinism()
                state.tracked = state.tracked.refreshed()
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
            with session.strategy.global_model():
                result = evaluation.means(session.run_round(call, evaluation.compute))
            if between_loops:
                session.record(session.journal.of_evaluation(result))
        where = "after evaluate", state.position.call
        session.reseed(*where, *session.repeat(*where))
        return result

    def log(self, **values: Any) -> None:
        """Record numbers as metrics: of the present step, or between loops of the next one."""
        self._session.log(read_scalars(values))

    @contextmanager
    def cache(self, name: str) -> Iterator[Path]:
        """A lasting folder on this node, which one process at a time may be in."""
        if not name.strip("."):
            raise TrainingError(f"{name!r} cannot name a cache.")
        root, leaf = self._session.config.cache_dir, quote(name, safe="")
        folder = root / "folders" / leaf
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f"{leaf}.lock"):
            self._session.locks_held += 1
            try:
                yield folder
            finally:
                self._session.locks_held -= 1
                # Only the worker that fills the folder does the work, and may draw numbers in it.
                self._session.reseed("after cache", name)
