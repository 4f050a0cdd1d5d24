"""A training loop: what `run.steps` returns."""

import weakref
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager

from surefoot.training.batch_scaling import BatchScaling, ScaledBatches
from surefoot.training.comm.rounds import Call
from surefoot.training.data.batching import Batch, Batching, Source, whole_number
from surefoot.training.data.indexed import IndexedSource
from surefoot.training.data.streams import StreamSource
from surefoot.training.errors import TrainingError
from surefoot.training.session import Session
from surefoot.training.state import guards
from surefoot.training.step import Step

VERIFY_STEPS = 16
_VERIFY_EPOCHS = 4


class Steps:
    """Each iteration over it is a new loop."""

    def __init__(
        self,
        session: Session,
        batching: Batching,
        epochs: int | None,
        max_steps: int | None,
        line: str,
    ) -> None:
        self._session = session
        self._batching = batching
        self._epochs = None if epochs is None else whole_number("epochs", epochs, 0)
        self._max_steps = None if max_steps is None else whole_number("max_steps", max_steps, 0)
        self._line = line
        scaling = session.config.scaling
        if scaling is not None and batching.contiguous:
            raise TrainingError(
                "The spec's scaling cannot be used with contiguous=True, where the batch size "
                "decides which samples each row reads. Raise batch_size in the script instead."
            )
        if session.config.verifying:
            factor = scaling.factor if scaling and scaling.factor != "auto" else 1
            batching.cut_epochs_at = VERIFY_STEPS // _VERIFY_EPOCHS * factor

    def _length(self) -> int | None:
        """In unscaled steps."""
        per_epoch = self._batching.epoch_length
        if self._epochs is None:
            return self._max_steps
        if per_epoch is None:
            return None
        steps = self._epochs * per_epoch
        return steps if self._max_steps is None else min(steps, self._max_steps)

    def __len__(self) -> int:
        length = self._length()
        if length is None:
            raise TypeError("This loop's length is unknown. Give it max_steps and no epochs.")
        return length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Step]:
        # The session's reference is weak, so that `break` closes the loop there and then.
        itself: list[Generator[Step, None, None]] = []
        loop = self._loop(itself)
        itself.append(weakref.proxy(loop))
        return loop

    def _loop(self, itself: list[Generator[Step, None, None]]) -> Generator[Step, None, None]:
        session, scaling = self._session, self._scaling()
        with closing(self._source(scaling)) as source:
            stream = source if self._batching.is_stream else None
            entry = session.begin_call("steps", self._line, stream)
            if entry is not None:
                session.journal.replay(entry, "steps", self._line)
                self._close()
                return
            opening = self._open(scaling)
            session.set_loop(itself[0])
            try:
                with guards.only_tracked_optimizers(session.state.tracked, session.in_script):
                    yield from self._steps(source, scaling, opening)
            except GeneratorExit:
                # `break` and an exception in the body look the same from here, and after an
                # exception nobody should wait for this worker. So `_end` waits for nobody.
                self._end()
                raise
            except BaseException:
                session.set_loop(None)
                raise
            self._end()
        session.after_loop()

    def _scaling(self) -> BatchScaling:
        session, wanted = self._session, self._session.config.scaling
        arguments = session.state, session.group, self._batching, self._length()
        by_epochs = self._epochs is not None
        return (
            BatchScaling(*arguments)
            if wanted is None
            else ScaledBatches(wanted, by_epochs, *arguments)
        )

    def _source(self, scaling: BatchScaling) -> Source:
        session = self._session
        seed, device = session.config.seed, session.config.device
        if self._batching.is_stream:
            return StreamSource(self._batching, seed, device, session.group.tick)
        return IndexedSource(self._batching, seed, device, scaling.share)

    def _open(self, scaling: BatchScaling) -> Call | None:
        """Returns what workers must agree on first, or None if this one has joined mid-loop."""
        session, data = self._session, self._batching.describe()
        position = session.state.position
        if position.data not in (None, data):
            raise TrainingError(
                f"The data at {self._line} differs from the job's. Here it is {data}; the job has "
                f"trained on {position.data}."
            )
        joined, position.data = position.data is not None, data
        session.state.tracked = session.state.tracked.refreshed()
        session.config.enforce_determinism()
        session.strategy.begin_loop()
        self._report(scaling)
        limits = f"epochs={self._epochs}, max_steps={self._max_steps}"
        cut = f"micro-batches of {self._batching.micro_batch_size}"
        return None if joined else Call(f"run.steps over {data}, {cut}, {limits}", self._line)

    def _report(self, scaling: BatchScaling) -> None:
        micro_batches = self._batching.micro_batches * scaling.factor
        self._session.report_position(scaling.steps_left(), micro_batches)

    def _steps(self, source: Source, scaling: BatchScaling, opening: Call | None) -> Iterator[Step]:
        session, position = self._session, self._session.state.position
        first = True
        while not self._done():
            if position.bad_steps >= guards.PATIENCE:
                raise guards.diverged(position)
            if opening is not None or not first:  # a joiner's peers have passed this boundary
                session.strategy.before_step()
                session.before_step(opening if first else None)
            with session.progress.doing("data"):
                batch = scaling.batch(source)
            if cut := self._batching.cut_epochs_at:
                batch.ends_epoch |= position.offset + batch.batches >= cut
            session.reseed("step")
            try:
                with self._counting_step(batch) as losses, scaling.step(batch):
                    yield Step(session, batch, scaling, losses)
                # After a `break`, this waits until that has proved to be no exception.
                self._report(scaling)
            finally:
                session.after_step(batch, scaling)
            if first:
                session.check_state()
            first = False
        if position.bad_steps and guards.non_finite(session.state.tracked):
            raise guards.diverged(position)

    @contextmanager
    def _counting_step(self, batch: Batch) -> Iterator[list[float]]:
        position, losses = self._session.state.position, list[float]()
        try:
            yield losses
        finally:
            guards.count_bad_steps(position, losses)
            position.finish_step(batch.batches, batch.ends_epoch)

    def _done(self) -> bool:
        position = self._session.state.position
        return (self._max_steps is not None and position.progress >= self._max_steps) or (
            self._epochs is not None and position.loop_epochs >= self._epochs
        )

    def _end(self) -> None:
        session, position = self._session, self._session.state.position
        session.set_loop(None)
        try:
            session.strategy.end_loop()
            session.record(session.journal.of_loop())
            session.end_loop(self._line)
        except Exception as error:
            session.deferred_error = error  # a closing generator's errors are only printed
        position.epoch += bool(position.offset)
        self._close()

    def _close(self) -> None:
        session, position = self._session, self._session.state.position
        position.leave_loop()
        session.reseed("after loop", position.call)
