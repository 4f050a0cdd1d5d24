"""How a worker comes to hold the job's state: from the start state, or from its peers."""

import time

from surefoot.checkpoints.snapshot import Snapshot
from surefoot.protocol import messages as m
from surefoot.training.data.batching import Source
from surefoot.training.errors import TrainingError
from surefoot.training.state.training_state import objects_in
from surefoot.workers.elastic.handover import Handover
from surefoot.workers.elastic.replay import Replay
from surefoot.workers.elastic.start_state import StartState


class Joining:
    def __init__(self, handover: Handover, replay: Replay) -> None:
        self._handover = handover
        self._replay = replay
        self._channel, self._files = handover.channel, handover.files
        self._state = handover.strategy.state
        self._start: StartState | None = None  # only the founder has one
        self._snapshot: Snapshot | None = None
        self._load_at: int | None = None  # the call that the state belongs to, once it is here

    def found(self, start: StartState) -> None:
        """Be the job's first worker, from which all others copy."""
        self._start, self._load_at = start, 0
        self._channel.send(m.Restored(start.step, start.checkpoint, start.invalid))
        self._files.start_from(start.files)
        if start.snapshot is None or start.only is not None:
            self._handover.leader.take_over()
            return
        journal = start.snapshot.part("journal")
        # The others must stop at the state's own call to load it, even if that has ended.
        for call in range(self._hold(start.snapshot)):
            self._replay.announce(call, journal[call])

    def _hold(self, snapshot: Snapshot) -> int:
        call: int = snapshot.part("position")["call"]
        self._snapshot, self._load_at = snapshot, call
        self._replay.learn(snapshot)
        return call

    def catch_up(self, call: int, stream: Source | None) -> bytes | None:
        """The call's journal entry; or None if the job is at this call, and its state is loaded."""
        while call != self._load_at:
            if (entry := self._replay.take(call)) is not None:
                return entry
            self._wait_for_admission(call, stream)
        self._load()
        self._replay.end()
        return None

    def _wait_for_admission(self, call: int, stream: Source | None) -> None:
        """Or for the call's entry, if that comes first. What is slow is done before `Ready`."""
        channel, group = self._channel, self._handover.group
        while stream is not None and (cursor := channel.latest(m.Cursor)) and cursor.call == call:
            started = time.monotonic()
            stream.batch(cursor.epoch, cursor.offset)
            if time.monotonic() - started < 1:  # near enough that the others will hardly wait
                break
        channel.send(m.Ready())
        channel.wait(lambda: self._replay.has(call) or group.outdated)
        if group.outdated:
            snapshot = self._handover.run()
            assert snapshot is not None
            self._hold(snapshot)
            channel.send(m.Admitted())

    def _load(self) -> None:
        start, state = self._start, self._state
        state.tracked = state.tracked.refreshed()
        if self._snapshot is not None:
            self._handover.strategy.load_state(self._snapshot)
        elif start is not None and start.snapshot is not None and start.only is not None:
            self._load_only(start.snapshot, start.only)
        self._snapshot = self._start = None
        self._handover.checkpointer.note_initial_state()
        if start is None:
            self._files.restore(keep_newer=False)
            return
        if self._handover.leader.leading:
            self._files.sync_alone()  # what it has written before its first call
        self._channel.send(m.Ready())
        self._handover.run()
        self._channel.send(m.Admitted())

    def _load_only(self, snapshot: Snapshot, names: list[str]) -> None:
        state, saved = self._state, objects_in(snapshot)
        if missing := [n for n in names if n not in state.tracked.objects or n not in saved]:
            raise TrainingError(
                f"start_from.only names {missing}, but the checkpoint holds {saved} and the "
                f"script tracks {list(state.tracked.objects)} before its first loop."
            )
        state.restore_only(snapshot, names)
