"""How long one scheduling decision takes for 1,000 jobs on 10,000 GPUs.

Run: python benchmarks/scheduler.py [--quick]
"""

import argparse
import random
import time
from dataclasses import replace

from surefoot.scheduling.model import ACCELERATOR_LABEL, ClusterSnapshot, Job, Node, Shape
from surefoot.scheduling.scheduler import schedule
from surefoot.scheduling.steptime import StepModel

JOBS, GPUS, OWNERS = 1000, 10_000, 50
KINDS = ("A100", "H100")


def make_nodes(gpus_each: int) -> list[Node]:
    return [
        Node(f"n{at:05}", 12 * gpus_each, gpus_each, {ACCELERATOR_LABEL: KINDS[at % 2]})
        for at in range(GPUS // gpus_each)
    ]


def make_jobs(rng: random.Random, mins: tuple[int, ...], gpus_each: int) -> list[Job]:
    jobs = []
    for at in range(JOBS):
        least, gpus = rng.choice(mins), min(gpus_each, rng.choice((1, 1, 1, 2)))
        shape = Shape.of(rng.choice((4, 8)), gpus, accelerator=rng.choice((None, None, *KINDS)))
        useful = least * rng.choice((2, 4, 8, 16))
        timing = StepModel(useful, ring=rng.random(), crowding=rng.random() / useful)
        jobs.append(
            Job(
                id=f"j{at}",
                name=f"j{at}",
                owner=f"o{rng.randrange(OWNERS)}",
                shape=shape,
                min=least,
                max=least * rng.choice((1, 2, 4, 8)),
                priority=rng.choice((0, 0, 0, 1, 2)),
                queued_at=at,
                since=at,
                useful=useful,
                timing=timing,
            )
        )
    return jobs


def started(nodes: list[Node], jobs: list[Job]) -> list[Job]:
    """The jobs as they are once a decision has been carried out."""
    decided = schedule(ClusterSnapshot(JOBS, nodes, jobs))
    return [
        replace(job, status="started", since=JOBS, assigned=given, held=given, training=given)
        if (given := decided[job.id].nodes)
        else job
        for job in jobs
    ]


def measure(name: str, nodes: list[Node], jobs: list[Job]) -> None:
    snapshot, seconds = ClusterSnapshot(10 * JOBS, nodes, jobs), []
    for _ in range(3):
        began = time.process_time()
        decided = schedule(snapshot)
        seconds.append(time.process_time() - began)
    waiting = sum(not found.nodes for found in decided.values())
    stopped = sum(found.requeue for found in decided.values())
    print(f"{name:<44} {len(nodes):>6} {waiting:>8} {stopped:>8} {sorted(seconds)[1]:>8.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only nodes of 8 GPUs")
    quick = parser.parse_args().quick
    print(f"{'':<44} {'nodes':>6} {'waiting':>8} {'stopped':>8} {'CPU s':>8}")
    for gpus_each in (8,) if quick else (8, 1):
        nodes = make_nodes(gpus_each)
        for load, mins in (("all fit", (1, 2, 4, 8)), ("overloaded", (1, 4, 8, 16, 64))):
            jobs = make_jobs(random.Random(0), mins, gpus_each)
            measure(f"{load}: empty cluster", nodes, jobs)
            measure(f"{load}: steady", nodes, started(nodes, jobs))
            measure(
                f"{load}: 100 jobs arrive at once", nodes, started(nodes, jobs[:900]) + jobs[900:]
            )
            measure(
                f"{load}: a tenth of the nodes is lost",
                nodes[: len(nodes) * 9 // 10],
                started(nodes, jobs),
            )


if __name__ == "__main__":
    main()
