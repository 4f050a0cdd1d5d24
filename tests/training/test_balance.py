"""Sharing out micro-batches by speed."""

import itertools
import random

from surefoot.training.comm.balance import Balance, Timing, split
from tests.support.cases import REGRESSION, script
from tests.support.jobs import Job, run


def _train(balance, costs, calls, micro_batches=8):
    for _ in range(calls):
        shares = balance.shares(micro_batches)
        balance.observe(
            [Timing(0.0, each * len(s), len(s)) for each, s in zip(costs, shares, strict=True)]
        )
    return [len(share) for share in balance.shares(micro_batches)]


def test_no_other_split_finishes_sooner():
    chance = random.Random(0)
    for _ in range(200):
        costs = tuple((chance.random() * 0.1, 0.1 + chance.random()) for _ in range(3))

        def seconds(counts, costs=costs):
            return max(a + b * count for (a, b), count in zip(costs, counts, strict=True))

        shares = split(7, 3, costs)
        assert [number for share in shares for number in share] == list(range(7))
        every = (counts for counts in itertools.product(range(8), repeat=3) if sum(counts) == 7)
        assert seconds(map(len, shares)) == min(map(seconds, every))


def test_shares_follow_a_slowdown_and_its_end():
    balance = Balance(2, enabled=True)
    assert _train(balance, [1, 3], 8) == [6, 2]
    assert (balance.speed(0), balance.speed(1)) == (1, 1 / 3)
    assert _train(balance, [1, 1], 8) == [4, 4]


def test_jitter_and_one_long_pause_move_nothing():
    balance, chance = Balance(2, enabled=True), random.Random(1)
    for call in range(400):
        costs = [chance.uniform(0.85, 1.15), 50 if call % 20 == 0 else chance.uniform(0.85, 1.15)]
        assert _train(balance, costs, 1) == [4, 4]


def test_a_worker_left_without_work_is_tried_again():
    balance = Balance(2, enabled=True)
    assert _train(balance, [1, 20], 8) == [8, 0]
    assert _train(balance, [1, 1], 120) == [4, 4]


def test_switched_off_it_only_measures():
    balance = Balance(2, enabled=False)
    assert _train(balance, [1, 4], 16) == [4, 4]
    assert balance.speed(1) == 0.25


def test_a_straggler_gets_less_and_no_bit_changes(tmp_path):
    train = """
    import time
    slow = run.params["slow"] and once("slow")
    opt = torch.optim.AdamW(model.parameters())
    run.track(model=model, opt=opt)
    cut = dict(batch_size=8, micro_batch_size=1, loader_workers=1)
    for step in run.steps(data, max_steps=14, **cut):
        opt.zero_grad(); step.backward(lambda b: time.sleep(0.04 * slow) or loss_fn(b)); opt.step()
    """
    text = script(REGRESSION, train)
    with Job(tmp_path, text, 2, [13], exact=True, params={"slow": True}) as job:
        job.run_to(13)
        report = job.until(lambda r: sum(w.usage.get("speed", 1) < 0.5 for w in r.workers) == 1)
        slowest = min(report.workers, key=lambda worker: worker.usage.get("speed", 1))
        assert slowest.usage["micro_batches"] < 4
        job.succeed()
    assert (
        job.report.digest == run(tmp_path, text, exact=True, params={"slow": False}).report.digest
    )
    assert set(job.metric("sys/workers").values()) == {2}
    assert set(job.metric("sys/batch_size").values()) == {8}
