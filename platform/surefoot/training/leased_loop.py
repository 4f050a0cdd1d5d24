"""A loop of an asynchronous job. Each worker runs the steps that it leases, and no others."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from time import monotonic

from surefoot.training import loop_usage, sampled_order
from surefoot.training.batch_scaling import BatchScaling
from surefoot.training.comm.rounds import Call
from surefoot.training.data.batching import Share
from surefoot.training.data.samplers import Order
from surefoot.training.data.seeding import reseeding
from surefoot.training.errors import TrainingError
from surefoot.training.loop import Steps
from surefoot.training.loop_data import LoopData
from surefoot.training.nested import checksum
from surefoot.training.session import OpenLoop
from surefoot.training.state import divergence
from surefoot.training.step import Step
from surefoot.training.strategies.asynchronous import Asynchronous


class LeasedSteps(Steps):
    def _share(self) -> Share:
        return lambda _, micro_batches: range(micro_batches)

    def _report(self, scaling: BatchScaling) -> None:
        self._session.report_position(scaling.steps_left(), None)

    def _steps(
        self, loop: OpenLoop, data: LoopData, scaling: BatchScaling, opening: Call | None
    ) -> Iterator[Step]:
        session, position, strategy = (
            self._session,
            self._session.state.position,
            self._session.strategy,
        )
        assert isinstance(strategy, Asynchronous)
        if self._batching.contiguous:
            raise TrainingError(
                "contiguous=True carries state from one step to the next, but with an asynchronous "
                "sync those are on different workers. Use sync: diloco, or remove sync."
            )
        if opening is not None:
            session.before_step(opening)
            self._warn_of_sums(loop)
        self._data, self._scaled = data, scaling
        self._first = position.step - position.loop_steps, position.epoch - position.loop_epochs
        self._starts, self._read_to = [0], 0  # of each epoch; and of a stream, in steps
        self._orders: dict[int, Order] = {}
        self._checksums: dict[int, int] = {}
        known = self._batching.sampling is None
        strategy.open(
            self._length() if known and self._length() is not None else self._max_steps,
            self._move_to,
        )
        while True:
            stop = session.next_breakpoint()
            strategy.leases.most = None if stop is None else stop - self._first[0]
            for step in strategy.leased_steps():
                yield from self._step(loop, strategy, step)
            if strategy.meet():
                break
            session.before_step(None)
        if bad := divergence.look(session.state):
            raise divergence.diverged(position, bad)

    def _warn_of_sums(self, loop: OpenLoop) -> None:
        if names := loop_usage.accumulated(loop.drawn_at):
            self._session.warn_once(
                f"The loop at {loop.line} adds to {', '.join(names)}, but with an asynchronous "
                "sync each worker runs only some of the steps, and so has only a part of that. "
                "Use step.index, step.log, or a buffer with run.merge's rule sum."
            )

    def _step(self, loop: OpenLoop, strategy: Asynchronous, step: int) -> Iterator[Step]:
        session, position, data = self._session, self._session.state.position, self._data
        started, losses = monotonic(), list[float]()
        with session.progress.doing("data"):
            self._go_to(step)
            if self._epochs is not None and position.loop_epochs >= self._epochs:
                strategy.leases.length = self._starts[self._epochs]
                return
            batch = data.read(self._scaled, {})
        order = self._batching.order
        orders = (
            {position.epoch: self._checksums[position.loop_epochs]} if order is not None else {}
        )
        position.progress = min(strategy.steps_done, (self._scaled.length or step + 1) - 1)
        session.reseed("step")
        try:
            yield self._step_class(session, data, batch, self._scaled, losses)
        finally:
            divergence.count_bad_steps(position, losses)
            position.step += 1
            strategy.finish_step(step, orders)
            session.progress.step = self._first[0] + strategy.standing.steps
            session.after_step(batch, self._scaled)
        data.end_step(batch)
        self._look_for_divergence()
        session.check_state()
        strategy.leases.note(monotonic() - started)
        strategy.push_if_due()
        if session.wants_checkpoint_alone():
            strategy.become_centre()
            session.checkpoint_alone()

    def _move_to(self, steps: int) -> None:
        """As if the steps that are done were the first ones."""
        self._go_to(steps, ending=True)
        self._session.state.position.progress = steps
        self._report(self._scaled)

    def _go_to(self, step: int, ending: bool = False) -> None:
        position, (first_step, first_epoch) = self._session.state.position, self._first
        epoch = self._epoch_of(step - ending) if step >= ending else 0
        if ending and step and self._starts[epoch + 1 : epoch + 2] == [step]:
            epoch += 1
        position.step, position.loop_steps, position.loop_batches = first_step + step, step, step
        position.epoch, position.loop_epochs = first_epoch + epoch, epoch
        position.offset = step - self._starts[epoch]
        if epoch in self._orders and not ending:
            self._data.follow(self._orders[epoch])

    def _epoch_of(self, step: int) -> int:
        """Afterwards it is known whether that step ends its epoch."""
        while self._starts[-1] <= step and len(self._starts) <= (self._epochs or math.inf):
            if (length := self._length_of(len(self._starts) - 1, step)) is None:
                break
            self._starts.append(self._starts[-1] + length)
        return bisect_right(self._starts, step) - 1

    def _length_of(self, epoch: int, step: int) -> int | None:
        """None if it goes on after that step, in a stream."""
        session, batching, start = self._session, self._batching, self._starts[epoch]
        if batching.sampling is not None:
            most = None if self._max_steps is None else self._max_steps - start + 2
            with reseeding(session.state.variables.generators):
                order = sampled_order.draw(session, batching, self._first[1] + epoch, most)
            self._orders[epoch], self._checksums[epoch] = order, checksum(order)
            for old in [
                it
                for it in self._orders
                if self._starts[it + 1 :] and self._starts[it + 1] <= self._all_done()
            ]:
                del self._orders[old]
            return len(order["ends"])
        if not batching.is_stream:
            return batching.epoch_length
        position = session.state.position
        for place in range(max(self._read_to, start), step + 1):
            position.epoch, position.offset = self._first[1] + epoch, place - start
            position.loop_batches, self._read_to = place, place + 1
            if self._data.read(self._scaled, {}).ends_epoch:
                return place - start + 1
        return None

    def _all_done(self) -> int:
        """The steps before this one."""
        strategy = self._session.strategy
        assert isinstance(strategy, Asynchronous)
        first = strategy.standing.done[:1]
        return first[0][1] if first and not first[0][0] else 0
