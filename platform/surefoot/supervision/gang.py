"""The state machine for `kind: torchrun`, whose ranks start together and stop together.

Each run of the script is a generation. Workers outlast it, so a restart costs only the script's own
start-up.
"""

from dataclasses import dataclass, field
from typing import Literal

from fsspec.utils import get_protocol

from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch
from surefoot.supervision import ranks
from surefoot.supervision.actions import JOBS_FAULT, Cause, Outcome
from surefoot.supervision.machine import ABRUPT_GRACE, Machine
from surefoot.supervision.restarts import Restarts
from surefoot.supervision.roster import Status, WorkerRecord

MAX_RESTARTS = 5  # after crashes; a run of _HEALTHY seconds starts the count again
_MAX_CRASHES, _HEALTHY = 20, 3600.0
_GRACE_VARIABLE, _GRACE, _CANCEL_GRACE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30", 5.0
_CANCEL_PATIENCE = 20.0
_FIRST_ERROR_PATIENCE = 10.0  # for a failing rank to say why, once a peer has lost contact with it
_SETTLE = 3.0  # without a new arrival, before the job grows
_STRAGGLER_PATIENCE = 60.0  # for workers that are starting, once enough are ready
_BETWEEN_GROWTHS = 60.0
_MOST_STACKS = 16
_STORAGE_RETRY, _STORAGE_PATIENCE = 5.0, 3600.0


@dataclass
class _Generation:
    number: int
    phase: Literal["gathering", "preparing", "running", "halting", "collecting"]
    since: float  # in this phase
    grown: bool = False  # it began because workers had arrived
    prepared: dict[str, m.Prepared] = field(default_factory=dict)
    exits: dict[str, m.Exited] = field(default_factory=dict)
    still: dict[str, str] = field(default_factory=dict)  # the stacks of those that sit still
    spawned: float | None = None
    failed: float | None = None  # when a rank first did
    lost: bool = False  # a member
    why: Literal["failure", "growth", "other"] = "other"  # it was halted
    grace: float = 0.0
    outcome: Outcome | None = None  # the job's, once the folder is collected
    collect_at: float | None = None
    collected: m.Collected | None = None


class Gang(Machine):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self.generation = _Generation(0, "gathering", 0.0)
        self._job_id = launch.job_id
        self._costs = Restarts(launch)
        self._shared = get_protocol(launch.storage_url) in ("file", "local")
        self._ready: dict[WorkerRecord, float] = {}  # since when
        self._restarts = self._crashes = 0
        self._cancelled_at: float | None = None
        self._warned = False
        grace = self.spec.env.get(_GRACE_VARIABLE, _GRACE)
        self._grace = float(grace) if grace.isdecimal() else 0.0
        if not grace.isdecimal():
            why = f"env: {_GRACE_VARIABLE} must be a whole number of seconds, not {grace!r}."
            self.end(0.0, Outcome("failed", why, error=why))

    def _hear(self, now: float, worker: WorkerRecord, message: m.Message) -> None:
        generation = self.generation
        current = getattr(message, "generation", None) == generation.number
        match message:
            case m.Hello():
                self.roster.send(worker, m.Begin(False, generation.number))
            case m.Ready():
                worker.status, self._ready[worker] = Status.READY, now
            case m.Prepared() if current:
                generation.prepared[worker.id] = message
            case m.Exited() if current:
                generation.exits[worker.id] = message
                if ranks.has_failed(message) and generation.failed is None:
                    generation.failed = now
            case m.Logged() if current:
                self.roster.actions += self._costs.logged(now, len(self.members), message)
                self.failures.step = self._costs.step
            case m.Still(stacks=None) if current:
                generation.still.pop(worker.id, None)
            case m.Still(stacks=str(stacks)) if current:
                generation.still[worker.id] = stacks
            case m.Profiled() if self.members:
                self.roster.send(self.members[0], message)
            case m.Collected() if current:
                generation.collected = message
                if message.problem:
                    generation.collect_at = now + _STORAGE_RETRY
            case m.Failed(blame="storage"):
                self._lose(now, worker, "storage", f"{message.summary}\n{message.traceback}")
            case m.Failed(blame="node" | "gpu"):
                self._lose(now, worker, "faulty", f"{message.summary}\n{message.traceback}")
            case m.Failed() if self.failures.has_stepped and worker not in self.members:
                self._lose(now, worker, "refused", f"it could not join. {message.summary}")
            case m.Failed():
                self.end(now, Outcome("failed", message.summary, error=message.traceback))

    def _lose(self, now: float, worker: WorkerRecord, cause: Cause, why: str) -> None:
        self.roster.lose(now, worker, cause, why)
        generation, member = self.generation, worker in self.members
        at_fault = cause in (*JOBS_FAULT, "faulty") and not generation.lost
        if at_fault and (member or not self.members):
            summary, _, details = why.partition("\n")
            if outcome := self._count_crash(now, f"Worker {worker.id}: {summary}", details):
                generation.outcome = generation.outcome or outcome
        generation.lost |= member
        if member and generation.spawned is not None:
            self._costs.stop(worker.heard, f"the loss of {worker.id}", failure=True)

    def _count_crash(self, now: float, summary: str, details: str) -> Outcome | None:
        spawned = self.generation.spawned
        healthy = spawned is not None and now - spawned >= _HEALTHY
        self._restarts, self._crashes = 1 if healthy else self._restarts + 1, self._crashes + 1
        if self._restarts <= MAX_RESTARTS and self._crashes < _MAX_CRASHES:
            return None
        reason = f"Gave up after {self._crashes} crashes. {summary}"
        return Outcome("failed", reason, error=f"{details}\n{reason}".strip())

    def _advance(self, now: float) -> None:
        roster, stop = self.roster, self.roster.orders.stop
        if stop != "cancel" or self._cancelled_at is None:
            self._cancelled_at = now if stop == "cancel" else None
        if self._cancelled_at is not None and now - self._cancelled_at >= _CANCEL_PATIENCE:
            self.end(now, Outcome("stopped", "Stopped, perhaps without the script's last files."))
            return
        self.deadlines.listen(
            now,
            [member for member in self.members if member.present],
            self.roster.orders.unreachable,
        )
        for worker in roster.present():
            if why := self.deadlines.silent(now, worker):
                self._lose(now, worker, "silent", why)
        match self.generation.phase:
            case "preparing":
                self._await_prepared(now)
            case "running":
                self._watch(now)
            case "halting":
                self._await_exits(now)
            case "collecting":
                self._await_files(now)
        for worker in roster.excess():
            if worker not in self.members:
                cause = "drain" if roster.under_notice(worker) else "shrink"
                roster.dismiss(now, worker, cause, ABRUPT_GRACE)
        if self.outcome is None and not stop and self.generation.outcome is None:
            roster.fill(now)
        if self.outcome is None and self.generation.phase == "gathering":
            self._gather(now)

    def _enter(self, now: float, phase: Literal["running", "halting", "collecting"]) -> None:
        self.generation.phase, self.generation.since = phase, now

    def _gather(self, now: float) -> None:
        generation, ready = self.generation, self._usable()
        if generation.outcome or self.roster.orders.stop:
            self.end(now, generation.outcome or Outcome("stopped", "Stopped."))
        elif len(ready) < self.roster.orders.least:
            generation.since = now
            # A script's batch depends on its world size, so it never runs below `min`. Once none
            # of the workers counts as training, the scheduler queues the job and frees their room.
            if self.roster.wanted < self.roster.orders.least:
                for worker in self.roster.having(Status.READY):
                    worker.admitted = False
        elif len(ready) >= self.roster.wanted or now - generation.since >= _STRAGGLER_PATIENCE:
            self.generation = _Generation(generation.number + 1, "preparing", now, generation.grown)
            self.members = [worker for node in ranks.by_node(ready) for worker in node]
            for member in self.members:
                member.status = Status.MEMBER
                self.roster.send(member, m.Prepare(self.generation.number))

    def _usable(self) -> list[WorkerRecord]:
        """Those that are ready. With `workers_per_node`, only on nodes where all are."""
        ready = self.roster.having(Status.READY)
        if self.spec.workers_per_node is None:
            return ready
        wanted = self.roster.orders.nodes
        return [w for node in ranks.by_node(ready) for w in node if len(node) == wanted.get(w.node)]

    def _await_prepared(self, now: float) -> None:
        generation = self.generation
        waiting = [member for member in self.members if member.id not in generation.prepared]
        if self._interruption():
            self._end_generation(now)
        elif not waiting:
            self._spawn(now)
        elif now - generation.since >= _STORAGE_PATIENCE:
            self._lose(now, waiting[0], "stuck", "it could not fetch the job's files in an hour.")

    def _spawn(self, now: float) -> None:
        generation, size = self.generation, len(self.members)
        places = ranks.variables(self.members, generation.prepared[self.members[0].id])
        common = {
            "TORCHELASTIC_RUN_ID": self._job_id,
            "TORCHELASTIC_RESTART_COUNT": str(self._restarts),
            "TORCHELASTIC_MAX_RESTARTS": str(MAX_RESTARTS),
        }
        step = 0 if self._costs.step is None else self._costs.step + 1
        for member in self.members:
            if not member.admitted:
                self.roster.admit(member)
            self.roster.send(member, m.Spawn(generation.number, common | places[member.id], step))
        names = ", ".join(member.id for member in self.members)
        text = f"Started the script with a world size of {size}. In order of rank: {names}."
        self.roster.emit("script_started", text, workers=size)
        self.roster.actions += self._costs.spawned(now, size)
        if not self._shared and not self._warned and len(ranks.by_node(self.members)) > 1:
            self._warned = True
            text = "The storage is an object store, so only files written on rank 0's node last."
            self.roster.emit("warning", text)
        generation.spawned, self.failures.has_stepped = now, True
        self._enter(now, "running")

    def _interruption(self) -> str | None:
        """Why these members cannot go on together."""
        leaving = [worker for worker in self.roster.excess() if worker in self.members]
        if self.generation.lost:
            return "a worker was lost"
        if self.roster.orders.stop:
            return "the job is stopping"
        if any(map(self.roster.under_notice, leaving)):
            return "a worker was given notice"
        return "the job is shrinking" if leaving else None

    def _watch(self, now: float) -> None:
        generation, exits = self.generation, self.generation.exits.values()
        ended = len(exits) == len(self.members)
        # A script may answer a SIGTERM to its whole node by exiting with 0, which is no success.
        noticed = any(member.noticed for member in self.members)
        if ended and generation.failed is None and not noticed:
            generation.outcome = Outcome("succeeded", "The script finished on every rank.")
            self.roster.actions += self._costs.finished(now, len(self.members))
            self._collect(now)
        elif why := self._interruption():
            self._halt(now, why)
        elif generation.failed is not None:
            known = any(ranks.has_failed(e) and not ranks.lost_contact(e) for e in exits)
            if ended or known or now - generation.failed >= _FIRST_ERROR_PATIENCE:
                generation.why = "failure"
                self._halt(now, "a rank has failed")
        elif not ended and all(member.id in generation.still for member in self._running()):
            self._restart_still(now)
        elif not exits and self._should_grow(now):
            generation.why = "growth"
            self._halt(now, "the job is growing")

    def _restart_still(self, now: float) -> None:
        limit, still = self.spec.step_timeout, self.generation.still
        stacks = "".join(
            f"Rank {self.members.index(member)} ({member.id}), {still[member.id]}"
            for member in self._running()[:_MOST_STACKS]
        )
        summary = f"Every rank has sat still for {limit:g} s, which is the step_timeout."
        self.roster.emit("worker_stuck", f"{summary}\n{stacks}", stack=stacks)
        self._costs.stop(now - limit, "its ranks got stuck", failure=True)
        self.generation.outcome = self._count_crash(now, summary, stacks)
        self._halt(now, "its ranks are stuck")

    def _should_grow(self, now: float) -> bool:
        """Each restart loses the work since the script's last save, so arrivals are pooled."""
        excess, generation = self.roster.excess(), self.generation
        arrivals = [self._ready[w] for w in self._usable() if w not in excess]
        if not arrivals or (generation.grown and now - generation.since < _BETWEEN_GROWTHS):
            return False
        complete = len(self.members) + len(arrivals) >= self.roster.wanted
        settled = complete and now - max(arrivals) >= _SETTLE
        return settled or now - min(arrivals) >= _STRAGGLER_PATIENCE

    def _halt(self, now: float, why: str) -> None:
        self.roster.emit("script_stopping", f"Stopping the script, as {why}.")
        self._costs.stop(now, f"it was stopped, as {why}", failure=False)
        self._enter(now, "halting")
        self._signal(self._grace)
        self._await_exits(now)

    def _signal(self, grace: float) -> None:
        self.generation.grace = grace
        for member in self._running():
            self.roster.send(member, m.Terminate(self.generation.number, grace))

    def _running(self) -> list[WorkerRecord]:
        return [w for w in self.members if w.present and w.id not in self.generation.exits]

    def _await_exits(self, now: float) -> None:
        generation = self.generation
        if self._cancelled_at is not None and generation.grace > _CANCEL_GRACE:
            self._signal(_CANCEL_GRACE)
        if now - generation.since >= self._grace + self.spec.heartbeat_timeout:
            for member in self._running():
                self._lose(now, member, "node", "its script could not be killed.")
        if self._running():
            return
        if killed := [name for name, exit in generation.exits.items() if exit.killed]:
            text = f"The script on {', '.join(killed)} outlasted its grace, and was killed."
            self.roster.emit("warning", text)
        # A loss or a notice explains any error, and one of the script's own will come again.
        disturbed = generation.lost or any(map(self.roster.under_notice, self.members))
        if generation.why == "failure" and not disturbed:
            generation.outcome = self._judge(now)
        if generation.outcome or self.roster.orders.stop or not self._shared:
            self._collect(now)
        else:
            self._end_generation(now)

    def _judge(self, now: float) -> Outcome | None:
        exits = {rank: self.generation.exits[w.id] for rank, w in enumerate(self.members)}
        rank = ranks.first_to_fail(exits)
        worker, exit = self.members[rank].id, exits[rank]
        summary = ranks.describe(rank, worker, exit)
        if not ranks.crashed(exit):
            return Outcome("failed", summary, error=exit.output or summary)
        self.roster.emit("script_crashed", summary, worker, status=exit.status)
        self._costs.stop(now, f"the crash of rank {rank}", failure=True)
        return self._count_crash(now, summary, exit.output)

    def _collect(self, now: float) -> None:
        self.generation.collect_at = now
        self._enter(now, "collecting")
        self._await_files(now)

    def _await_files(self, now: float) -> None:
        generation, leader = self.generation, self.members[0]
        outcome, collected = generation.outcome, generation.collected
        succeeded = outcome is not None and outcome.phase == "succeeded"
        if not leader.present:
            generation.outcome = None if succeeded else outcome  # no success without its files
            self._end_generation(now)
        elif collected and not (collected.problem and (succeeded or not self._can_forgo_files())):
            self._end_generation(now)
        elif now - generation.since >= _STORAGE_PATIENCE:
            why = "The script's files could not be stored in an hour."
            failure = Outcome("failed", why, error=why)
            self.end(now, failure if succeeded or outcome is None else outcome)
        elif generation.collect_at is not None and now >= generation.collect_at:
            generation.collect_at = None
            self.roster.send(leader, m.Collect(generation.number))

    def _can_forgo_files(self) -> bool:
        """A shared folder lasts whether or not it is published, and a failure should be told."""
        return self._shared or self.generation.outcome is not None

    def _end_generation(self, now: float) -> None:
        for member in self.members:
            if member.present:
                member.status = Status.READY
        old, self.members = self.generation, []
        self._ready = {worker: then for worker, then in self._ready.items() if worker.present}
        grown = old.why == "growth"
        self.generation = _Generation(old.number, "gathering", now, grown, outcome=old.outcome)

    @property
    def reason(self) -> str:
        generation, ready = self.generation, len(self.roster.having(Status.READY))
        match generation.phase:
            case "gathering":
                verb = "Restarting" if self.failures.has_stepped else "Starting"
                wanted = max(self.roster.orders.least, self.roster.wanted)
                installing = self.spec.pip and any(not w.hello for w in self.roster.present())
                pip = " Installing the packages under `pip`." if installing else ""
                return f"{verb}: {ready} of {wanted} workers ready.{pip}"
            case "preparing":
                return "Getting the script's files ready."
            case "halting":
                names = ", ".join(member.id for member in self._running())
                return f"Waiting up to {generation.grace:g} s for the script to exit on {names}."
            case "collecting":
                problem = generation.collected and generation.collected.problem
                again = f" The last try failed: {problem}." if problem else ""
                return f"Storing the script's files.{again}"
        joining = ready + len(self.roster.having(Status.STARTING))
        more = f"; it will restart to take in {joining} more" if joining else ""
        return f"Running the script with a world size of {len(self.members)}{more}."
