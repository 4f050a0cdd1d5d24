"""Telling a dead or stuck worker from a slow one, by its heartbeats alone. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from surefoot.supervision import messages as m
from surefoot.supervision.actions import Cause
from surefoot.supervision.roster import Status, Worker

_IN_TRANSPORT = ("waiting", "communication")
_IN_USER_CODE = ("script", "data", "compute")
_STARTING_SILENCE = 60.0  # loading large libraries can hold the interpreter for long
_SUSPECT_SILENCE = 2.0  # once a peer has seen a connection break
_SLOWEST_FACTOR = 4  # of the longest stretch of user code that has come to an end
_LENIENT_FACTOR = 12  # for a stack that keeps changing, and for code between loops
_NCCL_CONNECT_FACTOR = 6


@dataclass
class Deadlines:
    heartbeat_timeout: float
    step_timeout: float
    on_gpus: bool = False
    longest_stretch: float = 0.0

    def observe(self, now: float, worker: Worker, beat: m.Beat) -> None:
        before = worker.beat
        if beat.ticks != before.ticks:
            if before.in_step and before.activity in _IN_USER_CODE:
                self.longest_stretch = max(self.longest_stretch, now - worker.ticked)
            worker.ticked, worker.stirred, worker.named = now, 0.0, False
        elif beat.moving:
            worker.stirred = now
        worker.beat = beat

    @property
    def step_limit(self) -> float:
        return max(self.step_timeout, _SLOWEST_FACTOR * self.longest_stretch)

    def silent(self, now: float, worker: Worker, broken_at: float | None) -> str | None:
        """`broken_at` is when a connection broke that no known loss explains."""
        if worker.hello is None:
            return None
        limit = self.heartbeat_timeout
        if worker.status is Status.STARTING:
            limit = max(limit, _STARTING_SILENCE)
        if now - worker.heard >= limit:
            return f"it sent no heartbeat for {limit:g} s."
        suspect = broken_at is not None and worker.status is Status.MEMBER
        if suspect and now - max(worker.heard, broken_at or 0) >= _SUSPECT_SILENCE:
            return "its connections broke and its heartbeats stopped."
        return None

    def looks_stuck(self, now: float, worker: Worker) -> bool:
        """Worth naming, though not yet worth replacing."""
        still = now - max(worker.ticked, worker.stirred)
        in_script = worker.beat.activity in _IN_USER_CODE and bool(worker.beat.stack)
        return in_script and still >= self.step_limit / 2

    def blocked(
        self, now: float, member: Worker, generation: int, planned_at: float
    ) -> tuple[Cause, str] | None:
        beat, still = member.beat, now - member.ticked
        if beat.activity in _IN_USER_CODE:
            strict = (beat.in_step or beat.activity != "script") and (
                not member.stirred or now - member.stirred >= self.step_limit
            )
            if still >= self.step_limit * (1 if strict else _LENIENT_FACTOR):
                return "stuck", f"it was stuck in the script for {still:.0f} s.\n{beat.stack}"
        elif (
            beat.generation < generation and min(still, now - planned_at) >= self.heartbeat_timeout
        ):
            return "unreachable", f"it could not get out of a transfer.\n{beat.stack}"
        return None

    def jammed(self, now: float, members: Sequence[Worker], generation: int, stepped: bool) -> bool:
        """All wait for each other, so none is merely slow."""
        beats = [member.beat for member in members]
        patience = self.heartbeat_timeout
        if self.on_gpus and not stepped:
            patience *= _NCCL_CONNECT_FACTOR
        return (
            len(members) > 1
            and all(b.generation == generation and b.activity not in _IN_USER_CODE for b in beats)
            and any(beat.activity in _IN_TRANSPORT for beat in beats)
            and now - max(member.ticked for member in members) >= patience
        )


def largest_clique(
    members: Sequence[Worker], reached: Mapping[str, frozenset[str]]
) -> list[Worker]:
    """Members that all reach each other, with as many holders of the state as greed finds."""

    def linked(one: Worker, other: Worker) -> bool:
        return other.id in reached.get(one.id, ()) and one.id in reached.get(other.id, ())

    def grown_from(seed: Worker) -> list[Worker]:
        clique = [seed]
        for member in members:
            if member is not seed and all(linked(member, other) for other in clique):
                clique.append(member)
        return [member for member in members if member in clique]

    def worth(clique: list[Worker]) -> tuple[int, bool, int]:
        return sum(w.admitted for w in clique), clique[0].id in reached, len(clique)

    return max(map(grown_from, members), key=worth)
