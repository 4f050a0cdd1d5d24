"""The faults. Each strikes the running job, undoes what it must, and says whom it hit."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random

import psutil

from surefoot_harness.ray_cluster import NodeProcess, alive
from surefoot_harness.soak.harness import HEARTBEAT_TIMEOUT, WORKERS_PER_NODE, Harness, Json, wait


@dataclass(frozen=True)
class Blow:
    victims: list[Json] = field(default_factory=list)  # the workers that must go
    orderly: bool = False  # they were given notice, so no step may be redone even if all go
    total: bool = False  # the job goes back to a checkpoint


def training(job: Json) -> list[Json]:
    return [worker for worker in job["workers"] if worker["state"] == "training"]


@dataclass
class Faults:
    harness: Harness
    job: Json  # as it was a moment ago, with two workers or more in training
    random: Random

    def kill_worker(self) -> Blow:
        return Blow(_signal([self._any_worker()], signal.SIGKILL))

    def kill_leader(self) -> Blow:
        leader = max(training(self.job), key=lambda worker: worker["leader"])
        return Blow(_signal([leader], signal.SIGKILL))

    def kill_two(self) -> Blow:
        """The second dies while the job recovers from the first."""
        victims = self.random.sample(training(self.job), 2)
        for victim in victims:
            _signal([victim], signal.SIGKILL)
            time.sleep(self.random.uniform(0, 0.2))
        return Blow(victims)

    def kill_all(self) -> Blow:
        return Blow(_signal(training(self.job), signal.SIGKILL))

    def stall_worker(self) -> Blow:
        """For less than the deadline, so it should stay."""
        stalled = _signal([self._any_worker()], signal.SIGSTOP)
        time.sleep(self.random.uniform(0, HEARTBEAT_TIMEOUT / 2))
        _signal(stalled, signal.SIGCONT)
        return Blow()

    def freeze_worker(self) -> Blow:
        victims = _signal([self._any_worker()], signal.SIGSTOP)
        self._see_off(victims)
        return Blow(_signal(victims, signal.SIGCONT))

    def terminate_worker(self) -> Blow:
        return Blow(_signal([self._any_worker()], signal.SIGTERM), orderly=True)

    def terminate_all(self) -> Blow:
        return Blow(_signal(training(self.job), signal.SIGTERM), orderly=True)

    def kill_node(self) -> Blow:
        node, victims = self._any_node()
        self._replace(node)
        return Blow(victims)

    def freeze_node(self) -> Blow:
        node, victims = self._any_node()
        node.freeze()
        self._see_off(victims)
        node.wake()
        return Blow(victims)

    def drain_node(self) -> Blow:
        node, victims = self._any_node()
        node.drain()
        self._see_off(victims)
        self._replace(node)
        return Blow(victims, orderly=True)

    def corrupt_checkpoint(self) -> Blow:
        """And then kill every worker, so that it is needed."""
        manifests = self.harness.storage / "checkpoints"
        wait("two checkpoints", lambda: len(list(manifests.glob("*/manifest.json"))) > 1)
        victims = _signal(training(self.job), signal.SIGSTOP)
        newest = max(manifests.glob("*/manifest.json")).parent
        file = self.random.choice(sorted(newest.iterdir()))
        os.truncate(file, self.random.randrange(file.stat().st_size))
        return Blow(_signal(victims, signal.SIGKILL))

    def storage_outage(self) -> Blow:
        """As when a mount is lost."""
        harness, seen = self.harness, len(self.harness.events())

        def told(kind: str) -> Callable[[Json], bool]:
            return lambda _: any(event["kind"] == kind for event in harness.events()[seen:])

        harness.mount(there=False)
        harness.until("a warning about the storage", told("storage_failed"))
        harness.mount(there=True)
        harness.until("saving to recover", told("storage_recovered"))
        return Blow()

    def kill_supervisor(self) -> Blow:
        for process in self.harness.cluster.head.processes():
            with suppress(psutil.NoSuchProcess):
                if process.name().startswith("ray::Supervisor"):
                    process.kill()
        self.harness.until("a new attempt", lambda job: job["attempt"] > self.job["attempt"])
        return Blow(training(self.job), total=True)

    def kill_controller(self) -> Blow:
        (controller,) = wait("a controller", self.harness.controllers)
        controller.kill()
        return Blow()

    def pause(self) -> Blow:
        self.harness.client.pause(self.job)
        if (
            self.harness.until("the pause", lambda job: job["state"] == "paused")["state"]
            == "paused"
        ):
            self.harness.client.resume(self.job)
        return Blow(training(self.job), orderly=True)

    def resize(self) -> Blow:
        sizes = set(range(2, self.harness.most_workers + 1)) - {self.job["spec"]["workers"]["max"]}
        size = self.random.choice(sorted(sizes))
        self.harness.client.scale(self.job, size)
        self.harness.until(
            "the resize", lambda job: len(job["workers"]) == len(training(job)) == size
        )
        return Blow()

    def _any_worker(self) -> Json:
        return self.random.choice(training(self.job))

    def _any_node(self) -> tuple[NodeProcess, list[Json]]:
        node = self._any_worker()["node"]
        here = [worker for worker in self.job["workers"] if worker["node"] == node]
        return self.harness.cluster.node(node), here

    def _replace(self, node: NodeProcess) -> None:
        node.kill()
        self.harness.await_node(self.harness.cluster.add_node(WORKERS_PER_NODE))

    def _see_off(self, victims: list[Json]) -> None:
        self.harness.until("the workers to be evicted", lambda job: are_gone(victims, job))


def are_gone(victims: list[Json], job: Json) -> bool:
    return not {victim["id"] for victim in victims} & {worker["id"] for worker in job["workers"]}


def have_exited(victims: list[Json]) -> bool:
    return not any(alive(victim["pid"]) for victim in victims if victim["pid"])


def _signal(workers: list[Json], number: int) -> list[Json]:
    for worker in workers:
        with suppress(ProcessLookupError):
            os.kill(worker["pid"], number)
    return workers


# How many of each a deck holds. Decks are shuffled and dealt in turn, so that every kind comes up.
DECK = {
    **dict.fromkeys(["kill_worker", "kill_leader", "kill_two"], 3),
    **dict.fromkeys(["stall_worker", "freeze_worker", "terminate_worker", "resize"], 2),
    **dict.fromkeys(["kill_node", "freeze_node", "drain_node", "kill_all", "terminate_all"], 1),
    **dict.fromkeys(["corrupt_checkpoint", "storage_outage", "pause"], 1),
    **dict.fromkeys(["kill_supervisor", "kill_controller"], 1),
}
