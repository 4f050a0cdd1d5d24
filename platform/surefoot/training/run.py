"""What `surefoot.init()` returns: a script's view of its job."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict, TypeVar, Unpack, cast

import torch

from surefoot.checkpoints.codec import unpack
from surefoot.protocol.messages import RANK_FOLDER
from surefoot.training.cache import cache_folder
from surefoot.training.comm.rounds import Call, caller
from surefoot.training.data.batching import Batching
from surefoot.training.data.datasets import Datasets
from surefoot.training.data.loaders import batching_for
from surefoot.training.data.seeding import derive, reseed
from surefoot.training.errors import TrainingError
from surefoot.training.evaluation.call import Evaluation
from surefoot.training.leadership import StillLeader, may_be_kept
from surefoot.training.leased_loop import LeasedSteps
from surefoot.training.local import LocalSession, local_config
from surefoot.training.loop import Steps
from surefoot.training.once import Once, receive
from surefoot.training.rank import RankRun
from surefoot.training.session import Session
from surefoot.training.sharding import on_disk
from surefoot.training.variables.kinds import Public

Collate = Callable[[list[Any]], Any]
Result = TypeVar("Result")
Model = TypeVar("Model", bound=torch.nn.Module)


class Data(TypedDict, total=False):
    """Keywords as in `run.steps`. With `contiguous`, `batch_size` rows are read side by side."""

    micro_batch_size: int
    batch_size: int | None
    shuffle: bool
    sampler: Iterable[Any] | None
    batch_sampler: Iterable[Sequence[Any]] | None
    drop_last: bool
    contiguous: bool
    collate_fn: Collate | None
    loader_workers: int


def _one_pass(call: str, dataset: Any, data: Data) -> Batching:
    if unknown := data.keys() - Data.__optional_keys__:
        raise TypeError(f"run.{call}() got an unexpected keyword argument {min(unknown)!r}")
    return batching_for(dataset, dict(data), training=False)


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
    if _hosted is None and RANK_FOLDER in os.environ:
        return cast(Run, RankRun())
    session = _hosted or LocalSession(local_config())
    session.config.configure_torch()
    reseed(session.config.seed)
    return Run(session)


class Run(Public):
    """Attributes:
    id: The job's id, or "local".
    device: Where the model belongs, and where batches arrive.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self.id: str = session.config.job_id
        self.params = session.config.params
        self.device: torch.device = session.config.device

    @property
    def params(self) -> dict[str, Any]:
        """The spec's `params`."""
        self._session.params_readers.add(sys._getframe(1).f_code.co_filename)
        return vars(self)["params"]

    @params.setter
    def params(self, params: dict[str, Any]) -> None:
        vars(self)["params"] = params  # where it is saved with the script's variables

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
        session.strategy.track(session.state.tracked)

    def build(self, fn: Callable[[], Model]) -> Model:
        """`fn().to(run.device)`. With `shard: full`, the model is never whole in memory."""
        config = self._session.config
        if config.shard is None or config.shard.level != "full":
            return fn().to(self.device)
        return cast(Model, on_disk.build(fn, self.device, config.cache_dir))

    def save(self, model: torch.nn.Module, path: str | os.PathLike[str]) -> None:
        """The leader writes its `state_dict` as safetensors, one tensor at a time."""
        if self._session.is_leader(caller()):
            on_disk.save(model, Path(path))

    def merge(self, module: torch.nn.Module, /, **rules: str) -> None:
        """Say how the micro-batches' changes to each of these buffers add up to the whole batch's.

        A rule is "mean", "sum", "min", "max" or "first". A name covers the submodules' buffers too.
        """
        if self._session.loop is not None:
            raise TrainingError("Call run.merge before a loop or between two, not inside one.")
        self._session.state.merge_rules.declare(module, rules)

    def steps(
        self,
        dataset: Any,
        *,
        batch_size: int | Mapping[str, int] | None = None,
        micro_batch_size: int | Mapping[str, int] | None = None,
        weights: Mapping[str, float] | None = None,
        epochs: int | None = None,
        max_steps: int | None = None,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Sequence[Any]] | None = None,
        drop_last: bool | None = None,
        contiguous: bool = False,
        collate_fn: Collate | Mapping[str, Collate | None] | None = None,
        loader_workers: int | None = None,
    ) -> Steps:
        """A loop over global batches, until `epochs` or `max_steps` is reached, or `break`.

        `dataset` may be a `DataLoader`. With a dict of datasets, a step has a batch of each; or
        with `weights`, one drawn from all.
        """
        datasets = Datasets(
            dataset,
            weights,
            batch_size=batch_size,
            micro_batch_size=micro_batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            drop_last=drop_last,
            contiguous=contiguous,
            collate_fn=collate_fn,
            loader_workers=loader_workers,
        )
        kind = LeasedSteps if self._session.config.sync.asynchronous else Steps
        return kind(self._session, datasets, epochs, max_steps, caller())

    def evaluate(
        self, dataset: Any, fn: Callable[..., Any], *, carry: bool = False, **data: Unpack[Data]
    ) -> dict[str, Any]:
        """The weighted means of what `fn(batch)` returns over one pass, the same on every worker.

        A tensor of whole numbers, such as a confusion matrix, is added up.
        """
        batching = _one_pass("evaluate", dataset, data)
        return Evaluation(self._session, "evaluate", caller(), batching, fn, carry).run()

    def predict(self, dataset: Any, fn: Callable[[Any], Any], **data: Unpack[Data]) -> Any:
        """What `fn(batch)` returns, joined over one pass in the data's order, on every worker."""
        batching = _one_pass("predict", dataset, data)
        if batching.contiguous:
            raise TrainingError(
                "run.predict keeps the dataset's order, so it cannot be contiguous."
            )
        return Evaluation(self._session, "predict", caller(), batching, fn, False).run()

    def once(self, fn: Callable[[], Result]) -> Result:
        """One worker calls `fn()`, and all get its result. A replay gets the recorded one."""
        session, state, line = self._session, self._session.state, caller()
        if session.in_round:
            raise TrainingError("run.once cannot be called from loss_fn, an evaluation or itself.")
        if session.in_leased_step:
            return fn()
        between_loops = session.loop is None
        recorded = session.begin_call("once", line) if between_loops else None
        where = "once", state.position.call, *(() if between_loops else session.repeat("once"))
        if recorded is not None:
            saved, own = session.journal.replay(recorded, "once", line)
            result = receive(saved, state, own)
        else:
            session.config.enforce_determinism()
            seed = derive(session.config.seed, *where, state.position.step)
            once = Once(fn, state, session.group, seed, line)
            with session.strategy.global_model():
                session.run_once(Call("run.once", line), once)
            (result,) = once.computed_here() or [receive(unpack(once.result, self.device), state)]
            if between_loops:
                session.record(lambda: session.journal.of_once(once.result))
        session.reseed("after", *where)
        return result

    def log(self, **values: Any) -> None:
        """As `step.log`: for the present step, or between loops for the next one."""
        self._session.log_any(values)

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
