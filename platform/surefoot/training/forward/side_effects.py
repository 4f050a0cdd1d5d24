"""Finds the script's variables in which a function collects values over its micro-batches.

Each worker would collect only its own. What holds just the latest value, such as an activation that
a hook stores, is told from those by running the same micro-batches again.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from numbers import Real
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from surefoot.training.forward.modules import Modules
from surefoot.training.variables import code, kinds
from surefoot.training.variables.kinds import Kind
from surefoot.training.variables.namespaces import Globals, is_own
from surefoot.training.variables.scanner import WHOLE, Node, Scan, Scanner, describe

_FEW = 3  # samples: as many keys in a dict may be a coincidence


class _Place(NamedTuple):
    holder: Any
    key: Any

    @property
    def value(self) -> Any:
        if self.key is WHOLE:
            return self.holder
        named = code.globals_of(self.holder) if isinstance(self.holder, FunctionType) else {}
        return {**named, **kinds.named_items(self.holder)}.get(self.key)


class SideEffects:
    def __init__(self, name: str, function: Any) -> None:
        self._roots = [Globals("<function>", {name: function})]
        self._scanner = Scanner(quick=True, follow_code=True)
        self.reached: Scan = self._scanner.begin(self._roots)
        self._lengths = self._measure()
        self._after_first = self._lengths

    def _measure(self) -> dict[int, int]:
        values = self.reached.values.values()
        return {id(it): len(it) for it in values if issubclass(type(it), dict | set)}

    def note_call(self) -> None:
        if self._after_first is self._lengths:
            self._after_first = self._measure()

    def collector(
        self, modules: Modules, samples: int | None, again: Callable[[], int], harmless: set[str]
    ) -> str | None:
        """The name of one, after the function has run, on this many samples if that is known.

        `again` repeats those calls, and returns how many there were. Names that prove `harmless`
        are added to that set, and cause no repeat from then on.
        """
        scan = self._scanner.scan(self._roots)
        merged = _merged(modules)
        suspects: dict[str, _Place] = {}
        for holder, node, key in scan.changes(self._scanner.period):
            name = describe(node.path or ("",), key)
            if name in harmless or id(holder) in merged or not _is_the_scripts(holder, node):
                continue
            if not _within_module(node) and self._is_filled(holder, node, samples):
                return describe(node.path or ("",)).partition(".")[2]
            if _size((place := _Place(holder, key)).value) is not None:
                suspects[name] = place
            if isinstance(holder, dict) and (whole := describe(node.path or ("",))) not in harmless:
                suspects[whole] = _Place(holder, WHOLE)
        if not suspects:
            return None
        before = {name: _size(place.value) or 0.0 for name, place in suspects.items()}
        calls = again()
        for name, place in suspects.items():
            now = _size(place.value) or 0.0
            if not math.isclose(now, before[name], rel_tol=1e-6) and not (
                now - before[name] == calls and _counts_calls(place)
            ):
                return name.partition(".")[2]
        harmless.update(suspects)
        return None

    def _is_filled(self, holder: Any, node: Node, samples: int | None) -> bool:
        """Sample by sample, as in `scores[ids] = ...`, which a repeat would not change."""
        if node.kind is Kind.ARRAY:
            return True
        if id(holder) not in self._lengths or node.foreign or samples is None:
            return False
        gained = len(holder) - self._lengths[id(holder)]
        goes_on = len(holder) > self._after_first[id(holder)]
        return gained > _FEW and (gained == samples or (goes_on and gained >= samples / 2))


def _merged(modules: Modules) -> set[int]:
    """What is taken back after each micro-batch."""
    tensors = [slot.get() for slot in modules.buffers.values()]
    return set(map(id, [*tensors, *modules.tracked.parameters.values(), *modules.metrics.values()]))


def _within_module(node: Node) -> bool:
    """There, a table that fills up is a cache."""
    return node.owner is not None and issubclass(node.owner, nn.Module)


def _is_the_scripts(holder: Any, node: Node) -> bool:
    """A library's modules and tokenizers keep counts and caches of their own."""
    owner = type(holder) if isinstance(holder, nn.Module) else node.owner
    if owner is not None and issubclass(owner, nn.Module):
        return is_own(owner.__module__)
    return node.foreign + (node.kind is Kind.NAMED and kinds.is_foreign(holder)) <= 1


def _size(value: Any) -> float | None:
    """A number that changes when something is added to the value."""
    if isinstance(value, Tensor):
        return float(value.detach().abs().double().nan_to_num(0, 0, 0).sum())
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return float(np.abs(np.nan_to_num(value, posinf=0, neginf=0)).sum())
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else 0.0
    return len(value) if isinstance(value, list | deque | dict | tuple | str | np.ndarray) else None


def _counts_calls(place: _Place) -> bool:
    """It has grown by one for each call, and holds nothing of the model's: a script's own log."""
    value = place.value
    if isinstance(place.holder, nn.Module):  # the forward pass may read it, as a schedule does
        return False
    return type(value) is int or (isinstance(value, list) and _is_label(value[-1]))


def _is_label(value: Any) -> bool:
    if isinstance(value, tuple | Mapping):
        return all(map(_is_label, value.values() if isinstance(value, Mapping) else value))
    return value is None or isinstance(value, int | str)
