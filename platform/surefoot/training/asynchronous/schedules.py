"""Learning-rate schedules follow the job: each is stepped as often as all workers did."""

import warnings
from collections import Counter
from copy import deepcopy
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from surefoot.torch_private import inner_schedulers, scheduler_steps
from surefoot.training.state.training_state import TrainingState


class Schedules:
    """Of one loop."""

    def __init__(self, state: TrainingState) -> None:
        things = state.tracked.objects | state.given.schedulers
        found = {
            name: it
            for name, it in things.items()
            if isinstance(it, LRScheduler) and not isinstance(it, ReduceLROnPlateau)
        }
        inner = [part for it in found.values() for part in inner_schedulers(it)]
        self._schedulers = {name: it for name, it in found.items() if it not in inner}
        self._followed = self.counts()  # where `follow` has left them
        self._unpushed = Counter[str]()
        groups = [group for it in self._schedulers.values() for group in it.optimizer.param_groups]
        self._first_groups = [(it, deepcopy(_settings(it))) for it in groups]
        self._first = {
            name: deepcopy(it.state_dict(), self._kept(state))
            for name, it in self._schedulers.items()
        }

    @staticmethod
    def _kept(state: TrainingState) -> dict[int, Any]:
        return {id(it): it for it in state.tracked.optimizers.values()}

    def counts(self) -> dict[str, int]:
        return {name: scheduler_steps(it) for name, it in self._schedulers.items()}

    def _note_steps(self) -> None:
        now = self.counts()
        self._unpushed.update({name: now[name] - self._followed[name] for name in now})
        self._followed = now

    def take_unpushed(self) -> dict[str, int]:
        self._note_steps()
        unpushed, self._unpushed = self._unpushed, Counter()
        return dict(unpushed)

    def follow(self, jobs: dict[str, int]) -> None:
        """`jobs` has all of this worker's pushes that count. One that did not takes them back."""
        self._note_steps()
        wanted = {name: jobs.get(name, 0) + self._unpushed[name] for name in self._schedulers}
        if any(wanted[name] < count for name, count in self._followed.items()):
            for name, scheduler in self._schedulers.items():
                scheduler.load_state_dict(dict(self._first[name]))
            for group, settings in self._first_groups:
                group.update(deepcopy(settings))
        with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped
            for name, scheduler in self._schedulers.items():
                for _ in range(wanted[name] - scheduler_steps(scheduler)):
                    scheduler.step()
        self._followed = self.counts()


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: it for key, it in group.items() if key not in ("params", "param_names")}
