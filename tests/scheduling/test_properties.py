"""Random clusters and random luck, against what must hold of every decision."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from surefoot.scheduling.model import CPU, GROUP_LABEL, Amount, Node, NodeGroup, Shape
from surefoot.scheduling.scheduler import schedule
from surefoot.scheduling.steptime import StepModel
from tests.support.pools import World, gpu_nodes

SHAPES = [Shape.of(1, 1)] * 4 + [
    Shape.of(4, 2),
    Shape.of(0.5),
    Shape.of(3),
    Shape.of(2, 1, {"market": "spot"}),
]
PER_NODE = [Shape.of(1, 1).in_groups_of(2), Shape.of(1).in_groups_of(1)]
GROUP = NodeGroup("new", max_nodes=3, cpus=8, gpus=2, labels={"market": "spot"})


def random_node(rng, name):
    labels = rng.choice([{}, {"market": "spot"}])
    foreign = rng.choice([Amount()] * 5 + [Amount(1, 0)])
    return Node(name, rng.choice([4, 8, 16]), rng.choice([0, 1, 2, 4, 8]), labels, foreign=foreign)


def something_happens(rng, world, name, shapes):
    job = rng.choice([*world.jobs, None])
    node = rng.choice([*world.nodes, None])
    least = rng.choice([1, 1, 1, 2, 3, 6])
    most = least + rng.choice([0, 0, 2, 10])
    match rng.choice("sssssffpuuulndaz"):
        case "s":
            options = {"owner": rng.choice("abc"), "priority": rng.choice([0, 0, 0, 1, 2])}
            world.submit(name, least, most, shape=rng.choice(shapes), **options)
        case "f" if job:
            world.finish(job)
        case "p" if job:
            world.change(job, min=least, max=most, priority=rng.choice([0, 1]))
        case "u" if job:
            useful = rng.randint(1, 8)
            timing = StepModel(useful, 1, *(rng.choice([0, 0.1, 1]) for _ in range(3)))
            world.change(job, useful=useful, timing=rng.choice([None, timing]))
        case "l" if node:
            world.lose(node)
        case "n":
            world.nodes[name] = random_node(rng, name)
        case "d" if node:
            world.nodes[node] = replace(world.nodes[node], draining=True)
        case "a" if job and node and world.jobs[job].status == "started":
            world.change(job, avoid={node: world.now})
        case "z" if world.groups:
            members = [n for n in world.nodes.values() if GROUP_LABEL in n.labels]
            if len(members) < GROUP.max_nodes:
                world.add(GROUP)


def check(snapshot, decided):
    nodes = {node.id: node for node in snapshot.nodes}
    cpu_units, gpus = Counter(), Counter()
    for job in snapshot.jobs:
        found = decided.get(job.id)
        assert (found is None) == (job.status == "stopping")
        given = Counter(found.nodes if found else {})
        for node, count in (given | Counter(job.held) | Counter(job.assigned)).items():
            cpu_units[node] += count * job.shape.cpu_units
            gpus[node] += count * job.shape.gpus
        if found is None:
            continue
        want = max(job.min, min(job.max, job.useful or job.max))
        assert found.reason and given.total() + found.demand <= want
        assert job.status == "started" or not given or given.total() >= job.min
        assert not found.requeue or (job.status == "started" and not given)
        assert snapshot.groups or not (found.demand or found.keep)
        for node in given:
            assert not nodes[node].draining
            assert given[node] == 1 or not job.shape.per_node
            assert dict(job.shape.labels).items() <= nodes[node].labels.items()
        if job.status == "started" and not found.requeue and not job.avoid:
            had = sum(n for id, n in job.assigned.items() if id in nodes and not nodes[id].draining)
            assert given.total() >= min(had, job.min), "it was shrunk below its min"
    for node in nodes.values():
        assert cpu_units[node.id] <= (node.cpus - node.foreign.cpus) * CPU
        assert gpus[node.id] <= node.gpus


def room_left(world, job):
    room = 0
    for node in world.nodes.values():
        cpu_units, gpus = (node.cpus - node.foreign.cpus) * CPU, node.gpus
        for other in world.jobs.values():
            cpu_units -= other.assigned.get(node.id, 0) * other.shape.cpu_units
            gpus -= other.assigned.get(node.id, 0) * other.shape.gpus
        usable = not node.draining and node.id not in job.avoid
        if usable and dict(job.shape.labels).items() <= node.labels.items():
            by_gpus = gpus // job.shape.gpus if job.shape.gpus else cpu_units
            fit = min(cpu_units // job.shape.cpu_units, by_gpus)
            room += min(fit, 1 - job.assigned.get(node.id, 0)) if job.shape.per_node else fit
    return room


def play(seed, shapes=SHAPES):
    rng = random.Random(seed)
    nodes = [random_node(rng, f"n{at}") for at in range(rng.randint(0, 5))]
    world = World(nodes, [GROUP] if seed % 3 == 0 else [])
    for turn in range(40):
        for event in range(rng.choice([0, 1, 1, 3])):
            something_happens(rng, world, f"x{turn}.{event}", shapes)
        before = replace(world.snapshot(), now=world.now + 1)
        check(before, world.turn())
    order = {"nodes": before.nodes[::-1], "jobs": before.jobs[::-1]}
    assert schedule(replace(before, **order)) == world.decided

    # Left alone it comes to rest, with no room idle that a job could use.
    quiet = 0
    for _ in range(60):
        world.now += world.policy.node_patience
        before, changes = replace(world.snapshot(), now=world.now + 1), world.changes
        check(before, world.turn())
        quiet = quiet + 1 if world.changes == changes else 0
        if quiet == 5:
            break
    assert quiet == 5, "it flaps"
    for job in world.jobs.values():
        size, room = world.sizes[job.id], room_left(world, job)
        if not size:
            assert room < job.min, job
        elif size < job.min or job.useful is None:
            assert size == job.max or not room, job
        else:
            seconds = (job.timing or StepModel(job.useful)).seconds
            larger = range(size + 1, min(job.max, size + room) + 1)
            assert all(seconds(n) >= seconds(size) for n in larger), f"it could be faster: {job}"
            if size > job.min and not world.decided[job.id].demand:
                assert -(-job.useful // size) < -(-job.useful // (size - 1)), f"one idles: {job}"
                assert seconds(size) < 1.1 * min(map(seconds, range(job.min, size))), job


@pytest.mark.parametrize(
    "seeds",
    [range(40), (1191, 1444), pytest.param(range(40, 200), marks=pytest.mark.slow)],
    ids=str,
)
def test_decisions_are_safe_and_come_to_rest(seeds):
    for seed in seeds:
        try:
            play(seed)
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise


@pytest.mark.parametrize("seed", range(20))
def test_so_are_those_with_the_same_number_of_workers_on_each_node(seed):
    play(seed, SHAPES[3:] + PER_NODE * 2)


@pytest.mark.parametrize("seed", range(10))
def test_no_stream_of_small_jobs_starves_a_large_one(seed):
    rng = random.Random(seed)
    world = World(gpu_nodes(4, 4))
    ends = {}
    for turn in range(60):
        if turn == 10:
            world.submit("large", 8, owner=rng.choice("abc"))
        world.submit(f"j{turn}", rng.randint(1, 2), rng.randint(2, 4), owner=rng.choice("ab"))
        world.turn()
        for name, job in list(world.jobs.items()):
            if name == "large" and job.status == "started":
                assert turn < 40
                return
            if job.status == "started" and ends.setdefault(name, turn + rng.randint(4, 12)) <= turn:
                world.finish(name)
    pytest.fail(world.decided["large"].reason)
