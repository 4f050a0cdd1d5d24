"""Who trains: the state machine that numbers the generations of a job's group.

A member leaves a generation only for the next one, or for good. Newcomers are added, and healthy
members removed, only while all members are parked at one step boundary.
"""

from dataclasses import dataclass, field

from surefoot.jobs.reports import Launch
from surefoot.supervision import messages as m
from surefoot.supervision.actions import Cause, Outcome
from surefoot.supervision.deadlines import largest_clique
from surefoot.supervision.machine import ABRUPT_GRACE, Machine
from surefoot.supervision.roster import Status, Worker

_SAVE_RETRY = 5.0  # seconds of training before a failed checkpoint-and-stop is tried again
_CANCEL_GRACE, _CANCEL_SAVE_GRACE = 2.0, 20.0
_FAILED_GROUPS_TO_HALVE = 3


@dataclass
class _Generation:
    number: int
    began: float
    arrived: set[str] = field(default_factory=set)
    parked: dict[str, int] = field(default_factory=dict)
    park_sent: bool = False
    stepped: bool = False
    save_sent: float | None = None
    saved: bool | None = None
    probe_sent: float | None = None
    reached: dict[str, frozenset[str]] = field(default_factory=dict)
    spoiled: bool = False  # it lost a member, or a connection


class Membership(Machine):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self.generation = _Generation(0, 0.0)
        self.founder: Worker | None = None
        self._breakpoints = launch.breakpoints
        self._broken_at: float | None = None
        self._failed_groups = 0  # in a row, with no member lost and no round finished
        self._rounds = 0
        self._save_after = 0.0
        self._cancelled_at: float | None = None
        self._resizing_since: float | None = None

    def saved(self, generation: int, committed: bool) -> None:
        """The answer to a `Save`."""
        if generation == self.generation.number:
            self.generation.saved = committed

    def _hear(self, now: float, worker: Worker, message: m.Message) -> None:
        generation = self.generation
        current = getattr(message, "generation", None) == generation.number
        match message:
            case m.Hello():
                self.founder = self.founder or worker
                self.roster.send(worker, m.Begin(worker is self.founder, generation.number))
            case m.Beat(step=int(step)) if worker.admitted:
                self.setbacks.reach(step)
                if message.rounds > self._rounds:
                    self._rounds, self._failed_groups = message.rounds, 0
            case m.Restored():
                self.setbacks.restore(message.step)
            case m.Ready() if worker.status is Status.STARTING:
                worker.status = Status.READY
            case m.Admitted():
                self.roster.admit(worker)
            case m.Parked() if current:
                generation.parked[worker.id] = message.step
                self.setbacks.reach(message.step)
            case m.Arrived() if current:
                generation.arrived.add(worker.id)
                if len(generation.arrived) == len(self.members) > 1:
                    self._broken_at = None
                    self._send_members(m.Connect(generation.number))
            case m.Stepped() if current and not generation.stepped:
                self._stepped(now, message.step)
            case m.Stateless() if current:
                self._start_over(now, "node", "the workers that held the state were lost.")
            case m.Broken() if current and not generation.spoiled:
                self._broken_at = now
                self._fail_group(now, since=now, probe=self._failed_groups > 0)
            case m.Reached() if message.probe == generation.number:
                generation.reached[worker.id] = message.peers
            case m.Finished():
                self.setbacks.reach(message.step)
                outcome = Outcome("succeeded", f"Finished {message.step} steps.", message.digest)
                self.end(now, outcome, self.spec.step_timeout)
            case m.Failed():
                self._failed(now, worker, message)

    def _stepped(self, now: float, step: int) -> None:
        self.generation.stepped = True
        self.setbacks.reach(step)
        if recovery := self.setbacks.recover(now):
            self.roster.actions.append(recovery)
        if self._resizing_since is not None:
            size, seconds, self._resizing_since = (
                len(self.members),
                now - self._resizing_since,
                None,
            )
            text = f"Training on {_workers(size)}. The change and one step took {seconds:.2f} s."
            self.roster.tell("resized", text, workers=size, seconds=seconds)

    def _failed(self, now: float, worker: Worker, failure: m.Failed) -> None:
        others_train = self.setbacks.has_stepped and worker is not self.founder
        if failure.blame == "node":
            self._lose(now, worker, "crashed", f"{failure.summary}\n{failure.traceback}")
        elif failure.joining and others_train:
            self._lose(now, worker, "refused", f"it could not join. {failure.summary}")
        else:
            self.end(now, Outcome("failed", failure.summary, error=failure.traceback))

    def _lose(self, now: float, worker: Worker, cause: Cause, why: str) -> None:
        self.roster.lose(now, worker, cause, why)
        if worker in self.members:
            self.members.remove(worker)
            self.setbacks.strike(worker.ticked if cause in ("stuck", "silent") else now)
            self.generation.spoiled, self.generation.probe_sent = True, None
            self._broken_at, self._failed_groups = None, 0
            if not self.members:
                self._start_over(now, cause, why)
        elif worker is self.founder and not self.members:
            self._start_over(now, cause, why)

    def _fail_group(self, now: float, since: float, probe: bool) -> None:
        generation = self.generation
        self.setbacks.strike(since)
        self._failed_groups += 1
        generation.spoiled = True
        if probe:
            generation.probe_sent = now
            self._send_members(m.Probe(generation.number, tuple(w.id for w in self.members)))

    def _start_over(self, now: float, cause: Cause, why: str) -> None:
        """Go back to the checkpoint. Newcomers may have replayed past it, so they start again too."""
        if outcome := self.setbacks.lose_all(cause, why):
            self.end(now, outcome)
            return
        for worker in self.roster.present():
            self.roster.dismiss(now, worker, "stop", ABRUPT_GRACE)
        self.members, self.founder, self._rounds, self.breakpoint = [], None, 0, None
        self.generation = _Generation(self.generation.number + 1, now)

    def _advance(self, now: float) -> None:
        stop = self.roster.orders.stop
        self._cancelled_at = None if stop != "cancel" else self._cancelled_at or now
        self._enforce_deadlines(now)
        grace = _CANCEL_GRACE if self.generation.save_sent is None else _CANCEL_SAVE_GRACE
        overdue = self._cancelled_at is not None and now - self._cancelled_at >= grace
        if stop and (overdue or not self.members):
            self.end(now, Outcome("stopped", "Stopped without a new checkpoint."))
        if self.outcome is not None:
            return
        self._staff(now)
        generation = self.generation
        if not self.members:
            self._found(now)
        elif generation.probe_sent is not None:
            answered = len(generation.reached) == len(self.members)
            if answered or now - generation.probe_sent >= self.spec.heartbeat_timeout:
                self._keep_those_who_reach_each_other(now)
        elif generation.spoiled:
            self._plan(now, self.members)
        elif len(generation.parked) == len(self.members):
            self._at_boundary(now)
        elif not generation.park_sent and self._wants_boundary(now):
            generation.park_sent = True
            self._send_members(m.Park(generation.number))

    def _enforce_deadlines(self, now: float) -> None:
        deadlines, generation = self.deadlines, self.generation
        for worker in self.roster.present():
            if not worker.present:  # dismissed since the loop began
                continue
            if why := deadlines.silent(now, worker, self._broken_at):
                self._lose(now, worker, "silent", why)
            elif worker.status is Status.MEMBER and (
                verdict := deadlines.blocked(now, worker, generation.number, generation.began)
            ):
                self._lose(now, worker, *verdict)
            elif not worker.named and deadlines.looks_stuck(now, worker):
                worker.named, stack = True, worker.beat.stack
                text = f"Worker {worker.id} has not moved for {now - worker.ticked:.0f} s.\n{stack}"
                self.roster.tell("worker_stuck", text, worker.id, stack=stack)
        if not generation.spoiled and deadlines.jammed(
            now, self.members, generation.number, generation.stepped
        ):
            self._fail_group(now, since=max(w.ticked for w in self.members), probe=True)

    def _staff(self, now: float) -> None:
        for worker in self.roster.excess():
            if worker.present and worker.status is not Status.MEMBER:
                self._dismiss(now, worker, ABRUPT_GRACE)
                if worker is self.founder and not self.members:
                    self._start_over(now, "node", "")
        if not self.roster.orders.stop:
            self.roster.fill(now)

    def _dismiss(self, now: float, worker: Worker, grace: float) -> None:
        cause = "drain" if self.roster.under_notice(worker) else "shrink"
        self.roster.dismiss(now, worker, cause, grace)

    def _found(self, now: float) -> None:
        ready, founder = self.roster.having(Status.READY), self.founder
        if founder in ready and len(ready) >= min(self.spec.workers.min, self.roster.wanted):
            self._plan(now, sorted(ready, key=lambda worker: worker is not founder))

    def _staying(self) -> list[Worker]:
        excess = self.roster.excess()
        return [member for member in self.members if member not in excess]

    def _all_must_go(self) -> bool:
        if self.roster.orders.stop:
            return True
        if self._staying() or self.roster.having(Status.READY):
            return False
        # Members that are only being moved wait for their successors, and hand over in memory.
        return not self.roster.wanted or all(map(self.roster.under_notice, self.members))

    def _wants_boundary(self, now: float) -> bool:
        if self._all_must_go():
            return now >= self._save_after
        return bool(self.roster.having(Status.READY)) or 0 < len(self._staying()) < len(
            self.members
        )

    def _at_boundary(self, now: float) -> None:
        orders, step = self.roster.orders, self.generation.parked[self.members[0].id]
        if self._all_must_go() and now >= self._save_after and self._save_and_go(now, step):
            return
        if step in self._breakpoints and (
            orders.released < step or self.roster.having(Status.STARTING)
        ):
            self.breakpoint = step
            return
        staying, ready = self._staying() or self.members, self.roster.having(Status.READY)
        for member in self.members:
            if member not in staying:
                self._dismiss(now, member, self.spec.step_timeout)  # it may be writing a checkpoint
        if ready or staying != self.members:
            self._resizing_since = now
        self._plan(now, staying + ready)

    def _save_and_go(self, now: float, step: int) -> bool:
        """False if the checkpoint has failed, and training must go on."""
        generation, stop = self.generation, self.roster.orders.stop
        if generation.save_sent is None:
            generation.save_sent = now
            self.roster.send(
                self.members[0], m.Save(generation.number, "stop" if stop else "drain")
            )
        elif generation.saved and stop:
            self.end(now, Outcome("stopped", f"Stopped with a checkpoint at step {step}."))
        elif generation.saved:
            for member in self.members:
                self._dismiss(now, member, ABRUPT_GRACE)
            self.setbacks.strike(now)
            self._start_over(now, "node", "")
        elif generation.saved is False or now - generation.save_sent >= self.spec.step_timeout:
            self._save_after = now + _SAVE_RETRY
            return False
        return True

    def _keep_those_who_reach_each_other(self, now: float) -> None:
        kept = largest_clique(self.members, self.generation.reached)
        if len(kept) == len(self.members) and self._failed_groups >= _FAILED_GROUPS_TO_HALVE:
            kept = kept[: len(kept) // 2]  # every pair works, and still the whole does not
        names = ", ".join(member.id for member in kept)
        for member in [member for member in self.members if member not in kept]:
            self._lose(now, member, "unreachable", f"it could not exchange data with {names}.")
        self._plan(now, kept)

    def _plan(self, now: float, members: list[Worker]) -> None:
        self.generation = _Generation(self.generation.number + 1, now)
        self.members, self.breakpoint = list(members), None
        for member in members:
            if member.status is not Status.MEMBER:
                member.status, member.ticked = Status.MEMBER, now
        self._send_members(m.Plan(self.generation.number, tuple(w.id for w in members)))

    def _send_members(self, message: m.Message) -> None:
        for member in self.members:
            self.roster.send(member, message)

    @property
    def reason(self) -> str:
        starting = len(self.roster.having(Status.STARTING, Status.READY))
        if not self.members:
            ready = len(self.roster.having(Status.READY))
            again = " from the last checkpoint" if self.setbacks.recovering else ""
            needed = min(self.spec.workers.min, self.roster.wanted or self.spec.workers.min)
            return f"Starting{again}: {ready} of {_workers(needed)} ready."
        if self._all_must_go():
            failed = " The last try failed; see the events." if self._save_after else ""
            return f"Stopping at the next step boundary, with a checkpoint.{failed}"
        if stuck := [member.id for member in self.members if member.named]:
            return f"Waiting for {', '.join(stuck)}, which has not moved; see the events."
        doing = "Recovering" if self.setbacks.recovering else "Training"
        more = f", with {starting} more starting" if starting else ""
        return f"{doing} on {_workers(len(self.members))}{more}."


def _workers(count: int) -> str:
    return f"{count} worker{'' if count == 1 else 's'}"
