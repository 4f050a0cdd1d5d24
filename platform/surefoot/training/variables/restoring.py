"""Puts saved variables back into this worker's script."""

import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path, PurePath
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from surefoot.training.data import generators
from surefoot.training.errors import TrainingError
from surefoot.training.variables import files, iterators, kinds
from surefoot.training.variables.kinds import Kind, kind_of
from surefoot.training.variables.namespaces import Namespace
from surefoot.training.variables.saving import Entry, can_build, find
from surefoot.training.variables.scanner import WHOLE, describe, identity

# Given a value, a key, whether the change is recent, and whether the new value is only numbers.
Wanted = Callable[[Any, Any, bool, bool], bool]
_MISSING: Any = object()


class Lost:
    """In place of a value that could not be saved. Most are set again before they are used."""

    def __init__(self, name: str, kind: str, why: str = "") -> None:
        self._why = why or (
            f"{name} is used after a worker joined or resumed, but an earlier step put a {kind} "
            "there, which Surefoot cannot save. Make it again in each step that uses it, from "
            "values in run.state, or give it state_dict and load_state_dict and track it."
        )

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TrainingError(self._why)

    __getattr__ = __call__ = __bool__ = __len__ = __iter__ = __next__ = __format__ = _refuse
    __getitem__ = __setitem__ = __enter__ = __exit__ = __float__ = __array__ = _refuse


def value_at(roots: Sequence[Namespace], path: Sequence[Any], seen: dict[Any, Any]) -> Any:
    """`seen` keeps each holder's contents, since many paths lead through the same ones."""
    value = next((root for root in roots if root.name == path[0]), _MISSING)
    for end, key in enumerate(path[1:], 1):
        if (start := tuple(path[:end])) not in seen:
            kind = Kind.OPAQUE if value is _MISSING else kind_of(value)
            listed = kinds.members(value) if kind in (Kind.TUPLE, Kind.COLLECTION) else ()
            seen[start] = (
                kinds.named_items(value) if kind is Kind.NAMED else dict(enumerate(listed))
            )
        value = seen[start].get(key, _MISSING)
    return value


class Restorer:
    """To be made where the script was when the entries' paths were taken."""

    def __init__(
        self,
        entries: list[Entry],
        roots: Sequence[Namespace],
        weights: Callable[[], Mapping[str, Tensor]],
        folder: str,
    ) -> None:
        self._entries = entries
        self._weights = cache(weights)
        self._folder = folder
        self._values: dict[int, Any] = {}
        seen: dict[Any, Any] = {}
        taken = set()
        for number, entry in enumerate(entries):
            value = value_at(roots, entry["at"], seen) if "at" in entry else _MISSING
            fits = value is not _MISSING and type(value).__name__ == entry["type"]
            if fits and "array" in entry and not isinstance(value, Tensor):
                fits = (value.shape, value.dtype) == (entry["array"].shape, entry["array"].dtype)
            if fits and identity(value) not in taken:
                taken.add(identity(value))
                self._values[number] = value
        self._found = list(self._values)
        self.opens_files = any("file" in entry and "at" not in entry for entry in entries)

    def found(self) -> Iterator[tuple[Entry, Any]]:
        """The entries for which this worker has a value of its own."""
        return ((self._entries[number], self._values[number]) for number in self._found)

    def apply(self, wanted: Wanted = lambda *_: True, *, moving_iterators: bool = True) -> None:
        for entry, value in self.found():
            if "items" in entry:
                self._set_items(entry, value, wanted)
            elif "place" in entry:
                if moving_iterators and wanted(value, WHOLE, entry["recent"], False):
                    self._advance(entry, value)
            elif "recent" in entry:
                numbers = "array" in entry or all(map(_is_number, entry.get("members", [None])))
                if wanted(value, WHOLE, entry["recent"], numbers):
                    self._fill(entry, value, describe(entry["at"]))

    def _set_items(self, entry: Entry, holder: Any, wanted: Wanted) -> None:
        held = kinds.named_items(holder)
        for saved_key, saved, recent in entry["items"]:
            key = self.value(saved_key, "A key")  # it may be a path in another worker's folder
            if not wanted(holder, key, recent, _is_number(saved) and not entry["foreign"]):
                continue
            old, new = held.get(key), self.value(saved, describe(entry["at"], key))
            if type(new) is Lost:
                # What was None may be made on first use, as a tracker's connection is.
                gained = key not in held and isinstance(holder, dict) and not entry["foreign"]
                keep = (old is None and not gained) or (saved[0] == "lost" and saved[2])
            else:
                keep = not recent and _both_temporary(old, new)
            if not keep:
                kinds.set_item(holder, key, new)
        for saved_key, recent in entry.get("removed", ()):
            if wanted(holder, key := self.value(saved_key, "A key"), recent, False):
                holder.pop(key, None)

    @staticmethod
    def _advance(entry: Entry, iterator: Any) -> None:
        if not iterators.advance(iterator, entry["place"]):
            raise TrainingError(
                f"The iterator {describe(entry['at'])} cannot be brought to where the job's is. "
                "Index its items by step.index instead."
            )

    def _fill(self, entry: Entry, value: Any, name: str) -> None:
        if "members" in entry:
            members = [self.value(it, f"An item of {name}") for it in entry["members"]]
            if "start" in entry:
                value[entry["start"] :] = members
            else:
                kinds.refill(value, members)
        elif "generator" in entry:
            generators.set_state(value, entry["generator"]["state"])
        elif "array" in entry:
            _copy_into(value, entry["array"])

    def value(self, saved: Any, name: str) -> Any:
        if type(saved) is not list:
            return saved
        match saved:
            case ["own", path, is_text]:
                return self._folder + path if is_text else Path(self._folder + path)
            case ["tuple", cls, items]:
                made = tuple(self.value(it, f"An item of {name}") for it in items)
                named = cls and find(cls)
                if isinstance(named, type) and issubclass(named, tuple):
                    return tuple.__new__(named, made)
                return frozenset(made) if named is frozenset else made
            case ["text", cls, text]:
                return kinds.AS_TEXT[find(cls)](text)
            case ["name", known] if (found := find(known)) is not None:
                return found
            case ["weight", weight, itself] if weight in self._weights():
                return self._weights()[weight] if itself else self._weights()[weight].detach()
            case ["method", owner, method] if type(it := self.value(owner, name)) is not Lost:
                return getattr(it, method)
            case ["progress bar", cls] if cls[0].startswith("tqdm.") and (bar := find(cls)):
                return bar(disable=True)
            case ["entry", number]:
                return self._values[number] if number in self._values else self._build(number, name)
        return Lost(name, saved[1] if saved[0] == "lost" else "reference to code")

    def _build(self, number: int, name: str) -> Any:
        entry = self._entries[number]
        value: Any = Lost(name, entry.get("type", "value"))
        if "array" in entry:
            value = _new_array(entry)
        elif "generator" in entry:
            value = generators.build(entry["generator"])
        elif "file" in entry:
            value = files.reopen(entry["file"], self._folder)
        elif "remaining" in entry:
            value = iter([self.value(it, f"An item of {name}") for it in entry["remaining"]])
        elif "class" in entry and can_build(cls := find(entry["class"])):
            self._values[number] = value = _empty(cls, entry)
            self._fill(entry, value, name)
            for key, saved, _ in entry.get("items", ()):
                kinds.set_item(value, self.value(key, name), self.value(saved, f"{name}.{key}"))
        self._values[number] = value
        return value


def _empty(cls: Any, entry: Entry) -> Any:
    if cls is deque:
        return deque(maxlen=entry["maxlen"])
    if cls is defaultdict:
        return defaultdict(entry["factory"] and find(entry["factory"]))
    value = cls.__new__(cls)
    if isinstance(value, nn.Module):
        nn.Module.__init__(value)
    return value


def _new_array(entry: Entry) -> Any:
    array = entry["array"]
    if not isinstance(array, Tensor):
        return array.copy()
    copy = array.detach().clone()
    if entry["parameter"]:
        return nn.Parameter(copy, entry["requires_grad"])
    return copy.requires_grad_(entry["requires_grad"])


def _copy_into(target: Any, array: Any) -> None:
    if not isinstance(target, Tensor):
        target[...] = array
    elif (target.shape, target.dtype) != (array.shape, array.dtype) or 0 in target.stride():
        target.data = array.detach().to(target.device, copy=True)
    else:
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            target.copy_(array)


def _is_number(saved: Any) -> bool:
    return isinstance(saved, int | float)


def _both_temporary(*paths: Any) -> bool:
    """Then the replay has made its own, and the saved one is another worker's."""
    scratch = tempfile.gettempdir()
    return all(
        isinstance(it, str | PurePath) and PurePath(it).is_relative_to(scratch) for it in paths
    )
