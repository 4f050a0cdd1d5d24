"""Seeded schedules of faults against the real protocol. `invariants.py` has what must hold."""

from collections import Counter
from itertools import count, islice

import pytest

from surefoot.supervision import supervisor
from surefoot.supervision.membership import Membership
from tests.simulation.world import FAULTS, SHARDED, World

LOSSES = [f"worker_lost:{cause}" for cause in ("crashed", "node", "silent", "stuck", "unreachable")]
LEAVES = [f"worker_left:{cause}" for cause in ("drain", "shrink", "restart", "stop", "finished")]
GROW_AT = 8  # a point in the first loop of a lone worker


def run(seed, **options):
    try:
        return World(seed, **options).run()
    except AssertionError as error:
        raise AssertionError(f"World({seed}, **{options}): {error}") from error


def test_no_schedule_breaks_an_invariant():
    seen = sum((run(seed).seen for seed in range(200)), Counter())
    for kind in (*FAULTS, *LOSSES, *LEAVES, "rolled back", "succeeded", "stopped"):
        assert seen[kind] >= 3, kind


@pytest.mark.parametrize("mode", SHARDED)
def test_no_schedule_breaks_an_invariant_of_a_sharded_job(mode):
    seen = sum((run(seed, mode=mode).seen for seed in range(30)), Counter())
    for kind in ("shards_moved", "worker_lost:crashed", "worker_left:shrink", "succeeded"):
        assert seen[kind], kind


def test_a_seed_gives_the_same_run_each_time():
    first, second = run(7), run(7)
    assert first.points == second.points and first.scheduler.now == second.scheduler.now


def growing(seed, more=()):
    return run(seed, mode="exact", workers=1, strikes={GROW_AT: "grow", **dict(more)})


def growing_at_once():
    """Seeds with which two workers join together, so that the state passes along a chain."""
    for seed in count():
        names = [what for _, what in growing(seed).points]
        if names[: names.index("starts send")].count("connects") == 3:
            yield seed, names


@pytest.mark.slow
def test_the_source_dies_at_each_point_of_a_state_transfer():
    rolled_back = Counter()
    for seed, names in islice(growing_at_once(), 2):
        for point in range(names.index("starts send"), names.index("sends Admitted", GROW_AT)):
            rolled_back["rolled back" in growing(seed, {point: "kill_leader"}).seen] += 1
    assert rolled_back[True] and rolled_back[False]  # before a joiner had the state, and after


def test_a_connection_breaks_at_each_of_the_last_points_before_members_park():
    """Some are then parked, while another has yet to commit the round before."""
    strikes = {100: "grow"}
    names = [what for _, what in run(0, mode="exact", workers=2, strikes=strikes).points]
    parked = names.index("sends Parked", 100)
    for point in range(parked - 8, parked):
        world = run(0, mode="exact", workers=2, strikes={**strikes, point: "cut"})
        assert world.seen["succeeded"] and not any("stood still" in line for line in world.story)


def test_an_abandoned_all_reduce_cannot_write_to_the_next_try():
    """The group comes back at the same size, for which its old buckets would fit."""
    names = [what for _, what in run(0, mode="default", workers=2, strikes={}).points]
    points = [point for point, what in enumerate(names) if what == "starts all-reduce"]
    assert len(points) >= 6
    for point in points:
        assert run(0, mode="default", workers=2, strikes={point: "cut"}).seen["succeeded"]


@pytest.mark.slow
@pytest.mark.long
def test_a_worker_dies_at_each_point_of_a_job():
    """After every other one the leader dies too, a few points later."""
    seed, names = next(growing_at_once())
    for point in range(GROW_AT + 1, len(names)):
        second = {point + 1 + point % 23: "kill_leader"} if point % 2 else {}
        assert growing(seed, {point: "kill", **second}).seen["kill"]


def test_steps_go_on_while_the_storage_hangs():
    world = run(0, mode="exact", workers=3, strikes={150: "hang", 250: "kill_leader"})
    assert world.computed_at[-1] < world.hang_until < world.scheduler.now


class StopsUnsaved(Membership):
    def saved(self, generation, committed):
        super().saved(generation, True)


class KeepsTheLost(Membership):
    def _plan(self, now, members):
        lost = [worker for worker in self.roster.workers.values() if not worker.present]
        super()._plan(now, members + lost)


class Impatient(Membership):
    def _advance(self, now):
        self.deadlines.spec = self.spec.model_copy(update={"step_timeout": 2})
        super()._advance(now)


class NeverChecksLinks(Membership):
    def _keep_those_who_reach_each_other(self, now):
        pass


class ForgetsHolders(Membership):
    def _lose(self, now, worker, cause, why):
        super()._lose(now, worker, cause, why)
        if worker is self.founder:
            self._start_over(now)


@pytest.mark.parametrize(
    ("machine", "strikes", "complaint"),
    [
        (StopsUnsaved, {200: "outage", 201: "drain_all"}, "a finished step was lost"),
        (ForgetsHolders, {200: "kill_leader"}, "a finished step was lost"),
        (KeepsTheLost, {200: "freeze"}, "which is out"),
        (Impatient, {200: "slow"}, "was sound, and was evicted"),
        (NeverChecksLinks, {200: "block"}, "hung"),
    ],
)
def test_the_simulation_catches_a_broken_supervisor(monkeypatch, machine, strikes, complaint):
    monkeypatch.setattr(supervisor, "Membership", machine)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(20):
            run(seed, mode="exact", workers=3, strikes=strikes)
