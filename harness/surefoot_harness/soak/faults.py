"""The faults. Each is injected into the running job, cleans up, and returns what to expect."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random

import psutil

from surefoot_harness.hosts import Host, Hosts
from surefoot_harness.ray_cluster import NodeProcess, alive
from surefoot_harness.soak.harness import HEARTBEAT_TIMEOUT, WORKERS_PER_NODE, Harness, Json, wait


@dataclass(frozen=True)
class Impact:
    """What a fault should do to the job."""

    victims: list[Json] = field(default_factory=list)  # the workers that must go
    graceful: bool = False  # they were given notice, so no step may be redone even if all go
    rolls_back: bool = False  # the job goes back to a checkpoint


def training(job: Json) -> list[Json]:
    return [worker for worker in job["workers"] if worker["state"] == "training"]


@dataclass
class Faults:
    harness: Harness
    job: Json  # as it was a moment ago, with two workers or more in training
    random: Random

    def kill_worker(self) -> Impact:
        return Impact(_signal([self._any_worker()], signal.SIGKILL))

    def kill_leader(self) -> Impact:
        leader = max(training(self.job), key=lambda worker: worker["leader"])
        return Impact(_signal([leader], signal.SIGKILL))

    def kill_two(self) -> Impact:
        """The second dies while the job recovers from the first."""
        victims = self.random.sample(training(self.job), 2)
        for victim in victims:
            _signal([victim], signal.SIGKILL)
            time.sleep(self.random.uniform(0, 0.2))
        return Impact(victims)

    def kill_all(self) -> Impact:
        return Impact(_signal(training(self.job), signal.SIGKILL))

    def stall_worker(self) -> Impact:
        """For less than the deadline, so it should stay."""
        stalled = _signal([self._any_worker()], signal.SIGSTOP)
        time.sleep(self.random.uniform(0, HEARTBEAT_TIMEOUT / 2))
        _signal(stalled, signal.SIGCONT)
        return Impact()

    def freeze_worker(self) -> Impact:
        victims = _signal([self._any_worker()], signal.SIGSTOP)
        self._await_eviction(victims)
        return Impact(_signal(victims, signal.SIGCONT))

    def terminate_worker(self) -> Impact:
        return Impact(_signal([self._any_worker()], signal.SIGTERM), graceful=True)

    def terminate_all(self) -> Impact:
        return Impact(_signal(training(self.job), signal.SIGTERM), graceful=True)

    def kill_node(self) -> Impact:
        node, victims = self._any_node()
        self._replace(node)
        return Impact(victims)

    def freeze_node(self) -> Impact:
        node, victims = self._any_node()
        node.freeze()
        self._await_eviction(victims)
        node.wake()
        return Impact(victims)

    def drain_node(self) -> Impact:
        node, victims = self._any_node()
        node.drain()
        self._await_eviction(victims)
        self._replace(node)
        return Impact(victims, graceful=True)

    def corrupt_checkpoint(self) -> Impact:
        """And then kill every worker, so that it is needed."""
        manifests = self.harness.storage / "checkpoints"
        wait("two checkpoints", lambda: len(list(manifests.glob("*/manifest.json"))) > 1)
        victims = _signal(training(self.job), signal.SIGSTOP)
        newest = max(manifests.glob("*/manifest.json")).parent
        file = self.random.choice(sorted(newest.iterdir()))
        os.truncate(file, self.random.randrange(file.stat().st_size))
        return Impact(_signal(victims, signal.SIGKILL))

    def storage_outage(self) -> Impact:
        """As when a mount is lost."""
        harness, seen = self.harness, len(self.harness.events())

        def reported(kind: str) -> Callable[[Json], bool]:
            return lambda _: any(event["kind"] == kind for event in harness.events()[seen:])

        harness.mount(available=False)
        harness.until("a warning about the storage", reported("storage_failed"))
        harness.mount(available=True)
        harness.until("saving to recover", reported("storage_recovered"))
        return Impact()

    def kill_supervisor(self) -> Impact:
        for process in self.harness.cluster.head.processes():
            with suppress(psutil.NoSuchProcess):
                if process.name().startswith("ray::Supervisor"):
                    process.kill()
        self.harness.until("a new attempt", lambda job: job["attempt"] > self.job["attempt"])
        return Impact(training(self.job), rolls_back=True)

    def kill_centre(self) -> Impact:
        """One of its servers, once each has a spare."""

        def servers() -> list[Json]:
            started = [it["data"] for it in self.harness.events() if it["kind"] == "centre_started"]
            living = [it for it in started if alive(it["pid"])]
            return living if living[1:] else []

        _signal([self.random.choice(wait("two servers", servers))], signal.SIGKILL)
        return Impact()

    def kill_controller(self) -> Impact:
        (controller,) = wait("a controller", self.harness.controllers)
        controller.kill()
        return Impact()

    def pause(self) -> Impact:
        self.harness.client.pause(self.job)
        if (
            self.harness.until("the pause", lambda job: job["state"] == "paused")["state"]
            == "paused"
        ):
            self.harness.client.resume(self.job)
        return Impact(training(self.job), graceful=True)

    def resize(self) -> Impact:
        sizes = set(range(2, self.harness.most_workers + 1)) - {self.job["spec"]["workers"]["max"]}
        size = self.random.choice(sorted(sizes))
        self.harness.client.scale(self.job, size)
        self.harness.until(
            "the resize", lambda job: len(job["workers"]) == len(training(job)) == size
        )
        return Impact()

    def cut_between_nodes(self) -> Impact:
        """One of the two sides goes, and the other trains on."""
        nodes = sorted({worker["node"] for worker in training(self.job)})
        if len(nodes) < 2:
            return Impact()
        one, other = (self._host_of(node) for node in self.random.sample(nodes, 2))
        return self._partition(one, [other], until="partition")

    def cut_from_head(self) -> Impact:
        host = self._host_of(self._any_worker()["node"])
        return self._partition(host, [self._hosts.head], until="partition")

    def cut_off_head(self) -> Impact:
        return self._partition(self._hosts.head, None, until="partition")

    def cut_off_node(self) -> Impact:
        """If it has every worker they keep their places, and otherwise they lose them."""
        node, victims = self._any_node()
        alone = len(victims) == len(self.job["workers"])
        self._partition(self._host_of(node.id), None, "partition" if alone else "worker_lost")
        return Impact([] if alone else victims)

    def lose_packets(self) -> Impact:
        self._hosts.lose_packets(self.random.choice([1, 5, 10]))
        self.harness.until("a few steps", lambda job: job["step"] >= self.job["step"] + 10)
        self._hosts.heal()
        return Impact()

    def _partition(self, one: Host, others: list[Host] | None, until: str) -> Impact:
        """It lasts until there is an event of that kind, and a few seconds more."""
        harness, seen = self.harness, len(self.harness.events())
        self._hosts.cut(one, others)
        harness.until(
            f"an event of the kind {until}",
            lambda _: any(it["kind"] in (until, "worker_lost") for it in harness.events()[seen:]),
        )
        time.sleep(self.random.uniform(0, 2 * HEARTBEAT_TIMEOUT))
        self._hosts.heal()
        harness.until("the supervisor to hear all", lambda job: "Out of touch" not in job["reason"])
        return Impact(graceful=True)

    @property
    def _hosts(self) -> Hosts:
        assert self.harness.cluster.hosts is not None
        return self.harness.cluster.hosts

    def _host_of(self, node: str) -> Host:
        host = self.harness.cluster.node(node).host
        assert host is not None
        return host

    def _any_worker(self) -> Json:
        return self.random.choice(training(self.job))

    def _any_node(self) -> tuple[NodeProcess, list[Json]]:
        node = self._any_worker()["node"]
        here = [worker for worker in self.job["workers"] if worker["node"] == node]
        return self.harness.cluster.node(node), here

    def _replace(self, node: NodeProcess) -> None:
        node.kill()
        self.harness.await_node(self.harness.cluster.add_node(WORKERS_PER_NODE))

    def _await_eviction(self, victims: list[Json]) -> None:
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


# How often each fault comes in one shuffled cycle, so that every kind comes up.
FAULT_WEIGHTS = {
    **dict.fromkeys(["kill_worker", "kill_leader", "kill_two"], 3),
    **dict.fromkeys(["stall_worker", "freeze_worker", "terminate_worker", "resize"], 2),
    **dict.fromkeys(["kill_node", "freeze_node", "drain_node", "kill_all", "terminate_all"], 1),
    **dict.fromkeys(["corrupt_checkpoint", "storage_outage", "pause"], 1),
    **dict.fromkeys(["kill_supervisor", "kill_controller"], 1),
}
CENTRE_WEIGHTS = {"kill_centre": 3}  # for an asynchronous job
# With --hosts, these too.
NETWORK_WEIGHTS = dict.fromkeys(
    ["cut_between_nodes", "cut_from_head", "cut_off_head", "cut_off_node", "lose_packets"], 2
)
