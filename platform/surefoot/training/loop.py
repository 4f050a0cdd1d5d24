"""A training loop: what `run.steps` returns."""

import weakref
from collections.abc import Generator, Iterator
from contextlib import closing

from surefoot.training import guards
from surefoot.training.data import Batching, Source, whole_number
from surefoot.training.errors import TrainingError
from surefoot.training.indexed import IndexedSource
from surefoot.training.session import Session
from surefoot.training.step import Step
from surefoot.training.streams import StreamSource
from surefoot.training.team import Call

REHEARSAL_STEPS = 16
_REHEARSAL_EPOCHS = 4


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
        self._cut_epochs_at = REHEARSAL_STEPS // _REHEARSAL_EPOCHS if session.setup.rehearsal else 0

    def _length(self) -> int | None:
        per_epoch = self._batching.steps_per_epoch
        if self._epochs is None:
            return self._max_steps
        if per_epoch is None:
            return None
        steps = self._epochs * min(per_epoch, self._cut_epochs_at or per_epoch)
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
        session = self._session
        with closing(self._source()) as source:
            stream = source if self._batching.is_stream else None
            entry = session.enter("steps", self._line, stream)
            if entry is not None:
                session.journal.replay(entry, "steps", self._line)
                self._close()
                return
            opening = self._open()
            session.loop, session.pulse.in_step = itself[0], True
            try:
                with guards.only_tracked_optimizers(session.state.tracked, session.pulse):
                    yield from self._steps(source, opening)
            except GeneratorExit:
                # `break` and an exception in the body look the same from here, and after an
                # exception nobody should wait for this worker. So only local work is done now.
                self._end()
                raise
            except BaseException:
                session.loop, session.pulse.in_step = None, False
                raise
            self._end()
        session.after_loop()

    def _source(self) -> Source:
        session = self._session
        seed, device = session.setup.seed, session.setup.device
        if self._batching.is_stream:
            return StreamSource(self._batching, seed, device, session.pulse)
        return IndexedSource(self._batching, seed, device, session.team.share)

    def _open(self) -> Call | None:
        """Returns what workers must agree on first, or None if this one has joined mid-loop."""
        session, data = self._session, self._batching.describe()
        position, length = session.state.position, self._length()
        if position.data not in (None, data):
            raise TrainingError(
                f"The data at {self._line} differs from the job's. Here it is {data}; the job has "
                f"trained on {position.data}."
            )
        joined, position.data = position.data is not None, data
        session.state.tracked = session.state.tracked.plus({})  # look at the objects afresh
        session.drop_reducers()
        session.pulse.step = position.step
        session.pulse.micro_batches = self._batching.micro_batches
        session.pulse.total_steps = (
            None if length is None else position.step - position.loop_steps + length
        )
        limits = f"epochs={self._epochs}, max_steps={self._max_steps}"
        cut = f"micro-batches of {self._batching.micro_batch_size}"
        return None if joined else Call(f"run.steps over {data}, {cut}, {limits}", self._line)

    def _steps(self, source: Source, opening: Call | None) -> Iterator[Step]:
        session, length = self._session, self._length()
        position, dataset = session.state.position, type(self._batching.dataset).__name__
        first = True
        while not self._done():
            if position.bad_steps >= guards.PATIENCE:
                raise guards.diverged(position)
            if opening is not None or not first:  # a newcomer's peers have passed this boundary
                session.before_step(opening if first else None)
            with session.pulse.doing("data"):
                batch = source.batch(position.epoch, position.offset)
            batch.ends_epoch |= position.offset + 1 == self._cut_epochs_at
            session.reseed("step")
            step = Step(session, batch, length, dataset)
            try:
                yield step
            finally:
                guards.count_bad_steps(position, step._losses)
                position.finish_step(batch.ends_epoch)
                session.pulse.step = position.step
                session.after_step(sum(batch.sizes))
            if first:
                session.check_state()
            first = False
        if position.bad_steps and guards.non_finite(session.state.tracked):
            raise guards.diverged(position)

    def _done(self) -> bool:
        position = self._session.state.position
        return (self._max_steps is not None and position.loop_steps >= self._max_steps) or (
            self._epochs is not None and position.loop_epochs >= self._epochs
        )

    def _end(self) -> None:
        session, position = self._session, self._session.state.position
        session.loop, session.pulse.in_step = None, False
        try:
            session.record(session.journal.of_loop())
            session.end_loop(self._line)
        except Exception as error:
            session.postponed = error  # a closing generator's errors are only printed
        position.epoch += bool(position.offset)
        self._close()

    def _close(self) -> None:
        session, position = self._session, self._session.state.position
        position.offset = position.loop_steps = position.loop_epochs = 0
        position.data, position.carry = None, {}
        session.pulse.step = position.step
        session.drop_reducers()
        session.reseed("after loop", position.call)
