"""Injects the faults, checks what each cost, and prints the figures."""

import json
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from random import Random
from statistics import median

from surefoot.jobs.parsing import SpecError
from surefoot_harness import hosts
from surefoot_harness.ray_cluster import RayCluster
from surefoot_harness.soak.faults import (
    CENTRE_WEIGHTS,
    FAULT_WEIGHTS,
    NETWORK_WEIGHTS,
    Faults,
    are_gone,
    have_exited,
    training,
)
from surefoot_harness.soak.harness import STEPS, Harness, Json, SoakFailure, spec_with, wait

_STEPS_BETWEEN = 5
_LAST_FAULT_BEFORE = STEPS - 100


@dataclass(frozen=True)
class Cost:
    kind: str
    steps_redone: int
    seconds: float | None  # by the job's own `recovered` events
    bystanders: int  # workers that were lost though not hit, as a busy machine can cause


@dataclass
class Soak:
    harness: Harness
    random: Random
    digest: str
    costs: list[Cost] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    jobs: int = 0
    same: int = 0

    def run(self, kinds: list[str]) -> None:
        harness = self.harness
        while len(self.costs) < len(kinds):
            harness.submit()
            while len(self.costs) < len(kinds):
                job = harness.until("two workers to train", lambda job: training(job)[1:])
                if job["step"] >= _LAST_FAULT_BEFORE:
                    break
                self.costs.append(self._inject(kinds[len(self.costs)], job))
            harness.finish_quickly()
            self._check(harness.until("the job to finish", lambda _: False))

    def _inject(self, kind: str, job: Json) -> Cost:
        harness, seen = self.harness, len(self.harness.events())
        label = f"{len(self.costs) + 1:4} {kind} at step {job['step']}"
        print(label, end=": ", flush=True)
        impact = getattr(Faults(harness, job, self.random), kind)()
        left = harness.until("those hit to go", lambda now: are_gone(impact.victims, now))
        wait("their processes to end", lambda: have_exited(impact.victims))
        step, old = max(job["step"], left["step"]), {victim["id"] for victim in impact.victims}
        harness.until("training to go on", lambda now: now["step"] >= step + _STEPS_BETWEEN)

        events = harness.events()[seen:]
        recoveries = [event["data"] for event in events if event["kind"] == "recovered"]
        resumed = [event["step"] for event in events if event["kind"] == "resumed"]
        redone = sum(recovery["steps_redone"] for recovery in recoveries)
        redone = max(redone, job["step"] - min(resumed, default=job["step"]))
        lost = {event["worker"] for event in events if event["kind"] == "worker_lost"}
        reported = lost | {event["worker"] for event in events if event["kind"] == "worker_left"}
        trained = {worker["id"] for worker in training(job)}
        may_lose_shards = any(event["kind"] == "shards_lost" for event in events) and (
            _exposed(job, old) or (harness.spec["shard"] or {}).get("copies") == 1
        )
        excused = impact.rolls_back or may_lose_shards
        if redone and not excused and (impact.graceful or trained - old):
            self._report_problem(
                f"{label} cost {redone} finished steps, and should have cost none."
            )
        if not impact.rolls_back and (unreported := (old & trained) - reported):
            self._report_problem(
                f"{label}: no event says what became of {', '.join(sorted(unreported))}."
            )
        seconds = sum(recovery["seconds"] for recovery in recoveries) if recoveries else None
        cost = Cost(kind, redone, seconds, len((lost & trained) - old))
        took = "" if seconds is None else f", recovered in {seconds:.2f} s"
        others = f", {cost.bystanders} others lost" if cost.bystanders else ""
        print(f"{', '.join(sorted(old)) or 'nobody'} went, {redone} steps redone{took}{others}")
        return cost

    def _check(self, job: Json) -> None:
        client = self.harness.client
        self.jobs, self.same = self.jobs + 1, self.same + (job["digest"] == self.digest)
        exact = self.harness.spec["exact"]
        print(f"Job {self.jobs} ended with digest {job['digest']}")
        if exact and job["digest"] != self.digest:
            self._report_problem(
                f"Job {job['id']} ended with other weights than the undisturbed run."
            )
        if missing := set(range(STEPS)) - set(client.metrics(job, "loss")["loss"]["step"]):
            self._report_problem(f"Job {job['id']} has no loss for the steps {sorted(missing)}.")
        files = {artifact["path"] for artifact in client.artifacts(job)}
        written = {"model.pt", *(f"step-{step}.txt" for step in range(0, STEPS, 100) if exact)}
        if lacking := written - files:
            self._report_problem(f"Job {job['id']} lacks the output files {sorted(lacking)}.")

    def _report_problem(self, problem: str) -> None:
        self.problems.append(problem)
        print(f"\nPROBLEM {problem}")

    def summary(self) -> Iterator[str]:
        yield "\n| Fault | Thrown | Steps redone | Others lost | Recovery: median, worst |"
        yield "| --- | --- | --- | --- | --- |"
        for kind in sorted({cost.kind for cost in self.costs}):
            costs = [cost for cost in self.costs if cost.kind == kind]
            times = [cost.seconds for cost in costs if cost.seconds is not None]
            redone, others = sum(c.steps_redone for c in costs), sum(c.bystanders for c in costs)
            took = f"{median(times):.1f} s, {max(times):.1f} s" if times else ""
            yield f"| `{kind}` | {len(costs)} | {redone} | {others} | {took} |"
        if self.harness.spec["exact"]:
            yield f"\n{len(self.costs)} faults. The undisturbed run's digest is {self.digest}."
            yield f"{self.same} of {self.jobs} jobs ended with it."
        else:
            yield f"\n{len(self.costs)} faults. {self.jobs} jobs counted each sample once an epoch."
        yield from self.problems


def _exposed(job: Json, victims: set[str]) -> bool:
    """Whether these workers could hold every copy of a shard, as the job was before the fault."""
    nodes = {worker["node"] for worker in training(job)}
    hit = {worker["node"] for worker in training(job) if worker["id"] in victims}
    short = any(worker["usage"].get("short_shards") for worker in job["workers"])
    return short or len(hit) > 1 or (len(nodes) == 1 and len(victims) > 1)


def fault_sequence(random: Random, only: list[str], weights: dict[str, int]) -> Iterator[str]:
    cycle = only or [kind for kind, copies in weights.items() for _ in range(copies)]
    while True:
        yield from random.sample(cycle, len(cycle))


def main(
    faults: int, seed: int, nodes: int, on_hosts: bool, only: list[str], overrides: list[str]
) -> int:
    try:
        spec = spec_with(overrides)
    except SpecError as error:
        print(f"Error: {error}")
        return 2
    weights = FAULT_WEIGHTS | NETWORK_WEIGHTS if on_hosts else FAULT_WEIGHTS
    if spec["params"]["asynchronous"]:
        weights = weights | CENTRE_WEIGHTS
    if on_hosts and (lack := hosts.why_not()):
        print(f"Error: --hosts needs {lack}.")
        return 2
    if unknown := sorted(set(only) - weights.keys()):
        known = (
            f"{', '.join(sorted(FAULT_WEIGHTS))}; and with --hosts, {', '.join(NETWORK_WEIGHTS)}"
        )
        print(f"Error: no fault is called {unknown[0]}. Choose from {known}.")
        return 2
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # leave no frozen node behind
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    kinds = list(islice(fault_sequence(Random(seed), only, weights), faults))
    folder = Path(tempfile.mkdtemp(prefix="surefoot-soak-"))
    print(f"Starting {nodes} nodes and a server, whose home and log are in {folder}", flush=True)
    with (
        hosts.Hosts() if on_hosts else nullcontext() as network,
        RayCluster(hosts=network) as cluster,
        closing(Harness(folder, cluster, nodes, spec)) as harness,
    ):
        soak = Soak(harness, Random(seed), "")
        try:
            soak.digest = harness.undisturbed_digest()
            harness.connect()
            soak.run(kinds)
        except SoakFailure as problem:
            soak.problems.append(str(problem))
    print("\n".join(soak.summary()))
    if soak.problems:
        print(f"To see the jobs' events: surefoot server --home {folder / 'home'}")
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    count, seed, nodes, network, overrides, *only = sys.argv[1:]
    sys.exit(
        main(int(count), int(seed), int(nodes), network == "hosts", only, json.loads(overrides))
    )
