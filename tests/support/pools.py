"""A cluster on paper, which carries out the real scheduler's decisions a second at a time."""

from collections import Counter
from dataclasses import replace

from surefoot.scheduling.model import GROUP_LABEL, ClusterSnapshot, Job, Node, Policy, Shape
from surefoot.scheduling.scheduler import schedule

GPU = Shape.of(1, 1)


def gpu_nodes(*sizes, **options):
    return [Node(f"n{at}", 8 * gpus, gpus, **options) for at, gpus in enumerate(sizes)]


class World:
    """Workers join or leave a turn after they are told to, and a stopped job is queued then."""

    def __init__(self, nodes=(), groups=(), policy=None):
        self.now = 1000.0
        self.nodes = {node.id: node for node in nodes}
        self.groups, self.policy = groups, policy or Policy()
        self.jobs, self.decided = {}, {}
        self.preemptions, self.changes, self._made = [], 0, 0

    def submit(self, name, least, most=None, owner="a", shape=GPU, **options):
        self.now += 0.001
        options = {"queued_at": self.now, "since": self.now, **options}
        self.jobs[name] = Job(name, name, owner, shape, least, most or least, **options)

    def change(self, name, **changes):
        self.jobs[name] = replace(self.jobs[name], **changes)

    def finish(self, name):
        del self.jobs[name]

    def lose(self, node):
        del self.nodes[node]
        for name, job in self.jobs.items():
            left = {n: count for n, count in job.held.items() if n != node}
            self.change(name, held=left, training={n: job.training.get(n, 0) for n in left})

    def add(self, group):
        self._made += 1
        labels = {**group.labels, GROUP_LABEL: group.name}
        node = Node(f"{group.name}{self._made}", group.cpus, group.gpus, labels)
        self.nodes[node.id] = node
        return node.id

    def snapshot(self):
        nodes, jobs = list(self.nodes.values()), list(self.jobs.values())
        return ClusterSnapshot(self.now, nodes, jobs, self.groups, self.policy)

    def turn(self):
        self.now += 1
        self.decided = schedule(self.snapshot())
        for name, job in list(self.jobs.items()):
            self.jobs[name] = self._next(job, self.decided.get(name))
        return self.decided

    def settle(self, turns=30):
        for _ in range(turns):
            self.turn()
        return self.sizes

    @property
    def sizes(self):
        return {name: sum(job.assigned.values()) for name, job in self.jobs.items()}

    def _next(self, job, allocation):
        if job.status == "stopping":
            empty = {"assigned": {}, "held": {}, "training": {}, "avoid": {}}
            return replace(job, status="queued", since=self.now, **empty)
        if allocation.requeue:
            self.preemptions.append(job.id)
            self.changes += 1
            return replace(job, status="stopping")
        if job.status == "queued" and not allocation.nodes:
            return replace(job, promised=allocation.promised)
        new, old = Counter(allocation.nodes), Counter(job.assigned)
        self.changes += new != old
        there = Counter({node: count for node, count in old.items() if node in self.nodes})
        trains = any(job.training.values()) or there.total() >= job.min
        return replace(
            job,
            status="started",
            since=self.now if job.status == "queued" else job.since,
            promised=False,
            assigned=dict(new),
            held=dict(new | there),
            training=dict(new & there) if trains else {},
            grown_at=self.now if new.total() > old.total() else job.grown_at,
            shrunk_at=self.now if allocation.yielded else job.shrunk_at,
        )
