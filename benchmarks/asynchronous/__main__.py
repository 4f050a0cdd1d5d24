"""Every `sync` method on four hosts: equal ones on a fast link, then unequal ones far apart.

Workers wait in place of most of their computing. The seeds run at once, as separate jobs. It needs
root, iproute2 and nftables.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from multiprocessing import resource_tracker
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.asynchronous.jobs import Outcome, train
from benchmarks.asynchronous.work import MODELS
from surefoot.jobs.methods import Sync
from surefoot_harness.hosts import Host, Hosts

ROUND_TRIP = 0.05
_PERIODIC = ["local_sgd:50", "diloco:10", "diloco:50", "easgd:10"]
METHODS = {
    "equal": [*_PERIODIC, "async_sgd", "downpour", "async_easgd", "async_diloco"],
    "unequal": [*_PERIODIC, "async_sgd:10", "downpour:10", "async_easgd", "async_diloco"],
}
_TIMED_STEPS = 24  # of all-reduce, whose losses do not depend on the hosts


def _sync(name: str) -> Sync:
    method, _, every = name.partition(":")
    return Sync.model_validate({"method": method} | ({"every": every} if every else {}))


def _seeds(
    pool: Executor,
    head: Host,
    params: dict[str, Any],
    test: Any,
    slowness: dict[Host, float],
    name: str,
    goals: list[float],
    **more: Any,
) -> list[Outcome]:
    """A replica steps on its share of the batch. An asynchronous job's batch is that share."""
    sync = _sync(name)
    more.setdefault("micro_batches", 1 if sync.asynchronous else len(slowness))
    more["split"] = len(slowness) if sync.asynchronous else 1
    run = partial(train, head, slowness, test, sync=sync, params=params | more)
    return [it.result() for it in [pool.submit(run, g, seed=s) for s, g in enumerate(goals)]]


def _pool(seeds: int) -> Executor:
    return ProcessPoolExecutor(seeds, multiprocessing.get_context("spawn"))


def _equal(options: argparse.Namespace, params: dict[str, Any], test: Any) -> list[float]:
    """Returns all-reduce's last test loss, by seed."""
    with Hosts() as hosts, _pool(options.seeds) as pool:
        slowness, none = {hosts.add(): 1.0 for _ in range(4)}, [0.0] * options.seeds
        run = partial(_seeds, pool, hosts.head, params | {"seconds": 0.0}, test)
        goals = [it.loss for it in run({hosts.head: 0.0}, "allreduce", none)]
        print(f"allreduce: a test loss of {median(goals):.4f}", flush=True)
        for name in (options.methods or METHODS["equal"]) if "equal" in options.settings else ():
            ends = zip(run(slowness, name, none), goals, strict=True)
            print(f"{name}: {median(it.loss / goal for it, goal in ends):.3f} of it", flush=True)
    return goals


def _unequal(
    options: argparse.Namespace, params: dict[str, Any], test: Any, goals: list[float]
) -> None:
    with Hosts(ROUND_TRIP / 2) as hosts, _pool(options.seeds) as pool:
        four = {hosts.add(delay=ROUND_TRIP / 2): it for it in (1.0, 1.0, 1.0, 4.0)}
        three, run = dict(list(four.items())[:3]), partial(_seeds, pool, hosts.head, params, test)
        for slowness, parts in ((four, 12), (three, 3)):
            runs = run(slowness, "allreduce", [0.0], steps=_TIMED_STEPS, micro_batches=parts)
            seconds = options.steps * runs[0].step_seconds
            print(f"allreduce on {len(slowness)}: {seconds:.1f} s", flush=True)
        for name in options.methods or METHODS["unequal"]:
            slowness = four if _sync(name).asynchronous else three
            runs = run(slowness, name, goals, steps=2 * options.steps)
            reached = [it.loss <= goal for it, goal in zip(runs, goals, strict=True)]
            times = [it.seconds if ok else torch.inf for it, ok in zip(runs, reached, strict=True)]
            print(
                f"{name} on {len(slowness)}: {median(times):.1f} s, {sum(reached)} got there, "
                f"{median(it.steps for it in runs)} steps, "
                f"{median(it.busy for it in runs):.1%} busy",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="of all-reduce")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--methods", nargs="+", help="each as method[:every]")
    parser.add_argument("--settings", nargs="+", default=list(METHODS), choices=METHODS)
    options = parser.parse_args()
    resource_tracker.ensure_running()  # here, as all that starts on the hosts ends with them
    for name in options.models:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            data, test = MODELS[name][1]()
            torch.save(data, path := Path(folder, "data.pt"))
            params = {"model": name, "data": str(path), "steps": options.steps}
            params["seconds"] = MODELS[name][4]
            goals = _equal(options, params, test)
            if "unequal" in options.settings:
                _unequal(options, params, test, goals)


if __name__ == "__main__":
    main()
