"""Thousands of seeded schedules of faults. `world.py` holds what must be true in each."""

from collections import Counter

import pytest

from surefoot.supervision.membership import Membership
from tests.supervision.world import FAULTS, World

LOSSES = [f"worker_lost:{cause}" for cause in ("crashed", "node", "silent", "stuck", "unreachable")]
LEAVES = [f"worker_left:{cause}" for cause in ("drain", "shrink", "restart", "stop", "finished")]


@pytest.mark.parametrize(
    "seeds", [range(2000), pytest.param(range(2000, 6000), marks=pytest.mark.slow)], ids=str
)
def test_no_schedule_breaks_an_invariant(seeds):
    seen = Counter()
    for seed in seeds:
        world = World(seed)
        try:
            seen += world.run().seen
        except AssertionError as error:
            raise AssertionError("\n".join([f"seed {seed}: {error}", *world.story])) from error
    for kind in (*FAULTS, *LOSSES, *LEAVES, "rolled back", "succeeded", "stopped"):
        assert seen[kind] >= 50, kind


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


class NeverProbes(Membership):
    def _keep_those_who_reach_each_other(self, now):
        pass


class ForgetsHolders(Membership):
    def _lose(self, now, worker, cause, why):
        super()._lose(now, worker, cause, why)
        if worker is self.founder:
            self._start_over(now)


@pytest.mark.parametrize(
    ("machine", "complaint"),
    [
        (StopsUnsaved, "a finished step was lost"),
        (ForgetsHolders, "a finished step was lost"),
        (KeepsTheLost, "which is out"),
        (Impatient, "was sound, and was evicted"),
        (NeverProbes, "hung"),
    ],
)
def test_the_simulation_catches_a_broken_machine(machine, complaint):
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(2000):
            World(seed, machine).run()
