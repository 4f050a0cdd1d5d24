"""A worker's part in `surefoot verify`: it shortens loops, and reports what two runs must share."""

import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from surefoot.protocol import messages as m
from surefoot.training.nested import checksum
from surefoot.training.session import OpenLoop
from surefoot.training.state.training_state import TrainingState
from surefoot.training.variables.namespaces import Globals, call_site, package_of, script_namespaces
from surefoot.training.variables.scanner import describe
from surefoot.workers.supervisor_channel import SupervisorChannel

_STEPS = 16, 8, 1  # of a loop's first run, its second, and each later one
_MOST_ITEMS = 10_000


class Tracing:
    def __init__(self, state: TrainingState, channel: SupervisorChannel) -> None:
        self._state = state
        self._channel = channel
        self._runs = Counter[str]()
        self._last: m.Trace | None = None

    def begin_loop(self) -> None:
        """Replayed or not."""
        self._runs[call_site()] += 1

    def cuts_short(self, loop: OpenLoop, ahead: int) -> bool:
        most = _STEPS[min(self._runs[loop.site], len(_STEPS)) - 1]
        cut = self._state.position.loop_steps + ahead >= most
        if cut and self._last is not None and self._last.step == self._state.position.step:
            self._channel.send(replace(self._last, cut_short=True))
        return cut

    def after_step(self, loop: OpenLoop) -> None:
        """Weights come first."""
        position, tracked = self._state.position, self._state.tracked
        leaves = dict[str, Any](tracked.weights())
        for name, thing in tracked.objects.items():
            if not (isinstance(thing, nn.Module) or package_of(thing.__module__) == "surefoot"):
                leaves.update(_leaves(name, thing.state_dict()))
        sums = {name: checksum(value) for name, value in leaves.items()}
        self._last = m.Trace(position.step, sums, loop.site, loop.line, position.call)
        self._channel.send(self._last)

    def variables(self, at_end: bool) -> None:
        """A result may only be printed, and a lost `best` may matter only in a longer run."""
        state = self._state
        named = {f"run.state[{key!r}]": value for key, value in state.values.items()}
        for namespace in (
            [Globals("__main__", vars(sys.modules["__main__"]))] if at_end else script_namespaces()
        ):
            named |= {describe((namespace.name,), key): it for key, it in namespace.items().items()}
        sums = {
            name: checksum(value)
            for name, value in named.items()
            if _is_numbers(value, arrays=at_end) and not state.variables.ignores(value)
        }
        self._channel.send(m.Results(sums, None if at_end else state.position.step))

    def not_kept(self, names: list[str]) -> None:
        if names:
            self._channel.send(m.Results(not_kept=tuple(names)))


def _is_numbers(value: Any, arrays: bool, depth: int = 4) -> bool:
    """Without `arrays`, only the small ones count."""
    if type(value) in (list, tuple, dict) and depth and len(value) <= _MOST_ITEMS:
        items = value.values() if isinstance(value, dict) else value
        return all(isinstance(it, str) or _is_numbers(it, arrays, depth - 1) for it in items)
    if type(value) in (Tensor, np.ndarray):
        return arrays or math.prod(value.shape) <= _MOST_ITEMS
    return type(value) in (int, float) or isinstance(value, np.number)


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(f"{path}.{key}", item)
    else:
        yield path, value
