"""One turn of the controller: read the jobs, poll the supervisors, schedule, and send orders."""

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
from surefoot_actors.controller.job_store import JobStore
from surefoot_actors.controller.reachability import Reachability
from surefoot_actors.controller.supervisor_handle import Answer, Lost, SupervisorHandle, Supervisors
from surefoot_actors.controller.transitions import Halt, Transition

log = logging.getLogger(__name__)

# A request to this server, or a supervisor's answer, begins a turn at once. For the rest the loop
# polls: often while a change is under way, and otherwise seldom, to leave the CPUs to training.
FAST_POLL, FAST_POLL_FOR = 0.1, 1.0
SLOW_POLL = 1.0  # also between calls to a supervisor
NODES_INTERVAL = 0.9  # between reads of Ray's nodes: just under a turn, so that none is skipped
SYNCS_PER_SECOND = 100  # of all supervisors together; each is a transaction
ORPHANS_INTERVAL = 10.0
CANCEL_PATIENCE = 10.0  # with a silent supervisor whose job is not wanted any more


class Controller:
    """Holds nothing that the store and Ray cannot give back, so it may die at any line."""

    def __init__(
        self, store: JobStore, lease: Lease, settings: ControllerSettings, wake: Callable[[], None]
    ) -> None:
        self.closing = False  # start nothing more, and stop what runs
        self._store, self._lease, self._settings = store, lease, settings
        self._supervisors = Supervisors(lease.installation, wake)
        self._handles: dict[str, SupervisorHandle] = {}
        self._history: defaultdict[str, History] = defaultdict(History)
        self._foreign_usage, self._demand = cluster_snapshot.ForeignUsage(), Demand()
        self._reachability = Reachability()
        self._lost_nodes = cluster_snapshot.LostNodes(settings.node_patience)
        if view := store.last_view():
            self._lost_nodes.recall(view)
        self._nodes: list[RayNode] = []
        self._head: RayNode | None = None
        self._allocations: dict[str, Allocation] = {}
        self._due: defaultdict[str, float] = defaultdict(float)
        self._fast_until = 0.0

    @property
    def running(self) -> bool:
        return bool(self._active())

    def turn(self) -> float:
        """Returns how long to wait before the next, unless woken."""
        if self._lease.age > self._lease.seconds / 3:
            with self._lease.write():  # nothing is done to Ray on a lease that may have lapsed
                pass
        changed = self._store.refresh()
        changed |= self._match_supervisors()
        for job_id in list(self._handles):
            changed |= self._poll_supervisor(job_id)
        if changed:
            self._fast_until = time.monotonic() + FAST_POLL_FOR
        fast = time.monotonic() < self._fast_until
        try:
            if self._every("orphans", ORPHANS_INTERVAL):
                self._remove_orphans()
            if self._every("nodes", 2 * FAST_POLL if fast else NODES_INTERVAL, or_now=changed):
                self._nodes = self._reachability.mark(cluster.look())
                self._head = next((node for node in self._nodes if node.head), None)
                self._allocate()
                if self._every("publish", NODES_INTERVAL, or_now=changed):
                    self._publish()
        finally:  # running jobs are polled, and can be stopped, even while none can be scheduled
            pause = self._give_orders(FAST_POLL if fast else SLOW_POLL)
        return pause

    def _active(self) -> list[OpenJob]:
        return [job for job in self._store.jobs.values() if job.row.state in ACTIVE]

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
        # An adopted job that was running has trained, though its supervisor has not answered yet.
        has_run = handle is None or handle.has_run or job.row.state == State.RUNNING
        return transitions.halt(job, time.time(), has_run=has_run, closing=self._ending())

    def _match_supervisors(self) -> bool:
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
        to_adopt = active.keys() - self._handles.keys()
        for job_id in to_adopt:
            if handle := self._supervisors.find(job_id, active[job_id]):
                log.info("Adopted job %s", job_id)
                self._handles[job_id] = handle
            else:
                cause = "Its supervisor is gone, as after a restart of Ray"
                self._supervisor_lost(job_id, active[job_id], cause, counts=False)
        return bool(over or to_adopt)

    def _remove_orphans(self) -> None:
        for job_id, attempt in self._supervisors.living():
            handle = self._handles.get(job_id)
            if handle is None or handle.attempt != attempt:
                with self._lease.write():  # without the lease, it may be another controller's
                    pass
                if orphan := self._supervisors.find(job_id, attempt):
                    log.info("Removed attempt %d of job %s, which is over", attempt, job_id)
                    orphan.kill()

    def _poll_supervisor(self, job_id: str) -> bool:
        """Store its report. Returns whether anything that the scheduler reads has changed."""
        handle, before = self._handles[job_id], self._store.jobs[job_id]
        patience, halted = self._settings.supervisor_timeout, self._halt(before)
        if halted and halted.stop == "cancel":
            patience = min(patience, CANCEL_PATIENCE)
        match handle.poll(patience):
            case Lost(cause):
                log.warning("Job %s: %s", job_id, cause)
                self._supervisor_lost(job_id, handle.attempt, cause, counts=True)
            case Answer(_, report) as answer:
                history, now = self._history[job_id], time.time()
                history.avoid = {node: history.avoid.get(node, now) for node in report.avoid}
                decide = partial(self._transition_after, answer)
                records = transitions.records_to_store(report, now)
                self._store.record(job_id, handle.attempt, decide, records)
        after = self._store.jobs.get(job_id)
        if after is None or after.row.state not in ACTIVE:
            self._handles.pop(job_id).kill()
            self._history.pop(job_id, None)
            return True
        return _scheduler_inputs(before) != _scheduler_inputs(after)

    def _transition_after(self, answer: Answer, job: OpenJob) -> Transition | None:
        if job.row.acked != answer.orders.acked:
            return None  # a commit that seemed to fail went through, so these records are stored
        allocation = self._allocations.get(job.row.id)
        remark = allocation.reason if allocation and not allocation.satisfied else None
        return transitions.after_report(job, answer.report, time.time(), self._halt(job), remark)

    def _supervisor_lost(self, job_id: str, attempt: int, cause: str, *, counts: bool) -> None:
        def decide(job: OpenJob) -> Transition:
            return transitions.after_loss(job, time.time(), self._halt(job), cause, counts=counts)

        self._store.record(job_id, attempt, decide)

    def _allocate(self) -> None:
        now, jobs = time.time(), dict(self._store.jobs)
        self._history = defaultdict(History, {job_id: self._history[job_id] for job_id in jobs})
        asking = [
            cluster_snapshot.job_to_schedule(
                job, self._history[job_id], stopping=bool(self._halt(job))
            )
            for job_id, job in jobs.items()
            if not self._ending() or job.row.state in ACTIVE
        ]
        nodes = self._foreign_usage.nodes(now, self._nodes, asking)
        settings, lost = self._settings, self._lost_nodes.update(now, self._nodes)
        allocations = schedule(
            ClusterSnapshot(now, nodes, asking, settings.node_groups, settings.policy, lost)
        )
        shapes = {job.id: job.shape for job in asking}
        self._demand.show(allocations, shapes, self._nodes)
        self._allocations = allocations = {
            job_id: cluster_snapshot.in_workers(it, shapes[job_id])
            for job_id, it in allocations.items()
        }
        for job_id, allocation in allocations.items():
            self._apply(jobs[job_id], allocation, now)
        self._store.explain_waiting(allocations)

    def _apply(self, job: OpenJob, allocation: Allocation, now: float) -> None:
        history = self._history[job.row.id]
        history.promised = allocation.promised
        if job.row.state == State.QUEUED:
            head = self._head
            if head and allocation.nodes and (launch := self._store.start(job, allocation.nodes)):
                history.grown_at = now
                try:
                    self._handles[launch.job_id] = self._supervisors.start(launch, head.id)
                except Exception as error:
                    cause = f"Its supervisor could not be started.\n{error}"
                    self._supervisor_lost(launch.job_id, launch.attempt, cause, counts=True)
        elif allocation.requeue or allocation.nodes != job.notes.nodes:
            self._store.reallocate(job, allocation)
            if allocation.yielded:
                history.shrunk_at = now
            elif sum(allocation.nodes.values()) > sum(job.notes.nodes.values()):
                history.grown_at = now

    def _give_orders(self, pause: float) -> float:
        """Returns the seconds until the next orders are due."""
        usable = {node.id for node in self._nodes if not node.draining}
        draining = frozenset(node.id for node in self._nodes if node.draining)
        silent = frozenset(node.id for node in self._nodes if node.misses)
        interval = max(pause, len(self._handles) / SYNCS_PER_SECOND)
        for job in self._active():
            if (handle := self._handles.get(job.row.id)) and self._lease.age < self._lease.seconds:
                nodes = {node: count for node, count in job.notes.nodes.items() if node in usable}
                halted = self._halt(job)
                stop = halted.stop if halted else None
                orders = Orders(
                    nodes,
                    job.row.acked,
                    stop,
                    draining,
                    unreachable=silent,
                    least=job.row.spec.workers.min,
                    most=job.row.spec.workers.max,
                    requests=job.requests,
                )
                pause = min(pause, handle.send(orders, interval))
        return pause

    def _publish(self) -> None:
        view = cluster_snapshot.cluster_view(
            time.time(),
            self._nodes,
            self._store.jobs,
            self._allocations,
            autoscaling=bool(self._settings.node_groups),
        )
        self._store.publish(view)


def _scheduler_inputs(job: OpenJob) -> object:
    row = job.row
    workers = [(worker.id, worker.state) for worker in row.workers]
    return row.state, row.wanted, row.spec, row.useful_workers, workers
