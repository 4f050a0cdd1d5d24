"""Telling a dead or stuck worker from a slow one, by its heartbeats alone. Pure.

A beat is evidence only of the moment it was sent. So a worker is called stuck, or a group stalled,
by the time of its last beat; one whose beats have stopped is judged on its silence alone.
"""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from surefoot.jobs.spec import JobSpec
from surefoot.protocol import messages as m
from surefoot.protocol.reports import LEASE
from surefoot.supervision.actions import Cause
from surefoot.supervision.roster import Status, WorkerRecord

_IN_TRANSPORT = ("waiting", "communication")
_IN_USER_CODE = ("script", "data", "compute")
_TIME_TO_APPEAR, _TIME_FOR_PIP = 300.0, 3600.0
_STARTING_SILENCE = 60.0  # loading large libraries can hold the interpreter for long
_SUSPECT_SILENCE = 2.0  # once a peer has seen a connection break
_WIDEN_FACTOR = 4
_SLOWEST_FACTOR = 4  # of the longest stretch of user code that has come to an end
_LENIENT_FACTOR = 12  # for a stack that keeps changing, and for code between loops
_NCCL_CONNECT_FACTOR = 6
_MOST_TRANSFER_FACTOR = 8
_BEATS_PER_SECOND = 500  # of all members together; one Ray actor takes a few thousand calls


@dataclass
class Deadlines:
    spec: JobSpec
    longest_stretch: float = 0.0
    _heartbeat_factor: int = 1
    _transfer_factor: int = 1
    _member_heard: float = 0.0
    _all_silent_at: float = -math.inf
    _all_alive_at: float = -math.inf  # every member has taken part in a round since then

    @property
    def heartbeat_limit(self) -> float:
        timeout = self.spec.heartbeat_timeout
        return min(timeout * self._heartbeat_factor, max(timeout, self.spec.step_timeout))

    @property
    def step_limit(self) -> float:
        return max(self.spec.step_timeout, _SLOWEST_FACTOR * self.longest_stretch)

    def beat_every(self, members: int) -> float:
        return min(members / _BEATS_PER_SECOND, self.spec.heartbeat_timeout / 4)

    def allow_longer_silence(self) -> bool:
        """A call that holds the interpreter stops the heartbeat too. False if at the most."""
        before = self.heartbeat_limit
        if before < self.spec.step_timeout:
            self._heartbeat_factor *= _WIDEN_FACTOR
        return self.heartbeat_limit > before

    def allow_longer_transfers(self) -> None:
        self._transfer_factor = min(2 * self._transfer_factor, _MOST_TRANSFER_FACTOR)

    def observe(self, now: float, worker: WorkerRecord, beat: m.Beat) -> None:
        before = worker.beat
        if beat.ticks != before.ticks:
            if before.in_step and before.activity in _IN_USER_CODE:
                self.longest_stretch = max(self.longest_stretch, now - worker.progressed)
            worker.progressed, worker.stack_changed, worker.reported_stuck = now, -math.inf, False
        elif beat.moving:
            worker.stack_changed = now
        if worker.status is Status.MEMBER and beat.rounds > before.rounds:
            self._all_alive_at = max(self._all_alive_at, now)
        worker.beat = beat

    def listen(
        self, now: float, holders: Sequence[WorkerRecord], unreachable: Container[str]
    ) -> None:
        """When several nodes fall silent at once, or all are out of reach, they may train on."""
        self._member_heard = max((holder.heard for holder in holders), default=now)
        quiet, nodes = now - self._member_heard, {holder.node for holder in holders}
        cut_off = len(nodes) > 1 or any(node in unreachable for node in nodes)
        if quiet >= self.heartbeat_limit / 2 and cut_off:
            self._all_silent_at = now if quiet < LEASE else -math.inf

    def out_of_touch(self, now: float, member: WorkerRecord) -> bool:
        """It is past the limit, and still keeps its place."""
        return now - member.heard >= self.heartbeat_limit

    def silent(
        self, now: float, worker: WorkerRecord, broken_at: float | None = None
    ) -> str | None:
        if worker.hello is None:
            limit = _TIME_TO_APPEAR + _TIME_FOR_PIP * bool(self.spec.pip)
            late = now - worker.started >= limit
            return f"its process did not start within {limit:g} s." if late else None
        limit = self.heartbeat_limit
        if worker.status is Status.STARTING:
            limit = max(limit, _STARTING_SILENCE * self._heartbeat_factor)
        excused = self._all_silent_at
        if worker.status is Status.MEMBER and now - worker.heard < LEASE:
            excused = max(excused, self._all_alive_at)
        if now - max(worker.heard, excused) >= limit:
            return f"it sent no heartbeat for {now - worker.heard:.0f} s."
        return None

    def cut_off(self, member: WorkerRecord, broken_at: float, members: int) -> bool:
        """Silent since a connection broke, while a worker that holds the state is being heard."""
        limit = max(_SUSPECT_SILENCE * self._heartbeat_factor, 2 * self.beat_every(members))
        return self._member_heard - max(member.heard, broken_at, self._all_silent_at) >= limit

    def looks_stuck(self, worker: WorkerRecord) -> bool:
        """Worth reporting, though not yet worth replacing."""
        still = worker.heard - max(worker.progressed, worker.stack_changed)
        return self._in_script(worker) and bool(worker.beat.stack) and still >= self.step_limit / 2

    def blocked(
        self, worker: WorkerRecord, generation: int, planned_at: float
    ) -> tuple[Cause, str] | None:
        beat, still = worker.beat, worker.heard - worker.progressed
        if self._in_script(worker):
            same_stack, limit = min(still, worker.heard - worker.stack_changed), self.step_limit
            if beat.in_step or beat.activity != "script":
                stuck = same_stack >= limit or still >= _LENIENT_FACTOR * limit
            else:
                stuck = same_stack >= _LENIENT_FACTOR * limit
            if stuck:
                return "stuck", f"it was stuck in the script for {still:.0f} s.\n{beat.stack}"
        elif (
            worker.status is Status.MEMBER
            and beat.generation < generation
            and min(still, worker.heard - planned_at) >= self.heartbeat_limit
        ):
            return "unreachable", f"it could not get out of a transfer.\n{beat.stack}"
        return None

    def stalled(self, members: Sequence[WorkerRecord], generation: int, stepped: bool) -> bool:
        """All wait for each other, so none is merely slow."""
        beats = [member.beat for member in members]
        patience = self.spec.heartbeat_timeout * self._transfer_factor
        if self.spec.resources.gpu and not stepped:
            patience *= _NCCL_CONNECT_FACTOR
        return (
            len(members) > 1
            and all(b.generation == generation and b.activity not in _IN_USER_CODE for b in beats)
            and any(beat.activity in _IN_TRANSPORT for beat in beats)
            and min(w.heard for w in members) - max(w.progressed for w in members) >= patience
        )

    @staticmethod
    def _in_script(worker: WorkerRecord) -> bool:
        """One that is ready waits for its turn, however its stack may look."""
        return worker.beat.activity in _IN_USER_CODE and worker.status is not Status.READY


def largest_clique(
    members: Sequence[WorkerRecord],
    reached: Mapping[str, frozenset[str]],
    blocked: Container[str] = (),
) -> list[WorkerRecord]:
    """Members that all reach each other, found greedily. Those that hold the state count most."""
    linked = {
        member.id: {
            peer for peer in reached.get(member.id, ()) if member.id in reached.get(peer, ())
        }
        for member in members
    }

    def grown_from(seed: str) -> set[str]:
        clique, candidates = {seed}, linked[seed]
        for member in members:
            if member.id in candidates:
                clique.add(member.id)
                candidates = candidates & linked[member.id]
        return clique

    def worth(clique: list[WorkerRecord]) -> tuple[bool, int, bool, int]:
        can_go_on = any(w.admitted and w.id in reached and w.id not in blocked for w in clique)
        return can_go_on, sum(w.admitted for w in clique), clique[0].id in reached, len(clique)

    cliques, covered = [], set[str]()
    for seed in members:
        if seed.id not in covered:
            names = grown_from(seed.id)
            cliques.append([member for member in members if member.id in names])
            covered |= names
    return max(cliques, key=worth)
