"""For `start_from`: a setting that the new script gives differently wins; all else carries on."""

import math
import warnings
from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from surefoot.checkpoints.snapshot import Snapshot
from surefoot.torch_private import inner_schedulers, scheduler_steps
from surefoot.training.errors import TrainingError
from surefoot.training.state import settings
from surefoot.training.state.given import Dated, Given
from surefoot.training.state.settings import Key, Settings

_LISTED = 20
# What torch's schedulers and its GradScaler change as they run, besides names that begin with _.
_COUNTERS = {"last_epoch", "T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter", "scale"}
_SCHEDULED = ("lr", "momentum", "betas")


@dataclass
class _Schedule:
    """A scheduler as the new script made it."""

    scheduler: Any
    state: dict[str, Any]
    steps: int
    rates: list[Any]


class NewSettings:
    def __init__(
        self, given: Given, source: Snapshot, choice: str | None, only: Collection[str] | None
    ) -> None:
        self._given = given
        self._choice = choice
        self._known = "given" in source.parts  # format 1 has only the values that training left
        self._first: Dated
        self._last: Dated
        self._first, self._last = source.part("given") if self._known else ({}, {})
        self._changed: dict[Key, tuple[Any, Any]] = {}  # the old script's value, and the new one's
        self._schedules: dict[str, _Schedule] = {}
        self._current: set[str] = set()  # those that set the rate that was loaded
        self.only = only
        given.observer = self._observe

    def _observe(self, fresh: set[str], now: Settings, new: Settings, again: Settings) -> None:
        given, loops = self._given, self._given.loops
        for name, thing in (given.tracked().objects | given.schedulers).items():
            if name in fresh and isinstance(thing, LRScheduler):
                rates = deepcopy([group["lr"] for group in thing.optimizer.param_groups])
                state = deepcopy(thing.state_dict())
                self._schedules[name] = _Schedule(thing, state, scheduler_steps(thing), rates)
        for key, value in now.items():
            if key in new:
                self._changed.pop(key, None)
                old = self._first.get(key)
                old = old if old and (old[1] == loops or self.only is not None) else None
            elif (old := self._last.get(key)) is None or old[1] != loops:
                if key in self._changed:
                    self._changed[key] = self._changed[key][0], value
                elif key in again and (old is None or old[1] < loops) and key in self._first:
                    self._changed[key] = (old or self._first[key])[0], value
                continue
            if old is not None and not settings.same(old[0], value):
                self._changed[key] = old[0], value
            elif old is not None:
                self._changed.pop(key, None)

    def keep_in_replay(self) -> None:
        """After a replayed loop, so that the code before the next one works on the new values."""
        if self._choice != "saved":
            self._write(self._given.read())

    def _write(self, now: Settings) -> list[Key]:
        keys = [
            k for k, it in self._changed.items() if k in now and not settings.same(now[k], it[1])
        ]
        for key in keys:
            self._given.write(key, self._changed[key][1])
        return keys

    def apply(self, tick: Callable[[], None]) -> str | None:
        """Once the source's state is loaded. Returns what to tell the user."""
        self._given.observer, now = None, self._given.read()
        if self.only is not None:
            now = {key: it for key, it in now.items() if key[1].partition(".")[0] in self.only}
        if self._choice == "saved":
            return None
        if not self._known:
            self._changed = self._differing(now)
            if self._changed and self._choice is None:
                raise self._refusal()
        schedules = self._by_optimizer()
        steps = {name: scheduler_steps(it.scheduler) for name, it in self._schedules.items()}
        written = self._write(now)
        listed = [
            f"{settings.describe(key)} from {old!r} to {new!r}"
            for key, (old, new) in self._changed.items()
            if key in now
            and not _is_counter(key)
            and (key in written or key[0] in ("group", "object"))
        ]
        for optimizer, names in schedules:
            if self._is_affected(optimizer, names, written):
                listed += self._step_again(optimizer, names, steps, now, tick)
        if not listed:
            return None
        return (
            f"This script's settings replace those of the job that it starts from: {_list(listed)}."
        )

    def _by_optimizer(self) -> list[tuple[str, list[str]]]:
        """Schedulers within others are left out. Those that set the present rate come last."""
        schedules = self._schedules
        inner = {id(part) for it in schedules.values() for part in inner_schedulers(it.scheduler)}
        found = []
        for name, optimizer in self._given.tracked().optimizers.items():
            own = [
                key
                for key, it in schedules.items()
                if it.scheduler.optimizer is optimizer
                and id(it.scheduler) not in inner
                and not isinstance(it.scheduler, ReduceLROnPlateau)
            ]
            self._current |= {key for key in own if _set_the_rate(schedules[key].scheduler)}
            found += [(name, sorted(own, key=self._current.__contains__))] * bool(own)
        return found

    def _is_affected(self, optimizer: str, names: list[str], written: list[Key]) -> bool:
        if self.only is not None and optimizer in self.only and not set(names) <= set(self.only):
            return True  # a new schedule for an old optimiser
        if self.only is not None and not {optimizer, *names} & set(self.only):
            return False
        # A function is in no state_dict, so a new one shows only in the rate that it gives.
        last = self._schedules[names[-1]].scheduler
        by_function = any(isinstance(it, LambdaLR) for it in (last, *inner_schedulers(last)))
        return (by_function and names[-1] in self._current) or any(
            key[1] in names
            or (key[:2] == ("group", optimizer) and str(key[-1]).endswith(("lr", "momentum")))
            for key in written
        )

    def _step_again(
        self,
        name: str,
        names: list[str],
        steps: dict[str, int],
        loaded: Settings,
        tick: Callable[[], None],
    ) -> list[str]:
        """Most schedulers compute a rate from the one before, so only this gives the new one's."""
        groups = self._given.tracked().optimizers[name].param_groups
        for number, rate in enumerate(self._schedules[names[0]].rates[: len(groups)]):
            self._given.write(("group", name, number, "lr"), float(rate))
        for key in names:
            schedule = self._schedules[key]
            schedule.scheduler.load_state_dict(schedule.state)
            with warnings.catch_warnings(action="ignore"):  # about the order of the two `step`s
                for _ in range(steps[key] - schedule.steps):
                    schedule.scheduler.step()
                    tick()
        new = float(groups[0]["lr"])
        old = loaded.get(("group", name, 0, "lr"), new)
        moved = not math.isclose(old, new, rel_tol=1e-12)
        return [f"and so the rate of {name} from {old:.6g} to {new:.6g}"] * moved

    def _differing(self, loaded: Settings) -> dict[Key, tuple[Any, Any]]:
        given, found = self._given, {}
        for key, (value, _) in (given.first | given.last).items():
            if key[0] == "group":
                setting = not (key[-1] in _SCHEDULED and self._is_scheduled(key, loaded))
            else:
                value, of_torch = given.first[key][0], key[1] in self._schedules
                begins_empty = not value or value in (math.inf, -math.inf, -1)
                setting = key[0] == "trainable" or (
                    key[0] == "object" and not _is_counter(key) and (of_torch or not begins_empty)
                )
            if setting and key in loaded and not settings.same(loaded[key], value):
                found[key] = loaded[key], value
        return found

    def _is_scheduled(self, key: Key, loaded: Settings) -> bool:
        return (*key[:-1], "initial_lr" if key[-1] == "lr" else "max_momentum") in loaded

    def _refusal(self) -> TrainingError:
        pairs = [
            f"{settings.describe(key)} is {old!r} there and {new!r} here"
            for key, (old, new) in self._changed.items()
        ]
        return TrainingError(
            "The checkpoint of start_from has format 1, which does not tell a setting that you "
            f"have changed from one that training has: {_list(pairs)}. Set start_from.settings "
            "to `new` for this script's values, or to `saved` for the checkpoint's."
        )


def _is_counter(key: Key) -> bool:
    return key[0] == "object" and (str(key[-1]).startswith("_") or key[-1] in _COUNTERS)


def _set_the_rate(scheduler: Any) -> bool:
    rates = [float(group["lr"]) for group in scheduler.optimizer.param_groups]
    return list(map(float, scheduler.get_last_lr())) == rates


def _list(items: list[str]) -> str:
    more = f"; and {len(items) - _LISTED} more" if items[_LISTED:] else ""
    return "; ".join(items[:_LISTED]) + more
