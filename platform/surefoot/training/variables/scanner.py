"""Finds which values have changed, by comparing a summary of each from one scan to the next.

It keeps no value alive, so what the script deletes is freed.
"""

import inspect
import weakref
import zlib
from collections import deque
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn

from surefoot import torch_private
from surefoot.training.data import generators
from surefoot.training.nested import fingerprints
from surefoot.training.sharded_tensor import ShardedTensor
from surefoot.training.variables import code, iterators, kinds
from surefoot.training.variables.kinds import ATOMS, MOST_ITEMS, Kind, kind_of
from surefoot.training.variables.namespaces import Namespace

WHOLE: Any = ...  # in place of a key, for a value that is not made of named ones
Path = tuple[Any, ...]  # a namespace's name, and then keys and indices

_MOST_VALUES = 200_000
_FOREIGN_DEPTH = 8  # objects of libraries, one within the other
_READ_BYTES = 1 << 30  # of arrays in one scan; the rest are sampled
_SAMPLE = 1 << 12  # elements
# A quick scan looks into shorter containers only, and reads no tensor.
_QUICK_ITEMS, _QUICK_BYTES, _TAIL = 32, 1 << 16, 16


@dataclass(eq=False, slots=True)
class Node:
    """One value that can change in place, or that other values can refer to."""

    cls: type
    kind: Kind
    foreign: int  # how many objects of libraries it lies within
    reference: Any  # tells it from a later value at the same address
    path: Path | None = None  # at the last `begin`, if it was there then
    owner: type | None = None  # of the nearest object on that path that is no container
    summary: Any = None
    changed: dict[Any, int] = field(default_factory=dict)  # by key: the period of its last change
    ignored: set[Any] = field(default_factory=set)
    read_in_full: bool | None = None
    appended_at: int | None = None  # in a quick scan: a list's old length, if it has only grown

    def is_of(self, value: Any) -> bool:
        if type(self.reference) is int:
            return kind_of(value) is Kind.ARRAY and self.reference == value.data_ptr()
        return self.reference is None or self.reference() is value


def identity(value: Any) -> int | str:
    return value.name if issubclass(type(value), Namespace) else id(value)


@dataclass
class Scan:
    """The values found. Whoever holds this keeps them alive."""

    values: dict[int | str, Any]
    nodes: dict[int | str, Node]

    def changes(self, since: int) -> Iterator[tuple[Any, Node, Any]]:
        """Each changed key of a value that was there at the last `begin`."""
        for name, node in self.nodes.items():
            for key, period in node.changed.items():
                if period >= since and node.path is not None:
                    yield self.values[name], node, key

    def instances(self, cls: type) -> Iterator[tuple[Path, Any]]:
        """Those with the shortest paths first."""
        for name, node in self.nodes.items():
            if issubclass(node.cls, cls) and node.path is not None:
                yield node.path, self.values[name]


class Scanner:
    def __init__(self, *, quick: bool, follow_code: bool = False) -> None:
        """With `follow_code`, it also looks at the globals that functions and methods name."""
        self.period = 0  # odd from a `begin` on, and even for the changes that a `begin` finds
        self.nodes: dict[int | str, Node] = {}
        self.quick = quick
        self.follow_code = follow_code

    def begin(self, roots: Sequence[Namespace], tracked: Container[object] = ()) -> Scan:
        """Later changes are told from earlier ones, and paths are as they are now."""
        self.period += self.period % 2
        scan = self._scan(roots, tracked, naming=True)
        self.period += 1
        return scan

    def scan(self, roots: Sequence[Namespace], tracked: Container[object] = ()) -> Scan:
        """`tracked` has the ids of values whose state is saved elsewhere."""
        return self._scan(roots, tracked, naming=False)

    def _scan(self, roots: Sequence[Namespace], tracked: Container[object], naming: bool) -> Scan:
        scan = _Walk(self, tracked, naming).through(roots)
        self.nodes = scan.nodes
        return scan

    def ignore(self, value: Any, key: Any) -> None:
        """From now on. A container is ignored whole, as it may gain keys."""
        if node := self.nodes.get(identity(value)):
            node.ignored.add(WHOLE if isinstance(value, dict) else key)
            node.changed = {
                k: at for k, at in node.changed.items() if not {k, WHOLE} & node.ignored
            }

    def has_changed(self, value: Any, key: Any) -> bool:
        node = self.nodes.get(identity(value))
        return node is None or key in node.changed or WHOLE in node.changed


class _Walk:
    """Breadth first, so that a limit cuts off what lies deepest."""

    def __init__(self, scanner: Scanner, tracked: Container[object], naming: bool) -> None:
        self._scanner = scanner
        self._tracked = tracked
        self._naming = naming
        self._found = Scan({}, {})
        self._waiting = deque[tuple[Any, Node, Path]]()
        self._tensors: list[tuple[Tensor, Node]] = []
        self._bytes_left = _READ_BYTES
        self._owner: type | None = None  # of the values that are found now

    def through(self, roots: Sequence[Namespace]) -> Scan:
        for root in roots:
            self._token(root, (root.name,), 0).path = (root.name,)
        while self._waiting:
            self._visit(*self._waiting.popleft())
        sums = fingerprints(tensor for tensor, _ in self._tensors)
        for (tensor, node), total in zip(self._tensors, sums, strict=True):
            self._compare(node, (*_tensor_summary(tensor), total))
        return self._found

    def _token(self, value: Any, path: Path, foreign: int) -> Any:
        """Equal in two scans if the value is the same atom, or the same object."""
        cls = type(value)
        if cls in ATOMS:
            return cls, value if value == value else "nan"
        name = identity(value)
        if node := self._found.nodes.get(name):
            return node
        kind = kind_of(value)
        if kind is Kind.ATOM:
            return cls, str(value)
        if kind is Kind.TUPLE:
            return cls, self._summary_of_items(value, path, foreign)
        node = self._scanner.nodes.get(name)
        if node and isinstance(value, ShardedTensor) and value.shard_view.swapped:
            node.cls, node.kind, node.reference = cls, kind, None  # the same variable as before
        if node is None or not (node.cls is cls and (name in self._tracked or node.is_of(value))):
            node = Node(cls, kind, foreign, _reference(value, kind))
        elif kind is Kind.COLLECTION and node.kind is Kind.NAMED:  # a dict has grown
            node.kind, node.changed = kind, {}
        if self._naming:
            node.path, node.owner = path, self._owner
        self._found.nodes[name], self._found.values[name] = node, value
        if len(self._found.nodes) < _MOST_VALUES and WHOLE not in node.ignored:
            self._waiting.append((value, node, path))
        return node

    def _visit(self, value: Any, node: Node, path: Path) -> None:
        container = node.kind is Kind.COLLECTION or isinstance(value, dict)
        self._owner = node.owner if container else node.cls
        tracked = id(value) in self._tracked
        if tracked and (self._scanner.quick or not isinstance(value, nn.Module)):
            return
        if node.kind is Kind.NAMED:
            self._visit_named(value, node, path, tracked)
        elif node.kind is Kind.COLLECTION:
            self._visit_collection(value, node, path)
        elif node.kind is Kind.ARRAY:
            self._visit_array(value, node)
        elif node.kind is Kind.GENERATOR:
            self._compare(node, generators.summary(value))
        elif node.kind is Kind.ITERATOR and not node.foreign:
            before, node.summary = node.summary, iterators.place_of(value)
            if node.summary and (node.summary.differs(before) if before else node.path is None):
                self._stamp(node, WHOLE)
        if self._scanner.follow_code:
            for key, it in code.methods_of(value).items():
                self._token(it, (*path, key), 0)

    def _visit_named(self, value: Any, node: Node, path: Path, tracked: bool) -> None:
        foreign = node.foreign + (kinds.is_foreign(value) and not isinstance(value, nn.Module))
        if foreign > _FOREIGN_DEPTH:
            return
        items, skipped = kinds.named_items(value), node.ignored
        if tracked:
            skipped = skipped | torch_private.MODULE_TENSORS | {"training"}
        if self._scanner.follow_code and isinstance(value, FunctionType):
            items = {**code.globals_of(value), **items}
        before = node.summary
        node.summary = now = {
            key: self._token(it, (*path, key), foreign)
            for key, it in items.items()
            if key not in skipped
        }
        saved = value.saved if isinstance(value, Namespace) else True
        if before == now or not (saved and self._scanner.period):
            return
        for key in (now.keys() | (before or {}).keys()) - skipped:
            if before is None or (before.get(key) or _default(value, key)) != now.get(key):
                self._stamp(node, key)

    def _visit_collection(self, value: Any, node: Node, path: Path) -> None:
        before = node.summary
        self._compare(node, (len(value), self._summary_of_items(value, path, node.foreign)))
        if self._scanner.quick and before and type(value) is list and len(value) > before[0]:
            length, old = before
            start = _tail(value, length) if length > MOST_ITEMS else _hash(value[:length], False)
            node.appended_at = length if start == old else None

    def _summary_of_items(self, collection: Any, path: Path, foreign: int) -> Any:
        quick, size = self._scanner.quick, len(collection)
        if quick and size > MOST_ITEMS:
            return _tail(collection, size)
        items, unordered = kinds.members(collection), isinstance(collection, set | frozenset)
        if unordered or size > (_QUICK_ITEMS if quick else MOST_ITEMS):
            return _hash(items, isinstance(collection, dict))
        return tuple(self._token(it, (*path, n), foreign) for n, it in enumerate(items))

    def _visit_array(self, value: Any, node: Node) -> None:
        quick, is_tensor = self._scanner.quick, isinstance(value, Tensor)
        cost = 0 if is_tensor and not value.is_cpu else value.nbytes
        if node.read_in_full is None:
            fits = cost <= (_QUICK_BYTES if quick else self._bytes_left)
            node.read_in_full = fits and not (quick and is_tensor)
        self._bytes_left -= cost * node.read_in_full
        if not is_tensor:
            part = value if node.read_in_full else value.flat[:: value.size // _SAMPLE + 1]
            crc = zlib.crc32(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
            self._compare(node, (value.shape, crc))
        elif node.read_in_full:
            self._tensors.append((value, node))
        else:
            self._compare(node, (*_tensor_summary(value), None))

    def _compare(self, node: Node, summary: Any) -> None:
        if summary != node.summary:
            node.summary = summary
            self._stamp(node, WHOLE)

    def _stamp(self, node: Node, key: Any) -> None:
        if self._scanner.period:  # the first scan is what all later ones are compared with
            node.changed[key] = self._scanner.period


def _default(value: Any, key: Any) -> Any:
    """The token of a class's own value, which an instance has until it sets one."""
    if isinstance(value, Namespace | dict):
        return None
    inherited = inspect.getattr_static(type(value), key, None)
    return (type(inherited), inherited) if type(inherited) in (bool, int, float) else None


def _reference(value: Any, kind: Kind) -> Any:
    """A list or a dict has none. It may pass for the one that had its address, which is gone."""
    if isinstance(value, Namespace):
        return None
    if issubclass(type(value), Tensor):  # with a weak reference, `swap_tensors` would refuse it
        return value.data_ptr() if kind is Kind.ARRAY else None
    with suppress(TypeError):
        return weakref.ref(value)
    place = iterators.place_of(value) if kind is Kind.ITERATOR else None
    return (lambda: value) if kind is Kind.GENERATOR or (place and place.restorable) else None


def _tensor_summary(tensor: Tensor) -> tuple[Any, ...]:
    return torch_private.version(tensor), tensor.shape


def _hash(items: list[Any], pairs: bool) -> int:
    """By value where it can be, as a new number may have an old one's address."""
    try:
        return hash(tuple(items))
    except TypeError:
        flat = (it for pair in items for it in pair) if pairs else items
        return hash(tuple(it if type(it) in ATOMS else id(it) for it in flat))


def _tail(collection: Any, end: int) -> int:
    if isinstance(collection, list | tuple):
        return _hash(list(collection[end - _TAIL : end]), False)
    pairs = isinstance(collection, dict)
    items = collection.items() if pairs else collection
    return _hash(
        list(islice(items if isinstance(items, set | frozenset) else reversed(items), _TAIL)), pairs
    )


def describe(path: Path, key: Any = WHOLE) -> str:
    """As the script would write it, roughly."""
    root, *keys = path if key is WHOLE else (*path, key)
    text = "".join(
        f".{it}" if str(it).replace(".", "").isidentifier() else f"[{it!r}]" for it in keys
    )
    function = root.rpartition(".")[2].partition("(")[0] if root.endswith("()") else ""
    return text.removeprefix(".") + (f" in {function}" if function else "")
