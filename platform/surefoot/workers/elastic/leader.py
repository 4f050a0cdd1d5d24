"""The leader's leader: metrics, output files and checkpoints. Any member can take them over."""

import time
from collections import deque
from itertools import count

from surefoot.checkpoints.catalog import ARTIFACTS
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch, MetricPoint
from surefoot.storage import Storage
from surefoot.training.comm.group import RoundMessage
from surefoot.training.session import Setup
from surefoot.training.state import guards
from surefoot.training.state.training_state import TrainingState
from surefoot.workers.elastic.checkpoint_writer import CheckpointWriter, Draft
from surefoot.workers.elastic.output_files import Outputs
from surefoot.workers.supervisor_channel import SupervisorChannel

# Between checkpoints, publishing files may take this part of the time, after a first allowance.
_PUBLISH_SHARE, _PUBLISH_BURST = 0.05, 2.0
_RETRY_EVERY = 2.0


class Leader:
    def __init__(
        self, launch: Launch, setup: Setup, channel: SupervisorChannel, state: TrainingState
    ) -> None:
        job = Storage(launch.storage_url).job(launch.job_id)
        self.leading = False
        self.outputs = Outputs(setup.output_dir, job, self.stamp)
        self.saver = CheckpointWriter(job, channel)
        self._launch = launch
        self._channel = channel
        self._state = state
        self._serial = count()
        # Kept until the leader has delivered its own, as it may die first.
        self._recent: deque[MetricPoint] = deque(maxlen=100_000)
        self._announced = ""
        self._publish_after = 0.0
        self._storage_failing = False
        self._saved_at = time.monotonic()
        self.time_to_save = False  # as all members have heard since the last step boundary
        self.infinite_by_design: set[str] = set()

    def stamp(self) -> str:
        """A name that sorts after all earlier ones of this job, whichever worker made them."""
        generation = max(self._channel.generation(m.Regroup), self._channel.generation(m.Begin))
        return f"{self._launch.attempt:05}-{generation:07}-{next(self._serial):09}"

    def take_over(self) -> None:
        if not self.leading:
            self.leading = True
            self._channel.record(*self._recent)
            self._recent.clear()
            self.fetch()

    def log(self, values: dict[str, float], step: int) -> None:
        now = time.time()
        points = [MetricPoint(now, name, step, value) for name, value in values.items()]
        if self.leading:
            self._channel.record(*points)
        else:
            self._recent.extend(points)

    def tell(self, note: RoundMessage) -> RoundMessage:
        """Add to a round's note what the other members must know to stand in for the leader."""
        published, every = self.outputs.published, self._launch.spec.checkpoint.every
        if self.leading:
            note.facts["delivered"] = self._channel.delivered_step
        if self.leading and every and time.monotonic() - self._saved_at >= every:
            note.facts["save"] = not self.saver.busy
        if self.leading and published.stamp > self._announced:
            note.facts["outputs"] = published.stamp, ARTIFACTS.dump_python(published.artifacts)
        return note

    def hear(self, notes: list[RoundMessage]) -> None:
        for note in notes:
            self.time_to_save |= note.facts.get("save", False)
            while self._recent and self._recent[0].step < note.facts.get("delivered", -1):
                self._recent.popleft()
            if "outputs" in note.facts:
                self._announced, listing = note.facts["outputs"]
                self.outputs.learn(m.Published(self._announced, ARTIFACTS.validate_python(listing)))

    def fetch(self) -> None:
        self.outputs.learn(self._channel.latest(m.Published))
        try:
            self.outputs.fetch()
        except Exception as error:  # each kind of storage has errors of its own
            self._channel.event("storage_failed", f"Could not fetch the output files: {error}")

    def publish(self) -> bool:
        started = time.monotonic()
        try:
            if published := self.outputs.publish():
                self._channel.send(published)
            self._storage_failing = False
        except Exception as error:
            if not self._storage_failing:
                self._channel.event("storage_failed", f"Could not store the output files: {error}")
            self._storage_failing = True
        now = time.monotonic()
        earliest = now - _PUBLISH_BURST / _PUBLISH_SHARE
        self._publish_after = max(self._publish_after, earliest) + (now - started) / _PUBLISH_SHARE
        if self._storage_failing:
            self._publish_after = max(self._publish_after, now + _RETRY_EVERY)
        return not self._storage_failing

    def publish_for_sure(self) -> None:
        while not self.publish():
            time.sleep(_RETRY_EVERY)

    def checkpoint_due(self) -> bool:
        """Every member gets the same answer."""
        every, position = self._launch.spec.checkpoint.every_steps, self._state.position
        due = self.time_to_save or (every is not None and position.step % every == 0)
        return due and position.loop_steps > 0

    def publish_if_cheap(self) -> None:
        if time.monotonic() >= self._publish_after:
            self.publish()

    def capture(self) -> Snapshot | None:
        """None if training has diverged: that state must not push out the last good one."""
        state = self._state
        if state.position.bad_steps or guards.non_finite(state.tracked) - self.infinite_by_design:
            return None
        return state.capture(copy=True, spares=self.saver.take_spares())

    def checkpoint(self, snapshot: Snapshot | None, reason: str, asked: int | None = None) -> None:
        step = self._state.position.step
        self._saved_at = time.monotonic()
        if snapshot is None:
            self._channel.send(m.NotSaved("the loss or the weights are not finite", asked))
        elif not self.publish():
            self._channel.send(m.NotSaved("the output files could not be stored", asked))
        else:
            artifacts = self.outputs.published.artifacts
            self.saver.save(Draft(self.stamp(), step, reason, snapshot, artifacts, asked))
