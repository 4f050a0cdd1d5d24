from dataclasses import replace

from surefoot.scheduling.model import Amount
from surefoot.scheduling.scheduler import schedule
from surefoot_actors.controller.cluster_snapshot import LostNodes, RayNode
from tests.support.pools import World, gpu_nodes


def node(name, address, **more):
    return RayNode(name, name, address, False, False, {}, 0, Amount(8, 1), Amount(8, 1), **more)


def test_a_node_counts_as_lost_until_it_is_back_or_the_patience_is_over():
    lost, a, b = LostNodes(300), node("a", "10.0.0.1"), node("b", "10.0.0.2")

    def missing(now, *nodes):
        return [it.id for it in lost.update(now, nodes)]

    assert missing(0, a, b) == []
    assert missing(1, replace(a, misses=3)) == ["a", "b"]
    assert missing(2, node("a again", a.address)) == ["b"]
    assert missing(300, node("a again", a.address)) == []


def test_a_job_that_the_lost_nodes_would_hold_is_not_told_never():
    here, gone = gpu_nodes(1, 1)
    world = World([here])
    world.submit("two", 2)
    world.submit("three", 3)
    decided = schedule(replace(world.snapshot(), lost=[gone]))
    assert decided["two"].reason.startswith("Waiting for nodes to come back")
    assert decided["three"].reason.startswith("Can never start")
