"""How a worker comes to hold the job's state: from the start state, or from its peers."""

import time

from surefoot.checkpoints.snapshot import Snapshot
from surefoot.protocol import messages as m
from surefoot.training.data.batching import Source
from surefoot.training.data.seeding import reseeding
from surefoot.training.errors import TrainingError
from surefoot.training.state.journal import Journal, Recorded
from surefoot.training.state.new_settings import NewSettings
from surefoot.training.state.training_state import journal_in, objects_in
from surefoot.training.variables.namespaces import call_site
from surefoot.training.variables.script_variables import Watch
from surefoot.workers.elastic.handover import Handover
from surefoot.workers.elastic.replay import Replay
from surefoot.workers.elastic.start_state import StartState

_CAUGHT_UP = 0.2  # seconds of reading: what the others do meanwhile leaves less than that to read


class Joining:
    def __init__(self, handover: Handover, replay: Replay, journal: Journal) -> None:
        self._handover = handover
        self._replay = replay
        self._journal = journal
        self._channel, self._files = handover.channel, handover.files
        self._state = handover.strategy.state
        self._start: StartState | None = None  # only the founder has one
        self._snapshot: Snapshot | None = None
        self._new_settings: NewSettings | None = None
        self._load_at: int | None = None  # the call that the state belongs to, once it is here

    def found(self, start: StartState) -> None:
        """Be the job's first worker, from which all others copy."""
        self._start, self._load_at = start, 0
        self._channel.send(m.Restored(start.step, start.checkpoint, start.invalid))
        self._files.start_from(start.files)
        checks = self._handover.spot_checks
        checks.expected, checks.proven = start.spot_check, start.spot_check is None
        if start.snapshot is not None and (start.new_code or start.only is not None):
            given = self._state.given
            self._new_settings = NewSettings(given, start.snapshot, start.settings, start.only)
        if start.snapshot is None or start.only is not None:
            self._handover.leader.take_over()
            return
        self._replay.checkpoint, journal = start.stored, journal_in(start.snapshot)
        # The others must stop at the state's own call to load it, even if that has ended.
        for call in range(self._hold(start.snapshot)):
            self._replay.announce(call, journal[call])

    def _hold(self, snapshot: Snapshot) -> int:
        call: int = snapshot.part("position")["call"]
        self._snapshot, self._load_at = snapshot, call
        self._replay.learn(snapshot)
        return call

    def keep_new_settings(self) -> None:
        if self._new_settings is not None:
            self._new_settings.keep_in_replay()

    def put_off_loading(self) -> bool:
        """At a `run.once` that comes before the objects of `start_from.only` are tracked."""
        only = self._start.only if self._start else None
        if only is None or self._load_at is None or set(only) <= self._state.tracked.objects.keys():
            return False
        self._load_at += 1
        return True

    def catch_up(self, call: int, stream: Source | None, loop: bool) -> Recorded | None:
        """What the call recorded; or None if the job is at this call, and its state is loaded."""
        variables = self._state.variables
        if call == 0:
            self._files.reach_first_call(new_code=bool(self._start and self._start.new_code))
        first = loop and not variables.begun
        if first:
            variables.begin_loop()
        while call != self._load_at:
            if (recorded := self._replay.take(call)) is not None:
                return recorded
            self._wait_for_admission(call, stream)
        if loop and not first:
            variables.begin_loop()
        data = Watch(variables.data) if stream else None
        self._load()
        if stream and data and data.changes(variables.data):  # it was read as it no longer is
            stream.close()
        self._replay.end()
        self._journal.end_replay()
        return None

    def _wait_for_admission(self, call: int, stream: Source | None) -> None:
        """Or for the call's entry, if that comes first. What is slow is done before `Ready`."""
        channel, group, variables = self._channel, self._handover.group, self._state.variables
        self._handover.prepare()
        if stream is not None:
            variables.begin_loop()
        while stream is not None and (cursor := channel.latest(m.Cursor)) and cursor.call == call:
            started = time.monotonic()
            with variables.ignoring_changes(variables.data), reseeding(variables.generators):
                stream.seek(cursor.bookmarks)
                stream.batch(*cursor.place)
            if time.monotonic() - started < _CAUGHT_UP:
                break
        channel.send(m.Ready())
        channel.wait(lambda: self._replay.has(call) or group.outdated)
        if group.outdated:
            snapshot = self._handover.run()
            assert snapshot is not None
            self._hold(snapshot)
            channel.send(m.Admitted())

    def _load(self) -> None:
        start, state, snapshot = self._start, self._state, self._snapshot
        new_code = start is not None and start.new_code
        state.tracked = state.tracked.refreshed()
        if snapshot is not None:
            state.restore_variables(snapshot, gap=self._journal.gap, new_code=new_code)
            self._handover.strategy.load_state(snapshot)
            state.records.held |= {n: it for n, it in self._replay.read.items() if not it.lazy}
            if start is not None and new_code:
                self._reopen_last_loop(start)
            else:  # a new job's storage has none of them yet
                state.records.release()
        elif start is not None and start.snapshot is not None and start.only is not None:
            self._load_only(start, start.only)
        self._snapshot = self._start = None
        if (new_settings := self._new_settings) is not None:
            self._new_settings = None
            if text := new_settings.apply(self._handover.group.tick):
                self._channel.event("settings_changed", text)
        if self._handover.leader.leading:
            self._files.sync_alone()  # what it has written before its first call
        else:
            self._files.end_replay()
        if start is not None:
            self._handover.strategy.found()
            self._handover.report_holding()
            self._channel.send(m.Ready())
            self._handover.run()
            self._channel.send(m.Admitted())

    def _reopen_last_loop(self, start: StartState) -> None:
        """Even if it had ended, since the new code may make it longer."""
        state = self._state
        state.position.plans = {
            site: plan | {"calls": 0} for site, plan in state.position.plans.items()
        }
        state.records.forget(state.position.call, ended=len(state.journal) > state.position.call)
        del state.journal[state.position.call :]
        # What follows a loop that runs many times is between loops, and is about to run again.
        if start.final is not None and call_site() not in self._journal.sites:
            if misfit := state.misfit(start.final, list(state.tracked.objects)):
                self._warn_of_final(misfit)
            else:
                state.restore_weights(start.final)

    def _load_only(self, start: StartState, names: list[str]) -> None:
        assert start.snapshot is not None
        state, snapshot = self._state, start.snapshot
        if start.final is not None:
            if not (misfit := state.misfit(start.final, names)):
                snapshot = start.final
            else:
                self._warn_of_final(misfit)
        saved = objects_in(snapshot)
        if missing := [n for n in names if n not in state.tracked.objects or n not in saved]:
            raise TrainingError(
                f"start_from.only names {missing}, but the checkpoint holds {saved} and the "
                f"script tracks {list(state.tracked.objects)} before its first loop."
            )
        state.given.note()
        state.restore_only(snapshot, names)

    def _warn_of_final(self, misfit: str) -> None:
        text = (
            f"The weights are those of the last loop's end, since the source's script changed "
            f"{misfit} afterwards into something that does not fit this one's."
        )
        self._channel.event("warning", text)
