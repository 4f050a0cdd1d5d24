"""The settings as the script gave them, before training changed any.

A job that starts from another compares its own with those, and so knows which the user has changed.
"""

from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from surefoot.training.state import settings
from surefoot.training.state.settings import Key, Settings
from surefoot.training.state.tracked import Tracked

Dated = dict[Key, tuple[Any, int]]  # each value, and how many loops had begun before it was given


class Given:
    def __init__(
        self,
        tracked: Callable[[], Tracked],
        values: dict[Any, Any],
        find: Callable[[type], dict[str, Any]],
    ) -> None:
        """`find` gives the script's variables of a class."""
        self.first: Dated = {}  # when its owner was new
        self.last: Dated = {}  # between two loops, later
        self.loops = 0
        self.schedulers: dict[str, Any] = {}  # that are not tracked
        self.tracked = tracked
        self._values = values
        self._find = find
        self._owners: dict[str, int] = {}
        self._ended: Settings = {}
        # Told of each new object, and of each setting that is new or given again.
        self.observer: Callable[[set[str], Settings, Settings, Settings], None] | None = None

    def read(self) -> Settings:
        return settings.read(self.tracked(), self._values, self.schedulers)

    def write(self, key: Key, value: Any) -> None:
        settings.write(key, value, self.tracked(), self._values, self.schedulers)

    def note(self) -> None:
        """Before a loop, or before anything is loaded."""
        objects = self.tracked().objects
        fresh = {name for name, it in objects.items() if self._owners.get(name) != id(it)}
        if fresh:
            known, before = set(map(id, objects.values())), self.schedulers
            found = self._find(LRScheduler).items()
            self.schedulers = {name: it for name, it in found if id(it) not in known}
            fresh |= {name for name, it in self.schedulers.items() if before.get(name) is not it}
            self._owners = {name: id(it) for name, it in objects.items()}
        now, new, again = self.read(), {}, {}
        for key, value in now.items():
            if key[1] in fresh or key[1].partition(".")[0] in fresh:
                new[key] = value
            elif key not in self.first:  # an object's state may grow, which gives it no setting
                new |= {key: value} if key[0] != "object" else {}
            elif not settings.same(value, self._ended.get(key, value)):
                again[key] = value
        self.first = {k: it for k, it in self.first.items() if k in now or k[0] == "variable"}
        self.first |= {key: (value, self.loops) for key, value in new.items()}
        self.last = {k: it for k, it in self.last.items() if k in self.first and k not in new}
        self.last |= {key: (value, self.loops) for key, value in again.items()}
        if self.observer is not None:
            self.observer(fresh, now, new, again)
        self._ended = {}

    def begin_loop(self) -> None:
        """Replayed or not."""
        self.note()
        self.loops += 1

    def end_loop(self) -> None:
        self._ended = self.read()
