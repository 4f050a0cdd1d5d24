"""A training loop: what `run.steps` returns."""

import weakref
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager

from surefoot.training import loop_usage, sampled_order
from surefoot.training.batch_scaling import BatchScaling, ScaledBatches
from surefoot.training.comm.rounds import Call
from surefoot.training.data.batching import Batch, Share, Source, whole_number
from surefoot.training.data.datasets import Datasets
from surefoot.training.data.samplers import Order, needs_drawing
from surefoot.training.errors import TrainingError
from surefoot.training.loop_data import LoopData, reachable
from surefoot.training.loop_usage import Instruction
from surefoot.training.session import OpenLoop, Session
from surefoot.training.state import divergence, guards
from surefoot.training.state.loop_end import frozen_fingerprints
from surefoot.training.step import Step
from surefoot.training.variables.namespaces import call_site
from surefoot.training.variables.script_variables import IteratorWatch

_VERIFY_EPOCH = 4  # steps


class Steps:
    """Each iteration over it is a new loop."""

    _step_class = Step

    def __init__(
        self,
        session: Session,
        datasets: Datasets,
        epochs: int | None,
        max_steps: int | None,
        line: str,
    ) -> None:
        self._session = session
        self._datasets = datasets
        self._batching = batching = datasets.first
        self._epochs = None if epochs is None else whole_number("epochs", epochs, 0)
        self._max_steps = None if max_steps is None else whole_number("max_steps", max_steps, 0)
        self._line = line
        scaling = session.config.scaling
        if scaling is not None and batching.contiguous:
            raise TrainingError(
                "The spec's scaling cannot be used with contiguous=True, where the batch size "
                "decides which samples each row reads. Raise batch_size in the script instead."
            )
        if scaling is not None and datasets.each:
            raise TrainingError(
                "The spec's scaling follows one batch size, and so cannot be used with a batch of "
                "each of several datasets. Raise batch_size in the script instead."
            )
        if scaling is not None and batching.sampling and batching.sampling.gives_batches:
            raise TrainingError(
                "The spec's scaling follows one batch size, and so cannot be used with a "
                "batch_sampler. Have that give larger batches instead."
            )
        if batching.mix and batching.is_stream and epochs is not None:
            raise TrainingError("A mix with a stream in it has no epochs. Give max_steps instead.")
        if session.config.verifying:
            factor = scaling.factor if scaling and scaling.factor != "auto" else 1
            batching.cut_epochs_at = _VERIFY_EPOCH * factor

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
        loop = OpenLoop(self._line)
        made_at = None if loop_usage.is_plain_for() else Instruction.of_script()
        iterator = self._drawn_from(loop, made_at)
        loop.iterator = weakref.ref(iterator)
        return iterator

    def _drawn_from(
        self, loop: OpenLoop, made_at: Instruction | None
    ) -> Generator[Step, None, None]:
        self._refuse_second_loop()
        loop.drawn_at, loop.site = Instruction.of_script(), call_site()
        if made_at is not None:
            self._session.check_usage(loop, made_at)
        with closing(self._loop(loop)) as steps:
            loop.close = steps.close
            yield from steps
        if loop.ended_by is not None:
            raise loop.ended_by

    def _refuse_second_loop(self) -> None:
        if (first := self._session.loop) is None:
            return
        first.ended_by = TrainingError(
            f"The loop at {self._line} begins while the one at {first.line} is still open. Only "
            f"one run.steps can be open at a time. {loop_usage.SEVERAL_DATASETS}"
        )
        if not loop_usage.has_been_left(first.drawn_at, first.trained):
            raise first.ended_by

    def _loop(self, loop: OpenLoop) -> Generator[Step, None, None]:
        session, variables = self._session, self._session.state.variables
        with ExitStack() as stack:
            session.close_loop()
            session.state.given.begin_loop()
            stack.enter_context(variables.reading(reachable(self._datasets), loop.counters))
            # A joiner reads ahead in a stream. Other data it opens later, as the state may have it.
            stream = stack.enter_context(self._source()) if self._datasets.has_stream else None
            if (recorded := session.begin_call("steps", self._line, stream)) is not None:
                session.journal.replay(recorded, "steps", self._line)
                session.after_replayed_loop()
                self._close()
                return
            scaling = self._scaling()
            source = stream or stack.enter_context(self._source())
            data = LoopData(self._datasets, source, variables)
            opening = self._open(scaling)
            session.set_loop(loop)
            try:
                with guards.only_tracked_optimizers(session.state.tracked, session.in_script):
                    yield from self._steps(loop, data, scaling, opening)
            except GeneratorExit:
                # `break` and an exception in the body look the same from here, and after an
                # exception nobody should wait for this worker. So `_end` waits for nobody.
                self._end(loop, left_early=True)
                raise
            except BaseException:
                session.set_loop(None)
                raise
            self._end(loop)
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

    def _source(self) -> closing[Source]:
        config, position = self._session.config, self._session.state.position
        first_epoch, share = position.epoch - position.loop_epochs, self._share()
        tick = self._session.group.tick
        return closing(self._datasets.source(config.seed, first_epoch, config.device, share, tick))

    def _share(self) -> Share:
        return self._scaling().share

    def _open(self, scaling: BatchScaling) -> Call | None:
        """Returns what workers must agree on first, or None if this one has joined mid-loop."""
        session, data = self._session, self._datasets.describe()
        position = session.state.position
        if position.data not in (None, data):
            raise TrainingError(
                f"The data at {self._line} differs from the job's. Here it is {data}; the job has "
                f"trained on {position.data}."
            )
        joined, position.data = position.data is not None, data
        session.state.tracked = session.state.tracked.refreshed()
        if not joined:
            position.frozen = frozen_fingerprints(session.state.tracked)
        if not joined or position.by_design is None:
            divergence.note_by_design(session.state)
        session.config.enforce_determinism()
        session.strategy.begin_loop()
        self._report(scaling)
        limits = f"epochs={self._epochs}, max_steps={self._max_steps}"
        cut = f"micro-batches of {', '.join(str(it.micro_batch_size) for it in self._datasets.all)}"
        return None if joined else Call(f"run.steps over {data}, {cut}, {limits}", self._line)

    def _report(self, scaling: BatchScaling) -> None:
        micro_batches = self._datasets.micro_batches * scaling.factor
        self._session.report_position(scaling.steps_left(), micro_batches)

    def _steps(
        self, loop: OpenLoop, data: LoopData, scaling: BatchScaling, opening: Call | None
    ) -> Iterator[Step]:
        session, position = self._session, self._session.state.position
        iterators, first = IteratorWatch(session.state.variables), True
        while not self._done() and not session.cuts_short(loop):
            if opening is not None or not first:  # a joiner's peers have passed this boundary
                session.strategy.before_step()
                session.before_step(opening if first else None)
            if self._batching.sampling is not None:
                data.follow(self._order())
            with session.progress.doing("data"):
                batch = data.read(scaling, position.bookmarks)
            if cut := self._batching.cut_epochs_at:
                batch.ends_epoch |= position.offset + batch.batches >= cut
            session.reseed("step")
            try:
                with self._counting_step(batch) as losses, scaling.step(batch):
                    yield self._step_class(session, data, batch, scaling, losses)
                # After a `break`, this waits until that has proved to be no exception.
                self._report(scaling)
            finally:
                session.after_step(batch, scaling)
            data.end_step(batch)
            self._look_for_divergence()
            iterators.after_step()
            if first:
                session.check_state()
            first = False
        if bad := divergence.look(session.state):
            raise divergence.diverged(position, bad)

    def _look_for_divergence(self) -> None:
        session, position = self._session, self._session.state.position
        divergence.after_step(session.state)
        if position.bad_steps == divergence.PATIENCE and position.bad_since is None:
            since = position.step - position.bad_steps
            text = f"The loss has been NaN or infinite since step {since}. The weights are finite."
            session.event("warning", f"{text} So the job goes on, but it may be learning nothing.")

    def _order(self) -> Order:
        session, position = self._session, self._session.state.position
        if position.order is None or needs_drawing(position.order, position.offset):
            steps = None
            if self._max_steps is not None:  # and one more, so that the last does not end its epoch
                scaling = session.config.scaling
                factor = (
                    1
                    if scaling is None
                    else scaling.max_factor
                    if scaling.factor == "auto"
                    else scaling.factor
                )
                steps = position.offset + (self._max_steps - int(position.progress)) * factor + 2
            drawn = sampled_order.draw(session, self._batching, position.epoch, steps)
            position.order = sampled_order.agree(session, drawn, self._line)
        return position.order

    @contextmanager
    def _counting_step(self, batch: Batch) -> Iterator[list[float]]:
        position, losses = self._session.state.position, list[float]()
        try:
            yield losses
        finally:
            divergence.count_bad_steps(position, losses)
            position.bookmarks = batch.bookmarks
            position.finish_step(batch.batches, batch.ends_epoch)

    def _done(self) -> bool:
        position = self._session.state.position
        return (self._max_steps is not None and position.progress >= self._max_steps) or (
            self._epochs is not None and position.loop_epochs >= self._epochs
        )

    def _end(self, loop: OpenLoop, left_early: bool = False) -> None:
        session, position = self._session, self._session.state.position
        session.set_loop(None)
        session.left_before = (session.progress.total_steps or 0) if left_early else 0
        try:
            session.strategy.end_loop()
            if left_early:  # the script may yet put finite weights back
                divergence.look(session.state)
            session.state.given.end_loop()
            session.end_loop(loop)
        except Exception as error:
            session.deferred_error = error  # a closing generator's errors are only printed
        position.epoch += bool(position.offset)
        self._close()

    def _close(self) -> None:
        session, position = self._session, self._session.state.position
        position.leave_loop()
        session.reseed("after loop", position.call)
