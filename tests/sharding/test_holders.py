"""Who holds what, through losses and resizes, and within each worker's memory."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from surefoot.placement import Member, least_workers, place
from tests.support import mlp
from tests.support.cases import script
from tests.support.jobs import Job, run


def pools(seed):
    chance = random.Random(seed)
    sizes = {shard: chance.choice([1, 4, 16]) for shard in range(chance.randint(100, 200))}
    nodes, workers = chance.randint(1, 4), chance.randint(3, 8)
    return sizes, [Member(f"w{n}", f"node{n % nodes}") for n in range(workers)], chance


def gained(before, after):
    return [(shard, it) for shard in after for it in after[shard] if it not in before[shard]]


def loads(sizes, holders):
    return Counter(it for shard in holders for it in holders[shard] for _ in range(sizes[shard]))


@pytest.mark.parametrize("seed", range(12))
def test_copies_lie_on_different_nodes_and_a_resize_moves_only_what_it_must(seed):
    sizes, members, chance = pools(seed)
    nodes = {it.worker: it.node for it in members}
    before = place(sizes, {shard: ["w0"] for shard in sizes}, members, 2)
    for holders in before.values():
        assert len(set(holders)) == 2
        assert len({nodes[it] for it in holders}) == min(2, len(set(nodes.values())))
    assert place(sizes, before, members, 2) == before

    grown = place(sizes, before, [*members, Member("new", members[-1].node)], 2)
    assert {worker for _, worker in gained(before, grown)} == {"new"}

    leaver = chance.choice(members)
    rest = [it._replace(leaving=it is leaver) for it in members]
    moved = gained(before, place(sizes, before, rest, 2))
    assert sorted(shard for shard, _ in moved) == [
        it for it in sizes if leaver.worker in before[it]
    ]


@pytest.mark.parametrize("seed", range(6))
def test_loads_are_even_and_a_second_copy_is_made_only_where_it_fits(seed):
    sizes, members, _ = pools(seed)
    members = [it._replace(node=it.worker) for it in members]
    held = loads(sizes, place(sizes, {shard: ["w0"] for shard in sizes}, members, 2))
    assert max(held.values()) - min(held.values()) <= max(sizes.values())

    room = 1.5 * sum(sizes.values()) / len(members)
    holders = place(sizes, {}, [it._replace(room=room) for it in members], 2)
    assert {len(it) for it in holders.values()} == {1, 2}
    assert max(loads(sizes, holders).values()) <= room


def test_the_least_number_of_workers():
    sizes = dict.fromkeys(range(12), 10)
    assert [least_workers(sizes, 2, room) for room in (120, 119, 60, 59, 10, 9)] == [
        *(1, 3, 4, 5, 24, None)
    ]


def usage(job, key):
    return sorted(worker.usage.get(key, 0) for worker in job.report.workers)


def test_a_lost_copy_is_made_again_so_that_the_next_loss_costs_no_step_either(tmp_path):
    with Job(tmp_path, mlp.script(), 4, [2, 5, 8], shard="full") as job:
        job.run_to(2)
        assert sum(usage(job, "shards")) == 8 and not job.events("copies_short")
        for step, left in ((5, 3), (8, 2)):
            job.resize(left)
            job.kill(max(job.report.workers, key=lambda it: it.usage["shard_bytes"]))
            job.run_to(step)
            assert len(job.report.workers) == left and sum(usage(job, "shards")) == 8
        job.resize(1)
        job.kill(job.report.workers[0])
        job.succeed()
    mlp.assert_matches_reference(job)
    assert not job.events("rollback")
    assert job.events("copies_short")[-1].message.startswith("4 of 4 shards have fewer than 2 c")


@pytest.mark.parametrize("level", ["optimizer", "full"])
def test_one_copy_resizes_live_and_its_loss_goes_back_to_a_checkpoint(tmp_path, level):
    spec = {"shard": {"level": level, "copies": 1}, "checkpoint": {"every_steps": 7}}
    with Job(tmp_path, mlp.script(), 2, [1, 3, 6, 9], **spec) as job:
        for step, workers in ((1, 4), (3, 2)):
            job.run_to(step)
            job.resize(workers)
        job.run_to(6)
        assert len(job.report.workers) == 2 and sum(usage(job, "shards")) == 4
        assert not job.events("rollback") and not job.events("worker_lost")
        job.run_to(9)
        job.until(lambda _: job.events("checkpoint"))
        job.kill(victim := job.report.workers[-1])
        job.succeed()
    mlp.assert_matches_reference(job)
    (lost,) = job.events("shards_lost")
    assert lost.message.startswith("Every copy of model.") and f"with {victim.id}." in lost.message
    assert job.events("rollback")[0].data == {"steps": 2, "to": 7}


def test_a_job_is_told_that_as_many_copies_as_workers_save_nothing(tmp_path):
    (warning,) = run(tmp_path, mlp.script(), 2, shard="optimizer").events("warning")
    assert "sharding saves no memory" in warning.message


# 16 M parameters, which take 256 MiB with their gradients and AdamW's state.
LARGE = """
from surefoot import linux
torch.set_default_dtype(torch.float32)
BEFORE
model = run.build(lambda: nn.Sequential(*(nn.Linear(512, 512) for _ in range(64))))
opt = torch.optim.AdamW(model.parameters(), 1e-4)
run.track(model=model, opt=opt)
for step in run.steps(torch.ones(24, 512), batch_size=4, micro_batch_size=1, epochs=1):
    opt.zero_grad(); step.backward(lambda batch: model(batch).square().mean()); opt.step()
result = lambda: None
"""


@pytest.fixture(scope="module")
def limit(tmp_path_factory):
    """A worker's own memory, and 260 MiB."""
    text = script("from surefoot import linux; result = linux.own_memory")
    return run(tmp_path_factory.mktemp("base"), text, device="cpu").load() + (260 << 20)


@pytest.mark.cpu
@pytest.mark.parametrize("before", ["", "run.once(lambda: 1)"], ids=["at once", "in a later call"])
def test_a_job_waits_for_the_workers_that_it_needs_and_never_shrinks_below(tmp_path, limit, before):
    text, shard = script(LARGE.replace("BEFORE", before)), {"level": "full", "copies": 1}
    with Job(tmp_path, text, 1, [3], shard=shard, memory_limit=limit) as job:
        job.orders = replace(job.orders, most=8)
        least = job.until(lambda report: report.least_workers > 1).least_workers
        assert 2 < least < 6 and f"{least} workers" in job.until(lambda _: True).reason
        job.resize(least)
        job.run_to(3)
        job.resize(1)
        job.orders = replace(job.orders, released=3)
        job.until(lambda report: job.events("resumed") and "1 of" in report.reason)
        job.resize(least)
        job.succeed()
    assert not job.events("worker_lost") and not job.events("rollback")


@pytest.mark.cpu
def test_a_job_that_cannot_fit_says_how_many_workers_it_would_take(tmp_path, limit):
    text = script(LARGE.replace("BEFORE", ""))
    with Job(tmp_path, text, 2, shard="full", memory_limit=limit) as job:
        assert job.fail().reason.startswith(tuple(f"The job needs {n} workers" for n in (5, 6, 7)))
    with Job(tmp_path, text, memory_limit=limit) as job:
        assert "Out of memory" in job.fail().reason and "past the memory_limit" in job.report.reason
