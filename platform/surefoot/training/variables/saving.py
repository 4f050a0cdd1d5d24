"""Changed variables as plain values that a checkpoint can hold. There is no pickle.

The result is a list of entries, one for each value that can change or be referred to. An entry's
"at" is the path at which the reader finds its own copy of the value, to change in place. A value
within an entry is an atom, or a list that begins with a tag.
"""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from enum import Enum
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from surefoot import torch_private
from surefoot.checkpoints.codec import memory_of
from surefoot.training.data import generators
from surefoot.training.sharded_tensor import ShardedTensor
from surefoot.training.variables import files, iterators, kinds
from surefoot.training.variables.kinds import ATOMS, Kind, kind_of
from surefoot.training.variables.namespaces import Namespace
from surefoot.training.variables.scanner import WHOLE, Node, Scan, identity

Entry = dict[str, Any]
_CONTAINERS = dict, list, set, deque, OrderedDict, Counter, defaultdict
_HEAP_TYPE = 1 << 9  # a flag of the classes that are written in Python
_DEEPEST = 60
_ITEM_BYTES = 16


class TooLarge(Exception):
    """Past the saver's `most_bytes`."""


class _Unsavable(Exception):
    pass


def name_of(value: Any) -> list[str]:
    """By which `find` gives a class or a function back."""
    name = [getattr(value, "__module__", None) or "", getattr(value, "__qualname__", "")]
    if not all(isinstance(it, str) for it in name) or find(name) is not value:
        raise _Unsavable
    return name


def find(name: list[str]) -> Any:
    """None if it is not there. Nothing is imported."""
    found: Any = sys.modules.get(name[0])
    for part in filter(None, name[1].split(".")):
        found = getattr(found, part, None)
    return found


def can_build(cls: Any) -> bool:
    """Whether an empty instance and its attributes are all there is to one, and harmless."""
    if cls in _CONTAINERS or cls is SimpleNamespace:
        return True
    if not isinstance(cls, type) or hasattr(cls, "__del__") or issubclass(cls, Namespace):
        return False
    in_python = all(base.__flags__ & _HEAP_TYPE for base in cls.__mro__[:-1])
    return in_python and kinds.kind_of_type(cls) is Kind.NAMED


def _may_be_weight(value: Any) -> bool:
    if isinstance(value, ShardedTensor):
        return not value.shard_view.storage.dropped
    return isinstance(value, Tensor) and kind_of(value) is Kind.ARRAY


@dataclass(kw_only=True)
class Saver:
    scan: Scan
    recent: int  # changes from this period on are always put back
    weights: Mapping[str, Tensor]  # the tracked ones, of which a variable may hold a view
    folder: str  # this worker's own; paths within it are saved as relative ones
    most_bytes: float = float("inf")
    # A replay makes what has changed from this period on, so that need not be saved past a size.
    replayed_from: float = float("inf")
    replayed_bytes: int = 0
    entries: list[Entry] = field(default_factory=list)
    size: int = 0
    lost: list[str] = field(default_factory=list)  # the types of what could not be saved
    _numbers: dict[int | str, tuple[int, Any]] = field(default_factory=dict)
    _views: dict[tuple[Any, ...], str] | None = None
    _depth: int = 0

    def save(self, changes: Iterable[tuple[Any, Node, Any]]) -> list[Entry]:
        """Entries for these changes. Whatever else they refer to is only named."""
        keys = defaultdict[Node, set[Any]](set)
        values = {}
        for value, node, key in changes:
            keys[node].add(key)
            values[node] = value
        for node, value in values.items():
            self._fill(self.entries[self._number(value)], value, node, keys[node])
        return self.entries

    def value(self, value: Any) -> Any:
        cls = type(value)
        self._spend(_ITEM_BYTES + (len(value) if cls in (str, bytes) else 0))
        kind = Kind.ATOM if cls in ATOMS else kind_of(value)
        if cls in kinds.AS_TEXT:
            text = value // timedelta.resolution if cls is timedelta else value
            return ["text", name_of(cls), str(text)]
        if kind is Kind.ATOM:
            own = isinstance(value, str | PurePath) and str(value).startswith(f"{self.folder}/")
            return ["own", str(value).removeprefix(self.folder), cls is str] if own else value
        self._depth += 1
        try:
            if self._depth > _DEEPEST:
                raise _Unsavable
            return self._compound(value, kind)
        except _Unsavable:
            self.lost.append(cls.__name__)
            return ["lost", cls.__name__, kinds.left_alone(cls.__module__)]
        finally:
            self._depth -= 1

    def _compound(self, value: Any, kind: Kind) -> list[Any]:
        if kind is Kind.TUPLE:
            plain = not hasattr(value, "_fields") and not isinstance(value, frozenset)
            cls = None if plain else name_of(type(value))
            return ["tuple", cls, [self.value(it) for it in value]]
        if isinstance(value, Enum):
            return ["name", [(cls := name_of(type(value)))[0], f"{cls[1]}.{value.name}"]]
        if isinstance(value, ModuleType):
            return ["name", [value.__name__, ""]]
        node = self.scan.nodes.get(identity(value))
        if node is None or node.path is None or isinstance(value, MethodType):
            if isinstance(value, type | FunctionType | BuiltinFunctionType):
                return ["name", name_of(value)]
            if (
                isinstance(value, MethodType)
                and getattr(value.__self__, value.__name__, 0) == value
            ):
                return [
                    "method",
                    self._compound(value.__self__, kind_of(value.__self__)),
                    value.__name__,
                ]
            if _may_be_weight(value) and (name := self._weight(value)):
                return ["weight", name, value is self.weights[name]]
            if type(value).__module__.startswith("tqdm."):
                return ["progress bar", name_of(type(value))]
        new = identity(value) not in self._numbers
        entry = self.entries[number := self._number(value)]
        if new and (file := files.describe(value, self.folder)):
            entry["file"] = file
        elif new and "at" not in entry:
            try:
                self._fill(entry, value, None, None)
            except _Unsavable:
                entry.clear()
        if not entry:
            raise _Unsavable
        return ["entry", number]

    def _number(self, value: Any) -> int:
        if (name := identity(value)) not in self._numbers:
            node = self.scan.nodes.get(name)
            self._numbers[name] = len(self.entries), value
            entry: Entry = {"type": type(value).__name__}
            self.entries.append(entry | {"at": node.path} if node and node.path else entry)
        return self._numbers[name][0]

    def _weight(self, tensor: Tensor) -> str | None:
        if self._views is None:
            dense = {n: it for n, it in self.weights.items() if _may_be_weight(it)}
            self._views = {memory_of(it): name for name, it in dense.items() if it.numel()}
        return self._views.get(memory_of(tensor))

    def _fill(self, entry: Entry, value: Any, node: Node | None, keys: set[Any] | None) -> None:
        """Without a node, the value is new, and the reader must build it."""
        kind = node.kind if node else kind_of(value)
        entry["recent"] = node is None or node.changed.get(WHOLE, 0) >= self.recent
        if kind is Kind.NAMED:
            self._fill_named(entry, value, node, keys)
        elif kind is Kind.COLLECTION:
            start = node and node.appended_at
            if not self._left_to_replay(entry, node, _ITEM_BYTES * len(value)):
                entry |= {"start": start} if start else self._recipe(value, required=node is None)
                entry["members"] = self._values(value[start:] if start else kinds.members(value))
        elif kind is Kind.ARRAY:
            if not self._left_to_replay(entry, node, value.nbytes):
                self._spend(value.nbytes)
                entry["array"] = value
                if isinstance(value, Tensor):
                    entry["parameter"] = isinstance(value, nn.Parameter)
                    entry["requires_grad"] = value.requires_grad and value.is_leaf
        elif kind is Kind.GENERATOR:
            entry["generator"] = generators.describe(value)
        elif kind is Kind.ITERATOR and node is not None:
            if node.summary and node.summary.restorable:
                entry["place"] = node.summary.numbers
        elif kind is Kind.ITERATOR and (rest := iterators.remaining(value)) is not None:
            entry["remaining"] = self._values(rest)
        elif node is None:
            raise _Unsavable

    def _fill_named(
        self, entry: Entry, value: Any, node: Node | None, keys: set[Any] | None
    ) -> None:
        items = kinds.named_items(value)
        if node is None or (keys or set()) >= items.keys():
            entry |= self._recipe(value, required=node is None)
        entry["foreign"] = bool(node and (node.foreign or kinds.is_foreign(value)))
        entry["items"] = [
            [self.value(key), self.value(it), node is None or node.changed[key] >= self.recent]
            for key, it in items.items()
            if keys is None or key in keys
        ]
        if node is not None and isinstance(value, dict):
            gone = (keys or set()) - items.keys()
            entry["removed"] = [[self.value(it), node.changed[it] >= self.recent] for it in gone]
        lost = (it for _, it, _ in entry["items"] if type(it) is list and it[0] == "lost")
        if node is None and not isinstance(value, dict) and any(lost):
            raise _Unsavable

    def _recipe(self, value: Any, required: bool) -> Entry:
        """How to build an empty one."""
        try:
            hooks = torch_private.MODULE_HOOKS if isinstance(value, nn.Module) else ()
            if not can_build(type(value)) or any(getattr(value, it, None) for it in hooks):
                raise _Unsavable
            if hooks and torch_private.uncompiled(value) is not value:
                raise _Unsavable
            factory = value.default_factory if isinstance(value, defaultdict) else None
            return {
                "class": name_of(type(value)),
                "factory": factory and name_of(factory),
                "maxlen": value.maxlen if isinstance(value, deque) else None,
            }
        except _Unsavable:
            if required:
                raise
            return {}

    def _values(self, items: list[Any]) -> list[Any]:
        if set(map(type, items)) <= {int, float, bool}:
            self._spend(_ITEM_BYTES * len(items))
            return items
        return [self.value(it) for it in items]

    def _left_to_replay(self, entry: Entry, node: Node | None, size: int) -> bool:
        if node is None or not self.replayed_from <= node.changed[WHOLE] < self.recent:
            return False
        if size <= self.replayed_bytes:
            self.replayed_bytes -= size
            return False
        entry["checksum"] = node.summary[-1] if node.kind is Kind.ARRAY else node.summary[0]
        return True

    def _spend(self, size: int) -> None:
        self.size += size
        if self.size > self.most_bytes:
            raise TooLarge
