"""From what Ray and the store show to the scheduler's input, and to the view that users see."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from surefoot.jobs.spec import JobSpec
from surefoot.jobs.states import ACTIVE, State
from surefoot.protocol.reports import WorkerInfo
from surefoot.scheduling import model
from surefoot.scheduling.model import ACCELERATOR_LABEL, Allocation, Amount, Shape
from surefoot.scheduling.stopwatch import Stopwatch
from surefoot.scheduling.view import (
    ClusterView,
    DemandView,
    DeviceView,
    NodeView,
    WaitingJob,
    WorkerView,
)
from surefoot.store.control import OpenJob
from surefoot.store.jobs import Job

# Ray's figures trail a worker's end. Use that no job explains is foreign once it is this old.
FOREIGN_AFTER = 5.0
_MISSES = 3


@dataclass(frozen=True)
class RayNode:
    id: str
    hostname: str
    address: str
    head: bool
    draining: bool
    labels: Mapping[str, str]
    memory_bytes: int
    total: Amount
    free: Amount
    port: int = 0  # its raylet's
    misses: int = 0  # connections in a row that it has not answered

    @property
    def unreachable(self) -> bool:
        return self.misses >= _MISSES


@dataclass
class History:
    """What the scheduler is told of a job's recent past. To forget it costs only a resize."""

    promised: bool = False
    grown_at: float = -float("inf")
    shrunk_at: float = -float("inf")
    avoid: dict[str, float] = field(default_factory=dict)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)


def shape_of(spec: JobSpec) -> Shape:
    each = spec.resources
    assert each.cpu is not None and each.gpu is not None
    return Shape.of(each.cpu, each.gpu, each.labels, each.accelerator)


def job_to_schedule(job: OpenJob, history: History, *, stopping: bool) -> model.Job:
    row, active, shape = job.row, job.row.state in ACTIVE, shape_of(job.row.spec)
    if row.spec.workers_per_node:
        shape = shape.in_groups_of(row.spec.workers_per_node)
    each, held = shape.workers, Counter(worker.node for worker in row.workers)
    training = Counter(worker.node for worker in row.workers if worker.state == "training")
    return model.Job(
        id=row.id,
        name=row.name,
        owner=row.owner,
        shape=shape,
        min=row.spec.workers.min // each,
        max=row.spec.workers.max // each,
        priority=row.priority,
        status=("stopping" if stopping else "started") if active else "queued",
        queued_at=row.queued_at,
        since=max(job.notes.since, row.queued_at),
        assigned={node: n // each for node, n in job.notes.nodes.items()} if active else {},
        held={node: -(-n // each) for node, n in held.items()},
        training={node: n // each for node, n in training.items()},
        useful=row.useful_workers,
        timing=history.stopwatch.follow(row.latest, row.useful_workers, row.seconds_run),
        avoid=history.avoid if active else {},
        promised=history.promised,
        grown_at=history.grown_at,
        shrunk_at=history.shrunk_at,
    )


def in_workers(allocation: model.Allocation, shape: Shape) -> model.Allocation:
    """With `workers_per_node`, the scheduler has counted nodes."""
    nodes = {node: count * shape.workers for node, count in allocation.nodes.items()}
    return replace(allocation, nodes=nodes, demand=allocation.demand * shape.workers)


class ForeignUsage:
    """Estimates the CPUs and GPUs on each node that other users of the Ray cluster hold."""

    def __init__(self) -> None:
        self._seen: dict[str, deque[tuple[float, Amount]]] = {}

    def nodes(
        self, now: float, nodes: Sequence[RayNode], jobs: Sequence[model.Job]
    ) -> list[model.Node]:
        cpus: defaultdict[str, float] = defaultdict(float)
        gpus: defaultdict[str, float] = defaultdict(float)
        for job in jobs:
            for node_id, workers in (Counter(job.held) | Counter(job.assigned)).items():
                cpus[node_id] += workers * job.shape.cpus
                gpus[node_id] += workers * job.shape.gpus
        self._seen = {n.id: self._seen.get(n.id) or deque([(now, Amount())]) for n in nodes}
        return [
            _as_it_trains(node, jobs)
            if node.unreachable
            else self._node(now, node, Amount(cpus[node.id], gpus[node.id]))
            for node in nodes
        ]

    def _node(self, now: float, node: RayNode, ours: Amount) -> model.Node:
        amounts = zip(node.total, node.free, ours, strict=True)
        unexplained = Amount(
            *(max(0, round(total - free - own, 4)) for total, free, own in amounts)
        )
        # Each entry holds until the next, so the oldest one kept covers the window's start.
        seen = self._seen[node.id]
        if seen[-1][1] != unexplained:
            seen.append((now, unexplained))
        while len(seen) > 1 and seen[1][0] <= now - FOREIGN_AFTER:
            seen.popleft()
        foreign = Amount(min(a.cpus for _, a in seen), min(a.gpus for _, a in seen))
        unsettled = Amount(unexplained.cpus - foreign.cpus, unexplained.gpus - foreign.gpus)
        return model.Node(node.id, *node.total, node.labels, node.draining, foreign, unsettled)


def _as_it_trains(node: RayNode, jobs: Sequence[model.Job]) -> model.Node:
    """One that is out of reach has room only for the workers that may still be training there."""
    held = [(job.training.get(node.id, 0), job.shape) for job in jobs]
    cpus, gpus = sum(n * it.cpus for n, it in held), sum(n * it.gpus for n, it in held)
    return model.Node(node.id, cpus, gpus, node.labels, node.draining)


class LostNodes:
    """Those that have gone, or out of reach, a short while ago. They may well come back."""

    def __init__(self, memory: float) -> None:
        self._memory = memory
        self._seen: dict[str, tuple[float, str, model.Node]] = {}  # when, and at which address

    def recall(self, view: ClusterView) -> None:
        """What an earlier controller saw."""
        for it in view.nodes:
            node = model.Node(it.id, it.cpus, it.gpus, it.labels)
            self._seen[it.id] = view.time.timestamp(), it.address, node

    def update(self, now: float, nodes: Sequence[RayNode]) -> list[model.Node]:
        here = {it.id: it for it in nodes if not it.unreachable}
        for new in (it for it in here.values() if it.id not in self._seen):
            earlier = (k for k, it in self._seen.items() if k not in here and it[1] == new.address)
            self._seen.pop(next(earlier, ""), None)  # that machine has joined again
        for it in here.values():
            self._seen[it.id] = now, it.address, model.Node(it.id, *it.total, it.labels)
        self._seen = {key: it for key, it in self._seen.items() if now - it[0] < self._memory}
        return [node for key, (_, _, node) in self._seen.items() if key not in here]


def cluster_view(
    now: float,
    nodes: Sequence[RayNode],
    jobs: Mapping[str, OpenJob],
    allocations: Mapping[str, Allocation],
    *,
    autoscaling: bool,
) -> ClusterView:
    workers = defaultdict(list)
    for job in jobs.values():
        for worker in job.row.workers:
            workers[worker.node].append((job.row, worker))
    waiting, demand = [], []
    for job_id, allocation in allocations.items():
        if job_id not in jobs:
            continue
        row = jobs[job_id].row
        if row.state == State.QUEUED:
            who = {"job_id": job_id, "name": row.name, "owner": row.owner, "priority": row.priority}
            why = {"reason": row.reason, "can_start": not allocation.never_fits}
            waiting.append({**who, "workers": row.spec.workers.min, **why})
        if allocation.demand:
            shape = shape_of(row.spec)
            each = {"cpus": shape.cpus, "gpus": shape.gpus}
            demand.append(
                {"job_id": job_id, "job_name": row.name, "workers": allocation.demand, **each}
            )
    in_order = sorted(nodes, key=lambda node: (not node.head, node.hostname, node.id))
    return ClusterView(
        time=datetime.fromtimestamp(now, UTC),
        autoscaling=autoscaling,
        nodes=[_node_view(node, workers[node.id]) for node in in_order],
        waiting=[WaitingJob.model_validate(job) for job in waiting],
        demand=[DemandView.model_validate(job) for job in demand],
    )


def _node_view(node: RayNode, workers: list[tuple[Job, WorkerInfo]]) -> NodeView:
    devices = {
        index: DeviceView(
            index=index,
            job_id=job.id,
            job_name=job.name,
            worker=worker.id,
            gpu_percent=worker.usage.get("gpu_percent"),
            gpu_memory_bytes=_whole(worker.usage.get("gpu_memory_bytes")),
        )
        for job, worker in workers
        for index in (worker.gpu.split(",") if worker.gpu else ())
    }
    # Ray says how many devices a node has, but names only those that it has handed out.
    unnamed = [str(index) for index in range(int(node.total.gpus)) if str(index) not in devices]
    for index in unnamed[: max(0, int(node.total.gpus) - len(devices))]:
        devices[index] = DeviceView(index=index)
    return NodeView(
        id=node.id,
        hostname=node.hostname,
        address=node.address,
        head=node.head,
        draining=node.draining,
        unreachable=node.unreachable,
        accelerator=node.labels.get(ACCELERATOR_LABEL),
        labels=dict(node.labels),
        cpus=node.total.cpus,
        gpus=node.total.gpus,
        memory_bytes=node.memory_bytes,
        cpus_used=round(node.total.cpus - node.free.cpus, 4),
        gpus_used=round(node.total.gpus - node.free.gpus, 4),
        devices=[devices[index] for index in sorted(devices, key=lambda i: (len(i), i))],
        workers=[
            WorkerView(
                id=worker.id,
                job_id=job.id,
                job_name=job.name,
                owner=job.owner,
                state=worker.state,
                cpus=job.spec.resources.cpu or 0,
                gpus=job.spec.resources.gpu or 0,
                cpu_percent=worker.usage.get("cpu_percent"),
                memory_bytes=_whole(worker.usage.get("memory_bytes")),
            )
            for job, worker in workers
        ],
    )


def _whole(value: float | None) -> int | None:
    return None if value is None else int(value)
