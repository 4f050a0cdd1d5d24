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
from surefoot.training.batch_scaling import Pace
from surefoot.training.comm.group import Call, Note
from surefoot.training.data.batching import Batch, Source
from surefoot.training.errors import TrainingError
from surefoot.training.session import Session, Setup
from surefoot.training.state import guards
from surefoot.training.state.training_state import objects_in
from surefoot.workers.elastic.group import ElasticTeam
from surefoot.workers.elastic.leader import Chores
from surefoot.workers.elastic.start_state import Origin
from surefoot.workers.elastic.throughput import Gauge
from surefoot.workers.elastic.tracing import trace
from surefoot.workers.supervisor_channel import Link


@dataclass(frozen=True)
class _Ending:
    """A loop's end, as it was before the code after the loop could change anything."""

    line: str
    replica: list[int]
    snapshot: Snapshot | None
    captured: bool


class WorkerSession(Session):
    team: ElasticTeam

    def __init__(
        self, launch: Launch, setup: Setup, team: ElasticTeam, link: Link, origin: Origin | None
    ) -> None:
        """Only the founder has an `origin`."""
        super().__init__(setup, team)
        self.live = False  # this worker's state is the job's
        self.has_trained = False  # its script and data have proved to be the job's too
        self.chores = Chores(launch, setup, link, self.state)
        self._launch = launch
        self._link = link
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
        self._gauge = Gauge(self.pulse)
        if origin is not None:
            self._found(origin)

    def _found(self, origin: Origin) -> None:
        published = m.Published(self.chores.stamp(), origin.artifacts)
        self._link.send(m.Restored(origin.step, origin.checkpoint, origin.invalid), published)
        self.chores.outputs.learn(published)
        if origin.snapshot is None or origin.only is not None:
            self.chores.take_over()
        else:
            self._hold(origin.snapshot)
            # The others must stop at the state's own call to load it, even if that has ended.
            earlier = range(self._pending_call)
            self._link.send(*(m.Entry(call, self._link.entries[call]) for call in earlier))
            self.chores.fetch()

    def _hold(self, snapshot: Snapshot) -> None:
        self._pending, self._pending_call = snapshot, snapshot.part("position")["call"]
        self._link.entries.update(enumerate(snapshot.part("journal")))

    def enter(self, call: str, line: str, stream: Source | None = None) -> bytes | None:
        self.settle()
        number, self._calls, self._waited = self._calls, self._calls + 1, False
        self._streaming, self._line = stream is not None, line
        self.state.position.call, self._call = number, call
        while not self.live:
            holding = self._pending is not None or self._origin is not None
            if holding and number == self._pending_call:
                self._go_live()
            elif number in self._link.entries:
                self.chores.fetch()
                return self._link.entries[number]
            else:
                self._wait_to_join(number, stream)
        if number >= len(self.state.journal):
            return None
        return self.state.journal[number]

    def _wait_to_join(self, number: int, stream: Source | None) -> None:
        link = self._link
        while stream is not None and (cursor := link.latest(m.Cursor)) and cursor.call == number:
            started = time.monotonic()
            stream.batch(cursor.epoch, cursor.offset)
            if time.monotonic() - started < 1:  # near enough that the others will hardly wait
                break
        link.send(m.Ready())
        link.wait(lambda: number in link.entries or self.team.outdated)
        if self.team.outdated:
            snapshot = self._admit()
            assert snapshot is not None
            self._hold(snapshot)
            link.send(m.Admitted())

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
        self._link.entries.clear()
        self.chores.infinite_by_design = guards.non_finite(state.tracked)
        self.pulse.step = state.position.step
        self.live = True
        if origin is not None:
            self._link.send(m.Ready())
            self._admit()
            self._link.send(m.Admitted())
        self._boundary_rounds = self.team.rounds
        if len(state.journal) > number:  # the state is that of a loop's end
            self._link.send(m.Entry(number, state.journal[number]))
            self.chores.fetch()
        self._lead_if_first()

    def _admit(self) -> Snapshot | None:
        def capture() -> Snapshot:
            return self._pending or self.state.capture(copy=False)

        def save(order: m.Save) -> None:
            self.chores.take_over()
            self.chores.checkpoint(self.chores.capture(), order.reason, order.generation)

        return self.team.admit(self.state.position.step, capture, save)

    def _lead_if_first(self) -> None:
        if self.team.rank == 0:
            self.chores.take_over()

    def agree(self, call: Call, work: Callable[[], Note] = Note) -> list[Note]:
        self.has_trained = True
        notes = super().agree(call, lambda: self.chores.tell(work()))
        self.chores.hear(notes)
        return notes

    def record(self, entry: bytes) -> None:
        self.state.journal.append(entry)
        # A loop also ends when its body raises, so newcomers hear of that only once all agree.
        if self._call != "steps":
            self._announce()

    def _announce(self) -> None:
        if self.team.rank == 0:
            self._link.send(m.Entry(len(self.state.journal) - 1, self.state.journal[-1]))

    def before_step(self, opening: Call | None) -> None:
        team, position, onward = self.team, self.state.position, Call("the next step", self._line)
        if opening is not None:
            self.agree(opening)
        elif team.size > 1 and guards.replica_check_due(position.step):
            self._compare(onward, guards.fingerprints(self.replicas.centre()))
        elif team.rounds == self._boundary_rounds:  # a request to park travels in a round
            self.agree(onward)
        self._lead_if_first()
        if self.chores.checkpoint_due():
            with self.replicas.at_centre():
                self._lead_if_first()
                if self.chores.leading:
                    self.chores.checkpoint(self.chores.capture(), "periodic")
        if self.chores.leading:
            self.chores.publish_if_cheap()
            if self._streaming:
                self.pulse.cursor = m.Cursor(position.call, position.epoch, position.offset)
        if team.park_agreed or position.step in self._launch.breakpoints:
            with self.replicas.at_centre():
                self.agree(Call("a change of workers"), self._publish)
                self._admit()
            self._lead_if_first()
        self._boundary_rounds, self.chores.time_to_save = team.rounds, False

    def _publish(self) -> Note:
        if self.chores.leading:
            self.chores.publish()
        return Note()

    def _compare(self, call: Call, replica: list[int]) -> None:
        notes = self.agree(call, lambda: Note({"replica": replica}))
        names = (name for name, _ in self.replicas.centre())
        guards.compare_replicas(names, notes, self.state.position.step)

    def after_step(self, batch: Batch, pace: Pace) -> None:
        step, self.has_trained = self.state.position.step, True
        if self._generation_shown != self.team.generation:  # the supervisor times recoveries
            self._generation_shown = self.team.generation
            self._link.send(m.Stepped(self.team.generation, self.pulse.step or 0))
            self._gauge = Gauge(self.pulse)
        elif self._gauge.count(sum(batch.sizes)):
            if self.chores.leading:
                series = self._gauge.read(self.team.size, pace, self.state.position.noise)
                self.chores.log(series, step - 1)
            self._gauge = Gauge(self.pulse, warm=True)
        if self.setup.rehearsal and self.team.rank == 0:
            self._link.send(m.Trace(step, trace(self.state)))

    def end_loop(self, line: str) -> None:
        first = self.team.rank == 0
        replica = guards.fingerprints(self.replicas.centre())
        self._ending = _Ending(line, replica, self.chores.capture() if first else None, first)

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
            self.chores.checkpoint(ending.snapshot, "end of a loop")
        if not self.chores.leading:
            self.chores.fetch()

    def is_leader(self, line: str) -> bool:
        if not self.live:
            return self.chores.leading
        if self.loop is not None or self.busy or threading.current_thread() is not self._thread:
            return self.chores.leading
        self.after_loop()
        if not self._waited:
            # No step follows that could be redone if the leader died at its work. So the others
            # stay here until it reaches its next call, and the first of them stands in if need be.
            self._waited = True
            call = Call("run.is_leader", line)
            notes = self.team.agree_unless(lambda: self.team.rank == 0, call)
            if notes is None:
                self._duty = call
                self.chores.take_over()
            else:
                self.chores.hear(notes)
                self.chores.fetch()
        return self._duty is not None

    def settle(self) -> None:
        super().settle()
        if self._duty is not None:
            call, self._duty = self._duty, None
            self.chores.publish()
            self.agree(call)

    def log(self, values: dict[str, float]) -> None:
        if self.live or self.chores.leading:
            self.chores.log(values, self.state.position.step)

    def finish(self) -> None:
        """The script has ended. The job has succeeded once a leader's files are stored."""
        _complete_writes()
        if (entry := self.enter("the end of the script", "")) is not None:
            self.journal.replay(entry, "the end of the script", "its last line")

        def work() -> Note:
            if self.team.rank:
                return Note()
            self.chores.take_over()
            self.chores.publish_for_sure()
            self.chores.saver.finish(self._launch.spec.step_timeout)
            self._link.flush()
            tracked = self.state.tracked.plus({})
            return Note({"digest": tracked.digest() if tracked.objects else None})

        notes = self.agree(Call("the end of the script"), work)
        self._link.send(m.Finished(self.state.position.step, notes[0].facts["digest"]))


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
