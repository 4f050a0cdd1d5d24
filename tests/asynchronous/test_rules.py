"""The centre's rules against NumPy, and the ledger, on scripted orders of arrival."""

import random

import numpy as np
import pytest
import torch

from surefoot.jobs.methods import Sync
from surefoot.protocol.ledger import Lease, Ledger, Push, Standing
from surefoot.training.asynchronous.store import Store, entry

WORKERS = 3
ARRIVALS = list(zip("abacccbab", [0, 1, 1, 3, 0, 0, 4, 4, 1], strict=True))  # with staleness


def _async_sgd(c, x, s, _):
    c -= x / max(1, s)


def _downpour(c, g, _, kept):
    kept["G"] = kept.get("G", 0) + g * g
    c -= 0.05 * g / (np.sqrt(kept["G"]) + 1e-10)


def _async_easgd(c, x, _, __):
    c += (d := 0.9 / WORKERS * (x - c))
    return d


def _async_diloco(c, x, _, kept):
    kept.setdefault("D", []).append(x)
    c -= 0.7 * x / WORKERS
    if len(kept["D"]) == WORKERS:
        kept["m"] = 0.9 * kept.get("m", 0) + sum(kept.pop("D")) / WORKERS
        c -= 0.7 * 0.9 * kept["m"]


@pytest.mark.parametrize("rule", [_async_sgd, _downpour, _async_easgd, _async_diloco])
def test_each_rule_follows_its_formula(rule):
    method, chance, kept = rule.__name__[1:], np.random.default_rng(0), {}
    centre, store = chance.normal(size=5), Store(Sync(method=method, outer_momentum=0.9))
    store.contents["w"] = entry(torch.tensor(centre), {})
    for version, (worker, staleness) in enumerate(ARRIVALS, 1):
        pushed = chance.normal(size=5)
        store.apply(worker, {"w": (method, torch.tensor(pushed), 0.05)}, version, staleness, 3)
        reply = rule(centre, pushed, staleness, kept)
        values, is_reply = store.pull(worker, ["w"], version - 1, version)["w"]
        assert is_reply == (reply is not None)
        np.testing.assert_allclose(values, reply if is_reply else centre, rtol=1e-12)
        np.testing.assert_allclose(store.contents["w"]["values"], centre, rtol=1e-12)


def test_async_diloco_is_diloco_when_all_pushes_come_before_any_pull():
    centre = torch.randn(5, dtype=torch.float64, requires_grad=True)
    outer = torch.optim.SGD([centre], lr=0.7, momentum=0.9, nesterov=True)
    store = Store(Sync(method="async_diloco", outer_momentum=0.9))
    store.contents["w"] = entry(centre.detach(), {})
    for changes in torch.randn(4, WORKERS, 5, dtype=torch.float64):
        centre.grad = changes.mean(0)
        outer.step()
        for staleness, change in enumerate(changes):
            store.apply("", {"w": ("async_diloco", change, 0)}, 1, staleness, WORKERS)
        torch.testing.assert_close(store.contents["w"]["values"], centre.detach())


@pytest.mark.parametrize("seed", range(20))
def test_each_step_is_accepted_once_whoever_is_lost_or_late(seed):
    chance, ledger, accepted = random.Random(seed), Ledger(Standing(length=90)), []
    held = {worker: [] for worker in "abc"}
    while not ledger.standing.finished:
        worker, act = chance.choice("abc"), chance.random()
        if act < 0.1:
            ledger.release(worker)
            held[worker] = []
        elif act < 0.55 or not held[worker]:
            asked = Lease(chance.randint(1, 9), chance.choice([1, 10]), None, None)
            held[worker] += ledger.lease(worker, asked, "abc").steps
        else:
            steps, held[worker], age = held[worker][:4], held[worker][4:], chance.randrange(5)
            pushed = ledger.push(worker, Push(steps, ledger.standing.version - age, {}, {}), 3)
            assert pushed.outcome == ("accepted" if age <= 3 else "too stale")
            accepted += steps if age <= 3 else []
    assert sorted(accepted) == list(range(90))
