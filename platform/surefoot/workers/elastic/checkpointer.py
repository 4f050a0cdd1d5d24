"""When a checkpoint is taken, and what goes into it."""

import time
from dataclasses import replace

from surefoot.checkpoints.codec import Encoder, Spares
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.jobs.spec import CheckpointPolicy
from surefoot.protocol import messages as m
from surefoot.storage import Storage
from surefoot.training.state import divergence
from surefoot.training.strategies.base import Strategy
from surefoot.workers.elastic import slices
from surefoot.workers.elastic.checkpoint_writer import CheckpointWriter, Draft
from surefoot.workers.elastic.output_files import OutputFiles
from surefoot.workers.elastic.stamps import Stamper
from surefoot.workers.supervisor_channel import SupervisorChannel

LOOP_END, _PERIODIC = "end of a loop", "periodic"
_LOOP_ENDS_EVERY = 60.0  # seconds


class Checkpointer:
    def __init__(
        self,
        policy: CheckpointPolicy,
        strategy: Strategy,
        files: OutputFiles,
        job: Storage,
        channel: SupervisorChannel,
        stamp: Stamper,
    ) -> None:
        self.writer = CheckpointWriter(job, channel, files.publisher)
        self._policy = policy
        self._strategy = strategy
        self._state = strategy.state
        self._files = files
        self._channel = channel
        self._stamp = stamp
        self._saved_at = time.monotonic()
        self.best = policy.keep_best
        self._score: m.Best | None = None  # the best that this worker has seen
        self._score_sent = True
        self.saved_step: int | None = None  # of this worker's last checkpoint
        self._sliced_in: int | None = None  # the generation of one whose slices are being written
        self._slice_may_be_lost = False
        channel.handlers[m.Joiners] = lambda _: self.writer.hurry()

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
            self._channel.send(self._score)

    def due_by_clock(self) -> bool:
        every = self._policy.every
        due = self._slice_may_be_lost or (every and time.monotonic() - self._saved_at >= every)
        return bool(due and not self.writer.busy)

    def watch_slices(self, generation: int, writing: bool) -> None:
        """At a step boundary. `writing` is whether any member still did in the last step."""
        if self._sliced_in is not None and (generation != self._sliced_in or not writing):
            self._slice_may_be_lost, self._sliced_in = generation != self._sliced_in, None

    def due(self, requested: bool) -> bool:
        """Every member gets the same answer. `requested` is the leader's `due_by_clock`."""
        every, position = self._policy.every_steps, self._state.position
        due = requested or (every is not None and position.step % every == 0)
        return due and position.loop_steps > 0

    def capture(self, spares: Spares | None = None) -> Snapshot | None:
        """None if training has diverged: that state must not push out the last good one."""
        if divergence.bad_tensors(self._state):
            return None
        return self._strategy.export_state(copy=True, spares=spares or self.writer.take_spares())

    def offer(self, generation: int, leading: bool) -> slices.Offer:
        """The best checkpoint is left to the leader alone, as no later one could replace it."""
        state, free = self._state, not self.writer.busy
        layout = slices.layout_of(slices.replicated(state.tracked)) if free else None
        best = self._score is not None and self._score.step == state.position.step
        name = self._stamp() if leading and not best else None
        return slices.Offer(self._channel.worker, generation, layout, name)

    def save_periodic(self, offers: list[slices.Offer], leading: bool) -> str | None:
        """On every member, with the offers of all or with none. The leader gets its name."""
        tensors = list(slices.replicated(self._state.tracked).values()) if offers else []
        ranks = slices.writers_of(tensors, len(offers))
        workers, layouts = [it.worker for it in offers], {it.layout for it in offers}
        name = offers[0].name if any(ranks) and len(layouts) == 1 and None not in layouts else None
        if name is None or leading != (workers[0] == self._channel.worker):
            return self.save(self.capture(), _PERIODIC) if leading else None
        rank, spares = workers.index(self._channel.worker), self.writer.take_spares()
        own = {n: spares.copy(tensor) for n, tensor in enumerate(tensors) if ranks[n] == rank}
        step, empty, writers = self._state.position.step, Snapshot({}, []), max(ranks) + 1
        draft = Draft(name, step, _PERIODIC, empty, slice=own, writers=writers)
        if not leading:
            if own:
                self.writer.save(draft)
            return None
        numbers = {id(spares.leave_out(tensor)): n for n, tensor in enumerate(tensors)}
        if (snapshot := self.capture(spares)) is None:
            return self.save(None, _PERIODIC)
        places = enumerate(map(id, snapshot.tensors))
        sliced = {place: numbers[it] for place, it in places if it in numbers}
        self._sliced_in = offers[0].generation
        snapshot = replace(snapshot, sliced=sliced, sliced_files=len(tensors))
        return self._save(replace(draft, snapshot=snapshot))

    def capture_final(self) -> Snapshot | None:
        """The tracked objects alone, since no job resumes from the script's end."""
        if divergence.bad_tensors(self._state, only_nan_weights=True):
            return None
        encoder = Encoder(copy=True, spares=self.writer.take_spares())
        return Snapshot(self._state.encode_tracked(encoder), encoder.tensors)

    def save(
        self, snapshot: Snapshot | None, reason: str, asked: int | None = None, final: bool = False
    ) -> str | None:
        """With the output files as of their last sync. Returns its name at once."""
        if snapshot is None:
            self._saved_at, self._slice_may_be_lost = time.monotonic(), False
            self._channel.send(m.NotSaved("the state is not finite", asked))
            return None
        step, self._sliced_in = self._state.position.step, None
        return self._save(Draft(self._stamp(), step, reason, snapshot, asked=asked, final=final))

    def _save(self, draft: Draft) -> str:
        self._saved_at, self._slice_may_be_lost, state = time.monotonic(), False, self._state
        self._send_score()
        records = {} if draft.final else state.records.by_folder()
        draft = replace(draft, files=self._files.listing, records=records, calls=len(state.journal))
        self.writer.save(draft, self._interval() if draft.reason == LOOP_END else 0.0)
        self.saved_step = draft.step
        return draft.name

    def _interval(self) -> float:
        """For a loop's end. Once a replay does without some loops, not each needs a checkpoint."""
        policy, joiners = self._policy, self._channel.latest(m.Joiners)
        by_steps = policy.every_steps and self._state.position.step % policy.every_steps == 0
        if by_steps or not self._state.records.dropped or (joiners and joiners.replaying):
            return 0.0
        return min(policy.every or _LOOP_ENDS_EVERY, _LOOP_ENDS_EVERY)
