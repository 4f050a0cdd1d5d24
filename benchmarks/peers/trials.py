"""Each trial puts one system through one run, and returns its figures. Times are in seconds."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

import psutil

from benchmarks.peers.runs import Run, Step

Figures = dict[str, float]
WARM_UP = 5  # steps


@dataclass(frozen=True)
class Bench:
    run: Callable[..., AbstractContextManager[Run]]  # takes changes to the plan
    system: str
    workers: int
    quick: bool

    def checkpoints(self, every: int) -> int:
        """For systems that need one to outlive a kill. Surefoot keeps its default of a minute."""
        return every if self.system in ("torchrun", "ray-train") else 0


def first_ends(steps: Sequence[Step]) -> dict[int, Step]:
    """By index, the first time that any worker finished each step."""
    found: dict[int, Step] = {}
    for step in sorted(steps, key=lambda step: step.ended):
        found.setdefault(step.index, step)
    return found


def durations(steps: Sequence[Step]) -> dict[int, float]:
    return {b.index: b.ended - a.ended for a, b in pairwise(first_ends(steps).values())}


def throughput(steps: Sequence[Step], start: float, end: float) -> float:
    """Whole batches a second. A step that is done again counts once."""
    new = [step for step in first_ends(steps).values() if start < step.ended <= end]
    return sum(step.part for step in new) / (end - start)


def start(bench: Bench) -> Figures:
    with bench.run() as run:
        run.reach(0)
        return {"start": first_ends(run.steps)[0].ended - run.submitted}


def kill(bench: Bench) -> Figures:
    every, redone = (5, 3) if bench.quick else (30, 25)
    with bench.run(checkpoint_every=bench.checkpoints(every), kill_from=every + redone - 1) as run:
        run.kill_one()
        run.until(lambda: any(step.killed for step in run.steps))
        (victim,) = (step for step in run.steps if step.killed)
        run.reach(victim.index + 1)
    again = {s.index for s in run.steps if s.began > victim.ended and s.index < victim.index}
    return {
        "stall": first_ends(run.steps)[victim.index + 1].ended - victim.ended,
        "redone": len(again) + bool(again),
    }


def resize(bench: Bench) -> Figures:
    """A pause is what the steps around a change took beyond the usual for their worker count."""
    most, settle = bench.workers, 8 if bench.quick else 20

    def sizes() -> dict[int, int]:
        pids = defaultdict(set)
        for step in run.steps:
            pids[step.index].add(step.pid)
        return {index: len(pids[index]) for index in sorted(pids)[:-1]}

    def change_to(workers: int) -> int:
        asked = run.steps[-1].index

        def changed() -> list[int]:
            return [index for index, size in sizes().items() if index > asked and size == workers]

        run.resize(workers)
        run.until(lambda: len(changed()) > settle)
        return changed()[0]

    with bench.run(workers=most - 1) as run:
        run.reach(WARM_UP + settle)
        changes = {"grow": change_to(most), "shrink": change_to(most - 1)}
    size, took = sizes(), durations(run.steps)
    usual = {
        workers: median(took[i] for i in size if i > WARM_UP and size[i] == workers)
        for workers in (most - 1, most)
    }
    figures = {}
    for name, at in changes.items():
        figures[name] = sum(took[i] - usual[size[i]] for i in range(at - 1, at + 3))
        figures[f"{name}_steps"] = figures[name] / usual[most]
    return figures


def churn(bench: Bench) -> Figures:
    """Calm stretches on both sides of the kills, so that the machine's drift cancels out."""
    restarts = bench.checkpoints(1)  # and so is too far behind for more kills to tell anything
    period, kills, calm = (15.0, 1, 1.0) if bench.quick else (15.0, 3 if restarts else 20, 8.0)
    # About Young's optimum for this model: sqrt(2 * time to save * time between failures).
    with bench.run(checkpoint_every=bench.checkpoints(20)) as run:
        run.reach(WARM_UP)
        run.go_on_for(calm)
        start = run.steps[-1].ended
        for number in range(1, kills + 1):
            run.kill_one()
            run.wait_until(start + number * period)
        run.until(lambda: len({step.pid for step in run.steps[-8:]}) == bench.workers)
        run.go_on_for(calm)
        end = run.steps[-1].ended
    under_kills = throughput(run.steps, start, start + kills * period)
    undisturbed = fmean(throughput(run.steps, until - calm, until) for until in (start, end))
    return {
        "throughput": under_kills,
        "kept": under_kills / undisturbed,
        "kills": sum(step.killed for step in run.steps),
    }


def checkpoint(bench: Bench) -> Figures:
    """Every system saves between two steps, so the longest wait there is the time blocked."""
    every, saves = 5, 2 if bench.quick else 5
    with bench.run(checkpoint_every=every, least_memory=True) as run:
        run.reach(every * (saves + 1) + 1)
    gaps: dict[int, float] = defaultdict(float)
    for pid in {step.pid for step in run.steps}:
        for before, after in pairwise(step for step in run.steps if step.pid == pid):
            gaps[after.index] = max(gaps[after.index], after.began - before.ended)
    usual = median(gap for index, gap in gaps.items() if index % every)
    took = durations(run.steps)
    after_saves = range(2 * every, (saves + 2) * every, every)  # the first save also allocates
    return {
        "blocked": median(gaps[index] for index in after_saves) - usual,
        "delay": median(took[index] - took[index - 1] for index in after_saves),
        "first_blocked": gaps[every] - usual,
        "peak": max(step.peak_bytes for step in run.steps),
    }


def memory(bench: Bench) -> Figures:
    with bench.run(least_memory=True) as run:
        run.reach(2 if bench.quick else WARM_UP)
    return {"peak": max(step.peak_bytes for step in run.steps)}


def growth(bench: Bench) -> Figures:
    """Resident memory, from a tenth of the way in."""
    length = 500 if bench.quick else 10_000

    def look() -> tuple[int, int]:
        pids = {step.pid for step in run.steps}
        others = run.processes()
        return (
            max(psutil.Process(pid).memory_info().rss for pid in pids),
            sum(process.memory_info().rss for process in others if process.pid not in pids),
        )

    with bench.run() as run:
        run.reach(length // 10)
        before = look()
        run.reach(length // 10 + length)
        after = look()
    return {"worker": after[0] - before[0], "service": after[1] - before[1]}
