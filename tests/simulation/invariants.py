"""What must hold in every run of the simulation."""

import json
from collections import Counter
from contextlib import contextmanager
from functools import cache

import pytest

from surefoot.checkpoints import catalog
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.protocol import messages as m
from surefoot.protocol.reports import Event, MetricPoint
from surefoot.supervision.actions import JOBS_FAULT
from tests.simulation import script

plain_weights = cache(script.plain_weights)
exact_digests = set()


class Invariants:
    def __init__(self, world):
        self.world = world
        self.looking = False  # at the storage, which then neither fails nor takes time
        self.removed, self.evict_by = set(), {}
        self._shards_lost = False  # since the last founder began
        self._generations, self._arrived, self._farewells = {}, set(), Counter()
        self._joined, self._logged, self._checked = set(), set(), set()

    @contextmanager
    def _storage(self):
        self.looking = True
        try:
            yield self.world.job
        finally:
            self.looking = False

    def _holders(self):
        workers = self.world.workers
        return [it for name, it in workers.items() if name not in self.removed and it.rounds >= 0]

    def _lost_holders(self, worker):
        """Of the shards that no member of this worker's group holds."""
        shards = worker.session.strategy.shards
        lost = (it for it in shards.table.values() if not shards.living(it))
        return [self.world.workers[name] for shard in lost for name in shard.holders]

    def _unreachable(self):
        return self.world.workers if self.world.cut_until or self.world.seen["cut"] else ()

    def note_messages(self, worker, messages):
        for message in messages:
            if isinstance(message, m.Arrived):
                self._arrived.add((message.generation, worker.name))
            elif isinstance(message, m.Stateless) and message.why:
                self._shards_lost = True
                assert any(
                    it.harmed or it.name in self._unreachable() for it in self._lost_holders(worker)
                ), "a shard was lost with workers that were sound"
            elif isinstance(message, m.Failed):
                assert worker.harmed, f"{worker.name} failed: {message.traceback}"

    def check_start(self, name, node):
        roster = self.world.supervisor.machine.roster
        here = [it for it in roster.present() if it.node == node and not it.noticed]
        assert name not in self.world.workers, "a name was used twice"
        assert node not in roster.orders.draining and not roster.orders.stop
        assert len(here) <= roster.orders.nodes.get(node, 0), "more workers than were ordered"

    def check_order(self, worker, order):
        match order:
            case m.Regroup(generation, members):
                assert generation >= max(self._generations, default=0), "generations must rise"
                assert self._generations.setdefault(generation, members) == members
                assert not self.removed & set(members), "a group names a worker which is out"
            case m.Connect(generation):
                assert all(
                    (generation, it) in self._arrived for it in self._generations[generation]
                )
            case m.Begin(founder=True):
                assert all(it.harmed for it in self._holders()), "a second founder"
                self._shards_lost = False
            case m.Leave() if worker.name not in self.removed:
                self.removed.add(worker.name)
                self._check_nothing_is_lost_with(worker)

    def _check_nothing_is_lost_with(self, worker):
        machine = self.world.supervisor.machine
        outcome, cancelled = machine.outcome, machine.roster.orders.stop == "cancel"
        if worker.harmed or worker.rounds <= 0 or (outcome and outcome.phase != "stopped"):
            return
        # A peer that is one round behind has that round's data, and commits it too.
        peers = {it.name for it in self._holders() if it.rounds >= worker.rounds - 1}
        shards = getattr(worker.session.strategy, "shards", None)
        own = [it for it in shards.table.values() if shards.holds(it)] if shards else []
        handed_on = peers and all(peers.intersection(shard.holders) for shard in own)
        if cancelled or handed_on or self._shards_lost:
            return
        with self._storage() as job:
            saved = max((it.step for it in catalog.list_checkpoints(job)), default=0)
        assert saved >= worker.session.state.position.step, "a finished step was lost"

    def check_report(self, report):
        world = self.world
        for record in report.records:
            if isinstance(record, Event):
                self._check_event(record)
            elif isinstance(record, MetricPoint) and record.name == "loss":
                self._logged.add(record.step)
        for worker, deadline in list(self.evict_by.items()):
            if worker.name in self.removed or worker.frozen_until <= world.scheduler.now:
                del self.evict_by[worker]
            elif world.scheduler.now > deadline:
                # Only several silent nodes, or silence twice at one step, earn more time.
                silences = ("freeze", "freeze_node", "kill", "kill_leader", "kill_all", "kill_node")
                assert sum(world.seen[fault] for fault in silences) > 1, "evicted too late"

    def _check_event(self, event):
        world, cause = self.world, event.data.get("cause")
        world.story.append(f"{event.time - 1000:.2f} {event.message.splitlines()[0]}")
        world.seen[f"{event.kind}:{cause}" if cause else event.kind] += 1
        if event.kind in ("worker_left", "worker_lost"):
            self._farewells[event.worker] += 1
        if event.kind == "worker_joined":
            self._joined.add(event.worker)
        if event.kind == "worker_lost":
            worker = world.workers[event.worker]
            # If a joiner cannot reach the one worker that holds the state, the joiner must go.
            outranked = world.seen["block"] and worker.name not in self._joined
            if cause == "unreachable" and (world.cut_until or world.seen["cut"] or outranked):
                worker.harmed = True
            assert worker.harmed, f"{worker.name} was sound, and was evicted"
            world.seen["own doing"] += cause in JOBS_FAULT
        if event.kind == "recovered" and event.data["steps_redone"]:
            world.seen["rolled back"] += 1
            assert any(kind.startswith("worker_lost") for kind in world.seen)
        assert event.kind != "checkpoint_invalid" or "never finished" in event.message
        if event.kind == "checkpoint":
            self._check_checkpoints()

    def _check_checkpoints(self):
        """Each holds the files that go with its state."""
        with self._storage() as job:
            for manifest in catalog.list_checkpoints(job):
                if manifest.name not in self._checked:
                    self._checked.add(manifest.name)
                    files = self._read(job, manifest.artifacts)
                    files.pop("weights", None)
                    assert files == script.files_after(manifest.step), "a checkpoint's files"
                    values = Snapshot.read(job, manifest.folder, manifest).part("values")
                    assert str(values.get("best")) == files.get("best", "None")

    @staticmethod
    def _read(job, artifacts):
        return {name: job.read(it.location).decode() for name, it in artifacts.items()}

    def check_the_end(self, report):
        world = self.world
        world.seen[report.phase] += 1
        assert report.phase != "failed" or world.seen["own doing"] >= 3, report.error
        assert report.phase != "stopped" or world.stop
        living = [name for name, worker in world.workers.items() if not worker.dead]
        assert self.removed >= set(living), "a worker was forgotten"
        assert set(self._farewells.values()) <= {1}, "a worker left twice"
        assert all(self._farewells[it] for members in self._generations.values() for it in members)
        with self._storage() as job:
            files = self._read(job, catalog.list_artifacts(job))
        if report.phase != "succeeded":
            return
        weights = json.loads(files.pop("weights", "null"))
        assert weights and files == script.files_after(script.STEPS), f"the files are {files}"
        assert report.step == script.STEPS and len(self._logged) == script.STEPS, "a step's metric"
        if world.mode != "periodic":
            assert weights == pytest.approx(plain_weights(), rel=1e-12), "wrong weights"
        if world.launch.spec.exact:
            exact_digests.add(report.digest)
            assert len(exact_digests) == 1, "another digest"
