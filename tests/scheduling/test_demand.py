from dataclasses import replace

from surefoot.scheduling.model import NodeGroup, Shape
from tests.support.pools import World

SPOT = NodeGroup("spot", max_nodes=4, cpus=8, gpus=1, labels={"market": "spot"})


def demand(world):
    return {name: found.demand for name, found in world.turn().items() if found.demand}


def test_a_job_waits_for_its_min_and_grows_as_nodes_arrive():
    world = World(groups=[SPOT])
    world.submit("job", 2, 3)
    assert demand(world) == {"job": 2}
    assert world.decided["job"].reason.startswith("Waiting for nodes: it needs 2 workers")
    first = world.add(SPOT)
    assert demand(world) == {"job": 1}
    assert (world.decided["job"].nodes, world.decided["job"].keep) == ({}, {first})
    world.add(SPOT)
    assert world.settle() == {"job": 2}
    assert demand(world) == {"job": 1}
    world.add(SPOT)
    assert world.settle() == {"job": 3}
    assert demand(world) == {}


def test_demand_stops_at_what_a_job_can_use_and_what_the_groups_can_give():
    world = World(groups=[SPOT])
    world.submit("job", 1, 100)
    world.add(SPOT)
    world.settle()
    assert demand(world) == {"job": 3}
    world.change("job", useful=2)
    assert demand(world) == {"job": 1}
    world.change("job", max=1)
    assert demand(world) == {}


def test_a_job_that_is_stopping_asks_for_nothing():
    world = World(groups=[SPOT])
    world.submit("job", 1, 4)
    world.add(SPOT)
    world.settle()
    world.change("job", status="stopping")
    assert demand(world) == {}


def test_two_jobs_that_cannot_both_fit_do_not_split_the_nodes():
    world = World(groups=[SPOT])
    world.submit("first", 3)
    world.submit("second", 3, owner="b")
    for missing in (3, 2, 1):
        assert demand(world) == {"first": missing}
        world.add(SPOT)
    assert world.settle() == {"first": 3, "second": 0}
    assert demand(world) == {}
    world.finish("first")
    assert world.settle() == {"second": 3}


def test_a_job_that_can_never_fit_says_so_and_keeps_no_node_up():
    world = World(groups=[SPOT])
    world.add(SPOT)
    world.submit("many", 5)
    world.submit("large", 1, shape=Shape.of(1, 2))
    world.submit("elsewhere", 1, shape=Shape.of(1, 1, {"market": "on-demand"}))
    decided = world.turn()
    assert "holds at most 4" in decided["many"].reason
    for found in decided.values():
        assert found.reason.startswith("Can never start")
        assert not (found.nodes or found.demand or found.keep)


def test_new_nodes_are_preferred_to_stopping_a_job_until_they_are_overdue():
    world = World(groups=[SPOT])
    world.add(SPOT)
    world.submit("low", 1)
    world.settle()
    world.submit("urgent", 1, priority=1)
    assert world.settle() == {"low": 1, "urgent": 0}
    world.now += world.policy.node_patience
    assert world.settle() == {"low": 0, "urgent": 1}
    assert demand(world) == {"low": 1}


def test_nodes_that_never_come_do_not_hold_up_the_jobs_behind():
    world = World(groups=[SPOT])
    world.add(SPOT)
    world.submit("large", 3)
    world.submit("small", 1)
    assert world.settle() == {"large": 0, "small": 0}
    world.now += world.policy.node_patience
    assert world.settle() == {"large": 0, "small": 1}
    assert "overdue" in world.decided["large"].reason


def test_a_job_that_lost_every_node_waits_in_the_queue_for_new_ones():
    world = World(groups=[SPOT])
    node = world.add(SPOT)
    world.submit("job", 1)
    world.settle()
    world.lose(node)
    world.settle(3)
    assert (world.jobs["job"].status, demand(world)) == ("queued", {"job": 1})


def test_idle_nodes_stay_up_for_a_job_that_waits_for_leavers():
    world = World(groups=[replace(SPOT, max_nodes=2)])
    world.add(SPOT)
    world.submit("low", 1)
    world.settle()
    idle = world.add(SPOT)
    world.submit("urgent", 2, priority=1)
    decided = world.turn()["urgent"]
    assert decided.reason.startswith("Waiting for other workers") and decided.keep == {idle}
