import random
from dataclasses import replace

import pytest

from benchmarks import goodput
from surefoot.scheduling.model import NodeGroup
from surefoot.scheduling.steptime import StepModel
from tests.support.pools import World, gpu_nodes

SCALES = StepModel(64)
TALKS = StepModel(64, ring=12)  # on any number of workers, under 3 times as fast as on one


def timed(model):
    return {"useful": model.micro_batches, "timing": model}


@pytest.mark.parametrize("owner", ["a", "b"])
def test_spare_gpus_go_to_the_job_that_they_speed_up_most(owner):
    world = World(gpu_nodes(8, 8))
    world.submit("talks", 1, 16, **timed(TALKS))
    assert world.settle() == {"talks": 16}
    world.submit("scales", 1, 16, owner=owner, **timed(SCALES))
    sizes = world.settle(60)
    slowness = {n: TALKS.seconds(n) * SCALES.seconds(16 - n) for n in range(1, 16)}
    assert sum(sizes.values()) == 16
    # Short of the very best only by the margin that the holder of a worker is allowed.
    assert slowness[sizes["talks"]] < 1.02 * min(slowness.values()) < slowness[8] / 1.15
    assert not world.preemptions


def test_priority_still_comes_first():
    world = World(gpu_nodes(8))
    world.submit("scales", 1, 8, **timed(SCALES))
    world.submit("talks", 1, 8, priority=1, **timed(TALKS))
    assert world.settle() == {"scales": 1, "talks": 7}


def test_with_eight_micro_batches_a_job_has_four_workers_or_eight():
    world = World(gpu_nodes(1, 1, 1, 1, 1, 1, 1))
    world.submit("job", 1, 8)
    assert world.settle() == {"job": 7}
    world.change("job", useful=8)
    assert world.settle(1) == {"job": 4} and not world.decided["job"].yielded
    assert "it would take 8 to shorten its step" in world.turn()["job"].reason
    world.nodes["more"] = replace(world.nodes["n0"], id="more")
    assert world.settle(1) == {"job": 8}
    world.submit("other", 1)
    assert {world.settle(1)["job"] for _ in range(30)} == {4}
    world.change("job", max=6)
    assert world.turn()["job"].reason == (
        "A step has 8 micro-batches, so the 6 workers it asked for would be no faster than 4."
    )
    world.change("job", min=5)
    assert world.settle() == {"job": 5, "other": 1}


def test_a_lost_worker_is_replaced_without_disturbing_the_others():
    world = World(gpu_nodes(4, 3, 1, 1))
    world.submit("job", 1, 8, useful=8)
    world.settle()
    (lost,) = (node for node, workers in world.jobs["job"].assigned.items() if workers == 1)
    world.lose(lost)
    assert world.turn()["job"].nodes == {"n0": 4, "n1": 3, ({"n2", "n3"} - {lost}).pop(): 1}


def test_a_size_that_is_measured_to_be_slower_is_given_up():
    world = World(gpu_nodes(8))
    world.submit("job", 1, 8, useful=8)
    assert world.settle() == {"job": 8}
    world.change("job", timing=StepModel(8, crowding=0.3, measured={8: 2.7}))
    assert world.settle() == {"job": 8}  # 4 would take 2.6, which is too close to call
    world.change("job", timing=StepModel(8, crowding=0.4, measured={8: 3.4}))
    assert world.settle() == {"job": 4}
    assert "more than 4 workers would not be faster" in world.decided["job"].reason


def test_nodes_are_asked_for_only_where_they_complete_a_step_up():
    group = NodeGroup("spot", max_nodes=8, cpus=8, gpus=1)
    world = World(groups=[replace(group, max_nodes=7)])
    nodes = {world.add(group) for _ in range(6)}
    world.submit("job", 1, 8, useful=8)
    assert world.settle() == {"job": 4} and not world.decided["job"].demand
    world.groups = [group]
    decided = world.turn()["job"]
    assert (decided.demand, decided.keep) == (2, nodes - decided.nodes.keys())
    world.add(group), world.add(group)
    assert world.settle() == {"job": 8}
    world.lose(nodes.pop())
    assert world.settle() == {"job": 7} and world.decided["job"].demand == 1


@pytest.mark.parametrize("seed", range(4))
def test_noisy_timings_do_not_make_jobs_flap(seed):
    rng = random.Random(seed)
    world = World(gpu_nodes(8, 8, 8))
    models = {}
    for name in "abcd":
        models[name] = StepModel(rng.choice([8, 16, 32]), ring=rng.random(), crowding=0.1)
        world.submit(name, 1, 16, owner=rng.choice("xy"), **timed(models[name]))
    for turn in range(120):
        if turn == 40:
            before = world.changes
        for name, size in world.sizes.items():
            # The median of 31 timings that each vary by 5% varies by about 1%.
            measured = {size: models[name].seconds(size or 1) * rng.lognormvariate(0, 0.01)}
            known = world.jobs[name].timing
            world.change(name, timing=replace(known, measured={**known.measured, **measured}))
        world.now += world.policy.settle
        world.turn()
    assert world.changes == before


@pytest.mark.slow
def test_in_simulation_jobs_finish_sooner_than_under_any_baseline():
    results = goodput.compare(range(1), 60, 2)
    hours = {name: goodput.mean_hours(outcomes) for name, outcomes in results.items()}
    floor, own = hours.pop(goodput.FLOOR), hours.pop("Surefoot")
    assert floor < own < min(hours.values())
