"""The real supervisor and real workers, under seeded faults and delays. `World(seed).run()`.

A *point* is a moment at which a fault can strike: a worker starts or ends a transfer, connects,
sends a message, writes to the storage, or is at some line of its script.
"""

import io
import tempfile
import zipfile
from collections import Counter
from dataclasses import replace
from itertools import count
from pathlib import Path
from random import Random

from surefoot.checkpoints import catalog
from surefoot.jobs.spec import JobSpec
from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch, Orders
from surefoot.storage import Storage
from surefoot.supervision.supervisor import Supervisor
from tests.simulation.invariants import Invariants
from tests.simulation.process import WorkerProcess, simulating
from tests.simulation.scheduler import Process, Scheduler, modules

HEARTBEAT, STEP_TIMEOUT, LONGEST = 5.0, 10.0, 900.0
SPEC = {
    "entrypoint": "train.py",
    "heartbeat_timeout": HEARTBEAT,
    "step_timeout": STEP_TIMEOUT,
    "checkpoint": {"every_steps": 3},
    "resources": {"cpu": 1, "gpu": 0},
}
MODES = {"exact": {"exact": True}, "default": {}, "periodic": {"sync": "local_sgd"}}
SHARDED = {
    "optimizer": {"shard": "optimizer", "exact": True},
    "full": {"shard": "full", "exact": True},
    "one copy": {"shard": {"level": "full", "copies": 1}},
}
MODES |= SHARDED
FAULTS = (
    *("kill", "kill", "kill", "kill_leader", "kill_leader", "kill_all", "kill_node", "cut"),
    *("freeze", "freeze_node", "stall", "slow", "stick", "block", "partition"),
    *("notice", "drain", "drain_all", "resize", "resize", "move", "outage", "hang", "stop"),
)
_POINTS_PER_WORKER = 190  # about, in a run without faults


class World:
    """Faults are drawn from the seed, unless `strikes` gives them by the number of their point."""

    def __init__(self, seed, *, mode=None, workers=None, strikes=None):
        self.random = random = Random(seed)
        self.scheduler = Scheduler(random)
        self.mode = mode or random.choice(["exact"] * 5 + ["default"] * 3 + ["periodic"])
        least = 1 if workers else random.choice([1, 1, 2])
        spec = JobSpec(**SPEC, **MODES[self.mode], workers=f"{least}..5")
        self.launch = Launch("job", 1, spec, "simulated://storage", "")
        self.wanted, self.stop = workers or random.randint(least, 4), None
        self.strikes = self._draw_strikes() if strikes is None else dict(strikes)
        self.transport_raises = random.random() < 0.7  # as Gloo does, where NCCL waits
        self.points, self.story, self.seen = [], [], Counter()
        self.computed_at = []  # the times at which micro-batches were computed
        self.workers, self.groups = {}, {}
        self._names = (f"node{number}" for number in count())
        self.nodes = [next(self._names) for _ in range(3)]
        self.dead_nodes, self.draining, self.cut_until = set(), set(), {}
        self.outage_until = self.hang_until = 0.0
        self.report = None

    def _draw_strikes(self):
        """Often a second and a third fault follow close behind the first."""
        random, span = self.random, _POINTS_PER_WORKER * self.wanted
        span *= 4 if self.mode in SHARDED else 1
        first = random.randrange(span)
        soon = [first + 1 + int(random.expovariate(1 / 12)) for _ in range(random.randint(0, 2))]
        return {at: random.choice(FAULTS) for at in (first, *soon, random.randrange(span))}

    def run(self):
        stand_ins = modules(self.scheduler)
        self.threading, self.queue = stand_ins["threading"], stand_ins["queue"]
        self._head = Process("head")
        with tempfile.TemporaryDirectory() as folder, simulating(self, stand_ins):
            self.folder, self.job = Path(folder), Storage(self.launch.storage_url).job("job")
            self.invariants, self._ended = Invariants(self), False
            self.scheduler.spawn(self._control, self._head)
            try:
                self.scheduler.run(lambda: self._ended)
            except AssertionError as error:
                raise AssertionError("\n".join([str(error), *self.story])) from error
        return self

    # The controller.

    def _control(self):
        with zipfile.ZipFile(archive := io.BytesIO(), "w"):
            pass
        self.job.write(catalog.CODE, archive.getvalue())
        self.supervisor, orders = Supervisor(self.launch, self), Orders({})
        while self.report is None or self.report.phase in ("starting", "running"):
            if not orders.nodes or self.random.random() < 0.5:
                orders = self._schedule(orders)
            self.report = self.supervisor.sync(orders)
            orders = replace(orders, acked=orders.acked + len(self.report.records))
            self.invariants.check_report(self.report)
            assert self.scheduler.now < LONGEST, f"hung: {self.report.reason}"
            self.scheduler.sleep(self.supervisor.tick_every)
        self.invariants.check_the_end(self.report)
        self._ended = True

    def _schedule(self, orders):
        usable = [node for node in self.nodes if node not in self.dead_nodes | self.draining]
        while len(usable) < 3:
            self.nodes.append(next(self._names))
            usable.append(self.nodes[-1])
        avoided = self.report.avoid if self.report else ()
        kept = Counter(member.node for member in self.supervisor.machine.members)
        places = [node for node in usable for _ in range(min(2, kept[node]))]
        places += [n for n in sorted(usable, key=avoided.__contains__) for _ in range(2 - kept[n])]
        nodes, draining = Counter(places[: self.wanted]), frozenset(self.draining)
        return replace(orders, nodes=nodes, stop=self.stop, draining=draining)

    # The supervisor's fleet.

    def start(self, name, node):
        self.invariants.check_start(name, node)
        self.workers[name] = worker = WorkerProcess(self, name, node)
        if node in self.dead_nodes:
            worker.harmed = True
            self.end_process(worker, "node", told_after=20)

    def send(self, name, message):
        self.invariants.check_order(self.workers[name], message)
        self.workers[name].inbox.put(message)

    def kill(self, name):
        worker = self.workers[name]
        self.invariants.removed.add(name)
        if worker.frozen_until <= self.scheduler.now:  # or it wakes, and runs on for a moment
            self.end_process(worker)

    def hear(self, worker, messages):
        self.invariants.note_messages(worker, messages)
        self.supervisor.hear(worker.name, messages)

    def end_process(self, worker, cause="crashed", told_after=0.5):
        if worker.dead:
            return
        worker.dead = True
        for transport in worker.transports:
            transport.group.hang_up()

        def tell():
            self.scheduler.sleep(self.random.uniform(0, told_after))
            self.supervisor.exited(worker.name, cause, "it died.")

        self.scheduler.spawn(tell, self._head)

    # The network and the storage.

    def latency(self):
        return self.random.uniform(0.001, 0.01 if self.random.random() < 0.9 else 0.2)

    def delay(self):
        """Of a message to the supervisor."""
        return self.random.uniform(0.001, 0.02 if self.random.random() < 0.9 else 0.6)

    def connected(self, workers):
        nodes, now = {worker.node for worker in workers}, self.scheduler.now
        return len(nodes) == 1 or all(self.cut_until.get(node, 0) <= now for node in nodes)

    def access_storage(self, mode):
        scheduler, process = self.scheduler, self.scheduler.process
        if self.invariants.looking or self.report is None:
            return
        if process is not self._head and mode != "rb":
            self.point(process, "uploads")
        scheduler.sleep(max(self.latency(), self.hang_until - scheduler.now))
        if scheduler.now < self.outage_until:
            if process is not self._head and mode == "rb" and process.rounds <= 0:
                process.harmed = True  # it cannot start
            raise OSError("the storage is down")

    # Faults.

    def point(self, worker, what):
        if not worker.dead:
            self.points.append((worker.name, what))
            if fault := self.strikes.get(len(self.points) - 1):
                self.story.append(f"{self.scheduler.now:.2f} {fault}, as {worker.name} {what}")
                self.seen.update([fault, what])
                self._strike(fault, worker)

    def _strike(self, fault, one):
        random, now = self.random, self.scheduler.now
        running = [worker for worker in self.workers.values() if not worker.dead]
        node = [worker for worker in running if worker.node == one.node]
        members = [self.workers[member.id] for member in self.supervisor.machine.members]
        match fault:
            case "kill" | "kill_leader" | "kill_all":
                victims = {"kill": [one], "kill_leader": members[:1], "kill_all": running}
                for worker in victims[fault]:
                    worker.harmed = True
                    self.end_process(worker)
            case "kill_node":
                self.dead_nodes.add(one.node)
                for worker in node:
                    worker.harmed = True
                    self.end_process(worker, "node", told_after=60)
            case "cut" if one.transports:  # a connection is reset, and nobody has died
                one.transports[-1].cut = True
            case "freeze" | "freeze_node":
                thaw = now + random.uniform(HEARTBEAT, 5 * HEARTBEAT)
                for worker in [one] if fault == "freeze" else node:
                    worker.harmed, worker.frozen_until = True, max(thaw, worker.frozen_until)
                    if worker in members:
                        # News of its last round may take two slow messages, and then a tick.
                        self.invariants.evict_by.setdefault(worker, now + HEARTBEAT + 1.45)
            case "stall" if not one.frozen_until:
                one.frozen_until = now + 0.5
            case "slow" if not one.slow_until:
                one.slow_until = now + STEP_TIMEOUT - 3
            case "stick":
                one.harmed = one.stuck = True
            case "block":
                one.harmed = one.blocks = True
            case "partition":
                self.cut_until[one.node] = now + random.uniform(1, 40)
            case "notice" if one.channel:
                one.channel.send(m.Notice())
            case "drain" | "drain_all":
                self.draining |= {one.node} if fault == "drain" else set(self.nodes)
            case "resize":
                self.wanted = random.randint(1, 5)
            case "grow":
                self.wanted += 2
            case "move":  # the scheduler takes a node away from the job
                self.nodes = [name for name in self.nodes if name != one.node]
            case "outage":
                self.outage_until = now + random.uniform(1, 20)
            case "hang":
                self.hang_until = now + random.uniform(20, 80)
            case "stop" if random.random() < 0.5:
                self.stop = random.choice(["checkpoint", "checkpoint", "cancel"])
