"""One turn: read what is wanted, hear the supervisors, ask the scheduler, give orders."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from surefoot.jobs.states import ACTIVE, State
from surefoot.protocol.reports import Orders
from surefoot.scheduling.model import Allocation, ClusterSnapshot
from surefoot.scheduling.scheduler import schedule
from surefoot.scheduling.settings import ControllerSettings
from surefoot.store.control import Lease, OpenJob
from surefoot_actors import cluster
from surefoot_actors.controller import cluster_snapshot, transitions
from surefoot_actors.controller.cluster_snapshot import History, RayNode
from surefoot_actors.controller.demand import Demand
from surefoot_actors.controller.ledger import Ledger
from surefoot_actors.controller.supervisor_handle import Answer, Lost, SupervisorHandle, Supervisors
from surefoot_actors.controller.transitions import Halt, Transition

log = logging.getLogger(__name__)

# A request to this server, or a supervisor's answer, begins a turn at once. For the rest the loop
# polls: briskly while a change is under way, and otherwise seldom, to leave the CPUs to training.
BRISK, BRISK_FOR = 0.1, 1.0
TURN = 1.0  # also between calls to a supervisor
LOOK = 0.9  # between looks at Ray: just under a turn, so that none is skipped
SYNCS_PER_SECOND = 100  # of all supervisors together; each is a transaction
SWEEP_INTERVAL = 10.0
CANCEL_PATIENCE = 10.0  # with a silent supervisor whose job is not wanted any more


class Controller:
    """Holds nothing that the store and Ray cannot give back, so it may die at any line."""

    def __init__(
        self, ledger: Ledger, lease: Lease, settings: ControllerSettings, wake: Callable[[], None]
    ) -> None:
        self.closing = False  # start nothing more, and stop what runs
        self._ledger, self._lease, self._settings = ledger, lease, settings
        self._supervisors = Supervisors(lease.installation, wake)
        self._handles: dict[str, SupervisorHandle] = {}
        self._history: defaultdict[str, History] = defaultdict(History)
        self._strangers, self._demand = cluster_snapshot.Strangers(), Demand()
        self._nodes: list[RayNode] = []
        self._head: RayNode | None = None
        self._allocations: dict[str, Allocation] = {}
        self._due: defaultdict[str, float] = defaultdict(float)
        self._brisk_until = 0.0

    @property
    def running(self) -> bool:
        return bool(self._active())

    def turn(self) -> float:
        """Returns how long to wait before the next, unless woken."""
        if self._lease.age > self._lease.seconds / 3:
            with self._lease.write():  # nothing is done to Ray on a lease that may have lapsed
                pass
        changed = self._ledger.refresh()
        changed |= self._match_links()
        for job_id in list(self._handles):
            changed |= self._hear(job_id)
        if changed:
            self._brisk_until = time.monotonic() + BRISK_FOR
        brisk = time.monotonic() < self._brisk_until
        try:
            if self._every("sweep", SWEEP_INTERVAL):
                self._remove_orphans()
            if self._every("look", 2 * BRISK if brisk else LOOK, or_now=changed):
                self._nodes = cluster.look()
                self._head = next((node for node in self._nodes if node.head), None)
                self._allocate()
                if self._every("publish", LOOK, or_now=changed):
                    self._publish()
        finally:  # running jobs are heard, and can be stopped, even while none can be scheduled
            pause = self._give_orders(BRISK if brisk else TURN)
        return pause

    def _active(self) -> list[OpenJob]:
        return [job for job in self._ledger.jobs.values() if job.row.state in ACTIVE]

    def _every(self, task: str, interval: float, *, or_now: bool = False) -> bool:
        now = time.monotonic()
        if due := or_now or now >= self._due[task]:
            self._due[task] = now + interval
        return due

    def _ending(self) -> str | None:
        """Why every supervisor is about to be lost, if so."""
        if self.closing:
            return "The server was stopped"
        return "The Ray head was given notice" if self._head and self._head.draining else None

    def _halt(self, job: OpenJob) -> Halt | None:
        handle = self._handles.get(job.row.id)
        # An adopted job that has not been heard from yet gets the benefit of the doubt.
        has_run = handle is None or handle.has_run or job.row.state == State.RUNNING
        return transitions.halt(job, time.time(), has_run=has_run, closing=self._ending())

    def _match_links(self) -> bool:
        """End the supervisors of jobs that are over, and adopt those of active jobs."""
        active = {job.row.id: job.row.attempt for job in self._active()}
        over = [
            job_id
            for job_id, handle in self._handles.items()
            if active.get(job_id) != handle.attempt
        ]
        for job_id in over:
            self._handles.pop(job_id).kill()
            self._history.pop(job_id, None)
        unlinked = active.keys() - self._handles.keys()
        for job_id in unlinked:
            if handle := self._supervisors.find(job_id, active[job_id]):
                log.info("Adopted job %s", job_id)
                self._handles[job_id] = handle
            else:
                cause = "Its supervisor is gone, as after a restart of Ray"
                self._lose(job_id, active[job_id], cause, blame=False)
        return bool(over or unlinked)

    def _remove_orphans(self) -> None:
        for job_id, attempt in self._supervisors.living():
            handle = self._handles.get(job_id)
            if handle is None or handle.attempt != attempt:
                with self._lease.write():  # or it could be a successor's
                    pass
                if orphan := self._supervisors.find(job_id, attempt):
                    log.info("Removed attempt %d of job %s, which is over", attempt, job_id)
                    orphan.kill()

    def _hear(self, job_id: str) -> bool:
        """Returns whether the scheduler has news."""
        handle, before = self._handles[job_id], self._ledger.jobs[job_id]
        patience, halted = self._settings.supervisor_timeout, self._halt(before)
        if halted and halted.stop == "cancel":
            patience = min(patience, CANCEL_PATIENCE)
        match handle.poll(patience):
            case Lost(cause):
                log.warning("Job %s: %s", job_id, cause)
                self._lose(job_id, handle.attempt, cause, blame=True)
            case Answer(_, report) as answer:
                history, now = self._history[job_id], time.time()
                history.avoid = {node: history.avoid.get(node, now) for node in report.avoid}
                decide = partial(self._judge, answer)
                records = transitions.records_to_store(report, now)
                self._ledger.settle(job_id, handle.attempt, decide, records)
        after = self._ledger.jobs.get(job_id)
        if after is None or after.row.state not in ACTIVE:
            self._handles.pop(job_id).kill()
            self._history.pop(job_id, None)
            return True
        return _standing(before) != _standing(after)

    def _judge(self, answer: Answer, job: OpenJob) -> Transition | None:
        if job.row.acked != answer.orders.acked:
            return None  # a commit that seemed to fail went through, so these records are stored
        allocation = self._allocations.get(job.row.id)
        remark = allocation.reason if allocation and not allocation.satisfied else None
        return transitions.after_report(job, answer.report, time.time(), self._halt(job), remark)

    def _lose(self, job_id: str, attempt: int, cause: str, *, blame: bool) -> None:
        def decide(job: OpenJob) -> Transition:
            return transitions.after_loss(job, time.time(), self._halt(job), cause, blame=blame)

        self._ledger.settle(job_id, attempt, decide)

    def _allocate(self) -> None:
        now, jobs = time.time(), dict(self._ledger.jobs)
        self._history = defaultdict(History, {job_id: self._history[job_id] for job_id in jobs})
        asking = [
            cluster_snapshot.job_to_schedule(
                job, self._history[job_id], stopping=bool(self._halt(job))
            )
            for job_id, job in jobs.items()
            if not self._ending() or job.row.state in ACTIVE
        ]
        nodes = self._strangers.nodes(now, self._nodes, asking)
        settings = self._settings
        allocations = schedule(
            ClusterSnapshot(now, nodes, asking, settings.node_groups, settings.policy)
        )
        self._allocations = allocations
        self._demand.show(allocations, {job.id: job.shape for job in asking}, self._nodes)
        for job_id, allocation in allocations.items():
            self._apply(jobs[job_id], allocation, now)
        self._ledger.explain_waiting(allocations)

    def _apply(self, job: OpenJob, allocation: Allocation, now: float) -> None:
        history = self._history[job.row.id]
        history.promised = allocation.promised
        if job.row.state == State.QUEUED:
            head = self._head
            if head and allocation.nodes and (launch := self._ledger.start(job, allocation.nodes)):
                history.grown_at = now
                try:
                    self._handles[launch.job_id] = self._supervisors.start(launch, head.id)
                except Exception as error:
                    cause = f"Its supervisor could not be started.\n{error}"
                    self._lose(launch.job_id, launch.attempt, cause, blame=True)
        elif allocation.requeue or allocation.nodes != job.notes.nodes:
            self._ledger.reallocate(job, allocation)
            if allocation.yielded:
                history.shrunk_at = now
            elif sum(allocation.nodes.values()) > sum(job.notes.nodes.values()):
                history.grown_at = now

    def _give_orders(self, pause: float) -> float:
        """Returns how soon more are due."""
        usable = {node.id for node in self._nodes if not node.draining}
        draining = frozenset(node.id for node in self._nodes if node.draining)
        interval = max(pause, len(self._handles) / SYNCS_PER_SECOND)
        for job in self._active():
            if (handle := self._handles.get(job.row.id)) and self._lease.age < self._lease.seconds:
                nodes = {node: count for node, count in job.notes.nodes.items() if node in usable}
                halted = self._halt(job)
                stop = halted.stop if halted else None
                least = job.row.spec.workers.min
                orders = Orders(nodes, job.row.acked, stop, draining, least=least)
                pause = min(pause, handle.send(orders, interval))
        return pause

    def _publish(self) -> None:
        view = cluster_snapshot.cluster_view(
            time.time(),
            self._nodes,
            self._ledger.jobs,
            self._allocations,
            autoscaling=bool(self._settings.node_groups),
        )
        self._ledger.publish(view)


def _standing(job: OpenJob) -> object:
    row = job.row
    workers = [(worker.id, worker.state) for worker in row.workers]
    return row.state, row.wanted, row.spec, row.useful_workers, workers
