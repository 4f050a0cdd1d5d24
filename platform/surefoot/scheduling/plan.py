"""The scheduler's working copy of the cluster, in which moves can be tried and taken back."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from surefoot.scheduling.model import GROUP_LABEL, Amount, ClusterSnapshot, Job, Node, Shape
from surefoot.scheduling.pool import Pool, pack
from surefoot.scheduling.speedup_curve import SpeedupCurve

# The most nodes of one group that a plan counts on. Demand beyond them shows as they arrive.
MOST_NEW_NODES = 10_000


@dataclass(eq=False, slots=True)
class Claim:
    """One job's part of the plan. Nodes are known by their position in `Plan.nodes`."""

    job: Job
    shape: Shape
    cost: int  # one worker's share of the cluster, by the resource it takes most of
    curve: SpeedupCurve
    want: int  # its largest useful size
    present: dict[int, int]  # workers that may exist now, whatever the plan says
    barred: frozenset[int] = frozenset()  # nodes that it avoids
    nodes: dict[int, int] = field(default_factory=dict)
    size: int = 0
    arriving: int = 0  # of `size`, those that are not present, and may have to wait for their room
    kept: int = 0  # its size before any job was admitted
    admitted: bool = False  # it runs, or has all of its `min` in the plan
    requeue: bool = False
    promised: bool = False
    never_fits: bool = False
    reason: str = ""  # of a job that is not admitted
    yields_to: str = ""
    demand: int = 0
    keep: frozenset[int] = frozenset()

    @property
    def closed(self) -> frozenset[int]:
        """The nodes that can take no more of its workers, whatever room they have."""
        return self.barred.union(self.nodes) if self.shape.per_node else self.barred

    @property
    def spare(self) -> int:
        """Its workers above its `min`, which it can give to other jobs."""
        return self.size - self.arriving - self.job.min if self.admitted else 0


class Plan:
    """`free` is the capacity once leaving workers have gone. `ready` is what is free already."""

    def __init__(self, snapshot: ClusterSnapshot) -> None:
        self.now, self.policy = snapshot.now, snapshot.policy
        self.autoscaling = bool(snapshot.groups)
        self.nodes = sorted((n for n in snapshot.nodes if not n.draining), key=lambda n: n.id)
        self.position = {node.id: at for at, node in enumerate(self.nodes)}
        labels = [node.labels for node in self.nodes]
        self.empty = Pool([_less(n) for n in self.nodes], labels)
        self.free = Pool([_less(n, n.foreign) for n in self.nodes], labels)
        self.ready = Pool([_less(n, n.foreign, n.unsettled) for n in self.nodes], labels)
        self.future = _new_nodes(snapshot)
        self.lost = Pool([_less(n) for n in snapshot.lost], [n.labels for n in snapshot.lost])
        self._all_future = self.future.copy()
        self._ceilings: dict[Shape, int] = {}
        self._cpu_units = max(1, int(self.empty.cpu_units.sum() + self.future.cpu_units.sum()))
        self._gpus = max(1, int(self.empty.gpus.sum() + self.future.gpus.sum()))

        self.share: Counter[str] = Counter()  # by owner: all workers
        self.guaranteed: Counter[str] = Counter()  # by owner: the `min` of each admitted job
        self.residents: list[dict[Claim, None]] = [{} for _ in self.nodes]
        self.journal: list[tuple[Claim, int, int]] = []
        by_age = sorted(snapshot.jobs, key=lambda job: (job.queued_at, job.id))
        self.claims = [self._enter(job) for job in by_age]
        self.ready_at_first = self.ready.copy()

    def ceiling(self, shape: Shape) -> int:
        """The most workers that the cluster could hold, empty and fully grown."""
        if shape not in self._ceilings:
            self._ceilings[shape] = self.empty.total(shape) + self._all_future.total(shape)
        return self._ceilings[shape]

    def may_use(self, claim: Claim, node: int) -> bool:
        full = claim.shape.per_node and node in claim.nodes
        return not full and node not in claim.barred and self.free.matches(claim.shape).item(node)

    def avoided(self, job: Job, *, lately: bool) -> frozenset[int]:
        after = self.now - self.policy.avoid_patience if lately else -float("inf")
        return frozenset(self._located({n: 1 for n, since in job.avoid.items() if since > after}))

    def move(self, claim: Claim, node: int, workers: int) -> None:
        """Add workers to a node or, with a negative number, take them off it."""
        if workers:
            self._apply(claim, node, workers)
            self.journal.append((claim, node, workers))

    def release(self, claim: Claim) -> dict[int, int]:
        nodes = dict(claim.nodes)
        for node, workers in nodes.items():
            self.move(claim, node, -workers)
        return nodes

    def mark(self) -> int:
        return len(self.journal)

    def undo(self, mark: int) -> None:
        while len(self.journal) > mark:
            claim, node, workers = self.journal.pop()
            self._apply(claim, node, -workers)

    def place(self, claim: Claim, workers: int) -> int:
        """Place workers in free capacity, as far as they fit. Returns how many did."""
        goal = claim.size + workers
        for pool in (self.ready, self.free):
            for node in list(claim.nodes):
                if claim.size < goal and self.may_use(claim, node):
                    self.move(claim, node, min(pool.room_on(claim.shape, node), goal - claim.size))
            # A worker without a GPU would use up CPUs that a GPU's worker needs.
            for spare_the_gpus in (False,) if claim.shape.gpus else (True, False):
                if claim.size < goal:
                    room = pool.room(claim.shape, claim.closed)
                    if spare_the_gpus:
                        room *= self.empty.gpus == 0
                    for node, count in pack(room, goal - claim.size):
                        self.move(claim, node, count)
        return workers - (goal - claim.size)

    def shed(self, claim: Claim, size: int) -> None:
        """Shrink a job: first workers yet to join, then those on nodes where it has fewest."""
        for floor in (self._located(claim.job.training), {}) if claim.size > size else ():
            for node in sorted(claim.nodes, key=lambda node: (claim.nodes[node], node)):
                gone = min(claim.size - size, max(0, claim.nodes[node] - floor.get(node, 0)))
                self.move(claim, node, -gone)

    def ask_for_nodes(self, claim: Claim, workers: int) -> None:
        for node, count in pack(self.future.room(claim.shape), workers):
            self.future.take(claim.shape, node, count)
            claim.demand += count

    def admit(self, claim: Claim) -> None:
        if not claim.admitted:
            claim.admitted = True
            self.guaranteed[claim.job.owner] += claim.job.min * claim.cost

    def requeue(self, claim: Claim, reason: str) -> None:
        self.release(claim)
        self.guaranteed[claim.job.owner] -= claim.job.min * claim.cost
        claim.admitted, claim.requeue, claim.reason, claim.demand = False, True, reason, 0

    def _apply(self, claim: Claim, node: int, workers: int) -> None:
        before = claim.nodes.get(node, 0)
        after = before + workers
        if after:
            claim.nodes[node] = after
            self.residents[node][claim] = None
        else:
            del claim.nodes[node], self.residents[node][claim]
        claim.size += workers
        self.share[claim.job.owner] += workers * claim.cost
        self.free.take(claim.shape, node, workers)
        present = claim.present.get(node, 0)
        if new := max(after, present) - max(before, present):
            self.ready.take(claim.shape, node, new)
            claim.arriving += new

    def _located(self, workers: Mapping[str, int]) -> dict[int, int]:
        return {self.position[id]: n for id, n in workers.items() if n and id in self.position}

    def _enter(self, job: Job) -> Claim:
        shape = job.shape
        assigned, present = self._located(job.assigned), self._located(job.held)
        for node, workers in assigned.items():
            present[node] = max(workers, present.get(node, 0))
        for node, workers in present.items():
            self.ready.take(shape, node, workers)
        cost = max(shape.gpus * self._cpu_units, shape.cpu_units * self._gpus)
        curve = SpeedupCurve(job, sum(job.assigned.values()))
        claim = Claim(job, shape, cost, curve, curve.sizes[-1], present)
        if job.status == "started":
            self.admit(claim)
            self._keep_what_it_may(claim, assigned)
        return claim

    def _keep_what_it_may(self, claim: Claim, assigned: dict[int, int]) -> None:
        training = self._located(claim.job.training)
        if claim.job.avoid:
            claim.barred = self.avoided(claim.job, lately=False)
            elsewhere = self.empty.total(claim.shape, claim.barred)
            if not elsewhere and not self.future.total(claim.shape):
                claim.barred = self.avoided(claim.job, lately=True)
            for node in claim.barred & assigned.keys():
                assigned[node] = min(assigned[node], training.get(node, 0))
        for node in sorted(assigned):
            self.move(claim, node, assigned[node])
        self.shed(claim, claim.want)
        claim.kept = claim.size


def _less(node: Node, *used: Amount) -> Amount:
    cpus, gpus = node.cpus, node.gpus
    for amount in used:
        cpus, gpus = cpus - amount.cpus, gpus - amount.gpus
    return Amount(cpus, gpus)


def _new_nodes(snapshot: ClusterSnapshot) -> Pool:
    existing = Counter(node.labels.get(GROUP_LABEL) for node in snapshot.nodes if not node.draining)
    amounts: list[Amount] = []
    labels: list[Mapping[str, str]] = []
    # Groups without GPUs come first, so that ties send workers without a GPU to them.
    for group in sorted(snapshot.groups, key=lambda group: (group.gpus, group.name)):
        count = min(group.max_nodes - existing[group.name], MOST_NEW_NODES)
        amounts += [Amount(group.cpus, group.gpus)] * count
        labels += [{**group.labels, GROUP_LABEL: group.name}] * count
    return Pool(amounts, labels)
