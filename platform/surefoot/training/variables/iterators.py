"""How far an iterator has come. Python's own can be brought to the same place; others cannot."""

import gc
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

from surefoot import torch_private
from surefoot.training.variables.kinds import Kind, kind_of, left_alone
from surefoot.training.variables.namespaces import in_library

_DEEPEST = 8
_FURTHEST = 10_000_000  # items


@dataclass(frozen=True)
class Place:
    numbers: tuple[float, ...] = ()  # its own, and those of the iterators within it
    restorable: bool = True
    counters: tuple[int, ...] | None = None  # a generator's integers, once it has begun

    def differs(self, other: "Place") -> bool:
        counting = self.counters is not None and other.counters is not None
        return self.numbers != other.numbers or (counting and self.counters != other.counters)


class _NotData(Exception):
    """It passes on a loop's steps, or draws a progress bar."""


def place_of(iterator: Any) -> Place | None:
    try:
        return _place(iterator, _DEEPEST)
    except _NotData:
        return None


def _place(iterator: Any, depth: int) -> Place:
    if (drawn := torch_private.batches_drawn(iterator)) is not None:
        return Place((drawn,), restorable=False)
    counters, numbers = None, list[float]()
    if isinstance(iterator, GeneratorType):
        frame = iterator.gi_frame
        if iterator.gi_running or (
            frame and (in_library(frame) or left_alone(frame.f_globals.get("__name__")))
        ):
            raise _NotData
        parts, restorable = gc.get_referents(iterator), False
        if iterator.gi_suspended:
            counters = tuple(part for part in parts if type(part) is int)
    else:
        parts, restorable = _reduced(iterator)
        numbers += [part for part in parts if type(part) in (int, float, bool)]
    for part in parts:
        if depth and kind_of(part) is Kind.ITERATOR:
            inner = _place(part, depth - 1)
            numbers += inner.numbers
            restorable &= inner.restorable
            counters = counters if inner.counters is None else (*(counters or ()), *inner.counters)
    return Place(tuple(numbers), restorable, counters)


def _reduced(iterator: Any) -> tuple[list[Any], bool]:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        try:
            maker, arguments, *state = iterator.__reduce__()
        except TypeError:
            return gc.get_referents(iterator), False
    if maker is iter and not state:  # what it has still to give
        return [len(arguments[0]) if hasattr(arguments[0], "__len__") else None], True
    inner = state[0] if state and type(state[0]) is tuple else state
    start = arguments[0].start if arguments and type(arguments[0]) is range else None
    return [*arguments, *inner, start], True


def remaining(iterator: Any) -> list[Any] | None:
    """What an iterator over a list, a tuple or a range has still to give."""
    if type(iterator).__name__ not in ("list_iterator", "tuple_iterator", "range_iterator"):
        return None
    _, (items,), *index = iterator.__reduce__()
    return list(items[(index and index[0]) or 0 :])


def advance(iterator: Iterator[Any], numbers: tuple[float, ...]) -> bool:
    """Draw from it until it is at that place. False if it never gets there."""
    ended = False
    for _ in range(_FURTHEST):
        if _place(iterator, _DEEPEST).numbers == numbers:
            return True
        if ended:
            break
        ended = next(iterator, _NotData) is _NotData
    return False
