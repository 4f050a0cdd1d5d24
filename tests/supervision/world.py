"""The real `Membership` among model workers, with seeded faults and delays. `World(seed).run()`."""

from collections import Counter
from itertools import count
from random import Random

from surefoot.jobs.spec import JobSpec
from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch, Orders
from surefoot.supervision.actions import OWN_DOING, Kill, Send, Start, Tell
from surefoot.supervision.membership import Membership
from surefoot.supervision.roster import Status
from tests.supervision.model import STATELESS, ModelWorker

TICK, HEARTBEAT, STEP_TIMEOUT = 0.5, 5.0, 10.0
STORM, LONGEST = 16.0, 900.0  # faults strike until the first, and the job must end by the second
SPEC = {"entrypoint": "train.py", "heartbeat_timeout": HEARTBEAT, "step_timeout": STEP_TIMEOUT}
LAUNCHES = [Launch("job", 1, JobSpec(**SPEC, workers=size), "", "") for size in ("1..5", "2..5")]
FAULTS = (
    *("kill", "kill", "kill_all", "kill_node", "freeze", "freeze_node", "stall", "slow"),
    *("stick", "block", "partition", "notice", "drain", "drain_all", "resize", "resize"),
    *("move", "outage", "stop"),
)


class World:
    steps = 12

    def __init__(self, seed, machine=Membership):
        self.random = random = Random(seed)
        self.machine = machine(random.choice(LAUNCHES))
        self.transport_raises = random.random() < 0.7  # as Gloo does, where NCCL waits
        self.now, self.checkpoint, self.outage_until = 0.0, 0, 0.0
        self.workers, self.running, self.groups = {}, [], {}
        self.wanted, self.stop = random.randint(2, 4), None
        self._names = (f"node{number}" for number in count())
        self.nodes = [next(self._names) for _ in range(3)]
        self.dead_nodes, self.draining, self.cut_until = set(), set(), {}
        self.plans, self.arrived, self.removed = {}, set(), set()
        self.exits, self.evict_by, self.story = [], {}, []
        self.seen, self.farewells = Counter(), Counter()
        first = random.uniform(0, STORM)  # often a second fault follows close behind
        times = [first + random.expovariate(0.5) for _ in range(random.randint(0, 2))]
        self.strikes = sorted([first, *times, *(random.uniform(0, STORM) for _ in range(2))])

    def run(self):
        self._schedule()
        while self.machine.outcome is None or self.machine.roster.workers:
            self.now += TICK
            assert self.now < LONGEST, f"hung: {self.machine.reason}"
            while self.strikes and self.strikes[0] <= self.now:
                self.strikes.pop(0)
                self._strike(self.random.choice(FAULTS))
            if self.random.random() < 0.3:
                self._schedule()
            self.random.shuffle(self.running)
            for worker in list(self.running):
                self._move(worker)
            self._report_exits()
            self._advance()
        self._check_the_end()
        return self

    # What the model workers ask.

    def connected(self, names):
        nodes = {self.workers[name].node for name in names}
        return len(nodes) == 1 or all(self.cut_until.get(node, 0) <= self.now for node in nodes)

    def answers(self, asker, name):
        peer = self.workers[name]
        awake = not peer.dead and peer.frozen_until <= self.now
        return awake and self.connected([asker.name, name])

    def has_hung_up(self, name):
        return self.workers[name].dead

    def end_process(self, worker, cause="crashed", told_after=1.0):
        if not worker.dead:
            worker.dead = True
            self.running.remove(worker)
            self.exits.append((self.now + self.random.uniform(0, told_after), worker.name, cause))

    # The cluster and the controller.

    def _schedule(self):
        machine = self.machine
        usable = [node for node in self.nodes if node not in self.dead_nodes | self.draining]
        while len(usable) < 3:
            self.nodes.append(next(self._names))
            usable.append(self.nodes[-1])
        avoided = machine.roster.avoided(self.now)
        kept = Counter(member.node for member in machine.members)
        places = [node for node in usable for _ in range(min(2, kept[node]))]
        places += [n for n in sorted(usable, key=avoided.__contains__) for _ in range(2 - kept[n])]
        machine.order(
            Orders(Counter(places[: self.wanted]), 0, self.stop, frozenset(self.draining))
        )

    def _move(self, worker):
        if worker.dead or worker.frozen_until > self.now:
            return
        late = worker.held < 2 and self.random.random() < 0.2
        worker.held = worker.held + 1 if late else 0
        while worker.inbox and not late and not worker.dead:
            worker.receive(worker.inbox.popleft())
        if worker.dead:
            return
        next(worker.life)
        if late or not worker.greeted:
            return
        news = bool(worker.outbox)
        while worker.outbox:
            self._deliver(worker, worker.outbox.popleft())
        self.machine.hear(self.now, worker.name, worker.beat())
        if news and self.random.random() < 0.5:
            self._advance()

    def _deliver(self, worker, message):
        known = self.machine.roster.workers.get(worker.name)
        if isinstance(message, m.Arrived):
            self.arrived.add((message.generation, worker.name))
        if not isinstance(message, m.Saved):
            self.machine.hear(self.now, worker.name, message)
        elif known is not None and known.status is not Status.KILLED:
            if stored := self.now >= self.outage_until:
                self.checkpoint = message.manifest
                self.machine.failures.checkpoint(self.checkpoint)
            if message.asked is not None:
                self.machine.saved(message.asked, stored)

    def _report_exits(self):
        due = [exit for exit in self.exits if exit[0] <= self.now]
        for exit in due:
            self.exits.remove(exit)
            self.machine.exited(self.now, exit[1], exit[2], "it died.")

    def _strike(self, fault):
        random, now = self.random, self.now
        if not self.running:
            return
        one = random.choice(self.running)
        node = [worker for worker in self.running if worker.node == one.node]
        self.story.append(f"{now} FAULT {fault} {one.name} on {one.node}")
        self.seen[fault] += 1
        match fault:
            case "kill" | "kill_all":
                for worker in [one] if fault == "kill" else list(self.running):
                    worker.harmed = True
                    self.end_process(worker)
            case "kill_node":
                self.dead_nodes.add(one.node)
                for worker in node:
                    worker.harmed = True
                    self.end_process(worker, "node", told_after=60)
            case "freeze" | "freeze_node":
                thaw = now + random.uniform(HEARTBEAT, 5 * HEARTBEAT)
                for worker in [one] if fault == "freeze" else node:
                    worker.harmed, worker.frozen_until = True, max(thaw, worker.frozen_until)
                    if any(member.id == worker.name for member in self.machine.members):
                        self.evict_by.setdefault(worker, now + HEARTBEAT + TICK)
            case "stall" if not one.frozen_until:
                one.frozen_until = now + TICK  # and its messages may be late too
            case "slow" if not one.slow_until:
                one.slow_until = now + STEP_TIMEOUT - 6 * TICK
            case "stick":
                one.harmed = one.stuck = True
            case "block":
                one.harmed = one.blocks = True
            case "partition":
                self.cut_until[one.node] = now + random.uniform(1, 40)
            case "notice" if one.greeted:
                one.send(m.Notice())
            case "drain" | "drain_all":
                self.draining |= {one.node} if fault == "drain" else set(self.nodes)
            case "resize":
                self.wanted = random.randint(1, 5)
            case "move":  # the scheduler takes a node away from the job
                self.nodes = [name for name in self.nodes if name != one.node]
            case "outage":
                self.outage_until = now + random.uniform(1, 20)
            case "stop" if random.random() < 0.5:
                self.stop = random.choice(["checkpoint", "checkpoint", "cancel"])

    # What must hold.

    def _advance(self):
        for action in self.machine.advance(self.now):
            match action:
                case Send():
                    self._check_order(self.workers[action.worker], action.message)
                    self.workers[action.worker].inbox.append(action.message)
                case Start():
                    self._start(action)
                case Kill():
                    self.removed.add(action.worker)
                    worker = self.workers[action.worker]
                    worker.inbox.append(m.Leave())
                    if worker.frozen_until <= self.now:  # or it wakes, and talks once more
                        self.end_process(worker)
                case Tell():
                    self._check_event(action)
        for worker, deadline in list(self.evict_by.items()):
            if worker.name in self.removed or worker.frozen_until <= self.now:
                del self.evict_by[worker]
            elif self.now > deadline:
                # Only several silent nodes, or silence twice at one step, earn more time.
                silences = ("freeze", "freeze_node", "kill", "kill_all", "kill_node")
                assert sum(self.seen[fault] for fault in silences) > 1, "evicted too late"

    def _start(self, action):
        orders = self.machine.roster.orders
        here = [w for w in self.machine.roster.present() if w.node == action.node and not w.noticed]
        assert action.worker not in self.workers, "a name was used twice"
        assert action.node not in orders.draining and not orders.stop
        assert len(here) <= orders.nodes.get(action.node, 0), "more workers than were ordered"
        self.workers[action.worker] = worker = ModelWorker(self, action.worker, action.node)
        self.running.append(worker)
        if action.node in self.dead_nodes:
            worker.harmed = True
            self.end_process(worker, "node", told_after=20)

    def _holders(self):
        kept = (w for name, w in self.workers.items() if name not in self.removed)
        return [worker for worker in kept if worker.rounds != STATELESS]

    def _check_order(self, worker, order):
        assert worker.name not in self.removed, f"{order} went to {worker.name}, which is out"
        match order:
            case m.Regroup():
                assert order.generation >= max(self.plans, default=0), "generations must rise"
                assert self.plans.setdefault(order.generation, order.members) == order.members
                assert not self.removed & set(order.members), "a plan names a worker which is out"
            case m.Connect():
                members = self.plans[order.generation]
                assert all((order.generation, name) in self.arrived for name in members)
            case m.Begin(founder=True):
                assert not self._holders(), "a second founder, while the state is still held"
            case m.Leave():
                self.removed.add(worker.name)
                outcome = self.machine.outcome
                cancelled = self.machine.roster.orders.stop == "cancel"
                excused = outcome and (outcome.phase != "stopped" or cancelled)
                if not (excused or worker.harmed):
                    safe = max([self.checkpoint, *(w.step for w in self._holders())])
                    # A peer that is one behind has the data, and finishes that step too.
                    assert safe >= worker.step - bool(self._holders()), "a finished step was lost"

    def _check_event(self, event):
        self.story.append(f"{self.now} {event.message.splitlines()[0]}")
        cause = event.data.get("cause")
        self.seen[f"{event.kind}:{cause}" if cause else event.kind] += 1
        if event.kind in ("worker_left", "worker_lost"):
            self.farewells[event.worker] += 1
        if event.kind == "worker_lost":
            worker = self.workers[event.worker]
            cut_off = cause == "unreachable" and self.cut_until
            assert worker.harmed or cut_off, f"{worker.name} was sound, and was evicted"
            self.seen["own doing"] += cause in OWN_DOING
        if event.kind == "recovered" and event.data["steps_redone"]:
            self.seen["rolled back"] += 1
            assert any(kind.startswith("worker_lost") for kind in self.seen)

    def _check_the_end(self):
        outcome = self.machine.outcome
        self.seen[outcome.phase] += 1
        assert outcome.phase != "failed" or self.seen["own doing"] >= 3, outcome.reason
        assert outcome.phase != "stopped" or self.stop
        furthest = max(worker.step for worker in self.workers.values())
        assert outcome.phase != "succeeded" or furthest == self.steps
        assert all(worker.name in self.removed for worker in self.running), "a worker was forgotten"
        assert set(self.farewells.values()) <= {1}, "a worker left twice"
        assert all(self.farewells[name] for members in self.plans.values() for name in members)
