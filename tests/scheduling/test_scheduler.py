from dataclasses import replace

from surefoot.scheduling.model import Amount, Node, Shape
from tests.support.pools import World, gpu_nodes


def test_min_is_given_whole_or_not_at_all_and_the_reason_has_numbers():
    world = World(gpu_nodes(4))
    for name, workers in (("first", 3), ("second", 2), ("third", 4)):
        world.submit(name, workers)
    assert world.settle() == {"first": 3, "second": 0, "third": 0}
    assert world.decided["third"].reason == (
        "Waiting for room: it needs 4 workers of 1 GPU and 1 CPU, and there is room for 1. "
        "1 job is ahead of it."
    )


def test_the_queue_goes_by_priority_then_by_owner_then_by_age():
    world = World(gpu_nodes(4))
    for name in ("a1", "a2", "a3", "a4"):
        world.submit(name, 1, owner="a")
    world.submit("b1", 1, owner="b")
    world.submit("b2", 1, owner="b")
    world.submit("urgent", 1, owner="a", priority=1)
    assert list(world.turn()) == ["urgent", "b1", "a1", "b2", "a2", "a3", "a4"]
    assert [name for name, size in world.settle().items() if not size] == ["a2", "a3", "a4"]
    assert not world.preemptions


def test_small_jobs_backfill_and_the_large_one_starts_as_if_they_had_not():
    world = World(gpu_nodes(4))
    world.submit("old", 2)
    world.settle()
    world.submit("large", 4)
    world.submit("small", 1)
    world.submit("tiny", 1, owner="b")
    assert world.settle() == {"old": 2, "large": 0, "small": 1, "tiny": 1}
    world.change("old", status="stopping")
    world.finish("old")
    assert "was ahead of it in the queue" in world.turn()["small"].reason
    assert world.settle(2) == {"large": 4, "small": 0, "tiny": 0}
    assert world.settle() == {"large": 4, "small": 0, "tiny": 0}
    assert sorted(world.preemptions) == ["small", "tiny"]


def test_a_job_that_went_ahead_by_fair_share_is_not_stopped():
    world = World(gpu_nodes(4))
    world.submit("a1", 2)
    world.submit("a2", 2)
    world.settle()
    world.submit("a3", 2)
    world.submit("b1", 2, owner="b")
    world.finish("a2")
    assert world.settle() == {"a1": 2, "a3": 0, "b1": 2}
    assert not world.preemptions


def test_spare_room_goes_by_priority_then_evenly_between_owners():
    world = World(gpu_nodes(8, 8))
    world.submit("a1", 1, 16)
    world.settle()
    world.submit("a2", 1, 16)
    world.submit("b1", 1, 16, owner="b")
    assert world.settle() == {"a1": 4, "a2": 4, "b1": 8}
    world.submit("urgent", 1, 10, owner="c", priority=1)
    sizes = world.settle(60)
    assert (sizes["urgent"], sizes["a1"] + sizes["a2"], sizes["b1"]) == (10, 3, 3)
    assert not world.preemptions


def test_a_job_gets_no_workers_that_would_sit_idle_unless_its_min_asks():
    world = World(gpu_nodes(16))
    world.submit("capped", 1, 8, useful=3)
    world.submit("insists", 4, 8, useful=2)
    assert world.settle() == {"capped": 3, "insists": 4}
    assert "3 micro-batches, which caps it at 3 of the 8" in world.decided["capped"].reason
    assert "only 2 of the 4 workers of its min" in world.decided["insists"].reason
    assert not world.decided["capped"].satisfied


def test_others_shrink_before_any_is_stopped_and_the_room_is_used_only_once_it_is_empty():
    world = World(gpu_nodes(4, 4))
    world.submit("fixed", 3, priority=-1)
    world.submit("elastic", 1, 8)
    assert world.settle() == {"fixed": 3, "elastic": 5}
    world.submit("urgent", 4, priority=5)
    decided = world.turn()
    assert "it gives 4 workers to urgent" in decided["elastic"].reason
    assert decided["urgent"].reason.startswith("Waiting for other workers to leave")
    assert world.settle() == {"fixed": 3, "elastic": 1, "urgent": 4}
    assert not world.preemptions


def test_spare_workers_are_taken_from_the_nodes_that_the_newcomer_can_use():
    fast = Node("fast", 8, 1, {"ray.io/accelerator-type": "H100"})
    world = World([fast, *gpu_nodes(2)])
    world.submit("elastic", 1, 3)
    world.settle()
    world.submit("picky", 1, shape=Shape.of(1, 1, accelerator="H100"), priority=1)
    world.settle()
    assert world.jobs["picky"].assigned == {"fast": 1}
    assert world.jobs["elastic"].assigned == {"n0": 2}
    assert not world.preemptions


def test_only_as_many_jobs_are_stopped_as_it_takes_lowest_priority_first():
    world = World(gpu_nodes(8))
    world.submit("large", 4, priority=1)
    world.submit("valued", 3, priority=2)
    world.submit("small", 1, priority=0)
    world.settle()
    world.submit("urgent", 4, priority=9)
    reason = world.turn()["large"].reason
    assert reason == "Preempted by urgent, whose priority is 9 to its 1."
    assert world.settle() == {"large": 0, "valued": 3, "small": 1, "urgent": 4}
    assert world.preemptions == ["large"]


def test_nobody_is_disturbed_for_a_job_that_would_not_fit_even_then():
    world = World(gpu_nodes(8))
    world.submit("high", 4, priority=9)
    world.submit("low", 1, 4)
    world.settle()
    before = world.changes
    world.submit("middle", 5, priority=5)
    assert world.settle() == {"high": 4, "low": 4, "middle": 0}
    assert world.changes == before


def test_jobs_are_packed_onto_few_nodes():
    world = World(gpu_nodes(8, 8, 8, 2))
    world.submit("pair", 2)
    world.submit("wide", 1, 8)
    world.submit("half", 1, 4)
    world.submit("other half", 1, 4)
    world.settle()
    assert all(len(job.assigned) == 1 for job in world.jobs.values())
    assert world.jobs["pair"].assigned == {"n3": 2}
    assert len({node for job in world.jobs.values() for node in job.assigned}) == 3


def test_a_stream_of_short_jobs_does_not_make_an_elastic_one_flap():
    world = World(gpu_nodes(4))
    world.submit("elastic", 1, 4)
    world.settle()
    seen = []
    for _ in range(2):
        world.submit("short", 1)
        seen += [world.settle(1)["elastic"] for _ in range(3)]
        assert world.sizes["short"] == 1
        world.finish("short")
        seen += [world.settle(1)["elastic"] for _ in range(2)]
    assert set(seen) == {3}
    assert world.settle() == {"elastic": 4}


def test_a_patch_is_followed_at_once():
    world = World(gpu_nodes(4))
    world.submit("job", 1)
    world.turn()
    for workers in (4, 2, 3):
        world.change("job", min=workers, max=workers)
        assert world.settle(1) == {"job": workers}


def test_workers_leave_a_draining_node_and_survivors_train_on_below_min():
    world = World(gpu_nodes(2, 1, 1))
    world.submit("job", 3)
    world.settle()
    world.nodes["n0"] = replace(world.nodes["n0"], draining=True)
    world.settle()
    assert world.jobs["job"].assigned == {"n1": 1, "n2": 1}
    assert "room for 2 of the 3 workers of its min" in world.decided["job"].reason
    assert not world.preemptions


def test_two_jobs_that_each_hold_part_of_their_min_do_not_deadlock():
    world = World(gpu_nodes(1, 1))
    for name, node in (("first", "n0"), ("second", "n1")):
        world.submit(name, 2, status="started", assigned={node: 1}, held={node: 1})
    assert sorted(world.settle().values()) == [0, 2]


def test_replacements_shun_an_avoided_node_but_those_that_train_there_stay():
    world = World(gpu_nodes(2, 1))
    world.submit("job", 2)
    world.settle()
    world.change("job", avoid={"n0": world.now}, training={"n0": 1})
    assert world.turn()["job"].nodes == {"n0": 1, "n1": 1}


def test_a_job_goes_back_to_the_only_node_there_is_after_a_while():
    world = World(gpu_nodes(4))
    world.submit("job", 2, 4)
    world.settle()
    world.change("job", avoid={"n0": world.now}, training={})
    assert world.settle(5) == {"job": 0}
    assert "avoids 1 node" in world.decided["job"].reason
    assert world.settle() == {"job": 4}
    assert not world.preemptions


def test_labels_must_all_match():
    labels = [{"market": "spot"}, {"market": "spot", "zone": "b"}, {"zone": "b"}]
    world = World([Node(f"n{at}", 8, 1, found) for at, found in enumerate(labels)])
    world.submit("job", 1, 3, shape=Shape.of(1, 1, {"market": "spot", "zone": "b"}))
    world.submit("never", 1, shape=Shape.of(2, 1, {"zone": "c"}, "A100"))
    world.settle()
    assert world.jobs["job"].assigned == {"n1": 1}
    assert world.decided["never"].reason == (
        "Can never start on this cluster: it needs 1 worker of 1 A100 GPU and 2 CPUs on nodes with "
        "zone=c, and the cluster has no node that fits one. Ask for less, or add nodes."
    )


def test_cpu_shares_add_up_exactly_and_keep_off_gpu_nodes():
    world = World([Node("a-gpu", 4, 1), Node("cpu", 3)])
    world.submit("job", 30, shape=Shape.of(0.1))
    world.settle()
    assert world.jobs["job"].assigned == {"cpu": 30}


def test_what_others_hold_is_not_handed_out():
    world = World(gpu_nodes(4, foreign=Amount(1, 2.5)))
    world.submit("job", 2)
    assert world.settle() == {"job": 0}
    assert "room for 1. Other users of the Ray cluster hold 2.5 GPUs" in world.decided["job"].reason


def test_use_that_is_about_to_end_is_waited_for_without_stopping_anyone():
    world = World(gpu_nodes(4))
    world.submit("low", 2)
    world.settle()
    world.nodes["n0"] = replace(world.nodes["n0"], unsettled=Amount(2, 2))
    world.submit("urgent", 2, priority=1)
    assert world.settle(3) == {"low": 2, "urgent": 0}
    world.nodes["n0"] = replace(world.nodes["n0"], unsettled=Amount())
    assert world.settle(1) == {"low": 2, "urgent": 2}


def test_workers_per_node_takes_one_group_on_each_node_and_is_explained_in_workers():
    world, pairs = World(gpu_nodes(8, 2, 1)), Shape.of(1, 1).in_groups_of(2)
    world.submit("pairs", 1, 4, shape=pairs)
    world.submit("too many", 3, shape=pairs)
    world.submit("other", 1, 16)
    assert world.settle() == {"pairs": 2, "too many": 0, "other": 7}
    assert world.decided["pairs"].reason.startswith("It has room for 4 of up to 8 workers")
    assert (
        "it needs 6 workers of 1 GPU and 1 CPU, 2 to a node, and the cluster holds at most 4"
        in world.decided["too many"].reason
    )
