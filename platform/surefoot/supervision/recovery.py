"""The half of a job's state machine that deals with failures: who is lost, and what follows."""

from abc import ABC

from surefoot.protocol import messages as m
from surefoot.protocol.reports import LEASE, Launch
from surefoot.supervision.actions import Cause, Outcome
from surefoot.supervision.deadlines import largest_clique
from surefoot.supervision.failure_policy import TRIES_AT_ONE_STEP, listed
from surefoot.supervision.generation import Generation
from surefoot.supervision.machine import ABRUPT_GRACE, Machine
from surefoot.supervision.partitions import Partitions
from surefoot.supervision.roster import Status, WorkerRecord
from surefoot.supervision.sharding import Sharding

_FAILED_GROUPS_TO_HALVE = 3


class Recovery(Machine, ABC):
    """A failure only marks the generation as broken. `Membership` then plans the next."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self.generation = Generation(0, 0.0)
        self.founder: WorkerRecord | None = None
        self.partitions = Partitions(self.roster, self.spec.heartbeat_timeout)
        self.sharding = Sharding(self.spec, self.roster)
        self.unheard: list[WorkerRecord] = []  # members that may be training on, out of touch
        self._unheard_since = 0.0
        self._broken_at: float | None = None  # a connection, which no known loss explains
        self._failed_groups = 0  # in a row, with no member lost and no round finished
        self._rounds = 0
        self._holder_lost: tuple[Cause, str] | None = None  # the last that held the state
        self._last_loss = ""  # the last loss, for the reason of a job that cannot start

    def _plan(self, now: float, members: list[WorkerRecord]) -> None:
        self.generation = Generation(self.generation.number + 1, now)
        self.members, self.breakpoint = list(members), None
        for member in members:
            if member.status is not Status.MEMBER:
                member.status, member.progressed = Status.MEMBER, now
        names, beat_every = tuple(w.id for w in members), self.deadlines.beat_every(len(members))
        leaving = tuple(it.id for it in self._handing_over())
        self._send_members(m.Regroup(self.generation.number, names, beat_every, leaving))

    def _handing_over(self) -> list[WorkerRecord]:
        """Members that should go, if the others have room for their shards."""
        excess = set(self.roster.excess()) if self.spec.shard else set()
        leaving = [member for member in self.members if member in excess]
        return leaving if len(self.members) - len(leaving) >= self.sharding.least else []

    def _send_members(self, message: m.Message) -> None:
        for member in self.members:
            self.roster.send(member, message)

    def _failed(self, now: float, worker: WorkerRecord, failure: m.Failed) -> None:
        if failure.blame == "storage":
            self._lose(now, worker, "storage", f"{failure.summary}\n{failure.traceback}")
        elif failure.blame == "memory":
            self._lose(now, worker, "memory", failure.summary)
        elif failure.blame == "unshared" and self.failures.has_stepped:
            self._lose(now, worker, "refused", f"it could not join. {failure.summary}")
        elif failure.blame in ("node", "gpu"):
            cause: Cause = "node" if failure.joining and failure.blame == "node" else "faulty"
            self._lose(now, worker, cause, f"{failure.summary}\n{failure.traceback}")
        elif failure.joining and self.failures.has_stepped and not self._cannot_start(now, worker):
            self._lose(now, worker, "refused", f"it could not join. {failure.summary}")
        else:
            self.end(now, Outcome("failed", failure.summary, error=failure.traceback))

    def _cannot_start(self, now: float, worker: WorkerRecord) -> bool:
        """The script has got further before, so an error in its set-up is worth a few tries."""
        return (
            worker is self.founder
            and self.failures.repeats("refused", now, now) >= TRIES_AT_ONE_STEP
        )

    def _lose(self, now: float, worker: WorkerRecord, cause: Cause, why: str) -> None:
        member, failures = worker.status is Status.MEMBER, self.failures
        self.roster.lose(now, worker, cause, why)
        self._last_loss = f" {worker.id} was lost: {why.splitlines()[0]}"
        outcome = None
        if member:
            self.members.remove(worker)
            since = {"stuck": worker.progressed, "silent": worker.heard}.get(cause, now)
            failures.interrupt(since, worker.id)
            self.generation.broken, self.generation.check_sent = True, None
            self._broken_at, self._failed_groups = None, 0
            self.sharding.repair_due = self.spec.shard is not None
            if worker.admitted or worker is self.founder or not self.members:
                self._holder_lost = cause, why
            if cause == "stuck":
                outcome = failures.count_stuck(worker.progressed, now, why)
        elif not self.members:
            outcome = failures.fail_to_start(worker.started, now, cause, why)
        if outcome:
            self.end(now, outcome)
        elif not self.members and (member or worker is self.founder):
            self._lose_state(now)
            if member and failures.on_last_try:  # which had better be on another node
                self.roster.avoid(now, worker.node)

    def _lose_state(self, now: float) -> None:
        if self._holder_lost and (outcome := self.failures.lose_all(now, *self._holder_lost)):
            self.end(now, outcome)
        else:
            self._start_over(now)

    def _start_over(self, now: float) -> None:
        """Go back to the checkpoint. Joiners may have replayed past it, so they go too."""
        for worker in self.roster.present():
            if worker.hello is not None:
                self.roster.dismiss(now, worker, "restart", ABRUPT_GRACE)
        self.members, self.founder, self.breakpoint = [], None, None
        self._rounds, self._failed_groups = 0, 0
        self.sharding.repair_due, self.sharding.short = False, 0
        self._broken_at, self._holder_lost = None, None
        self.generation = Generation(self.generation.number + 1, now)

    def _enforce_deadlines(self, now: float) -> None:
        deadlines, generation, broken_at = self.deadlines, self.generation, self._broken_at
        deadlines.listen(
            now,
            [member for member in self.members if member.admitted],
            self.roster.orders.unreachable,
        )
        for worker in self.roster.present():
            if not worker.present:  # dismissed since the loop began
                continue
            suspect = broken_at is not None and worker.status is Status.MEMBER
            if why := deadlines.silent(now, worker):
                self._lose(now, worker, self._cause_of_silence(now, worker), why)
            elif suspect and deadlines.cut_off(worker, broken_at or 0, len(self.members)):
                self._lose(now, worker, "node", "its connections broke and its heartbeats stopped.")
            elif verdict := deadlines.blocked(worker, generation.number, generation.began):
                self._lose(now, worker, *verdict)
            elif not worker.reported_stuck and deadlines.looks_stuck(worker):
                worker.reported_stuck, stack = True, worker.beat.stack
                seconds = now - worker.progressed
                text = f"Worker {worker.id} has not moved for {seconds:.0f} s.\n{stack}"
                self.roster.emit("worker_stuck", text, worker.id, stack=stack)
        self._note_unheard(now)
        if not generation.broken and deadlines.stalled(
            self.members, generation.number, generation.stepped
        ):
            generation.stalled = True
            self._fail_group(now, since=max(member.progressed for member in self.members))

    def _note_unheard(self, now: float) -> None:
        before = self.unheard
        self.unheard = [it for it in self.members if self.deadlines.out_of_touch(now, it)]
        if self.unheard and not before:
            self._unheard_since = min(member.heard for member in self.unheard)
            places = listed(list(dict.fromkeys(member.place for member in self.unheard)))
            text = (
                f"The supervisor cannot hear {listed([it.id for it in self.unheard])} on {places}. "
                f"Workers that reach each other train on for up to {LEASE:g} s."
            )
            self.roster.emit("partition", text, nodes=sorted({it.node for it in self.unheard}))
        elif before and not self.unheard and all(member in self.members for member in before):
            silence = now - self._unheard_since
            text = f"The supervisor hears every worker again, after {silence:.0f} s."
            self.roster.emit("partition_healed", text, nodes=sorted({it.node for it in before}))
            if not self.failures.recovering:
                text = "The workers kept their state while they were out of touch."
                self.roster.emit("recovered", text, seconds=0.0, steps_redone=0)

    def _cause_of_silence(self, now: float, worker: WorkerRecord) -> Cause:
        """Silence that comes back at the same step is the script's, and not a machine's."""
        if worker.hello is None:
            return "node"
        counts = worker.admitted or worker is self.founder
        if not counts or self.failures.repeats("silent", worker.heard, now) < 2:
            return "silent"
        if not self.deadlines.allow_longer_silence():
            return "stuck"
        text = (
            "A worker fell silent at the same step again, as when one call holds Python's "
            f"interpreter. Workers may now be silent for {self.deadlines.heartbeat_limit:g} s; "
            "raise heartbeat_timeout to allow that from the start."
        )
        self.roster.emit("warning", text, worker.id)
        return "silent"

    def _fail_group(self, now: float, since: float, error: str = "") -> None:
        """A first error most likely means a death, which will show by itself."""
        generation, names = self.generation, [member.id for member in self.members]
        self.failures.interrupt(since)
        self._failed_groups += 1
        generation.broken = True
        if generation.stalled or self._failed_groups > 1:
            generation.check_sent = now
            what = f"stood still for {now - since:.0f} s" if generation.stalled else "failed again"
            text = f"A transfer between {listed(names)} {what}. Checking who can reach whom."
            self.roster.emit("warning", f"{text}\n{error}".rstrip())
            self._send_members(m.CheckLinks(generation.number, tuple(names)))

    def _keep_those_who_reach_each_other(self, now: float) -> None:
        kept = largest_clique(self.members, self.generation.reached, self.generation.blocked)
        if len(kept) == len(self.members):
            if self.generation.stalled:  # the transfer may only have been slow
                self.deadlines.allow_longer_transfers()
            if self._failed_groups >= _FAILED_GROUPS_TO_HALVE:
                kept = kept[: (len(kept) + 1) // 2]  # every pair works, and the whole does not
        why = f"it could not exchange data with {listed([member.id for member in kept])}."
        staying = set(kept)
        dropped = [member for member in self.members if member not in staying]
        self.partitions.note(dropped, kept, self.generation.reached)
        for member in dropped:
            self._lose(now, member, "unreachable", why)
        self._plan(now, kept)
