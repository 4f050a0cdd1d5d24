"""The shell around a job's state machine: it carries messages, and keeps records and files."""

import socket
import time
from typing import Protocol

from surefoot.protocol import messages as m
from surefoot.protocol.reports import Event, Launch, LogLine, MetricPoint, Orders, Report, Request
from surefoot.storage import STORAGE_SILENCE, NotShared
from surefoot.supervision.actions import Cause, Emit, Kill, Outcome, Record, Send, Start
from surefoot.supervision.asynchronous import AsynchronousMembership
from surefoot.supervision.backlog import Backlog
from surefoot.supervision.committer import Committer, Result, Superseded, Unshared
from surefoot.supervision.gang import Gang
from surefoot.supervision.keys import KeyRelay
from surefoot.supervision.machine import Machine
from surefoot.supervision.membership import Membership
from surefoot.supervision.roster import LOGICAL_GPUS, Status

TICK = 0.05  # seconds between calls to `tick`, at the most often
_STORAGE_GRACE = 30.0  # how long a job that has failed or stopped waits for its last commits
_LONGEST_TICK = 0.5
# A decision looks at every worker, so a larger job takes one per tick and not one per message.
_EAGER_UP_TO = 32


class Fleet(Protocol):
    """Runs worker processes. No call blocks. Each exit comes back through `Supervisor.exited`."""

    def start(self, worker: str, node: str) -> None: ...

    def send(self, worker: str, message: m.Message) -> None: ...

    def kill(self, worker: str) -> None: ...


class Supervisor:
    """To be called from one thread."""

    def __init__(self, launch: Launch, fleet: Fleet) -> None:
        elastic = AsynchronousMembership if launch.spec.sync.asynchronous else Membership
        self.machine: Machine = (Gang if launch.spec.kind == "torchrun" else elastic)(launch)
        self.traced: list[m.Trace | m.Results] = []
        self._fleet = fleet
        self._backlog = Backlog()
        self._acked = self._last_request = 0
        # Saved with each checkpoint: a job's final values must outlive a restore of the database.
        self._last_points: dict[str, MetricPoint] = {}
        self._committer = Committer(launch)
        self._last_attempt = 0
        self._entries: dict[int, m.Entry] = {}
        self._cursor: m.Cursor | None = None
        self._keys = KeyRelay()
        self._told_of_joiners: str | None = None  # the leader that knows of some
        self._published: m.Published | None = None
        self._restored: m.Restored | None = None
        self._storage_failing = False
        self._clock, self._looked = 0.0, time.monotonic()
        self._ended_at: float | None = None
        self._total_steps: int | None = None
        self._useful_workers: int | None = None
        self._reached = launch.step  # by the last attempt, and then by this one

    @property
    def tick_every(self) -> float:
        """A small job decides at each message, and needs ticks only for its deadlines."""
        small = len(self.machine.roster.workers) <= _EAGER_UP_TO
        return 5 * TICK if small and self._committer.claimed else TICK

    def sync(self, orders: Orders) -> Report:
        self.machine.order(orders)
        self._pass_on(orders.requests)
        self.tick()
        machine, outcome = self.machine, self.machine.outcome
        self._acked = max(self._acked, orders.acked)
        records, more = self._backlog.after(self._acked)
        final = self._final(outcome) if outcome and not more else None
        step = machine.failures.step
        if outcome is None:
            started = any(member.admitted for member in machine.members)
            phase, reason = ("running" if started else "starting"), machine.reason
            if not self._committer.claimed and (problem := self._committer.problem):
                reason = f"Waiting for the storage: {problem}."
        else:
            phase = "running" if machine.failures.has_stepped else "starting"
            reason = outcome.reason if final else f"Ending. {outcome.reason}"
            if not final and self._committer.problem:
                reason += f" Waiting to store the list of output files: {self._committer.problem}."
        if machine.roster.logical_gpus and phase == "running" and outcome is None:
            reason += f" {LOGICAL_GPUS}"
        total_steps = self._total_steps
        if final and final.phase == "succeeded":
            total_steps = final.planned_steps or step
        return Report(
            phase=final.phase if final else phase,  # type: ignore[arg-type]
            reason=reason,
            step=step,
            total_steps=total_steps,
            workers=machine.roster.describe(machine.members[0].id if machine.members else None),
            useful_workers=self._useful_workers,
            least_workers=machine.sharding.least if isinstance(machine, Membership) else None,
            avoid=machine.roster.avoided(self._now()),
            digest=final.digest if final else None,
            error=final.error if final else None,
            records=records,
            more=more,
            breakpoint=machine.breakpoint,
            skipped=self._acked - orders.acked,
            last_attempt=self._last_attempt,
        )

    def _pass_on(self, requests: tuple[Request, ...]) -> None:
        for request in requests:
            if request.number > self._last_request:
                self._last_request = request.number
                order = m.TakeStack(request) if request.what == "stack" else m.TakeProfile(request)
                for worker in self.machine.roster.workers.values():
                    if worker.hello is not None and (worker.admitted or request.what == "stack"):
                        self._fleet.send(worker.id, order)

    def _now(self) -> float:
        """A clock that stands still while this process does: its stalls are nobody's silence."""
        looked, self._looked = self._looked, time.monotonic()
        self._clock += min(self._looked - looked, _LONGEST_TICK)
        return self._clock

    def _final(self, outcome: Outcome) -> Outcome | None:
        if self.machine.roster.workers:
            return None
        self._ended_at = self._ended_at or self._now()
        if self._committer.settled:
            return outcome
        if self._now() - self._ended_at <= _STORAGE_GRACE:
            return None
        if outcome.phase != "succeeded":
            return outcome
        cancelled = self.machine.roster.orders.stop == "cancel"
        return Outcome("stopped", "Stopped before its files were stored.") if cancelled else None

    def hear(self, name: str, messages: list[m.Message]) -> None:
        worker, now = self.machine.roster.workers.get(name), self._now()
        for message in messages:
            if worker is not None and worker.status is not Status.KILLED:
                if (step := self.machine.failures.step) is not None:
                    self._reached = step
                self.machine.hear(now, name, message)
                self._handle(name, message)
            elif isinstance(message, m.Records):  # an evicted worker's last lines, and no more
                for record in message.items:
                    if isinstance(record, LogLine):
                        self._backlog.add(record)
            elif worker is None:  # one of the centre's servers, if any
                self.machine.hear(now, name, message)
        if not self.machine.knows(name):
            self._fleet.send(name, m.Leave())
        self._act_soon()

    def exited(self, name: str, cause: Cause, why: str) -> None:
        self.machine.exited(self._now(), name, cause, why)
        self._act_soon()

    def tick(self) -> None:
        while not self._committer.results.empty():
            self._after_storing(self._committer.results.get())
        since = self._committer.working_since
        if since is not None and time.monotonic() - since >= STORAGE_SILENCE:
            self._after_storing(m.NotSaved(f"the storage has not answered for {STORAGE_SILENCE} s"))
        self._act()

    def close(self) -> None:
        self._committer.close()

    def _handle(self, name: str, message: m.Message) -> None:
        roster = self.machine.roster
        match message:
            case m.Records():
                for record in message.items:
                    self._backlog.add(record)
                    if isinstance(record, MetricPoint) and not record.name.startswith("sys/"):
                        self._last_points[record.name] = record
            case m.Beat(in_step=True) if roster.workers[name].admitted:
                self._note_loop(message)
            case m.Keys():
                self._keys.add(name, message)
            case m.Entry() | m.Cursor() if roster.workers[name].present:
                if isinstance(message, m.Entry):
                    self._entries[message.call] = message
                else:
                    self._cursor = message
                for worker in roster.having(Status.STARTING, Status.READY):
                    if worker.hello is not None and worker.id != name:
                        self._fleet.send(worker.id, message)
            case m.Published() if self._published is None or message.stamp > self._published.stamp:
                self._publish(message)
            case m.Restored():
                self._note_restore(message)
            case m.Saved():
                points = [*self._last_points.values(), *self._backlog.metrics()]
                self._committer.commit(message, points)
            case m.Best():
                self._committer.score(message)
            case m.NotSaved():
                self._after_storing(message)
            case m.Trace() | m.Results():
                self.traced.append(message)

    def _note_loop(self, beat: m.Beat) -> None:
        self._total_steps, useful = beat.total_steps, beat.micro_batches
        most, remedy = self.machine.spec.workers.max, "Lower micro_batch_size, or raise batch_size"
        if self.machine.spec.kind == "trainer":
            remedy = "Lower the per-device batch and accumulate more, or raise trainer.devices"
        if useful is not None and useful != self._useful_workers and useful < most:
            text = (
                f"A step has {useful} micro-batches, so only that many of the {most} workers asked "
                f"for can be used. {remedy}."
            )
            self._emit(Emit("warning", text))
        self._useful_workers = useful

    def _publish(self, published: m.Published) -> None:
        if self._restored is not None and self._restored.invalid:
            self._committer.passed_over(self._restored.checkpoint or "", published.stamp)
        self._published, self._restored = published, None
        self._committer.publish(published)
        for worker in self.machine.roster.present():
            if worker.hello is not None:
                self._fleet.send(worker.id, published)

    def _note_restore(self, restored: m.Restored) -> None:
        self._restored = restored
        for problem in restored.invalid:
            self._emit(Emit("checkpoint_invalid", f"A checkpoint was passed over: {problem}."))
        if restored.checkpoint is not None:
            text = f"Resuming from the checkpoint at step {restored.step}."
            self._emit(Emit("resumed", text, data={"checkpoint": restored.checkpoint}))
        if (steps := self._reached - restored.step) > 0:
            text = f"The job goes back from step {self._reached} to step {restored.step}."
            # An asynchronous job's checkpoint may hold later steps, whose points must stay.
            to = {} if self.machine.spec.sync.asynchronous else {"to": restored.step}
            self._emit(Emit("rollback", text, data={"steps": steps, **to}))
            points = self._last_points.items()
            self._last_points = {name: it for name, it in points if it.step <= restored.step}

    def _after_storing(self, result: Result) -> None:
        if isinstance(result, Unshared):
            why = str(NotShared(f"The Ray head, {socket.gethostname()},", result.url))
            self.machine.end(self._now(), Outcome("failed", why, error=why))
            return
        if isinstance(result, Superseded):
            self._last_attempt = result.last_attempt
            why = "A later attempt at this job has taken over."
            if not self._committer.claimed:
                why = (
                    f"The storage already has attempt {result.last_attempt}, as after a restore of "
                    "the database; the job resumes from its newest checkpoint."
                )
            self.machine.end(self._now(), Outcome("stopped", why))
            return
        if isinstance(result, m.NotSaved):
            asked = result.asked
            if result.name:
                self._committer.remove_unfinished(result.name)
            if not self._storage_failing or asked is not None:
                text = f"No checkpoint was saved, and the last one stays: {result.reason}."
                self._emit(Emit("storage_failed", text))
        else:
            manifest, asked = result.saved.manifest, result.saved.asked
            if self._storage_failing:
                self._emit(Emit("storage_recovered", "Checkpoints are being saved again."))
            self.machine.failures.checkpoint(manifest.step)
            data = {"name": manifest.name, "bytes": manifest.size, "seconds": result.saved.seconds}
            text = f"Saved a checkpoint at step {manifest.step} ({manifest.reason})."
            self._backlog.add(Event(time.time(), "checkpoint", text, None, manifest.step, data))
        self._storage_failing = isinstance(result, m.NotSaved)
        if asked is not None and isinstance(self.machine, Membership):
            self.machine.saved(asked, committed=not self._storage_failing)

    def _act_soon(self) -> None:
        if len(self.machine.roster.workers) <= _EAGER_UP_TO:
            self._act()

    def _act(self) -> None:
        # Workers name their files by the attempt's number, so none starts until that is claimed.
        if not (self._committer.claimed or self.machine.roster.orders.stop):
            return
        for action in self.machine.advance(self._now()):
            match action:
                case Start():
                    self._fleet.start(action.worker, action.node)
                case Kill():
                    self._fleet.kill(action.worker)
                case Record():
                    self._backlog.add(
                        MetricPoint(time.time(), action.name, action.step, action.value)
                    )
                case Emit():
                    self._emit(action)
                case Send(message=m.Begin(founder=founder)):
                    if founder:  # what was recorded after the checkpoint will be done again
                        self._entries, self._cursor = {}, None
                    known = [it for it in (self._published, self._cursor) if it and not founder]
                    for message in (*self._entries.values(), *known, action.message):
                        self._fleet.send(action.worker, message)
                case Send():
                    self._fleet.send(action.worker, action.message)
        for member, keys in self._keys.take():
            self._fleet.send(member, keys)
        if isinstance(self.machine, Membership):
            self._tell_of_joiners()

    def _tell_of_joiners(self) -> None:
        members, before = self.machine.members, self._told_of_joiners
        replaying = members and self.machine.roster.having(Status.STARTING, Status.READY)
        self._told_of_joiners = now = members[0].id if replaying else None
        if now != before:
            for leader in filter(None, (before, now)):
                self._fleet.send(leader, m.Joiners(leader == now))

    def _emit(self, event: Emit) -> None:
        step = self.machine.failures.step
        self._backlog.add(
            Event(time.time(), event.kind, event.message, event.worker, step, event.data)
        )
