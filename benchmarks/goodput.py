"""Mean completion time under Surefoot's scheduler, fixed sizes and equal shares, simulated.

The real scheduler decides, and learns each job's speed only from noisy timings of the sizes it has
tried. docs/speedup.md states the workload. The figures depend on the seeds and not on the machine.

Run: python benchmarks/goodput.py [--quick]
"""

import argparse
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean

from surefoot.scheduling import model
from surefoot.scheduling.scheduler import schedule
from surefoot.scheduling.steptime import SERIES, Sample
from surefoot.scheduling.stopwatch import Stopwatch

NODES, GPUS_EACH, MOST_WORKERS, OWNERS = 8, 8, 32, 8
GPUS = NODES * GPUS_EACH
TICK = 10.0
JOIN = 30.0  # a new worker holds its GPU for so long before it trains
STALL = 2.0  # and each change of size stops the job for so long
NOISE = 0.05
FLOOR = "the floor: unlimited GPUs"
# (share of the jobs, least hours on one GPU); each class spans a factor of ten
LENGTHS = ((0.70, 0.1), (0.22, 1.0), (0.08, 10.0))


@dataclass(frozen=True)
class Work:
    """A job as it really is. Times are in units of all its micro-batches on one worker."""

    id: str
    owner: str
    arrival: float
    seconds_alone: float
    micro_batches: int
    serial: float
    exchange: float

    @property
    def most(self) -> int:
        return min(MOST_WORKERS, self.micro_batches)

    def sync(self, workers: int) -> float:
        """On purpose not of the form that Surefoot fits: between nodes it is twice as slow."""
        ring = 2 * (workers - 1) / workers * (2 if workers > GPUS_EACH else 1)
        return self.exchange * (ring + 0.1 * math.log2(workers))

    def step(self, workers: int) -> float:
        busiest = math.ceil(self.micro_batches / workers)
        return self.serial + busiest / self.micro_batches + self.sync(workers)

    def speedup(self, workers: int) -> float:
        return self.step(1) / self.step(workers) if workers else 0


def workload(seed: int, jobs: int, load: float) -> list[Work]:
    """`load`: the jobs' hours on one GPU, over the GPU-hours there are while they arrive."""
    rng = random.Random(seed)
    shares, least = zip(*LENGTHS, strict=True)
    lengths = [3600 * hours * 10 ** rng.random() for hours in rng.choices(least, shares, k=jobs)]
    gap = fmean(lengths) / (load * GPUS)
    arrivals = itertools.accumulate(rng.expovariate(1 / gap) for _ in lengths)
    return [
        Work(
            f"j{at}",
            f"o{rng.randrange(OWNERS)}",
            arrival,
            seconds,
            micro_batches=rng.choice((4, 8, 16, 32, 64)),
            serial=0.002 * 25 ** rng.random(),
            exchange=0.002 * 100 ** rng.random(),
        )
        for at, (arrival, seconds) in enumerate(zip(arrivals, lengths, strict=True))
    ]


@dataclass
class Run:
    work: Work
    left: float  # seconds on one GPU
    workers: list[float] = field(default_factory=list)  # when each begins to train
    training: int = 0


Policy = Callable[[float, list[Run]], list[int]]  # the size of each job, oldest first


@dataclass(frozen=True)
class Outcome:
    completions: list[float]
    gpu_seconds: float
    resizes: int


def simulate(jobs: list[Work], policy: Policy) -> Outcome:
    coming, runs = jobs[::-1], list[Run]()
    now, completions, gpu_seconds, resizes = 0.0, [], 0.0, 0
    while coming or runs:
        while coming and coming[-1].arrival <= now:
            runs.append(Run(work := coming.pop(), work.seconds_alone))
        sizes = policy(now, runs)
        assert sum(sizes) <= GPUS
        for run, size in zip(runs, sizes, strict=True):
            run.workers = (run.workers + [now + JOIN] * size)[:size]
            training = sum(ready <= now for ready in run.workers)
            resized = bool(run.training) and training != run.training
            run.training, resizes = training, resizes + resized
            run.left -= (TICK - STALL * resized) * run.work.speedup(training)
            gpu_seconds += TICK * size
        now += TICK
        completions += [now - run.work.arrival for run in runs if run.left <= 0]
        runs = [run for run in runs if run.left > 0]
    return Outcome(completions, gpu_seconds, resizes)


def alone(jobs: list[Work]) -> Outcome:
    """What no scheduler can beat: each job at its fastest size from the start."""
    sizes = [max(range(1, work.most + 1), key=work.speedup) for work in jobs]
    times = [JOIN + w.seconds_alone / w.speedup(n) for w, n in zip(jobs, sizes, strict=True)]
    return Outcome(times, sum(n * t for n, t in zip(sizes, times, strict=True)), 0)


def first_come(efficiency: float, most: int) -> Policy:
    """Each user knows their job's true curve, and asks for the largest power of two up to `most`
    that is still this efficient."""
    asked: dict[str, int] = {}

    def size(work: Work) -> int:
        if work.id not in asked:
            powers = [2**k for k in range(min(most, work.most).bit_length())]
            asked[work.id] = max(n for n in powers if work.speedup(n) >= efficiency * n)
        return asked[work.id]

    def decide(now: float, runs: list[Run]) -> list[int]:
        wanted = [size(run.work) for run in runs]
        totals = itertools.accumulate(wanted)
        return [n if total <= GPUS else 0 for n, total in zip(wanted, totals, strict=True)]

    return decide


def equal_shares(now: float, runs: list[Run]) -> list[int]:
    """Elastic too, and never past a job's micro-batches, but blind to speed."""
    sizes = [0] * len(runs)
    turns = (at for n in range(MOST_WORKERS) for at, run in enumerate(runs) if n < run.work.most)
    for at in itertools.islice(turns, GPUS):
        sizes[at] += 1
    return sizes


class Surefoot:
    """Tells the scheduler what the controller would."""

    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        self._nodes = [model.Node(f"n{at}", 8 * GPUS_EACH, GPUS_EACH) for at in range(NODES)]
        self._jobs: dict[str, model.Job] = {}
        self._stopwatches: dict[str, Stopwatch] = {}

    def __call__(self, now: float, runs: list[Run]) -> list[int]:
        jobs = [self._as_seen(now, run) for run in runs]
        # The controller decides several times a second, so room that is freed is used at once.
        for _ in range(3):
            decided = schedule(model.ClusterSnapshot(now, self._nodes, jobs))
            before, jobs = jobs, [self._carry_out(now, job, decided[job.id]) for job in jobs]
            if all(old.assigned == new.assigned for old, new in zip(before, jobs, strict=True)):
                break
        self._jobs = {job.id: job for job in jobs}
        return [sum(job.assigned.values()) for job in jobs]

    def _as_seen(self, now: float, run: Run) -> model.Job:
        work = run.work
        if work.id not in self._jobs:
            self._stopwatches[work.id] = Stopwatch()
            shape, times = model.Shape.of(1, 1), {"queued_at": work.arrival, "since": now}
            return model.Job(work.id, work.id, work.owner, shape, 1, MOST_WORKERS, **times)
        job = self._jobs[work.id]
        if not (workers := run.training):
            return job
        true = (work.step(workers), 1 / work.micro_batches, work.sync(workers))
        sample = Sample(workers, 1, *(t * self._rng.lognormvariate(0, NOISE) for t in true))
        latest = {name: (now, value) for name, value in zip(SERIES, sample, strict=True)}
        timing = self._stopwatches[work.id].follow(latest, work.micro_batches, now)
        training = {}
        for node, count in job.assigned.items():
            training[node] = min(count, workers - sum(training.values()))
        return replace(job, training=training, useful=work.micro_batches, timing=timing)

    @staticmethod
    def _carry_out(now: float, job: model.Job, given: model.Allocation) -> model.Job:
        assert not given.requeue
        if given.nodes == job.assigned:
            return job
        grew = sum(given.nodes.values()) > sum(job.assigned.values())
        return replace(
            job,
            status="started",
            since=job.since if job.assigned else now,
            assigned=given.nodes,
            held=given.nodes,
            grown_at=now if grew else job.grown_at,
            shrunk_at=now if given.yielded else job.shrunk_at,
        )


def compare(seeds: range, jobs: int, load: float) -> dict[str, list[Outcome]]:
    loads = [workload(seed, jobs, load) for seed in seeds]
    fixed = {
        rule: [simulate(work, first_come(*rule)) for work in loads]
        for rule in itertools.product((0, 0.3, 0.5, 0.7, 0.9), (4, 8, 16, MOST_WORKERS))
    }
    best = min(fixed, key=lambda rule: mean_hours(fixed[rule]))
    return {
        "fixed, one node each": fixed[0, GPUS_EACH],
        "fixed, at least 50% efficient": fixed[0.5, MOST_WORKERS],
        "fixed, at least 70% efficient": fixed[0.7, MOST_WORKERS],
        f"fixed, best rule ({best[0]:.0%}, up to {best[1]})": fixed[best],
        "equal shares": [simulate(work, equal_shares) for work in loads],
        "Surefoot": [simulate(w, Surefoot(seed)) for seed, w in zip(seeds, loads, strict=True)],
        FLOOR: [alone(work) for work in loads],
    }


def mean_hours(outcomes: list[Outcome]) -> float:
    return fmean(seconds for outcome in outcomes for seconds in outcome.completions) / 3600


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one load, one seed and fewer jobs")
    quick = parser.parse_args().quick
    seeds, jobs = (range(1), 40) if quick else (range(3), 120)
    for load in (1,) if quick else (0.5, 1, 2):
        results = compare(seeds, jobs, load)
        own = mean_hours(results["Surefoot"])
        print(f"\n{f'load {load}':<36}  mean h  longest h  Surefoot's/its  GPU-h/job  resizes/job")
        for name, outcomes in results.items():
            mean, count = mean_hours(outcomes), len(seeds) * jobs
            longest = fmean(max(outcome.completions) for outcome in outcomes) / 3600
            used = sum(outcome.gpu_seconds for outcome in outcomes) / 3600 / count
            resizes = sum(outcome.resizes for outcome in outcomes) / count
            figures = f"{mean:6.2f} {longest:10.1f} {own / mean:15.2f} {used:10.2f} {resizes:12.1f}"
            print(f"{name:<36}  {figures}", flush=True)


if __name__ == "__main__":
    main()
