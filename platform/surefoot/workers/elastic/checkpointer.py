"""When a checkpoint is taken, and what goes into it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from surefoot.checkpoints.codec import Encoder, Spares
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.checkpoints.writing import ALONE
from surefoot.jobs.spec import CheckpointPolicy
from surefoot.protocol import messages as m
from surefoot.training.comm.rounds import Call, RoundMessage
from surefoot.training.nested import fingerprints
from surefoot.training.state import divergence
from surefoot.training.strategies.base import Strategy
from surefoot.workers.elastic import slices
from surefoot.workers.elastic.checkpoint_writer import CheckpointWriter, Draft
from surefoot.workers.elastic.leader import Leader
from surefoot.workers.elastic.output_files import OutputFiles
from surefoot.workers.elastic.stamps import Stamper
from surefoot.workers.supervisor_channel import SupervisorChannel

LOOP_END, PERIODIC, SCRIPT_END = "end of a loop", "periodic", "end of the script"
_LOOP_ENDS_EVERY = 60.0  # seconds


@dataclass(eq=False)
class Checkpointer:
    """For a job in which every member holds the whole state."""

    policy: CheckpointPolicy
    strategy: Strategy
    files: OutputFiles
    leader: Leader
    writer: CheckpointWriter
    channel: SupervisorChannel
    stamp: Stamper

    def __post_init__(self) -> None:
        self._state, self._group = self.strategy.state, self.strategy.group
        self._saved_at = time.monotonic()
        self.best = self.policy.keep_best
        self._score: m.Best | None = None  # the best that this worker has seen
        self._score_sent = True
        self._saved_step: int | None = None  # of this worker's last checkpoint
        self._sliced_in: int | None = None  # the generation of one whose slices are being written
        self._slice_may_be_lost = False
        self.channel.handlers[m.Joiners] = lambda _: self.writer.hurry()

    def note_metrics(self, values: dict[str, float], in_step: bool, leading: bool) -> None:
        """One that is logged in a step belongs to the weights at that step's end."""
        if self.best is None or (value := values.get(self.best.metric)) is None:
            return
        step = self._state.position.step + in_step
        if step and self.best.prefers(value, self._score.value if self._score else None):
            self._score, self._score_sent = m.Best(step, value), False
        if leading and not in_step:
            self._send_score()

    def wants_best(self) -> int:
        return -1 if self._score is None or self._score_sent else self._score.step

    def _send_score(self) -> None:
        if self._score is not None and not self._score_sent:
            self._score_sent = True
            self.writer.keep(self._score.step)
            self.channel.send(self._score)

    def due_by_clock(self) -> bool:
        every = self.policy.every
        due = self._slice_may_be_lost or (every and time.monotonic() - self._saved_at >= every)
        return bool(due and not self.writer.busy)

    def watch_slices(self, generation: int, writing: bool) -> None:
        """At a step boundary. `writing` is whether any member still did in the last step."""
        if self._sliced_in is not None and (generation != self._sliced_in or not writing):
            self._slice_may_be_lost, self._sliced_in = generation != self._sliced_in, None

    def due(self, requested: bool) -> bool:
        """Every member gets the same answer. `requested` is the leader's `due_by_clock`."""
        every, position = self.policy.every_steps, self._state.position
        due = requested or (every is not None and position.step % every == 0)
        return due and position.loop_steps > 0

    def due_alone(self, step: int) -> bool:
        """In an asynchronous loop, where the job's count of steps rises by leaps."""
        every = self.policy.every_steps
        by_steps = every is not None and step // every > (self._saved_step or 0) // every
        return (by_steps and not self.writer.busy) or self.due_by_clock()

    def save_alone(self) -> None:
        self._save_alone(self._capture(), PERIODIC)

    @property
    def _is_best(self) -> bool:
        return self._score is not None and self._score.step == self._state.position.step

    def _capture(self, spares: Spares | None = None) -> Snapshot | None:
        """None if training has diverged: that state must not push out the last good one."""
        if divergence.bad_tensors(self._state):
            return None
        return self.strategy.export_state(copy=True, spares=spares or self.writer.take_spares())

    def _offer(self) -> RoundMessage[slices.Offer]:
        """The best checkpoint is left to the leader alone, as no later one could replace it."""
        free = not self.writer.busy
        layout = slices.layout_of(slices.replicated(self._state.tracked)) if free else None
        name = self.stamp() if self.leader.leading and not self._is_best else None
        return RoundMessage(slices.Offer(self.channel.worker, self._group.generation, layout, name))

    def save_periodic(self) -> str | None:
        """On every member. The leader gets its name."""
        offers = []
        if self._group.size > 1 and not self.strategy.config.sync.periodic:  # optimisers differ
            messages = self.strategy.run_round(Call("a checkpoint's slices"), self._offer)
            offers = [message.body for message in messages]
            self.leader.take_over_if_first()
        tensors = list(slices.replicated(self._state.tracked).values()) if offers else []
        ranks, leading = slices.writers_of(tensors, len(offers)), self.leader.leading
        workers, layouts = [it.worker for it in offers], {it.layout for it in offers}
        name = offers[0].name if any(ranks) and len(layouts) == 1 and None not in layouts else None
        if name is None or leading != (workers[0] == self.channel.worker):
            return self._save_alone(self._capture(), PERIODIC) if leading else None
        rank, spares = workers.index(self.channel.worker), self.writer.take_spares()
        own = {n: {ALONE: spares.copy(it)} for n, it in enumerate(tensors) if ranks[n] == rank}
        step, empty, writers = self._state.position.step, Snapshot({}, []), max(ranks) + 1
        draft = Draft(name, step, PERIODIC, empty, slice=own, writers=writers)
        if not leading:
            if own:
                self.writer.save(draft)
            return None
        numbers = {id(spares.leave_out(tensor)): n for n, tensor in enumerate(tensors)}
        if (snapshot := self._capture(spares)) is None:
            return self._save_alone(None, PERIODIC)
        places = enumerate(map(id, snapshot.tensors))
        sliced = {place: (numbers[it], ALONE) for place, it in places if it in numbers}
        self._sliced_in = offers[0].generation
        snapshot = replace(snapshot, sliced=sliced, sliced_files=len(tensors))
        return self._save(replace(draft, snapshot=snapshot))

    def save_as_ordered(self, order: m.Save) -> str | None:
        """While the members are parked."""
        self.leader.take_over()
        return self._save_alone(self._capture(), order.reason, order.generation)

    def at_loop_end(self, record: Callable[[Spares | None], None]) -> Callable[[], str | None]:
        """On every member. `record` makes the journal's entry. Call the result to save the copy."""
        if self._group.rank:
            record(None)
            return lambda: None
        record(spares := self.writer.take_spares())
        return partial(self._save_alone, self._capture(spares), LOOP_END)

    def save_final(self, loop_end_weights: list[int] | None, timeout: float) -> None:
        """On every member, at the script's end. It returns once all checkpoints are written."""
        divergence.require_finite_weights(self._state)

        def work() -> RoundMessage[None]:
            if self._group.rank == 0:
                self.leader.take_over()
                self._finish_writing(timeout)
                # The last loop's checkpoint may have been lost with the leader that took it.
                if loop_end_weights is not None and (
                    self._saved_step != self._state.position.step or self._differ(loop_end_weights)
                ):
                    self._save_alone(self._capture_final(), SCRIPT_END, final=True)
                    self._finish_writing(timeout)
            return RoundMessage(None)

        self.strategy.run_round(Call("the job's last checkpoint"), work)

    def _finish_writing(self, timeout: float) -> None:
        while not self.files.publisher.finish(1.0):  # however long the storage is down
            self._group.tick()
        self.writer.finish(timeout)
        self.channel.flush()

    def _differ(self, weights: list[int]) -> bool:
        return weights != fingerprints(it for _, it in self._state.tracked.weights())

    def _capture_final(self, spares: Spares | None = None) -> Snapshot:
        """The tracked objects alone, since no job resumes from the script's end."""
        encoder = Encoder(copy=True, spares=spares or self.writer.take_spares())
        return Snapshot(self._state.encode_tracked(encoder), encoder.tensors)

    def _save_alone(
        self, snapshot: Snapshot | None, reason: str, asked: int | None = None, final: bool = False
    ) -> str | None:
        if snapshot is None:
            self._give_up("the state is not finite", asked)
            return None
        step, self._sliced_in = self._state.position.step, None
        return self._save(Draft(self.stamp(), step, reason, snapshot, asked=asked, final=final))

    def _give_up(self, why: str, asked: int | None = None) -> None:
        self._saved_at, self._slice_may_be_lost = time.monotonic(), False
        self.channel.send(m.NotSaved(why, asked))

    def _save(self, draft: Draft) -> str:
        """With the output files as of their last sync. Returns its name at once."""
        self._saved_at, self._slice_may_be_lost, state = time.monotonic(), False, self._state
        self._send_score()
        records = {} if draft.final else state.records.by_folder() | dict(draft.records)
        draft = replace(draft, files=self.files.listing, records=records, calls=len(state.journal))
        deferrable = draft.reason == LOOP_END and not draft.awaited
        self.writer.save(draft, self._interval() if deferrable else 0.0)
        self._saved_step = draft.step
        return draft.name

    def _interval(self) -> float:
        """For a loop's end. Once a replay does without some loops, not each needs a checkpoint."""
        policy, joiners = self.policy, self.channel.latest(m.Joiners)
        by_steps = policy.every_steps and self._state.position.step % policy.every_steps == 0
        if by_steps or not self._state.records.dropped or (joiners and joiners.replaying):
            return 0.0
        return min(policy.every or _LOOP_ENDS_EVERY, _LOOP_ENDS_EVERY)
