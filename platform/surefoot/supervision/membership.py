"""Who trains: the state machine that numbers the generations of a job's group.

A member leaves a generation only for the next one, or for good. Joiners are added, and healthy
members removed, only while all members are parked at one step boundary.
"""

from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch
from surefoot.supervision.actions import Outcome
from surefoot.supervision.failure_policy import listed
from surefoot.supervision.machine import ABRUPT_GRACE
from surefoot.supervision.recovery import Recovery
from surefoot.supervision.roster import Status, WorkerRecord

_SAVE_RETRY = 5.0  # seconds of training before a failed checkpoint-and-stop is tried again
_CANCEL_GRACE, _CANCEL_SAVE_GRACE = 2.0, 20.0
_GRACE_AFTER_SAVE = 15.0  # the leader takes the checkpoint's spot check as it leaves


class Membership(Recovery):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        if launch.lost is not None:
            seconds, self.failures.step = launch.lost
            self.failures.interrupt(-seconds)  # a supervisor's clock starts at 0
        self._breakpoints = launch.breakpoints
        self._save_after = 0.0
        self._save_patience = self.spec.step_timeout
        self._cancelled_at: float | None = None
        self._resizing_since: float | None = None

    def saved(self, generation: int, committed: bool) -> None:
        """The answer to a `Save`."""
        if generation == self.generation.number:
            self.generation.saved = committed

    def _hear(self, now: float, worker: WorkerRecord, message: m.Message) -> None:
        generation = self.generation
        ours = getattr(message, "generation", None) == generation.number
        current = ours and not generation.broken
        match message:
            case m.Beat(step=int(step)) if worker.admitted:
                self.failures.reach(step)
                if message.rounds > self._rounds:
                    self._rounds, self._failed_groups = message.rounds, 0
            case m.Hello():
                self.founder = self.founder or worker
                begin = m.Begin(worker is self.founder, generation.number, worker.node)
                self.roster.send(worker, begin)
            case m.Restored():
                self.failures.restore(message.step)
            case m.Ready() if worker.status is Status.STARTING:
                worker.status = Status.READY
            case m.Admitted():
                self.roster.admit(worker)
            case m.Parked() if current:
                generation.parked[worker.id] = message.step
                self.failures.reach(message.step)
            case m.Arrived() if current:
                generation.arrived.add(worker.id)
                if len(generation.arrived) == len(self.members) > 1:
                    self._broken_at = None
                    self._send_members(m.Connect(generation.number))
            case m.Stepped() if current and not generation.stepped:
                self._stepped(now, message.step, message.gap)
            case m.Stateless() if ours:
                if message.why:
                    text = f"{message.why} The job goes back to its newest checkpoint."
                    self.roster.emit("shards_lost", text)
                self._lose_state(now)
            case m.NothingToSave():
                self.saved(message.generation, committed=True)
            case m.Holding():
                if why := self.sharding.hear(worker, message, self.members):
                    self.end(now, Outcome("failed", why, error=why))
            case m.Broken() if current:
                self._broken_at = now
                self._fail_group(now, now, f"{worker.id}: {message.reason[:1000]}")
            case m.Reached() if message.check == generation.number:
                generation.reached[worker.id] = message.peers
                if message.blocked:
                    generation.blocked.add(worker.id)
            case m.Reached():
                self.partitions.hear(now, worker, message)
            case m.Finished():
                self._resizing_since = None
                self._stepped(now, message.step)
                reason, planned = f"Finished {message.step} steps.", message.planned_steps
                if planned:
                    reason = f"The script ended early, after {message.step} of {planned} steps."
                outcome = Outcome("succeeded", reason, message.digest, planned_steps=planned)
                self.end(now, outcome, self.spec.step_timeout)
            case m.Failed():
                self._failed(now, worker, message)

    def _stepped(self, now: float, step: int, gap: float | None = None) -> None:
        self.generation.stepped, self._last_loss = True, ""
        self.failures.reach(step)
        if recovery := self.failures.recover(now, gap):
            self.roster.actions.append(recovery)
        if self._resizing_since is not None:
            size, seconds = len(self.members), now - self._resizing_since
            text = f"Training on {_workers(size)}. The change and one step took {seconds:.2f} s."
            self.roster.emit("resized", text, workers=size, seconds=seconds)
            self._resizing_since = None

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
        self._match_orders(now)
        generation = self.generation
        self.partitions.advance(now, self._waiting(), self._anchors())
        if not self.members:
            self._found(now)
        elif generation.check_sent is not None:
            answered = len(generation.reached) == len(self.members)
            if answered or now - generation.check_sent >= self.spec.heartbeat_timeout:
                self._keep_those_who_reach_each_other(now)
        elif generation.broken:
            self._plan(now, self.members)
        elif len(generation.parked) == len(self.members):
            self._at_boundary(now)
        elif not generation.park_sent and self._wants_boundary(now):
            generation.park_sent = True
            self._send_members(m.Park(generation.number))

    def _match_orders(self, now: float) -> None:
        for worker in self.roster.excess():
            if worker.present and worker.status is not Status.MEMBER:
                self._dismiss(now, worker, ABRUPT_GRACE)
                if worker is self.founder:
                    self._start_over(now)
        if not self.roster.orders.stop:
            self.roster.fill(now)

    def _dismiss(self, now: float, worker: WorkerRecord, grace: float) -> None:
        cause = "drain" if self.roster.under_notice(worker) else "shrink"
        self.roster.dismiss(now, worker, cause, grace)

    @property
    def _needed(self) -> int:
        asked = min(self.spec.workers.min, self.roster.wanted or self.spec.workers.min)
        return max(asked, self.sharding.least)

    def _found(self, now: float) -> None:
        if (founder := self._anchors()) and len(ready := founder + self._ready()) >= self._needed:
            self._plan(now, ready)

    def _anchors(self) -> list[WorkerRecord]:
        """Those whom a joiner must reach."""
        founder = self.founder
        return self.members or ([founder] if founder and founder.status is Status.READY else [])

    def _waiting(self) -> list[WorkerRecord]:
        return [worker for worker in self.roster.having(Status.READY) if worker is not self.founder]

    def _ready(self) -> list[WorkerRecord]:
        return self.partitions.may_join(self._waiting(), self._anchors())

    def _staying(self) -> list[WorkerRecord]:
        excess = set(self.roster.excess())
        return [member for member in self.members if member not in excess]

    def _all_must_go(self) -> bool:
        if self.roster.orders.stop:
            return True
        staying, least = self._staying(), self.sharding.least
        if staying == self.members or len(staying) + len(self._ready()) >= least:
            return False
        # Members that are only being moved wait for their successors, and hand over in memory.
        unnoticed = [member for member in self.members if not self.roster.under_notice(member)]
        return self.roster.wanted < least or len(unnoticed) < min(least, len(self.members))

    def _wants_boundary(self, now: float) -> bool:
        if self._all_must_go():
            return now >= self._save_after
        self._save_after = 0.0
        shrinking = self.sharding.least <= len(self._staying()) < len(self.members)
        # One that is out of touch would not hear of the next generation.
        return not self.unheard and (shrinking or bool(self._ready()) or self.sharding.repair_due)

    def _at_boundary(self, now: float) -> None:
        orders, step = self.roster.orders, self.generation.parked[self.members[0].id]
        if self._all_must_go() and now >= self._save_after and self._save_and_go(now, step):
            return
        if step in self._breakpoints and (
            orders.released < step or self.roster.having(Status.STARTING)
        ):
            self.breakpoint = step
            return
        staying, ready = self._staying(), self._ready()
        if self._waits_for_room() and len(staying) + len(ready) < self.sharding.least:
            return
        if not any(member.admitted for member in staying):  # the state must be handed over first
            staying = self.members
        # So must its shards, after which a member leaves at the next boundary.
        needed = {it for it in self.members if it.holding and it.holding.shards} | set(staying)
        staying, self.sharding.repair_due = [it for it in self.members if it in needed], False
        for member in sorted(set(self.members) - set(staying), key=self.members.index):
            self._dismiss(now, member, self.spec.step_timeout)  # it may be writing a checkpoint
        if ready or staying != self.members:
            self._resizing_since = now
        self._plan(now, staying + ready)

    def _waits_for_room(self) -> bool:
        return any(it.holding and not it.holding.placed for it in self.members)

    def _save_and_go(self, now: float, step: int) -> bool:
        """False if the checkpoint has failed, and training must go on."""
        generation, stop = self.generation, self.roster.orders.stop
        if generation.save_sent is None:
            generation.save_sent = now
            order = m.Save(generation.number, "stop" if stop else "drain")
            for member in self.members if self.spec.shard else self.members[:1]:
                self.roster.send(member, order)
        elif generation.saved and stop:
            self.end(
                now,
                Outcome("stopped", f"Stopped with a checkpoint at step {step}."),
                _GRACE_AFTER_SAVE,
            )
        elif generation.saved:
            for member in self.members:
                self._dismiss(now, member, _GRACE_AFTER_SAVE)
            self.failures.interrupt(now)
            self._save_after = 0.0
            self._start_over(now)
        elif generation.saved is False or now - generation.save_sent >= self._save_patience:
            if generation.saved is None:  # or a very large checkpoint would never be waited out
                self._save_patience *= 2
            self._save_after = now + _SAVE_RETRY
            return False
        return True

    @property
    def reason(self) -> str:
        waited_for = self.members or self.roster.present()
        if stuck := [worker.id for worker in waited_for if worker.reported_stuck]:
            return f"Waiting for {listed(stuck)}, which has not moved; see the events."
        apart = len(self._waiting()) - len(self._ready())
        cut_off = f" {_workers(apart)} cannot reach the others; see the events." if apart else ""
        if self.unheard:
            return (
                f"Out of touch with {listed([it.id for it in self.unheard])}, which may train on."
            )
        if not self.members:
            ready = len(self.roster.having(Status.READY)) - apart
            again = " from the last checkpoint" if self.failures.recovering else ""
            installing = self.spec.pip and any(worker.hello is None for worker in waited_for)
            why = " Installing the packages under `pip`." if installing else self._last_loss
            return f"Starting{again}: {ready} of {_workers(self._needed)} ready.{cut_off or why}"
        if self._all_must_go():
            failed = " The last try failed; see the events." if self._save_after else ""
            return f"Stopping at the next step boundary, with a checkpoint.{failed}"
        starting = len(self.roster.having(Status.STARTING, Status.READY)) - apart
        if self._waits_for_room():
            return f"Waiting for {_workers(self.sharding.least)}, which its state needs."
        doing = "Recovering" if self.failures.recovering else "Training"
        more = f", with {starting} more starting" if starting else ""
        text = f"{doing} on {_workers(len(self.members))}{more}.{cut_off} {self.sharding.warning}"
        return text.rstrip()


def _workers(count: int) -> str:
    return f"{count} worker{'' if count == 1 else 's'}"
