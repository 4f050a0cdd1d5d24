"""A script's life on a worker: replay, join, train, hand over and finish."""

import gc
import io
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from surefoot.checkpoints.snapshot import Snapshot
from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch
from surefoot.training.batch_scaling import BatchScaling
from surefoot.training.comm.group import Call, RoundMessage
from surefoot.training.data.batching import Batch, Source
from surefoot.training.errors import TrainingError
from surefoot.training.session import Session, Setup
from surefoot.training.state import guards
from surefoot.training.state.training_state import objects_in
from surefoot.workers.elastic.group import ElasticGroup
from surefoot.workers.elastic.leader import Leader
from surefoot.workers.elastic.start_state import StartState
from surefoot.workers.elastic.throughput import ThroughputMeter
from surefoot.workers.elastic.tracing import trace
from surefoot.workers.supervisor_channel import SupervisorChannel


@dataclass(frozen=True)
class _Ending:
    """A loop's end, as it was before the code after the loop could change anything."""

    line: str
    replica: list[int]
    snapshot: Snapshot | None
    captured: bool


class WorkerSession(Session):
    group: ElasticGroup

    def __init__(
        self,
        launch: Launch,
        setup: Setup,
        group: ElasticGroup,
        channel: SupervisorChannel,
        origin: StartState | None,
    ) -> None:
        """Only the founder has an `origin`."""
        super().__init__(setup, group)
        self.live = False  # this worker's state is the job's
        self.has_trained = False  # its script and data have proved to be the job's too
        self.leader = Leader(launch, setup, channel, self.state)
        self._launch = launch
        self._channel = channel
        self._origin = origin
        self._thread = threading.current_thread()
        self._calls = 0
        self._pending: Snapshot | None = None  # loaded when the script reaches its call
        self._pending_call = 0
        self._ending: _Ending | None = None
        self._duty: Call | None = None  # the others wait while this worker acts as the leader
        self._waited = False
        self._streaming = False
        self._call = ""
        self._line = ""  # of the numbered call in progress
        self._boundary_rounds = 0
        self._generation_shown = 0
        self._gauge = ThroughputMeter(self.progress)
        if origin is not None:
            self._found(origin)

    def _found(self, origin: StartState) -> None:
        published = m.Published(self.leader.stamp(), origin.artifacts)
        self._channel.send(m.Restored(origin.step, origin.checkpoint, origin.invalid), published)
        self.leader.outputs.learn(published)
        if origin.snapshot is None or origin.only is not None:
            self.leader.take_over()
        else:
            self._hold(origin.snapshot)
            # The others must stop at the state's own call to load it, even if that has ended.
            earlier = range(self._pending_call)
            self._channel.send(*(m.Entry(call, self._channel.entries[call]) for call in earlier))
            self.leader.fetch()

    def _hold(self, snapshot: Snapshot) -> None:
        self._pending, self._pending_call = snapshot, snapshot.part("position")["call"]
        self._channel.entries.update(enumerate(snapshot.part("journal")))

    def enter(self, call: str, line: str, stream: Source | None = None) -> bytes | None:
        self.settle()
        number, self._calls, self._waited = self._calls, self._calls + 1, False
        self._streaming, self._line = stream is not None, line
        self.state.position.call, self._call = number, call
        while not self.live:
            holding = self._pending is not None or self._origin is not None
            if holding and number == self._pending_call:
                self._go_live()
            elif number in self._channel.entries:
                self.leader.fetch()
                return self._channel.entries[number]
            else:
                self._wait_to_join(number, stream)
        if number >= len(self.state.journal):
            return None
        return self.state.journal[number]

    def _wait_to_join(self, number: int, stream: Source | None) -> None:
        channel = self._channel
        while stream is not None and (cursor := channel.latest(m.Cursor)) and cursor.call == number:
            started = time.monotonic()
            stream.batch(cursor.epoch, cursor.offset)
            if time.monotonic() - started < 1:  # near enough that the others will hardly wait
                break
        channel.send(m.Ready())
        channel.wait(lambda: number in channel.entries or self.group.outdated)
        if self.group.outdated:
            snapshot = self._admit()
            assert snapshot is not None
            self._hold(snapshot)
            channel.send(m.Admitted())

    def _go_live(self) -> None:
        origin, state, number = self._origin, self.state, self._pending_call
        state.tracked = state.tracked.plus({})
        if self._pending is not None:
            state.restore(self._pending)
        elif origin is not None and origin.snapshot is not None and origin.only is not None:
            saved = objects_in(origin.snapshot)
            if missing := [
                n for n in origin.only if n not in state.tracked.objects or n not in saved
            ]:
                raise TrainingError(
                    f"start_from.only names {missing}, but the checkpoint holds {saved} and the "
                    f"script tracks {list(state.tracked.objects)} before its first loop."
                )
            state.restore_only(origin.snapshot, origin.only)
        self._pending = self._origin = None
        self._channel.entries.clear()
        self.leader.infinite_by_design = guards.non_finite(state.tracked)
        self.progress.step = state.position.step
        self.live = True
        if origin is not None:
            self._channel.send(m.Ready())
            self._admit()
            self._channel.send(m.Admitted())
        self._boundary_rounds = self.group.rounds
        if len(state.journal) > number:  # the state is that of a loop's end
            self._channel.send(m.Entry(number, state.journal[number]))
            self.leader.fetch()
        self._lead_if_first()

    def _admit(self) -> Snapshot | None:
        def capture() -> Snapshot:
            return self._pending or self.state.capture(copy=False)

        def save(order: m.Save) -> None:
            self.leader.take_over()
            self.leader.checkpoint(self.leader.capture(), order.reason, order.generation)

        return self.group.admit(self.state.position.step, capture, save)

    def _lead_if_first(self) -> None:
        if self.group.rank == 0:
            self.leader.take_over()

    def run_round(
        self, call: Call, work: Callable[[], RoundMessage] = RoundMessage
    ) -> list[RoundMessage]:
        self.has_trained = True
        notes = super().run_round(call, lambda: self.leader.tell(work()))
        self.leader.hear(notes)
        return notes

    def record(self, entry: bytes) -> None:
        self.state.journal.append(entry)
        # A loop also ends when its body raises, so newcomers hear of that only once all agree.
        if self._call != "steps":
            self._announce()

    def _announce(self) -> None:
        if self.group.rank == 0:
            self._channel.send(m.Entry(len(self.state.journal) - 1, self.state.journal[-1]))

    def before_step(self, opening: Call | None) -> None:
        group, position, onward = self.group, self.state.position, Call("the next step", self._line)
        if opening is not None:
            self.run_round(opening)
        elif group.size > 1 and guards.replica_check_due(position.step):
            self._compare(onward, guards.fingerprints(self.replicas.centre()))
        elif group.rounds == self._boundary_rounds:  # a request to park travels in a round
            self.run_round(onward)
        self._lead_if_first()
        if self.leader.checkpoint_due():
            with self.replicas.at_centre():
                self._lead_if_first()
                if self.leader.leading:
                    self.leader.checkpoint(self.leader.capture(), "periodic")
        if self.leader.leading:
            self.leader.publish_if_cheap()
            if self._streaming:
                self.progress.cursor = m.Cursor(position.call, position.epoch, position.offset)
        if group.park_agreed or position.step in self._launch.breakpoints:
            with self.replicas.at_centre():
                self.run_round(Call("a change of workers"), self._publish)
                self._admit()
            self._lead_if_first()
        self._boundary_rounds, self.leader.time_to_save = group.rounds, False

    def _publish(self) -> RoundMessage:
        if self.leader.leading:
            self.leader.publish()
        return RoundMessage()

    def _compare(self, call: Call, replica: list[int]) -> None:
        notes = self.run_round(call, lambda: RoundMessage({"replica": replica}))
        names = (name for name, _ in self.replicas.centre())
        guards.compare_replicas(names, notes, self.state.position.step)

    def after_step(self, batch: Batch, scaling: BatchScaling) -> None:
        step, self.has_trained = self.state.position.step, True
        if self._generation_shown != self.group.generation:  # the supervisor times recoveries
            self._generation_shown = self.group.generation
            self._channel.send(m.Stepped(self.group.generation, self.progress.step or 0))
            self._gauge = ThroughputMeter(self.progress)
        elif self._gauge.count(sum(batch.sizes)):
            if self.leader.leading:
                series = self._gauge.read(self.group.size, scaling, self.state.position.noise)
                self.leader.log(series, step - 1)
            self._gauge = ThroughputMeter(self.progress, warm=True)
        if self.setup.verifying and self.group.rank == 0:
            self._channel.send(m.Trace(step, trace(self.state)))

    def end_loop(self, line: str) -> None:
        first = self.group.rank == 0
        replica = guards.fingerprints(self.replicas.centre())
        self._ending = _Ending(line, replica, self.leader.capture() if first else None, first)

    def after_loop(self) -> None:
        super().after_loop()
        if self._ending is None or threading.current_thread() is not self._thread:
            return
        ending, self._ending = self._ending, None
        self._publish()
        self._compare(Call("the end of the loop", ending.line), ending.replica)
        self._announce()
        self._lead_if_first()
        if ending.captured:
            self.leader.checkpoint(ending.snapshot, "end of a loop")
        if not self.leader.leading:
            self.leader.fetch()

    def is_leader(self, line: str) -> bool:
        if not self.live:
            return self.leader.leading
        if self.loop is not None or self.busy or threading.current_thread() is not self._thread:
            return self.leader.leading
        self.after_loop()
        if not self._waited:
            # No step follows that could be redone if the leader died at its work. So the others
            # stay here until it reaches its next call, and the first of them stands in if need be.
            self._waited = True
            call = Call("run.is_leader", line)
            notes = self.group.run_round_unless(lambda: self.group.rank == 0, call)
            if notes is None:
                self._duty = call
                self.leader.take_over()
            else:
                self.leader.hear(notes)
                self.leader.fetch()
        return self._duty is not None

    def settle(self) -> None:
        super().settle()
        if self._duty is not None:
            call, self._duty = self._duty, None
            self.leader.publish()
            self.run_round(call)

    def log(self, values: dict[str, float]) -> None:
        if self.live or self.leader.leading:
            self.leader.log(values, self.state.position.step)

    def finish(self) -> None:
        """The script has ended. The job has succeeded once a leader's files are stored."""
        _complete_writes()
        if (entry := self.enter("the end of the script", "")) is not None:
            self.journal.replay(entry, "the end of the script", "its last line")

        def work() -> RoundMessage:
            if self.group.rank:
                return RoundMessage()
            self.leader.take_over()
            self.leader.publish_for_sure()
            self.leader.saver.finish(self._launch.spec.step_timeout)
            self._channel.flush()
            tracked = self.state.tracked.plus({})
            return RoundMessage({"digest": tracked.digest() if tracked.objects else None})

        notes = self.run_round(Call("the end of the script"), work)
        self._channel.send(m.Finished(self.state.position.step, notes[0].facts["digest"]))


def _complete_writes() -> None:
    """What Python does for a script as it exits: wait for its threads, and flush its files."""
    for thread in threading.enumerate():
        pooled = thread.name.startswith(("ThreadPoolExecutor", "asyncio_", "Dummy"))
        if not (
            thread.daemon
            or pooled
            or thread in (threading.current_thread(), threading.main_thread())
        ):
            thread.join()
    for thing in gc.get_objects():
        if type(thing) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(ValueError, OSError):  # closed
                thing.flush()
